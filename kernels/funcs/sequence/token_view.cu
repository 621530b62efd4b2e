#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::gpu {
namespace {

constexpr int kThreads = 256;

// Each thread writes one 16-byte vector.
template <typename Word>
__global__ void CopyDensely(const TokenView from, int64_t seq_len, int64_t heads, int vectors,
                            int64_t count, uint4* to) {
  constexpr int kWidth = sizeof(uint4) / sizeof(Word);
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = at / vectors;
  if (at >= count) return;
  const int64_t token = row / heads;
  const Word* source = from.At<Word>({token / seq_len, token % seq_len, row % heads});
  Word words[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    words[i] = source[(at % vectors * kWidth + i) * from.channel_stride];
  to[at] = BitCast<uint4>(words);
}

}  // namespace

TokenView WithVectors(Context& context, const TokenView& view, int64_t batch_size, int64_t seq_len,
                      int64_t heads, int64_t channels) {
  const int size = SizeOf(view.values.dtype), vectors = channels * size / sizeof(uint4);
  const int64_t count = batch_size * seq_len * heads * vectors;
  const bool is_near =
      (view.batch_stride | view.step_stride | view.head_stride) >= 0 && view.step_stride < 1 << 29;
  if (!view || (view.HasVectors(sizeof(uint4)) && is_near) || count == 0) return view;
  uint4* copy = context.Workspace<uint4>(count);
  Launch(context, size == 2 ? CopyDensely<uint16_t> : CopyDensely<uint32_t>,
         {dim3(CeilDiv(count, kThreads)), dim3(kThreads)}, view, seq_len, heads, vectors, count,
         copy);
  return TokenView::Dense({copy, view.values.dtype}, seq_len, heads, channels);
}

}  // namespace seqfuse::gpu
