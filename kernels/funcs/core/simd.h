// Runs CPU code with the widest vector instructions that the processor has.
#pragma once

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

}  // namespace seqfuse::cpu
