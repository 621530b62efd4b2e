// The bulk kernel's memory, and the mbarriers and counters that guard it.
//
// A stage of a chunk's vector is a few panels of 32 rows by 64 values, laid out as wgmma.cuh
// wants them. Forward, the vector is h. Backward, it is each block's gradients in turn, in one part
// for each block of a team. In TF32 mode those are followed by a scale for each block and row.
//
//   global   vectors     [2][groups][chunks][stages of the vector]
//            counters    [groups][chunks]: each block adds 1 when it has published a round
//            mailboxes   [groups][chunks][blocks][kTeam senders][32 rows][units]
//   shared   slots       stages of the vector, in a ring
//            weights     the stages that are not in registers
//            sums        [32 rows][SumPitch], forward only
//            states, rows and mbarriers
//
// Round n of a vector lies in half n % 2. Round n + 2 may overwrite it: it depends on round n + 1
// of every block, and so on all that read round n. A mailbox is its own flag, as in polling.cuh.
#pragma once

#include "kernels/fusion/gpu/rnn/bulk/plan.h"
#include "kernels/fusion/gpu/rnn/common/polling.cuh"

namespace seqfuse::gpu::persistent::bulk {

// A place in the ring of slots.
struct PipelineState {
  int slot = 0, phase = 0;

  __device__ void Advance(const Plan& plan) { Increment(phase, slot, plan.slots); }
};

template <int kUnits>
struct Memory {
  static constexpr Shape kShape{kUnits};
  static constexpr int kStageBytes = kShape.StageBytes(), kScalesAt = kShape.Panels() * kPanelBytes;

  static_assert(kStageBytes % 1024 == 0, "the 128-byte swizzle needs aligned panels");

  const Plan& plan;
  const Buffers& buffers;

  template <typename Value>
  __device__ static Value* Shared(int offset) {
    return reinterpret_cast<Value*>(DynamicShared() + offset);
  }

  __device__ char* Vector(int round, int chunk) const {
    const unsigned index = (round & 1) * plan.groups * plan.chunks + IndexOf(chunk);
    return buffers.vectors + uint64_t{index} * unsigned(plan.VectorStages() * kStageBytes);
  }

  __device__ uint32_t* Counter(int chunk) const {
    return buffers.counters + IndexOf(chunk) * kCounterWords;
  }

  __device__ uint32_t* Mailbox(int chunk, int block, int sender) const {
    return buffers.mailboxes +
           ((IndexOf(chunk) * plan.blocks + block) * kTeam + sender) * (kRows * kUnits);
  }

  // A slot has its stage; the MMA warps have read it.
  __device__ Mbarrier FullBarrier(int slot) const { return Barrier(slot); }
  __device__ Mbarrier EmptyBarrier(int slot) const { return Barrier(kMostSlots + slot); }

  // The same for the sums, which the cell warps read.
  __device__ Mbarrier SumsFullBarrier() const { return Barrier(2 * kMostSlots); }
  __device__ Mbarrier SumsEmptyBarrier() const { return Barrier(2 * kMostSlots + 1); }

  // The cell warps have stored their part of a chunk's vector.
  __device__ Mbarrier StoredBarrier(int chunk) const { return Barrier(2 * kMostSlots + 2 + chunk); }

  // Thread 0 calls it, and the block then synchronises.
  __device__ void Init() const {
    for (int slot = 0; slot < plan.slots; ++slot) {
      FullBarrier(slot).Init(1);
      EmptyBarrier(slot).Init(kWarpgroupThreads);
    }
    SumsFullBarrier().Init(kWarpgroupThreads);
    SumsEmptyBarrier().Init(kCellThreads);
    for (int chunk = 0; chunk < plan.chunks; ++chunk) StoredBarrier(chunk).Init(kCellThreads);
  }

 private:
  __device__ unsigned IndexOf(int chunk) const { return blockIdx.y * plan.chunks + chunk; }
  __device__ Mbarrier Barrier(int index) const {
    return {SharedAddress(Shared<uint64_t>(plan.mbarriers_at) + index)};
  }
};

}  // namespace seqfuse::gpu::persistent::bulk
