// Adds up the shares that the slices of a head's state have in the key inputs' gradients.
#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/gpu/rwkv7/launch.h"

namespace seqfuse::gpu::rwkv7 {
namespace {

constexpr int kThreads = 256;

// Each thread updates one 16-byte vector.
template <typename T>
__global__ void AddShares(const T* shares, int others, int vectors, int64_t count, int64_t seq_len,
                          int64_t heads, const TokenView grads) {
  constexpr int kWidth = kWidestAccess / sizeof(T);
  using Vector = AlignedVector<T, kWidth>;
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = at / vectors,
                token = row / heads;
  if (at >= count) return;
  const int vector = at - row * vectors;
  float sums[kWidth], share[kWidth];
  T* own = grads.At<T>({token / seq_len, token % seq_len, row % heads}) + vector * kWidth;
  Vector::Load(own).Widen(sums);
#pragma unroll 3
  for (int other = 0; other < others; ++other) {
    Vector::LoadInput(shares + ((row * others + other) * vectors + vector) * kWidth).Widen(share);
    for (int i = 0; i < kWidth; ++i) sums[i] += share[i];
  }
  Vector::Round(sums).Store(own);
}

}  // namespace

KeyShares NewKeyShares(Context& context, const Problem& p, int others) {
  KeyShares shares;
  for (int input = 0; input < kKeyInputs; ++input) {
    const DType dtype = p.grads[input].values.dtype;
    char* data = context.Workspace<char>(p.batch_size * p.seq_len * p.heads * others * p.key_dim *
                                         SizeOf(dtype));
    shares.of[input] = TokenView::Dense({data, dtype}, p.seq_len, p.heads * others, p.key_dim);
  }
  return shares;
}

void AddKeyShares(const Context& context, const Problem& p, const KeyShares& shares, int others) {
  for (int input = 0; input < kKeyInputs; ++input) {
    DispatchFloating(p.grads[input].values.dtype, [&](auto type) {
      using T = decltype(type);
      const int vectors = p.key_dim * sizeof(T) / kWidestAccess;
      const int64_t count = p.batch_size * p.seq_len * p.heads * vectors;
      if constexpr (sizeof(T) <= 4) {
        if (count == 0) return;
        Launch(context, AddShares<T>, {GridOf(CeilDiv(count, kThreads)), dim3(kThreads)},
               static_cast<const T*>(shares.of[input].values.data), others, vectors, count,
               p.seq_len, p.heads, p.grads[input]);
      }
    });
  }
}

}  // namespace seqfuse::gpu::rwkv7
