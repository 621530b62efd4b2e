// Loads and stores a thread's units, with no branch.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/ptx/predicated.cuh"

namespace seqfuse::gpu::persistent {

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
