// Sums over the threads that share a norm.
#pragma once

#include "kernels/funcs/core/reduce.cuh"

namespace seqfuse::gpu {

// Sums each value over the block's x axis, which is a power of two within a warp, or whole warps in
// a block of one row. The whole block calls this.
template <int kCount>
__device__ __forceinline__ void SumOverGroup(float (&values)[kCount]) {
  for (float& value : values) value = GroupSum(value, blockDim.x);
  if (blockDim.x <= kWarpSize) return;
  __shared__ float shared[kCount][kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  for (int i = 0; i < kCount; ++i) {
    if (lane == 0) shared[i][threadIdx.x / kWarpSize] = values[i];
  }
  __syncthreads();
  for (int i = 0; i < kCount; ++i)
    values[i] = GroupSum(lane < blockDim.x / kWarpSize ? shared[i][lane] : 0);
  __syncthreads();
}

}  // namespace seqfuse::gpu
