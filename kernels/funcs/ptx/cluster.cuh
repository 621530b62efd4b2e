// Hopper's thread block clusters, whose blocks all run at once and write each other's shared
// memory. Addresses are those of shared memory.
#pragma once

#include <cstdint>

namespace seqfuse::gpu {

// The same place in another block of the cluster. Adding to it stays within that block.
__device__ __forceinline__ uint32_t MapSharedRank(uint32_t address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// All threads of the cluster call this, between initialising the mbarriers and their first use.
__device__ __forceinline__ void ClusterSync() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
          : "memory");
}

// Starts a store to a block, whose mbarrier counts the bytes. The cluster must have two or more.
__device__ __forceinline__ void StAsync(uint32_t to, uint32_t mbarrier, const uint4& words) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(to),
      "r"(mbarrier), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

__device__ __forceinline__ void StAsync(uint32_t to, uint32_t mbarrier, uint32_t word) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(to),
      "r"(mbarrier), "r"(word)
      : "memory");
}

// Calls `action(i)` for each i below `count`, at most 4. A store to a block cannot have a
// predicate, and this takes one branch instead of four.
template <typename Action>
__device__ __forceinline__ void ForFirst(int count, const Action& action) {
  if (count >= 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) action(i);
  } else if (count >= 2) {
    action(0);
    action(1);
    if (count == 3) action(2);
  } else if (count == 1) {
    action(0);
  }
}

}  // namespace seqfuse::gpu
