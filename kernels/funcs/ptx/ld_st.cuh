// Addresses of shared memory, and loads and stores that CUDA C++ has no name for.
#pragma once

#include <cstdint>

namespace seqfuse::gpu {

__device__ __forceinline__ char* DynamicShared() {
  extern __shared__ __align__(1024) uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// For a pointer of which the compiler cannot tell that it is to global memory.
__device__ __forceinline__ void StoreGlobal(void* to, const uint4& words) {
  __stwb(static_cast<uint4*>(to), words);
}

// Zeros unless `wanted`, with no branch. It passes L1 by, which large tiles leave too small.
__device__ __forceinline__ uint4 LoadGlobal(const void* from, bool wanted) {
  uint4 words{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(int{wanted}));
  return words;
}

__device__ __forceinline__ void PrefetchToL2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// The same for many lines, in one instruction on Hopper. Elsewhere it does nothing.
__device__ __forceinline__ void BulkPrefetchToL2(const void* start, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  const uint32_t lead = -reinterpret_cast<uintptr_t>(start) % 16;
  if (bytes < lead + 16) return;
  asm volatile(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(start) + lead),
      "r"((bytes - lead) / 16 * 16));
#endif
}

// Four 8 x 8 matrices of 16-bit values, of whose 32 rows each lane points to one. Lane 4 g + q gets
// from each the columns 2 q and 2 q + 1 of row g, or if transposed those rows of column g.
template <bool kTransposed>
__device__ __forceinline__ uint4 Ldmatrix(const void* row) {
  uint4 words;
#define SEQFUSE_LOAD(form)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)               \
               : "r"(SharedAddress(row))                                                  \
               : "memory")
  if constexpr (kTransposed) {
    SEQFUSE_LOAD(".trans");
  } else {
    SEQFUSE_LOAD("");
  }
#undef SEQFUSE_LOAD
  return words;
}

// Transposes an 8 x 8 matrix that lies as Ldmatrix leaves it.
__device__ __forceinline__ uint32_t Movmatrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// The inverse of Ldmatrix.
template <bool kTransposed>
__device__ __forceinline__ void Stmatrix(void* row, const uint4& words) {
#if __CUDA_ARCH__ >= 900
#define SEQFUSE_STORE(form)                                                     \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form                             \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(SharedAddress(row)), \
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)           \
               : "memory")
  if constexpr (kTransposed) {
    SEQFUSE_STORE(".trans");
  } else {
    SEQFUSE_STORE("");
  }
#undef SEQFUSE_STORE
#else
  const int lane = threadIdx.x % 32;
  uint32_t each[] = {words.x, words.y, words.z, words.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (kTransposed) each[i] = Movmatrix(each[i]);
    const uint32_t to = __shfl_sync(~0u, SharedAddress(row), 8 * i + lane / 4) + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(each[i]) : "memory");
  }
#endif
}

}  // namespace seqfuse::gpu
