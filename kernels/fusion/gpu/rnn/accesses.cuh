// Accesses for the cell warps, in forms that the compiler neither moves nor branches around.
#pragma once

#include <type_traits>

#include "kernels/funcs/half.h"

namespace seqfuse::gpu::persistent {

// Has a value ready in a register at this point: the compiler would put its computation off.
__device__ __forceinline__ void Pin(float& value) { asm volatile("" : "+f"(value)); }
__device__ __forceinline__ void Pin(int& value) { asm volatile("" : "+r"(value)); }
template <typename T>
__device__ __forceinline__ void Pin(T*& value) {
  asm volatile("" : "+l"(value));
}

// Global accesses under a predicate, with no branch.
__device__ __forceinline__ void PrefetchIf(bool wanted, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(int{wanted}));
}

template <typename T>
__device__ __forceinline__ void StoreIf(bool wanted, T* to, float value) {
  if constexpr (sizeof(T) == 2) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(to),
                 "h"(T(value).bits), "r"(int{wanted}));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(to),
                 "f"(value), "r"(int{wanted}));
  }
}

// A loaded value, or 0. It is not converted until its use, so nothing waits for the load before.
template <typename T>
struct Pending {
  uint32_t bits;

  __device__ void LoadIf(bool wanted, const T* from) {
    bits = 0;
    if constexpr (sizeof(T) == 2) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                   : "+r"(bits)
                   : "l"(from), "r"(int{wanted}));
    } else {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                   : "+r"(bits)
                   : "l"(from), "r"(int{wanted}));
    }
  }

  __device__ float Widen() const {
    return sizeof(T) == 2
               ? float(BitCast<std::conditional_t<sizeof(T) == 2, T, Float16>>(uint16_t(bits)))
               : __uint_as_float(bits);
  }
};

}  // namespace seqfuse::gpu::persistent
