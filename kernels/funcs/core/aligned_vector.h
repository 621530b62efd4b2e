// A few elements that move in one memory access.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/funcs/core/half.h"

namespace seqfuse {

inline constexpr int kWidestAccess = 16;  // bytes

template <typename T>
inline constexpr int kVectorWidth = kWidestAccess / sizeof(T);

// Two 16-bit values in a word, the first in the low half.
template <typename T>
SEQFUSE_HOST_DEVICE uint32_t PackPair(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t word;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#else
  return T(low).bits | uint32_t{T(high).bits} << 16;
#endif
}

template <typename T>
SEQFUSE_HOST_DEVICE void UnpackPair(uint32_t word, float& low, float& high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    low = BitCast<float>(word << 16);
    high = BitCast<float>(word & 0xffff0000);
  } else {
    low = BitCast<T>(static_cast<uint16_t>(word));
    high = BitCast<T>(static_cast<uint16_t>(word >> 16));
  }
}

// T is float or a 16-bit type. Holding words keeps the latter packed in registers until their use.
template <typename T, int kSize>
struct __attribute__((may_alias, aligned(sizeof(T) * kSize))) AlignedVector {
  static constexpr int kWords = sizeof(T) * kSize / 4;
  static_assert(sizeof(T) <= 4 && sizeof(T) * kSize == 4 * kWords && 4 * kWords <= kWidestAccess);

  uint32_t words[kWords];

  static bool IsAligned(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % sizeof(AlignedVector) == 0;
  }

  SEQFUSE_HOST_DEVICE static AlignedVector Zero() { return {}; }

  SEQFUSE_HOST_DEVICE static AlignedVector Load(const T* from) {
    return *reinterpret_cast<const AlignedVector*>(from);
  }

#ifdef __CUDACC__
  // For global memory that the kernel does not write. It has L2 fetch the whole line at once.
  __device__ __forceinline__ static AlignedVector LoadInput(const T* from) {
    if constexpr (kWords == 4) {
      AlignedVector loaded;
      uint32_t* to = loaded.words;
      asm volatile("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(from));
      return loaded;
    } else {
      return Load(from);
    }
  }
#endif

  SEQFUSE_HOST_DEVICE void Store(T* to) const { *reinterpret_cast<AlignedVector*>(to) = *this; }

  SEQFUSE_HOST_DEVICE void Widen(float* to) const {
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2) {
        UnpackPair<T>(words[i], to[2 * i], to[2 * i + 1]);
      } else {
        to[i] = BitCast<float>(words[i]);
      }
    }
  }

  SEQFUSE_HOST_DEVICE static AlignedVector Round(const float* from) {
    AlignedVector rounded;
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 2) {
        rounded.words[i] = PackPair<T>(from[2 * i], from[2 * i + 1]);
      } else {
        rounded.words[i] = BitCast<uint32_t>(from[i]);
      }
    }
    return rounded;
  }
};

}  // namespace seqfuse
