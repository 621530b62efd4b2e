// Vector loads of parameters whose dtype is known only at run time.
#pragma once

#include <numeric>

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/any_pointer.h"

namespace seqfuse::gpu {

inline bool CanLoadFloats(const FloatPointer& values) {
  return values.dtype != DType::kFloat64 &&
         reinterpret_cast<uintptr_t>(values.data) % kWidestAccess == 0;
}

template <typename T, int kCount>
inline constexpr int kWidestPart = std::gcd(kCount, int{kWidestAccess / sizeof(T)});

// kCount values from `first` on, which is a multiple of kCount.
template <int kCount>
__device__ __forceinline__ void LoadFloats(const FloatPointer& values, int64_t first, float* to) {
  const auto load = [&](auto type) {
    using T = decltype(type);
    constexpr int kWidth = kWidestPart<T, kCount>;
    const T* from = static_cast<const T*>(values.data) + first;
#pragma unroll
    for (int i = 0; i < kCount; i += kWidth) AlignedVector<T, kWidth>::Load(from + i).Widen(to + i);
  };
  if (values.dtype == DType::kFloat32) return load(float{});
  values.dtype == DType::kBFloat16 ? load(BFloat16{}) : load(Float16{});
}

}  // namespace seqfuse::gpu
