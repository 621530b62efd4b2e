// The shared memory of a block in a cluster, and the mbarriers that guard it.
//
// A block has 32 units. A piece is 8 rows of 32 16-bit values, as the tensor cores want
// them: forward one block's h, and backward the gradients of one gate. In TF32 mode it is float16,
// and each row of gradients has a scale of its own.
//
// What round n writes lies in slot n % 2 of its chunk. Round n + 2 may overwrite it: it depends on
// round n + 1 of every block, and so on all that read round n. That chain runs through other
// blocks, where compute-sanitizer cannot follow it, so within a block an mbarrier says the same.
#pragma once

#include "kernels/funcs/ptx/cluster.cuh"
#include "kernels/fusion/gpu/rnn/cluster/plan.h"
#include "kernels/fusion/gpu/rnn/common/polling.cuh"

namespace seqfuse::gpu::persistent::cluster {

template <bool kBackward>
struct Memory {
  __device__ static Chunk<kBackward>& At(int chunk) {
    return reinterpret_cast<Chunk<kBackward>*>(DynamicShared())[chunk];
  }

  __device__ static typename Chunk<kBackward>::Slot& At(int round, int chunk) {
    return At(chunk).slots[round & 1];
  }

  // The other blocks' stores complete the first, and the block's own warps the second.
  __device__ static Mbarrier RemoteFullBarrier(int round, int chunk) {
    return {SharedAddress(&At(round, chunk).remote)};
  }
  __device__ static Mbarrier LocalFullBarrier(int round, int chunk) {
    return {SharedAddress(&At(round, chunk).local)};
  }

  // The warps that wait at `LocalFullBarrier` arrive here when they have read the slot.
  __device__ static Mbarrier EmptyBarrier(int round, int chunk) {
    return {SharedAddress(&At(round, chunk).empty)};
  }

  __device__ static void Wait(Mbarrier mbarrier, int round) { mbarrier.Wait(round >> 1); }

  // What the other blocks send in a round, for a chunk that starts this many rows before the end.
  __device__ static int BytesFor(const Plan& plan, int rows_left) {
    const int rows = min(rows_left, kRows);
    return plan.blocks * (kBackward ? (rows + rows % 2) * kUnits * 4 : rows * kUnits * 2);
  }

  // The whole cluster calls it.
  __device__ static void Init(const Plan& plan, int rows) {
    uint4* all = reinterpret_cast<uint4*>(DynamicShared());
    for (int i = threadIdx.x; i < plan.chunks * int(sizeof(Chunk<kBackward>) / 16); i += kThreads)
      all[i] = {};
    __syncthreads();
    const int chunk = threadIdx.x / 2, round = threadIdx.x % 2, rows_left = rows - chunk * kRows;
    if (rows_left > 0) {
      const int cell_threads = (min(rows_left, kRows) + 1) / 2 * 32;
      LocalFullBarrier(round, chunk).Init(kBackward ? cell_threads : kMmaThreads);
      EmptyBarrier(round, chunk).Init(kBackward ? min(2 * plan.blocks, kWarps) * 32 : cell_threads);
      RemoteFullBarrier(round, chunk).Init(1);
    }
    __syncthreads();
    if (rows_left > 0) RemoteFullBarrier(round, chunk).ArriveExpectTx(BytesFor(plan, rows_left));
    ClusterSync();
  }
};

}  // namespace seqfuse::gpu::persistent::cluster
