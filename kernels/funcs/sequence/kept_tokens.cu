#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/sequence/kept_tokens.h"

namespace seqfuse::gpu {
namespace {

constexpr int kRankThreads = 1024;

// The grid is [batch_size]. A warp counts the kept tokens of its stretch, and then numbers them.
__global__ void __launch_bounds__(kRankThreads) RankKept(const Mask mask, const KeptTokens kept) {
  constexpr int kRankWarps = kRankThreads / kWarpSize;
  __shared__ int64_t counts[kRankWarps];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t batch = blockIdx.x, stretch = CeilDiv(kept.seq_len + 1, kRankThreads) * kWarpSize;
  const int64_t begin = warp * stretch + lane, end = (warp + 1) * stretch;
  const auto keeps = [&](int64_t step) { return step < kept.seq_len && mask.Keeps(batch, step); };
  int64_t rank = 0;
  for (int64_t step = begin; step < end; step += kWarpSize)
    rank += __popc(__ballot_sync(~0u, keeps(step)));
  if (lane == 0) counts[warp] = rank;
  __syncthreads();
  rank = 0;
  for (int earlier = 0; earlier < warp; ++earlier) rank += counts[earlier];
  for (int64_t step = begin; step < end; step += kWarpSize) {
    const unsigned votes = __ballot_sync(~0u, keeps(step));
    const int64_t own = rank + __popc(votes & ((1u << lane) - 1));
    if (step <= kept.seq_len) kept.ranks[batch * (kept.seq_len + 1) + step] = own;
    if (votes >> lane & 1) kept.steps[batch * kept.seq_len + own] = step;
    rank += __popc(votes);
  }
}

}  // namespace

KeptTokens FindKept(Context& context, const Mask& mask, int64_t batch_size, int64_t seq_len) {
  if (!mask.data || batch_size == 0) return {};
  const KeptTokens kept = KeptTokens::Allocate(context, batch_size, seq_len);
  Launch(context, RankKept, {GridOf(batch_size), dim3(kRankThreads)}, mask, kept);
  return kept;
}

}  // namespace seqfuse::gpu
