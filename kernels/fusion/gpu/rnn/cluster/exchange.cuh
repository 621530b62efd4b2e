// The cluster kernel's exchange, through distributed shared memory. common/cells.cuh lists what an
// exchange does. A warp has two rows of each chunk, and leaves out a chunk that has neither.
#pragma once

#include "kernels/fusion/gpu/rnn/cluster/memory.cuh"

namespace seqfuse::gpu::persistent::cluster {

template <Precision kPrecision, bool kBackward>
class Exchange {
 public:
  static constexpr int kUnits = cluster::kUnits, kCount = 2, kRows = cluster::kRows;
  static constexpr bool kWhole = true;

  __device__ Exchange(const Plan& plan, int rounds, int rows)
      : plan_(plan),
        row_((threadIdx.x - kMmaThreads) / 16),
        pair_(threadIdx.x % 16),
        rounds_(rounds),
        rows_(rows) {
    // A lane sends a quarter of its row to four blocks.
    static_assert(kMostBlocks == 4 * 4);
    const uint32_t own = SharedAddress(DynamicShared());
#pragma unroll
    for (int i = 0; i < 4; ++i)
      remote_offsets_[i] = MapSharedRank(own, min(TargetOf(i), plan.blocks - 1)) - own;
  }

  __device__ int Chunks() const { return (rows_ - row_ / 2 * 2 + kRows - 1) / kRows; }
  __device__ float* States() const { return reinterpret_cast<float*>(&Shared::At(plan_.chunks)); }
  __device__ Row* Rows() const {
    return reinterpret_cast<Row*>(States() + plan_.chunks * kRows * kUnits);
  }

  __device__ void PrepareAddress(int round, int chunk) {
    if constexpr (kBackward) {
      if (round >= 2) Shared::Wait(Shared::EmptyBarrier(round, chunk), round - 2);
    } else {
      const int blocks = round < rounds_ && chunk * kRows + row_ < rows_ ? plan_.blocks : 0;
      Piece& piece = Shared::At(round, chunk).pieces[blockIdx.x];
      FenceOperand(sends_ = (blocks - TargetOf(0) + 3) >> 2);
      FenceOperand(to_ = SharedAddress(&piece.values[row_][pair_ % 4]));
      FenceOperand(mbarrier_ = Shared::RemoteFullBarrier(round, chunk).address);
    }
  }

  __device__ void ReduceSums(int round, int chunk, float (&sums)[kCount][4]) const {
    const float4* from = &Shared::At(chunk).sums[0][row_][pair_];
    Shared::Wait(Shared::LocalFullBarrier(round, chunk), round);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      static_assert(kQuarters == 4);
      float4 parts[kQuarters];
#pragma unroll
      for (int quarter = 0; quarter < kQuarters; ++quarter)
        parts[quarter] = from[quarter * kRows * kSumPitch + 16 * i];
      const float4 total = Add(Add(parts[0], parts[1]), Add(parts[2], parts[3]));
      memcpy(sums[i], &total, sizeof(total));
    }
    Shared::EmptyBarrier(round, chunk).Arrive();
  }

  __device__ void Publish(int, int, const float (&h)[kCount]) const {
    const uint32_t word = PackPair<OperandOf<kPrecision>>(h[0], h[1]);
    const auto quarter = [&](int i) { return __shfl_sync(~0u, word, pair_ % 4 * 4 + i, 16); };
    const uint4 words{quarter(0), quarter(1), quarter(2), quarter(3)};
    ForFirst(sends_, [&](int i) {
      StAsync(to_ + remote_offsets_[i], mbarrier_ + remote_offsets_[i], words);
    });
  }

  __device__ void PublishGrads(int round, int chunk, const float (&grads)[4][kCount]) const {
    Piece* pieces = Shared::At(round, chunk).pieces;
#pragma unroll
    for (int gate = 0; gate < 4; ++gate) {
      float scale;
      reinterpret_cast<uint32_t*>(pieces[gate].values[row_])[pair_] = Pack(grads[gate], scale);
      if (kScaled && pair_ == 0) pieces[gate].scales[row_] = scale;
    }
    Shared::LocalFullBarrier(round, chunk).Arrive();
  }

  // The MMA warps send them.
  __device__ void SendPartials(int, int) const {}

  __device__ void ReceivePartials(int round, int chunk, bool, float (&sums)[kCount]) const {
    const float2* from =
        reinterpret_cast<const float2*>(
            &Shared::At(round - 1, chunk).partials[0][pair_ / 8][row_ / 2][pair_ % 8]) +
        row_ % 2;
    const Mbarrier mbarrier = Shared::RemoteFullBarrier(round - 1, chunk);
    Shared::Wait(mbarrier, round - 1);
    float2 parts[4] = {};
#pragma unroll
    for (int block = 0; block < kMostBlocks; ++block) {
      if (block == kMostBlocks / 2 && plan_.blocks <= block) break;
      const float2 partial = from[block * kRows * kUnits / 2];  // those of absent blocks are zeros
      parts[block % 4].x += partial.x;
      parts[block % 4].y += partial.y;
    }
    sums[0] = (parts[0].x + parts[1].x) + (parts[2].x + parts[3].x);
    sums[1] = (parts[0].y + parts[1].y) + (parts[2].y + parts[3].y);
    if (threadIdx.x == kMmaThreads)
      mbarrier.ArriveExpectTx(Shared::BytesFor(plan_, rows_ - chunk * kRows));
  }

 private:
  using Shared = Memory<kBackward>;
  static constexpr bool kScaled = kPrecision == Precision::kTf32;

  __device__ int TargetOf(int i) const { return pair_ / 4 + 4 * i; }

  // In TF32 mode, `scale` is what the row's float16 values must be multiplied by.
  __device__ uint32_t Pack(const float (&values)[kCount], float& scale) const {
    float by = 1;
    if constexpr (kScaled) {
      const uint32_t own = __float_as_uint(fmaxf(fabsf(values[0]), fabsf(values[1])));
      const uint32_t even = __reduce_max_sync(~0u, row_ % 2 ? 0 : own),
                     odd = __reduce_max_sync(~0u, row_ % 2 ? own : 0);
      by = ScaleFor(row_ % 2 ? odd : even);
      scale = Inverse(by);
    }
    return PackPair<OperandOf<kPrecision>>(by * values[0], by * values[1]);
  }

  const Plan& plan_;
  const int row_, pair_, rounds_, rows_;
  uint32_t remote_offsets_[4];  // from an address in this block to the same in a target
  int sends_, to_, mbarrier_;   // what `PrepareAddress` works out
};

}  // namespace seqfuse::gpu::persistent::cluster
