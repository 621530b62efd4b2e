// Adds up the partial gradients of the key inputs, which the slices of a head's state give.
#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/gpu/rwkv7/launch.h"

namespace seqfuse::gpu::rwkv7 {
namespace {

constexpr int kThreads = 256;

// Each thread updates one 16-byte vector.
template <typename T>
__global__ void AddPartials(const T* partials, int others, int vectors, int64_t count,
                            int64_t seq_len, int64_t heads, const TokenView grads) {
  constexpr int kWidth = kWidestAccess / sizeof(T);
  using Vector = AlignedVector<T, kWidth>;
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = at / vectors,
                token = row / heads;
  if (at >= count) return;
  const int vector = at - row * vectors;
  float sums[kWidth], partial[kWidth];
  T* own = grads.At<T>({token / seq_len, token % seq_len, row % heads}) + vector * kWidth;
  Vector::Load(own).Widen(sums);
#pragma unroll 3
  for (int other = 0; other < others; ++other) {
    Vector::LoadInput(partials + ((row * others + other) * vectors + vector) * kWidth)
        .Widen(partial);
    for (int i = 0; i < kWidth; ++i) sums[i] += partial[i];
  }
  Vector::Round(sums).Store(own);
}

}  // namespace

PartialGrads NewPartialGrads(Context& context, const Problem& p, int others) {
  PartialGrads partials;
  for (int input = 0; input < kKeyInputs; ++input) {
    const DType dtype = p.grads[input].values.dtype;
    char* data = context.Workspace<char>(p.batch_size * p.seq_len * p.heads * others * p.key_dim *
                                         SizeOf(dtype));
    partials.of[input] = TokenView::Dense({data, dtype}, p.seq_len, p.heads * others, p.key_dim);
  }
  return partials;
}

void AddPartialGrads(const Context& context, const Problem& p, const PartialGrads& partials,
                     int others) {
  for (int input = 0; input < kKeyInputs; ++input) {
    DispatchFloating(p.grads[input].values.dtype, [&](auto type) {
      using T = decltype(type);
      const int vectors = p.key_dim * sizeof(T) / kWidestAccess;
      const int64_t count = p.batch_size * p.seq_len * p.heads * vectors;
      if constexpr (sizeof(T) <= 4) {
        if (count == 0) return;
        Launch(context, AddPartials<T>, {GridOf(CeilDiv(count, kThreads)), dim3(kThreads)},
               static_cast<const T*>(partials.of[input].values.data), others, vectors, count,
               p.seq_len, p.heads, p.grads[input]);
      }
    });
  }
}

}  // namespace seqfuse::gpu::rwkv7
