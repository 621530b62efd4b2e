// A barrier in shared memory at which some threads arrive and others wait, phase after phase.
// The waiters do not wait for each other, so their warps need not move in step.
#pragma once

#include "kernels/funcs/ptx/ld_st.cuh"

namespace seqfuse::gpu {

// Ends a wait of some seconds. Blocks that wait for each other all run at once, so only a fault
// elsewhere can make it that long.
__device__ __forceinline__ void CountRetry(int& retries) {
  if (++retries > (1 << 24)) __trap();
}

// A phase completes when it has all its arrivals, and the bytes that those expect.
struct Mbarrier {
  uint32_t address;  // of 8 bytes of shared memory

  // One thread calls this, and the block or the cluster then synchronises.
  __device__ void Init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void Arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Arrives once the thread's cp.async copies so far have landed.
  __device__ void ArriveAfterCpAsync() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  // Hopper only.
  __device__ void ArriveExpectTx(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Hopper only. It does not arrive.
  __device__ void ExpectTx(int bytes) const {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Whether a phase, counted from 0, is complete. The phase after it must not be.
  __device__ bool TryWait(int phase) const {
#if __CUDA_ARCH__ >= 900
#define SEQFUSE_WAIT "mbarrier.try_wait"
#else
#define SEQFUSE_WAIT "mbarrier.test_wait"
#endif
    int done;
    asm volatile("{ .reg .pred p; " SEQFUSE_WAIT
                 ".parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(address), "r"(phase & 1)
                 : "memory");
#undef SEQFUSE_WAIT
    return done;
  }

  __device__ void Wait(int phase) const {
    for (int retries = 0; !TryWait(phase);) CountRetry(retries);
  }
};

}  // namespace seqfuse::gpu
