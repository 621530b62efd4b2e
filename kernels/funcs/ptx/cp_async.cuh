// A thread's asynchronous copies from global to shared memory.
#pragma once

#include "kernels/funcs/ptx/ld_st.cuh"

namespace seqfuse::gpu {

// Starts to copy 16, 8 or 4 bytes to shared memory. It reads only the first `bytes`, and writes
// zeros for the rest.
template <int kBytes = 16>
__device__ __forceinline__ void CpAsyncPrefix(void* to, const void* from, int bytes) {
#define SEQFUSE_COPY(cache)                                                            \
  asm volatile("cp.async." cache                                                       \
               ".shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(SharedAddress(to)), \
               "l"(from), "n"(kBytes), "r"(bytes)                                      \
               : "memory")
  if constexpr (kBytes == 16) {
    SEQFUSE_COPY("cg");
  } else {
    SEQFUSE_COPY("ca");
  }
#undef SEQFUSE_COPY
}

// The same for all of the bytes, or unless `wanted` for none.
template <int kBytes = 16>
__device__ __forceinline__ void CpAsync(void* to, const void* from, bool wanted) {
  CpAsyncPrefix<kBytes>(to, from, wanted ? kBytes : 0);
}

// Waits for all the thread's copies.
__device__ __forceinline__ void CpAsyncWaitAll() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Makes a group of the thread's copies since the last call.
__device__ __forceinline__ void CpAsyncCommitGroup() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all its groups but the last kLeft.
template <int kLeft>
__device__ __forceinline__ void CpAsyncWaitGroup() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
}

}  // namespace seqfuse::gpu
