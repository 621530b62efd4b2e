// Single instructions that CUDA C++ has no name for. Each also has a form for sm_80.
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

// Results below 2^-126 are 0.
__device__ __forceinline__ float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Its relative error is below 2^-11.
__device__ __forceinline__ float RoughTanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Ends a wait of some seconds. Blocks that wait for each other all run at once, so only a fault
// elsewhere can make it that long.
__device__ __forceinline__ void CountRetry(int& retries) {
  if (++retries > (1 << 24)) __trap();
}

// Starts to copy 16, 8 or 4 bytes to shared memory. Unless `wanted`, it reads nothing and writes
// zeros.
template <int kBytes = 16>
__device__ __forceinline__ void CopyAsync(void* to, const void* from, bool wanted) {
#define SEQFUSE_COPY(cache)                                                            \
  asm volatile("cp.async." cache                                                       \
               ".shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(SharedAddress(to)), \
               "l"(from), "n"(kBytes), "r"(wanted ? kBytes : 0)                        \
               : "memory")
  if constexpr (kBytes == 16) {
    SEQFUSE_COPY("cg");
  } else {
    SEQFUSE_COPY("ca");
  }
#undef SEQFUSE_COPY
}

// For a pointer of which the compiler cannot tell that it is to global memory.
__device__ __forceinline__ void StoreGlobal(void* to, const uint4& words) {
  __stwb(static_cast<uint4*>(to), words);
}

__device__ __forceinline__ void PrefetchToL2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Waits for all the thread's copies.
__device__ __forceinline__ void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes a group of the thread's copies since the last call.
__device__ __forceinline__ void CloseCopyGroup() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all its groups but the last kLeft.
template <int kLeft>
__device__ __forceinline__ void AwaitCopyGroups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
}

// Four 8 x 8 matrices of 16-bit values, of whose 32 rows each lane points to one. Lane 4 g + q gets
// from each the columns 2 q and 2 q + 1 of row g, or if transposed those rows of column g.
template <bool kTransposed>
__device__ __forceinline__ uint4 LoadMatrices(const void* row) {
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

// The inverse of LoadMatrices.
template <bool kTransposed>
__device__ __forceinline__ void StoreMatrices(void* row, const uint4& words) {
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
    if (kTransposed) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(each[i]));
    const uint32_t to = __shfl_sync(~0u, SharedAddress(row), 8 * i + lane / 4) + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(each[i]) : "memory");
  }
#endif
}

}  // namespace seqfuse::gpu
