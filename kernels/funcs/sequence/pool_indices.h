// The `state_indices` of a step that updates a pool of states in place.
#pragma once

#include "kernels/funcs/core/any_pointer.h"
#include "kernels/funcs/core/context.h"

namespace seqfuse {

// Which row of a pool of states each row of a batch uses. Without indices, it is its own.
struct PoolIndices {
  static constexpr int64_t kSkipped = -1, kBad = -2;

  IndexPointer indices;
  int64_t stride = 0, pool_size = 0;

  // Raises on bad or repeated indices wherever the context checks indices.
  static PoolIndices From(const Context& context, const Tensor& indices, int64_t pool_size);

  SEQFUSE_HOST_DEVICE int64_t operator[](int64_t batch) const {
    if (!indices) return batch;
    const int64_t index = indices[batch * stride];
    return index >= kSkipped && index < pool_size ? index : kBad;
  }

#ifdef __CUDACC__
  // `row`, which is that of `batch`, or kBad if another of the batch has it too. The whole block
  // calls this, with the same arguments.
  __device__ int64_t IfUnique(int64_t row, int64_t batch, int64_t batch_size) const {
    if (!indices || row < 0) return row;
    bool repeated = false;
    for (int64_t other = threadIdx.x; other < batch_size; other += blockDim.x) {
      repeated |= (indices[other * stride] == row) & (other != batch);
    }
    return __syncthreads_or(repeated) ? kBad : row;
  }
#endif
};

namespace gpu {

// A copy in which each repeated row is kBad, for kernels that do not call IfUnique.
PoolIndices WithoutRepeats(Context& context, const PoolIndices& pool, int64_t batch_size);

}  // namespace gpu

}  // namespace seqfuse
