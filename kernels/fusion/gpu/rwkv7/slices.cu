// Each slice of a head's state gives its own share of the key inputs' gradients.
#include "kernels/funcs/aligned_vector.h"
#include "kernels/funcs/launch.cuh"
#include "kernels/fusion/gpu/rwkv7/launch.h"

namespace seqfuse::gpu::rwkv7 {
namespace {

constexpr int kThreads = 256;

// Each thread writes one 16-byte vector.
template <typename T>
__global__ void SumSlices(const T* shares, int slices, int vectors, int64_t count, int64_t seq_len,
                          int64_t heads, const TokenView to) {
  constexpr int kWidth = kWidestAccess / sizeof(T);
  using Vector = AlignedVector<T, kWidth>;
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = at / vectors,
                token = row / heads;
  if (at >= count) return;
  const int vector = at - row * vectors;
  float sums[kWidth] = {}, share[kWidth];
#pragma unroll 4
  for (int slice = 0; slice < slices; ++slice) {
    Vector::LoadInput(shares + ((row * slices + slice) * vectors + vector) * kWidth).Widen(share);
    for (int i = 0; i < kWidth; ++i) sums[i] += share[i];
  }
  Vector::Round(sums).Store(to.At<T>({token / seq_len, token % seq_len, row % heads}) +
                            vector * kWidth);
}

}  // namespace

void SplitKeyGrads(Context& context, Problem& p, int slices) {
  for (int input = 0; input < kKeyInputs; ++input) {
    const DType dtype = p.grads[input].values.dtype;
    char* shares = context.Workspace<char>(p.batch_size * p.seq_len * p.heads * slices * p.key_dim *
                                           SizeOf(dtype));
    p.grads[input] = TokenView::Dense({shares, dtype}, p.seq_len, p.heads * slices, p.key_dim);
  }
}

void SumKeyGrads(const Context& context, const Problem& split, const Problem& whole, int slices) {
  for (int input = 0; input < kKeyInputs; ++input) {
    const FloatPointer& shares = split.grads[input].values;
    DispatchFloating(shares.dtype, [&](auto type) {
      using T = decltype(type);
      const int vectors = whole.key_dim * sizeof(T) / kWidestAccess;
      const int64_t count = whole.batch_size * whole.seq_len * whole.heads * vectors;
      if constexpr (sizeof(T) <= 4) {
        if (count == 0) return;
        Launch(context, SumSlices<T>, {GridOf(CeilDiv(count, kThreads)), dim3(kThreads)},
               static_cast<const T*>(shares.data), slices, vectors, count, whole.seq_len,
               whole.heads, whole.grads[input]);
      }
    });
  }
}

}  // namespace seqfuse::gpu::rwkv7
