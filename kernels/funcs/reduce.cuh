// Sums whose order is fixed, so that results repeat bit for bit.
#pragma once

#include "kernels/funcs/any_pointer.h"
#include "kernels/funcs/arithmetic.h"
#include "kernels/funcs/launch.cuh"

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

template <int kCount>
struct SumTargets {
  FloatPointer vectors[kCount];  // null ones are skipped
};

inline constexpr int kSumColumns = 8;  // one 32-byte sector of floats
inline constexpr int kSumRows = 128;

template <typename T, int kCount>
__global__ void __launch_bounds__(kSumColumns* kSumRows)
    SumPartialsKernel(const T* partials, int64_t rows, int64_t width,
                      const __grid_constant__ SumTargets<kCount> targets) {
  __shared__ T sums[kSumRows][kSumColumns];
  const FloatPointer& target = targets.vectors[blockIdx.y];
  if (!target) return;
  const int64_t column = int64_t{blockIdx.x} * kSumColumns + threadIdx.x;
  T sum = 0;
  if (column < width) {
#pragma unroll 4
    for (int64_t row = threadIdx.y; row < rows; row += kSumRows) {
      sum += partials[(row * kCount + blockIdx.y) * width + column];
    }
  }
  sums[threadIdx.y][threadIdx.x] = sum;
  for (int half = kSumRows / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.y < half) sums[threadIdx.y][threadIdx.x] += sums[threadIdx.y + half][threadIdx.x];
  }
  if (threadIdx.y == 0 && column < width) target.Store(column, sums[0][threadIdx.x]);
}

// Sums `partials` [rows, kCount, width] over its rows into kCount dense vectors.
template <typename T, int kCount>
void SumPartials(const Context& context, const T* partials, int64_t rows, int64_t width,
                 const SumTargets<kCount>& targets) {
  const LaunchShape shape{dim3(CeilDiv(width, kSumColumns), kCount), dim3(kSumColumns, kSumRows)};
  Launch(context, SumPartialsKernel<T, kCount>, shape, partials, rows, width, targets);
}

}  // namespace seqfuse::gpu
