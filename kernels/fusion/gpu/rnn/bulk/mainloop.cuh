// The bulk kernel's MMA warpgroup. The weights are wgmma's operand A, and a chunk is operand B.
//
// A block has 4 * units outputs, and thread number 4 p + q gets units / 8 neighbouring ones from
// number p * units / 8 on, for eight rows. With 32 units, a panel of the vector meets two panels of
// weights, each for half of those.
//
//   forward    output 32 i + 4 t + gate belongs to unit i of a row's cell thread t
//   backward   the outputs are partial sums of h's gradient for the team's units, in order
#pragma once

#include "kernels/funcs/ptx/wgmma.cuh"
#include "kernels/fusion/gpu/rnn/bulk/memory.cuh"

namespace seqfuse::gpu::persistent::bulk {

template <Precision kPrecision, int kUnits, bool kBackward>
class MmaWarpgroup {
 public:
  // The whole block calls it, and then synchronises.
  __device__ static void FillSharedMemory(const Memory<kUnits>& memory) {
    const uint4* from = WeightsOf(memory) + kRegisterStages * kStageVectors;
    uint4* to = memory.template Shared<uint4>(memory.plan.weights_at);
    for (int i = threadIdx.x; i < (memory.plan.stages - kRegisterStages) * kStageVectors;
         i += kThreads)
      to[i] = from[i];
    FenceProxyAsync();
  }

  __device__ explicit MmaWarpgroup(const Memory<kUnits>& memory) : memory_(memory) {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4;
    const uint32_t* words = &WeightsOf(memory)[row * 8].x + lane % 4;
#pragma unroll
    for (int at = 0; at < kRegisterStages * kWeightPanels * 4; ++at) {
      const auto word = [&](int lower, int right) {
        const int piece = (at % 4 * 2 + right) ^ lane / 4;
        const bool exists = at / (kWeightPanels * 4) < memory.plan.stages;
        return exists ? words[at / 4 * kWeightPanelBytes / 4 + lower * 8 * 32 + piece * 4] : 0;
      };
      weights_[at / 4][at % 4] = {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
    }
  }

  __device__ __forceinline__ void Run(int rounds, int chunks) {
    const Plan& plan = memory_.plan;
    for (int round = 0, chunk = 0, done = 0; round < rounds; ++done) {
      // Multiply the chunk's stages as they arrive.
      static_assert(kRegisterStages == 2 && kRows == 32, "two m64n32 accumulators");
      float sums[2][16] = {};
      Multiply<0>(sums, 0);
      if (plan.stages > 1) Multiply<1>(sums, 1);
#pragma unroll 1
      for (int stage = kRegisterStages; stage < plan.stages; ++stage)
        Multiply<kRegisterStages>(sums, stage);
      // Hand the sums to the team, or forward to the cell warps.
      if constexpr (kBackward) {
        SendPartials(sums, chunk, ~round & 1);
      } else {
        if (done > 0) memory_.SumsEmptyBarrier().Wait(done - 1);
        StoreSums(sums);
        memory_.SumsFullBarrier().Arrive();
      }
      Increment(round, chunk, chunks);
    }
  }

 private:
  using Half = OperandOf<kPrecision>;
  static constexpr Shape kShape{kUnits};
  static constexpr int kCount = kShape.ThreadUnits(), kHalves = kCount / 2;
  static constexpr int kStageVectors = kWeightPanels * kWeightPanelBytes / sizeof(uint4);
  static constexpr bool kScaled = kBackward && kPrecision == Precision::kTf32;
  using Outputs = AlignedVector<float, kCount>;

  __device__ static const uint4* WeightsOf(const Memory<kUnits>& memory) {
    return memory.buffers.weights + blockIdx.x * memory.plan.stages * kStageVectors;
  }

  // kStage is the stage, if its weights are in registers.
  template <int kStage>
  __device__ __forceinline__ void Multiply(float (&sums)[2][16], int stage) {
    const char* slot = memory_.template Shared<char>(pipeline_.slot * memory_.kStageBytes);
    const SmemDescriptor vector = SmemDescriptor::Of(slot);
    const SmemDescriptor shared_weights =
        SmemDescriptor::Of(memory_.template Shared<uint4>(memory_.plan.weights_at) +
                           (stage - kRegisterStages) * kStageVectors);
    const auto start = [&](float (&into)[16], int panel, int step, bool adds) {
      const SmemDescriptor values = vector.At(panel / kHalves * kRows, 16 * step);
      if constexpr (kStage < kRegisterStages) {
        Wgmma<Half>(into, weights_[kStage * kWeightPanels + panel][step], values, adds);
      } else {
        Wgmma<Half, false, false>(into, shared_weights.At(64 * panel, 16 * step), values, adds);
      }
    };
    // Runs the weight panels from `first` to `end` into two accumulators in turn.
    const auto multiply = [&](float (&into)[2][16], int first, int end, bool adds) {
      for (int i = 0; i < 32; ++i) WarpgroupFenceOperand(into[i / 16][i % 16]);
      WarpgroupArrive();
#pragma unroll
      for (int at = 0; at < 4 * (end - first); ++at)
        start(into[at % 2], first + at / 8 * 2 + at % 2, at / 2 % 4, adds || at >= 2);
      WarpgroupCommitBatch();
      WarpgroupWait();
      for (int i = 0; i < 32; ++i) WarpgroupFenceOperand(into[i / 16][i % 16]);
    };

    memory_.FullBarrier(pipeline_.slot).Wait(pipeline_.phase);
    if constexpr (kScaled) {
      // With 16 units each weight panel has a sender, and so scales, of its own.
      const float2* scales =
          reinterpret_cast<const float2*>(slot + memory_.kScalesAt) + threadIdx.x % 4;
#pragma unroll
      for (int first = 0; first < kWeightPanels; first += 2 * kHalves) {
        float2 own[2][4];
        for (int at = 0; at < 8; ++at)
          own[at / 4][at % 4] =
              scales[(kHalves == 1 ? first + at / 4 : 0) * kRows / 2 + at % 4 * 4];
        float parts[2][16];
        multiply(parts, first, first + 2 * kHalves, false);
#pragma unroll
        for (int at = 0; at < 32; ++at) {
          const int half = at / 16, i = at % 16;
          sums[half % kHalves][i] +=
              parts[half][i] * (i % 2 ? own[half][i / 4].y : own[half][i / 4].x);
        }
      }
      FenceProxyAsync();  // or the TMA unit could refill the slot before those loads are done
    } else {
      multiply(sums, 0, kWeightPanels, true);
    }
    memory_.EmptyBarrier(pipeline_.slot).Arrive();
    pipeline_.Advance(memory_.plan);
  }

  // Calls `action(row, outputs)` for the thread's rows, counted from its first.
  template <typename Action>
  __device__ static void ForRows(const float (&sums)[2][16], const Action& action) {
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      float outputs[kCount];
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const int i = at / 2 * 4 + j % 2 * 2 + at % 2;
        outputs[j] = kHalves == 2 || kScaled ? sums[j / 2][i] : sums[0][i] + sums[1][i];
      }
      action(at / 2 * 8 + at % 2, Outputs::Round(outputs));
    }
  }

