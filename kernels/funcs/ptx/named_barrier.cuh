// Barriers for a part of a block.
#pragma once

namespace seqfuse::gpu {

inline constexpr int kWarpgroupSize = 128;

// Waits for the thread's own warpgroup. Barrier 0 is the whole block's.
__device__ __forceinline__ void SyncWarpgroup() {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / kWarpgroupSize), "n"(kWarpgroupSize)
               : "memory");
}

}  // namespace seqfuse::gpu
