// Loads a chunk of 64 tokens into a Matrix, with one warpgroup.
#pragma once

#include "kernels/funcs/ptx/named_barrier.cuh"
#include "kernels/funcs/tile/matrix.cuh"
#include "kernels/fusion/gpu/scan/token_copy.cuh"

namespace seqfuse::gpu {

// What the tensor lacks becomes zeros, and so do the skipped tokens. A chunk that has neither needs
// a third of the instructions.
class RowLoader {
 public:
  // The segment has `length` tokens, and `skipped` a bit for each of the chunk's.
  __device__ RowLoader(int chunk, int length, uint64_t skipped)
      : chunk_(chunk), length_(length), skipped_(skipped) {}

  template <int kColumns, typename T>
  __device__ __forceinline__ void Load(Matrix<T> to, const TokenIterator& tokens) const {
    constexpr int kPanels = kColumns / Matrix<T>::kPanelColumns;
    if (skipped_ || length_ < (chunk_ + 1) * kRows || tokens.vectors < 8 * kPanels) {
      const Copy copy(tokens, chunk_, length_);
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel)
        copy.Load(Copy::Own(to.Panel(panel)), panel, Copy::KeptOf(skipped_));
      return;
    }
    const uint32_t stride = tokens.stride;
    const char* first = tokens.base + 16 * (threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < Copy::kCount; ++i) {
      const uint32_t token = chunk_ * kRows + Copy::Row() + i * Copy::kRows;
      const char* from = first + uint64_t{token} * stride;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        CpAsync(Copy::Own(to.Panel(panel)) + i * kWarpgroupSize, from + 128 * panel, true);
    }
  }

 private:
  static constexpr int kRows = 64;
  using Copy = TokenCopy<kRows, kWarpgroupSize, 8>;

  const int chunk_, length_;
  const uint64_t skipped_;
};

}  // namespace seqfuse::gpu
