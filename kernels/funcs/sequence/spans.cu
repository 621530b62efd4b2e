#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/sequence/spans.h"

namespace seqfuse::gpu {
namespace {

// Bad bounds are replaced by those of one sequence with all tokens, and empty ones after it.
__global__ void CheckBounds(const PackedSequences packed, int64_t* bounds) {
  bool bad = packed.Start(0) != 0 || packed.Start(packed.count) > packed.tokens;
  for (int64_t i = threadIdx.x; i < packed.count; i += blockDim.x) {
    bad |= packed.Start(i + 1) < packed.Start(i);
  }
  bad = __syncthreads_or(bad);
  for (int64_t i = threadIdx.x; i <= packed.count; i += blockDim.x) {
    bounds[i] = bad ? (i ? packed.tokens : 0) : packed.Start(i);
  }
  if (threadIdx.x == 0) bounds[packed.count + 1] = bad;
}

}  // namespace

Spans SpansOf(Context& context, const PackedSequences& packed, int64_t batch_size,
              int64_t seq_len) {
  if (!packed) return {nullptr, batch_size, seq_len};
  int64_t* bounds = context.Workspace<int64_t>(packed.count + 2);
  Launch(context, CheckBounds, {dim3(1), dim3(256)}, packed, bounds);
  return {bounds, packed.count, seq_len};
}

}  // namespace seqfuse::gpu
