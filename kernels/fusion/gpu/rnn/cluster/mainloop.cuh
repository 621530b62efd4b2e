// The MMA warps of a block in a cluster. Each holds 4 x 4 tiles of weights in registers, of 16
// outputs by the 32 inputs of a piece.
//
//   forward    a gate of half the block's units, by every fourth block's h
//   backward   every eighth 16 units of the whole layer, by a gate's gradients. The results are
//              partial sums of h's gradient, which go straight to the blocks that own those units
#pragma once

#include "kernels/fusion/gpu/rnn/cluster/memory.cuh"

namespace seqfuse::gpu::persistent::cluster {

template <Precision kPrecision, bool kBackward>
class MmaWarp {
 public:
  __device__ MmaWarp(const Plan& plan, const uint4* packed, int gates)
      : plan_(plan),
        warp_(threadIdx.x / 32),
        lane_(threadIdx.x % 32),
        outputs_(kBackward ? (2 * plan.blocks - warp_ + kWarps - 1) / kWarps : gates),
        gates_(gates) {
#pragma unroll
    for (int i = 0; i < kWeightVectors; ++i)
      weights_[i] = packed[(blockIdx.x * kWeightVectors + i) * kMmaThreads + threadIdx.x];
  }

  // Absent pieces and weights are zeros, so leaving them out is only a saving.
  __device__ __forceinline__ void Run(int rounds, int rows) const {
    if (outputs_ == 0) return;
    if (plan_.blocks <= kMostBlocks / 2) {
      RunWith<kBackward ? 2 : 4, kBackward ? 4 : 2>(rounds, rows);
    } else if (gates_ == 3) {
      RunWith<kBackward ? 4 : 3, kBackward ? 3 : 4>(rounds, rows);
    } else {
      RunWith<4, 4>(rounds, rows);
    }
  }

 private:
  static_assert(kWeightVectors == 4 * 4 * 2 && kMostBlocks == 4 * kQuarters);
  using Shared = Memory<kBackward>;
  static constexpr bool kScaled = kBackward && kPrecision == Precision::kTf32;

  template <int kOutputs, int kInputs>
  __device__ __forceinline__ void RunWith(int rounds, int rows) const {
    int remote_offsets[kOutputs];  // from this block's addresses to the outputs' owners'
#pragma unroll
    for (int output = 0; kBackward && output < kOutputs; ++output) {
      const uint32_t own = SharedAddress(DynamicShared());
      FenceOperand(remote_offsets[output] =
                       MapSharedRank(own, min(warp_ / 2 + output * kWarps / 2, plan_.blocks - 1)) -
                       own);
    }
    for (int round = 0, chunk = 0; round < rounds;) {
      const int left = rows - chunk * kRows;
      auto& slot = Shared::At(round, chunk);
      const Mbarrier remote = Shared::RemoteFullBarrier(round, chunk),
                     local = Shared::LocalFullBarrier(round, chunk);
      float sums[4][4] = {};
      if constexpr (kBackward) {
        // Wait for the cell warps' gradients, multiply, and send the partial sums.
        int to = SharedAddress(&slot.partials[blockIdx.x][warp_ % 2][lane_ % 4][lane_ / 4]);
        int sends = lane_ % 4 * 2 < left ? outputs_ : 0;
        FenceOperand(to);
        FenceOperand(sends);
        Shared::Wait(local, round);
        Multiply<1, kOutputs, kInputs>(slot.pieces, sums);
        ForFirst(min(sends, kOutputs), [&](int i) {
          const float4 partials{sums[i][0], sums[i][2], sums[i][1], sums[i][3]};
          StAsync(to + remote_offsets[i % kOutputs], remote.address + remote_offsets[i % kOutputs],
                  BitCast<uint4>(partials));
        });
        Shared::EmptyBarrier(round, chunk).Arrive();
      } else {
        // Wait for all blocks' h, multiply, and hand the sums to the cell warps. A tile's row g is
        // unit 2 g, and its row g + 8 the next one.
        int to = SharedAddress(
            &Shared::At(chunk).sums[warp_ / 2][lane_ % 4 * 2][warp_ % 2 * 8 + lane_ / 4]);
        FenceOperand(to);
        if (round > 0) Shared::Wait(Shared::EmptyBarrier(round - 1, chunk), round - 1);
        Shared::Wait(remote, round);
        Multiply<kQuarters, kOutputs, kInputs>(slot.pieces + warp_ / 2, sums);
        float4* into = static_cast<float4*>(__cvta_shared_to_generic(to));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (lane_ % 4 * 2 + i % 2 < left)
            into[i % 2 * kSumPitch + i / 2 * 16] = {sums[0][i], sums[1][i], sums[2][i], sums[3][i]};
        }
        local.Arrive();
        if (threadIdx.x == 0) remote.ArriveExpectTx(Shared::BytesFor(plan_, left));
      }
      if (left > kRows) {
        ++chunk;
      } else {
        chunk = 0;
        ++round;
      }
    }
  }

  template <int kStep, int kOutputs, int kInputs>
  __device__ __forceinline__ void Multiply(const Piece* pieces, float (&sums)[4][4]) const {
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const Piece& piece = pieces[input * kStep];
      const uint4 values = piece.values[lane_ / 4][lane_ % 4];
      const float2 scales = reinterpret_cast<const float2*>(piece.scales)[lane_ % 4];
#pragma unroll
      for (int output = 0; output < kOutputs; ++output) {
        float part[4] = {};
        float (&into)[4] = kScaled ? part : sums[output];
        Mma<OperandOf<kPrecision>>(into, weights_[8 * input + 2 * output], {values.x, values.y});
        Mma<OperandOf<kPrecision>>(into, weights_[8 * input + 2 * output + 1],
                                   {values.z, values.w});
#pragma unroll
        for (int i = 0; kScaled && i < 4; ++i)
          sums[output][i] += part[i] * (i % 2 ? scales.y : scales.x);
      }
    }
  }

  const Plan& plan_;
  const int warp_, lane_, outputs_, gates_;
  uint4 weights_[kWeightVectors];  // [inputs][outputs][2]
};

}  // namespace seqfuse::gpu::persistent::cluster
