// Indices into a pool of states, as the caller gave them.
#pragma once

#include "kernels/funcs/core/any_pointer.h"

namespace seqfuse {

// Which row of a pool each sequence, or each of its tokens, uses. Without indices, it is its own.
struct PoolIndices {
  static constexpr int64_t kSkipped = -1, kBad = -2;

  IndexPointer indices;
  int64_t stride = 0, step_stride = 0, pool_size = 0;

  static PoolIndices Of(const Tensor& indices, int64_t pool_size) {
    return {IndexPointer::To(indices), indices.stride(0), indices.stride(1), pool_size};
  }

  SEQFUSE_HOST_DEVICE explicit operator bool() const { return bool(indices); }

  SEQFUSE_HOST_DEVICE int64_t At(int64_t sequence, int64_t step = 0) const {
    if (!indices) return sequence;
    const int64_t index = indices[sequence * stride + step * step_stride];
    return index >= kSkipped && index < pool_size ? index : kBad;
  }

#ifdef __CUDACC__
  // `row`, which is that of `sequence`, or kBad if another of `count` has it too. The whole block
  // calls this, with the same arguments.
  __device__ int64_t IfUnique(int64_t row, int64_t sequence, int64_t count) const {
    if (!indices || row < 0) return row;
    bool repeated = false;
    for (int64_t other = threadIdx.x; other < count; other += blockDim.x) {
      repeated |= (indices[other * stride] == row) & (other != sequence);
    }
    return __syncthreads_or(repeated) ? kBad : row;
  }
#endif
};

}  // namespace seqfuse
