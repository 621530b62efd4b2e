// The memory of a launch for a large batch, and the mbarriers and counters that guard it.
//
// A stage of a chunk's vector is a few panels of 32 rows by 64 values, laid out as warpgroup.cuh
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
// of every block, and so on all that read round n. A mailbox is its own flag, as in exchange.cuh.
#pragma once

#include "kernels/funcs/ptx/mbarrier.cuh"
#include "kernels/fusion/gpu/rnn/common/exchange.cuh"

namespace seqfuse::gpu::bulk {

// A place in the ring of slots.
struct Turn {
  int slot = 0, lap = 0;

  __device__ void Advance(const Plan& plan) {
    if (++slot == plan.slots) slot = 0, ++lap;
  }
};

template <int kUnits>
struct Memory {
  static constexpr Shape kShape{kUnits};
  static constexpr int kStageBytes = kShape.StageBytes(), kScalesAt = kShape.Panels() * kPanelBytes;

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

  // A slot has its stage; the product warps have read it.
  __device__ Mbarrier Filled(int slot) const { return Bell(slot); }
  __device__ Mbarrier Vacant(int slot) const { return Bell(kMostSlots + slot); }

  // The same for the sums, which the cell warps read.
  __device__ Mbarrier SumsFilled() const { return Bell(2 * kMostSlots); }
  __device__ Mbarrier SumsVacant() const { return Bell(2 * kMostSlots + 1); }

  // The cell warps have stored their part of a chunk's vector.
  __device__ Mbarrier Stored(int chunk) const { return Bell(2 * kMostSlots + 2 + chunk); }

  // Thread 0 calls it, and the block then synchronises.
  __device__ void Init() const {
    for (int slot = 0; slot < plan.slots; ++slot)
      Filled(slot).Init(1), Vacant(slot).Init(kGroupThreads);
    SumsFilled().Init(kGroupThreads), SumsVacant().Init(kCellThreads);
    for (int chunk = 0; chunk < plan.chunks; ++chunk) Stored(chunk).Init(kCellThreads);
  }

 private:
  __device__ unsigned IndexOf(int chunk) const { return blockIdx.y * plan.chunks + chunk; }
  __device__ Mbarrier Bell(int index) const {
    return {SharedAddress(Shared<uint64_t>(plan.mbarriers_at) + index)};
  }
};

}  // namespace seqfuse::gpu::bulk
