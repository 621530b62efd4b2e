// Global accesses in forms that the compiler neither moves nor branches around.
#pragma once

#include <cstdint>

namespace seqfuse::gpu {

// Has a value ready in a register at this point: the compiler would put its computation off.
__device__ __forceinline__ void FenceOperand(float& value) { asm volatile("" : "+f"(value)); }
__device__ __forceinline__ void FenceOperand(int& value) { asm volatile("" : "+r"(value)); }
template <typename T>
__device__ __forceinline__ void FenceOperand(T*& value) {
  asm volatile("" : "+l"(value));
}

// Global accesses under a predicate, with no branch.
__device__ __forceinline__ void PrefetchIf(bool wanted, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(int{wanted}));
}

// With kRelaxed, each word is a relaxed atomic access at the GPU's scope, as polling needs.
#define SEQFUSE_ACCESS(before, after, ...)                                                   \
  {                                                                                          \
    if constexpr (kRelaxed)                                                                  \
      asm volatile("{ .reg .pred p;" before ".relaxed.gpu.global." after "; }" __VA_ARGS__); \
    if constexpr (!kRelaxed)                                                                 \
      asm volatile("{ .reg .pred p;" before ".global." after "; }" __VA_ARGS__);             \
  }

template <int kBytes, bool kRelaxed = false>
__device__ __forceinline__ void StoreIf(bool wanted, void* to, const uint32_t* words) {
#define SEQFUSE_STORE(form, ...) \
  SEQFUSE_ACCESS("setp.ne.b32 p, %1, 0; @p st", form, ::"l"(to), "r"(int{wanted}), __VA_ARGS__)
  if constexpr (kBytes == 2) SEQFUSE_STORE("b16 [%0], %2", "h"(uint16_t(words[0])));
  if constexpr (kBytes == 4) SEQFUSE_STORE("b32 [%0], %2", "r"(words[0]));
  if constexpr (kBytes == 8) SEQFUSE_STORE("v2.b32 [%0], {%2, %3}", "r"(words[0]), "r"(words[1]));
  if constexpr (kBytes == 16) {
    SEQFUSE_STORE("v4.b32 [%0], {%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]),
                  "r"(words[3]));
  }
#undef SEQFUSE_STORE
}

template <int kBytes, bool kRelaxed = false>
__device__ __forceinline__ void LoadIf(bool wanted, const void* from, uint32_t* words) {
#define SEQFUSE_LOAD(predicate, form, ...)                                                  \
  SEQFUSE_ACCESS("setp.ne.b32 p, " predicate ", 0; @p ld", form, : __VA_ARGS__ : "l"(from), \
                 "r"(int{wanted}))
  if constexpr (kBytes == 2) SEQFUSE_LOAD("%2", "u16 %0, [%1]", "+r"(words[0]));
  if constexpr (kBytes == 4) SEQFUSE_LOAD("%2", "b32 %0, [%1]", "+r"(words[0]));
  if constexpr (kBytes == 8)
    SEQFUSE_LOAD("%3", "v2.b32 {%0, %1}, [%2]", "+r"(words[0]), "+r"(words[1]));
  if constexpr (kBytes == 16) {
    SEQFUSE_LOAD("%5", "v4.b32 {%0, %1, %2, %3}, [%4]", "+r"(words[0]), "+r"(words[1]),
                 "+r"(words[2]), "+r"(words[3]));
  }
#undef SEQFUSE_LOAD
}
#undef SEQFUSE_ACCESS

}  // namespace seqfuse::gpu
