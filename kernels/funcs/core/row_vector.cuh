// A few neighbours in a row, for a kernel whose arithmetic is the same with any size and strides.
#pragma once

#include <cstdint>

namespace seqfuse::gpu {

// The row's elements from `end` on are 0, and are not stored. With kVectors the row consists of
// aligned vectors, each of which is one access.
template <typename T, int kCount>
struct alignas(kCount * sizeof(T)) RowVector {
  T values[kCount];

  template <bool kVectors>
  __device__ __forceinline__ static RowVector Load(const T* row, int64_t stride, int first,
                                                   int end) {
    if (kVectors)
      return first < end ? *reinterpret_cast<const RowVector*>(row + first) : RowVector{};
    RowVector vector{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first + i < end) vector.values[i] = row[(first + i) * stride];
    }
    return vector;
  }

  template <bool kVectors>
  __device__ __forceinline__ void Store(T* row, int first, int end) const {
    if (kVectors && first < end) *reinterpret_cast<RowVector*>(row + first) = *this;
#pragma unroll
    for (int i = 0; i < kCount && !kVectors; ++i) {
      if (first + i < end) row[first + i] = values[i];
    }
  }
};

}  // namespace seqfuse::gpu
