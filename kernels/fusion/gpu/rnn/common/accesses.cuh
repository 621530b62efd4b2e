// Global accesses in forms that the compiler neither moves nor branches around.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"

namespace seqfuse::gpu::persistent {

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

// A thread's kCount neighbouring units, of which the first `present` exist. With kWhole that is all
// or none, and one aligned access moves them.
template <int kCount, bool kWhole>
struct Units {
  static_assert(!kWhole || kCount == 2 || kCount == 4, "an access has whole words");
  static constexpr int kAtOnce = kWhole ? kCount : 1;

  // Loaded values, or zeros. They are not converted until their use, so nothing waits for the load.
  template <typename T>
  struct Pending {
    static constexpr int kInWord = kWhole ? 4 / sizeof(T) : 1;
    uint32_t words[kCount / kInWord];

    __device__ float operator[](int i) const {
      if constexpr (sizeof(T) == 4) {
        return __uint_as_float(words[i]);
      } else {
        float pair[2];
        UnpackPair<T>(words[i / kInWord], pair[0], pair[1]);
        return pair[i % kInWord];
      }
    }
  };

  int present;

  __device__ bool Has(int i) const { return (kWhole ? 0 : i) < present; }

  template <typename T>
  __device__ Pending<T> Load(bool wanted, const T* from) const {
    Pending<T> loaded{};
#pragma unroll
    for (int i = 0; i < kCount; i += kAtOnce)
      LoadIf<kAtOnce * sizeof(T)>(wanted & Has(i), from + i, loaded.words + i);
    return loaded;
  }

  // Stores `value(i)` for each unit.
  template <typename T, typename Value>
  __device__ void Store(bool wanted, T* to, const Value& value) const {
#pragma unroll
    for (int i = 0; i < kCount; i += kAtOnce) {
      uint32_t words[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; j += 4 / sizeof(T)) {
        if constexpr (sizeof(T) == 4) {
          words[j] = __float_as_uint(value(i + j));
        } else {
          words[j / 2] = PackPair<T>(value(i + j), kWhole ? value(j + 1) : 0);
        }
      }
      StoreIf<kAtOnce * sizeof(T)>(wanted & Has(i), to + i, words);
    }
  }
};

}  // namespace seqfuse::gpu::persistent
