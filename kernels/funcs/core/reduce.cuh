// Sums whose order is fixed, so that results repeat bit for bit.
#pragma once

#include <algorithm>

#include "kernels/funcs/core/any_pointer.h"
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/launch.cuh"

namespace seqfuse::gpu {

inline constexpr int kWarpSize = 32;

// The sum over each aligned group of `lanes` threads, a power of two. The whole warp must call it.
template <typename T>
__device__ __forceinline__ T GroupSum(T value, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lanes) value += __shfl_xor_sync(0xffffffff, value, distance);
  }
  return value;
}

// Sums each value over a group of kLanes. Lane i gets the sum of value number i % kCount.
template <int kLanes, int kCount>
__device__ __forceinline__ float SumEach(float (&values)[kCount]) {
#pragma unroll
  for (int distance = kCount / 2; distance > 0; distance /= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (i >= distance) continue;
      const float low = values[i], high = values[i + distance];
      values[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, distance);
    }
  }
#pragma unroll
  for (int distance = kCount; distance < kLanes; distance *= 2)
    values[0] += __shfl_xor_sync(~0u, values[0], distance);
  return values[0];
}

template <int kCount>
struct SumTargets {
  FloatPointer vectors[kCount];  // null ones are skipped
};

inline constexpr int kSumThreads = 1024;

// The block's x axis covers columns, and its y axis shares their rows.
template <typename T, int kCount>
__global__ void __launch_bounds__(kSumThreads)
    SumPartialsKernel(const T* partials, int64_t rows, int64_t width,
                      const __grid_constant__ SumTargets<kCount> targets) {
  __shared__ T sums[kSumThreads];
  GridDependencySync();
  const FloatPointer& target = targets.vectors[blockIdx.y];
  if (!target) return;
  const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  T sum = 0;
  if (column < width) {
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < rows; row += blockDim.y) {
      sum += partials[(row * kCount + blockIdx.y) * width + column];
    }
  }
  sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
#pragma unroll 16
  for (int share = 1; share < blockDim.y; ++share) sum += sums[share * blockDim.x + threadIdx.x];
  target.Store(column, sum);
}

// Sums `partials` [rows, kCount, width] over its rows into kCount dense vectors.
template <typename T, int kCount>
void SumPartials(const Context& context, const T* partials, int64_t rows, int64_t width,
                 const SumTargets<kCount>& targets) {
  // A thread takes about eight rows. With many, a block keeps to one 32-byte sector of each.
  const int columns = rows > 256 ? 8 : kWarpSize;
  const int shares = std::clamp<int64_t>(CeilDiv(rows, 8), 1, kSumThreads / columns);
  const LaunchShape shape{dim3(CeilDiv(width, columns), kCount), dim3(columns, shares)};
  LaunchDependent(context, SumPartialsKernel<T, kCount>, shape, partials, rows, width, targets);
}

}  // namespace seqfuse::gpu
