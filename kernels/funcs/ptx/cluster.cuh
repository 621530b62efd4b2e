// Hopper's asynchronous writes to shared memory: from global memory, and from the other blocks of a
// cluster, which all run at once.
//
// Addresses are those of shared memory. Compile this only for sm_90.
#pragma once

#include <cstdint>

#include "kernels/funcs/ptx/instructions.cuh"

namespace seqfuse::gpu {

// The same place in another block of the cluster. Adding to it stays within that block.
__device__ __forceinline__ uint32_t InBlock(uint32_t address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// A barrier that completes again and again: each time that it has its signals, and the bytes that
// those announced. It takes 8 bytes.
struct Doorbell {
  uint32_t address;

  __device__ void Initialise(int signals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(signals) : "memory");
  }

  __device__ void Signal() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ void Announce(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Whether completion number `count`, from 0 on, has happened. It waits a little for that.
  __device__ bool HasRung(int count) const {
    int done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address), "r"(count & 1)
        : "memory");
    return done;
  }

  __device__ void Await(int count) const {
    for (int retries = 0; !HasRung(count);) CountRetry(retries);
  }
};

// All threads of the cluster call this, between initialising the doorbells and their first use.
__device__ __forceinline__ void MeetCluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
          : "memory");
}

// Starts a store to a block, whose doorbell counts the bytes. The cluster must have two or more.
__device__ __forceinline__ void Send(uint32_t to, uint32_t doorbell, const uint4& words) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(to),
      "r"(doorbell), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

__device__ __forceinline__ void Send(uint32_t to, uint32_t doorbell, uint32_t word) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(to),
      "r"(doorbell), "r"(word)
      : "memory");
}

// Starts to copy a multiple of 16 bytes from global memory to this block.
__device__ __forceinline__ void Fetch(uint32_t to, const void* from, int bytes, Doorbell doorbell) {
  doorbell.Announce(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(doorbell.address)
      : "memory");
}

// Calls `action(i)` for each i below `count`, at most 4. A store to a block cannot have a
// predicate, and this takes one branch instead of four.
template <typename Action>
__device__ __forceinline__ void ForFirst(int count, const Action& action) {
  if (count >= 4) {
    action(0), action(1), action(2), action(3);
  } else if (count >= 2) {
    action(0), action(1);
    if (count == 3) action(2);
  } else if (count == 1) {
    action(0);
  }
}

// Four neighbouring warps together give up registers, or take those that others gave up.
template <int kCount, bool kGrows>
__device__ __forceinline__ void SetRegisters() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kGrows) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  }
#endif
}

}  // namespace seqfuse::gpu
