// The slim kernel's memory. Blocks exchange through L2 with tags, as polling.cuh explains.
//
// A tile is 8 rows of 32 16-bit values, and each lane of an MMA warp loads 16 bytes of it.
// Forward it is two blocks' h. Backward it is half a block's units, with a word for each unit's
// four gradients, and each block of a team takes a quarter of the tiles. In TF32 mode a tile's row
// has a scale, whose exponent lies in a second low bit of each of its eight words.
//
//   global   vectors     [2][groups][strips][tiles][32 lanes] of 16 bytes
//            mailboxes   [groups][blocks] like `SharedStorage::mail`, unless the teams are clusters
//   shared   `SharedStorage`, the weights that are not in registers, the states and the rows
#pragma once

#include "kernels/funcs/ptx/cluster.cuh"
#include "kernels/fusion/gpu/rnn/common/polling.cuh"
#include "kernels/fusion/gpu/rnn/slim/plan.h"

namespace seqfuse::gpu::persistent::slim {

inline constexpr int kTileBytes = 32 * sizeof(uint4);

struct Memory {
  const Plan& plan;
  const Buffers& buffers;

  __device__ static SharedStorage& Shared() {
    return *reinterpret_cast<SharedStorage*>(DynamicShared());
  }
  __device__ static uint4* Weights() { return reinterpret_cast<uint4*>(&Shared() + 1); }

  // From `buffers.vectors` to the group's first strip, and from there to any.
  __device__ unsigned GroupOffset() const { return blockIdx.y * buffers.group_bytes; }
  __device__ unsigned StripOffset(int round, int strip) const {
    return (round & 1) * buffers.slot_bytes + strip * buffers.strip_bytes;
  }

  // The MMA warps hand a warpgroup its sums.
  __device__ static void ArriveFull(int warpgroup) {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + warpgroup), "n"(kBarrierThreads) : "memory");
  }
  __device__ static void WaitFull(int warpgroup) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(kBarrierThreads) : "memory");
  }

  // The warpgroup has read them.
  __device__ static Mbarrier EmptyBarrier(int warpgroup) {
    return {SharedAddress(&Shared().empty[warpgroup])};
  }

  // In a cluster, the team has filled a cell warp's part of a slot of the mail.
  __device__ static Mbarrier MailboxBarrier(int slot, int warp) {
    return {SharedAddress(&Shared().mailbox_barriers[slot][warp])};
  }

  // All threads call it.
  __device__ void Init() const {
    if (threadIdx.x < kCellWarpgroups) EmptyBarrier(threadIdx.x).Init(kWarpgroupThreads);
    if (threadIdx.x < 2 * kCellThreads / 32)
      MailboxBarrier(threadIdx.x % 2, threadIdx.x / 2).Init(1);
    __syncthreads();
    if (plan.clustered) ClusterSync();
  }

 private:
  static constexpr int kBarrierThreads = kMmaThreads + kWarpgroupThreads;
};

}  // namespace seqfuse::gpu::persistent::slim