  __device__ void StoreSums(const float (&sums)[2][16]) const {
    constexpr int kPitch = kShape.SumPitch();
    float* to = memory_.template Shared<float>(memory_.plan.sums_at) +
                threadIdx.x % 4 * 2 * kPitch + threadIdx.x / 4 * kCount;
    ForRows(sums, [&](int row, const Outputs& outputs) { outputs.Store(to + row * kPitch); });
  }

  // Each warp's outputs belong to one block of the team.
  __device__ void SendPartials(const float (&sums)[2][16], int chunk, uint32_t tag) const {
    static_assert(kTeam * 32 == kWarpgroupThreads);
    const int rank = blockIdx.x % kTeam;
    uint32_t* to = memory_.Mailbox(chunk, blockIdx.x - rank + threadIdx.x / 32, rank) +
                   threadIdx.x % 4 * 2 * kUnits + threadIdx.x % 32 / 4 * kCount;
    ForRows(sums, [&](int row, Outputs outputs) {
      for (uint32_t& word : outputs.words) word = Tagged(__uint_as_float(word), tag);
      StoreIf<4 * kCount, true>(true, to + row * kUnits, outputs.words);
    });
  }

  const Memory<kUnits> memory_;
  PipelineState pipeline_;
  uint4 weights_[kRegisterStages * kWeightPanels][4];
};

}  // namespace seqfuse::gpu::persistent::bulk
