// Runs CPU code with the widest vector instructions that the processor has.
#pragma once

#include <cstdint>
#include <type_traits>

namespace seqfuse::cpu {

template <int kBytes>
using VectorBytes = std::integral_constant<int, kBytes>;

#if defined(__x86_64__)

template <typename Body>
__attribute__((flatten, target("avx512f,fma"))) void WithAvx512(const Body& body) {
  body(VectorBytes<64>{});
}

template <typename Body>
__attribute__((flatten, target("avx2,fma"))) void WithAvx2(const Body& body) {
  body(VectorBytes<32>{});
}

#endif

// Calls `body(VectorBytes)`, with all that it calls inlined. Unlike SEQFUSE_VECTORISED it fuses
// products and sums, so the last bits depend on the processor.
template <typename Body>
void WithWidestVectors(const Body& body) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return WithAvx512(body);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return WithAvx2(body);
#endif
  body(VectorBytes<16>{});
}

// For short rows, where an OpenMP reduction spends most of its time on adding up its lanes.
template <typename T>
T DotProduct(const T* x, const T* y, int64_t count) {
  typedef T Vector __attribute__((vector_size(16), aligned(sizeof(T)), may_alias));
  constexpr int kLanes = sizeof(Vector) / sizeof(T), kSums = 4;
  Vector sums[kSums] = {};
  int64_t i = 0;
  for (; i + kSums * kLanes <= count; i += kSums * kLanes) {
    for (int j = 0; j < kSums; ++j)
      sums[j] +=
          reinterpret_cast<const Vector*>(x + i)[j] * reinterpret_cast<const Vector*>(y + i)[j];
  }
  const Vector all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  T sum = all[0] + all[1];
  if constexpr (kLanes == 4) sum += all[2] + all[3];
  for (; i < count; ++i) sum += x[i] * y[i];
  return sum;
}

}  // namespace seqfuse::cpu
