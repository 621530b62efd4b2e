// The bulk kernel's exchange, through L2 and TMA. common/cells.cuh lists what an exchange does.
#pragma once

#include "kernels/fusion/gpu/rnn/bulk/memory.cuh"

namespace seqfuse::gpu::persistent::bulk {

template <Precision kPrecision, int kBlockUnits, bool kBackward>
class Exchange {
  static constexpr Shape kShape{kBlockUnits};

 public:
  static constexpr int kUnits = kBlockUnits, kCount = kShape.ThreadUnits(), kRows = bulk::kRows;
  static constexpr bool kWhole = true;

  __device__ Exchange(const Memory<kUnits>& memory, int chunks)
      : memory_(memory), thread_(threadIdx.x - 2 * kWarpgroupThreads), chunks_(chunks) {
    const int row = thread_ / 8, unit = blockIdx.x * kUnits + thread_ % 8 * kCount;
    int panel = unit / 64, byte = unit % 64 * 2;
    if constexpr (kBackward) {
      const int senders = memory.plan.blocks / kTeam;
      panel =
          blockIdx.x / senders * memory.plan.stages * kPanels + blockIdx.x % senders * kCount / 2;
      byte = thread_ % 8 * 16;
    }
    const int stage = panel / kPanels * memory.kStageBytes;
    offset_ = stage + panel % kPanels * kPanelBytes + row * 128 + (byte ^ row % 8 * 16);
    scale_offset_ = stage + memory.kScalesAt + (panel % kPanels * kRows + row) * sizeof(float);
  }

  __device__ int Chunks() const { return chunks_; }
  __device__ float* States() const {
    return memory_.template Shared<float>(memory_.plan.states_at);
  }
  __device__ Row* Rows() const { return memory_.template Shared<Row>(memory_.plan.rows_at); }

  __device__ void PrepareAddress(int round, int chunk) {
    FenceOperand(to_ = memory_.Vector(round, chunk));
  }

  __device__ void ReduceSums(int round, int chunk, float (&sums)[kCount][4]) const {
    const float* from = memory_.template Shared<float>(memory_.plan.sums_at) +
                        thread_ / 8 * kShape.SumPitch() + thread_ % 8 * 4;
    memory_.SumsFullBarrier().Wait(round * chunks_ + chunk);
#pragma unroll
    for (int i = 0; i < kCount; ++i) AlignedVector<float, 4>::Load(from + 32 * i).Widen(sums[i]);
    memory_.SumsEmptyBarrier().Arrive();
  }

  __device__ void Publish(int, int chunk, const float (&h)[kCount]) const {
    Store<kCount>(offset_, h);
    memory_.StoredBarrier(chunk).Arrive();
  }

  __device__ void PublishGrads(int, int chunk, const float (&grads)[4][kCount]) const {
    float values[4 * kCount], scale = 1;
    if constexpr (kPrecision == Precision::kTf32) {
      float largest = 0;
      for (int at = 0; at < 4 * kCount; ++at)
        largest = fmaxf(largest, fabsf(grads[at / kCount][at % kCount]));
      for (int lanes : {1, 2, 4}) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, lanes));
      scale = ScaleFor(__float_as_uint(largest));
      const uint32_t inverse = __float_as_uint(Inverse(scale));
      StoreIf<4>(thread_ % 8 == 0, to_ + scale_offset_, &inverse);
    }
    for (int at = 0; at < 4 * kCount; ++at) values[at] = scale * grads[at / kCount][at % kCount];
#pragma unroll
    for (int panel = 0; panel < kCount / 2; ++panel)
      Store<8>(offset_ + panel * kPanelBytes, values + 8 * panel);
    memory_.StoredBarrier(chunk).Arrive();
  }

  // The MMA warps send them.
  __device__ void SendPartials(int, int) const {}

  __device__ void ReceivePartials(int round, int chunk, bool, float (&sums)[kCount]) const {
    const uint32_t* from = memory_.Mailbox(chunk, blockIdx.x, 0) + thread_ * kCount;
    uint32_t words[kTeam * kCount];
    PollWords(words, round, [&] {
#pragma unroll
      for (int sender = 0; sender < kTeam; ++sender)
        LoadWords(from + sender * kRows * kUnits, words + sender * kCount);
    });
#pragma unroll
    for (int at = 0; at < kTeam * kCount; ++at)
      sums[at % kCount] += __uint_as_float(words[at] & ~1u);
  }

 private:
  static constexpr int kPanels = kShape.Panels();

  // With LoadIf's predicate the kernel would spill more.
  __device__ static void LoadWords(const void* from, uint32_t* words) {
    if constexpr (kCount == 2) {
      asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];"
                   : "=r"(words[0]), "=r"(words[1])
                   : "l"(from));
    } else {
      asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "l"(from));
    }
  }

  template <int kSize>
  __device__ void Store(int offset, const float* values) const {
    const auto rounded = AlignedVector<OperandOf<kPrecision>, kSize>::Round(values);
    StoreIf<2 * kSize>(true, to_ + offset, rounded.words);
  }

  const Memory<kUnits> memory_;
  const int thread_, chunks_;
  int offset_, scale_offset_;  // of the thread's values in a vector
  char* to_;
};

}  // namespace seqfuse::gpu::persistent::bulk
