// A barrier in shared memory that some threads signal and others wait for, again and again.
// The waiters do not wait for each other, so their warps need not move in step.
#pragma once

#include <cstdint>

namespace seqfuse::gpu {

class Barrier {
 public:
  __device__ explicit Barrier(void* eight_bytes)
      : address_(__cvta_generic_to_shared(eight_bytes)) {}

  // One thread calls this, and the block then synchronises.
  __device__ void Initialise(int signallers) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_), "r"(signallers) : "memory");
  }

  __device__ void Signal() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address_)
                 : "memory");
  }

  // Waits until all have signalled once more. They must not get two signals ahead.
  __device__ void Await() {
#if __CUDA_ARCH__ >= 900
#define SEQFUSE_WAIT "mbarrier.try_wait"
#else
#define SEQFUSE_WAIT "mbarrier.test_wait"
#endif
    asm volatile("{ .reg .pred done; again: " SEQFUSE_WAIT
                 ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(address_),
                 "r"(parity_)
                 : "memory");
#undef SEQFUSE_WAIT
    parity_ ^= 1;
  }

 private:
  uint32_t address_, parity_ = 0;
};

}  // namespace seqfuse::gpu
