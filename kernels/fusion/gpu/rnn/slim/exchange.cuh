// The slim kernel's exchange, through L2. common/cells.cuh lists what an exchange does. A chunk is
// a strip for each warpgroup of cell warps.
#pragma once

#include "kernels/fusion/gpu/rnn/slim/memory.cuh"

namespace seqfuse::gpu::persistent::slim {

template <Precision kPrecision, bool kBackward>
class Exchange {
 public:
  static constexpr int kUnits = slim::kUnits, kCount = 1, kRows = kCellWarpgroups * slim::kRows;
  static constexpr bool kWhole = false;

  __device__ Exchange(const Memory& memory, int rows)
      : memory_(memory), thread_(threadIdx.x - kMmaThreads), rows_(rows) {
    const int row = thread_ / kUnits % slim::kRows, unit = blockIdx.x * kUnits + thread_ % kUnits;
    const int byte = unit * (kBackward ? 8 : 2);  // in the row
    first_ = memory.GroupOffset() + memory.StripOffset(0, Warpgroup()) + byte / 64 * kTileBytes +
             row * 64 + byte % 64;
    if (IsSeveral()) Memory::EmptyBarrier(Warpgroup()).Arrive();
  }

  __device__ int Chunks() const { return (rows_ - Warpgroup() * slim::kRows + kRows - 1) / kRows; }
  __device__ float* States() const {
    return reinterpret_cast<float*>(Memory::Weights() + memory_.plan.SharedVectors());
  }
  __device__ Row* Rows() const {
    return reinterpret_cast<Row*>(States() + memory_.plan.PaddedRows() * kUnits);
  }

  __device__ void PrepareAddress(int round, int chunk) {
    to_ = memory_.buffers.vectors + (first_ + memory_.StripOffset(round, kCellWarpgroups * chunk));
    FenceOperand(to_);
  }

  __device__ void ReduceSums(int, int, float (&sums)[kCount][4]) const {
    const float4* from =
        &Memory::Shared().sums[Warpgroup()][0][thread_ / kUnits % slim::kRows][thread_ % kUnits];
    Memory::WaitFull(Warpgroup());
    float4 parts[2];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float4 a = from[warp * slim::kRows * kSumPitch], &b = parts[warp % 2];
      parts[warp % 2] = warp < 2 ? a : Add(a, b);
    }
    const float4 total = Add(parts[0], parts[1]);
    memcpy(sums[0], &total, sizeof(total));
    if (IsSeveral()) Memory::EmptyBarrier(Warpgroup()).Arrive();
  }

  __device__ void Publish(int round, int, const float (&h)[kCount]) const {
    const auto later = [&](int lanes) { return __shfl_down_sync(~0u, h[0], lanes); };
    const float second = later(1), third = later(2), fourth = later(3);
    Store(thread_ % 4 == 0, round, Flagged(h[0], second, TagOf(round)),
          PackPair<Half>(third, fourth));
  }

  __device__ void PublishGrads(int round, int, const float (&grads)[4][kCount]) const {
    float values[] = {grads[0][0], grads[1][0], grads[3][0], grads[2][0]};
    uint32_t high = PackPair<Half>(values[2], values[3]);
    if constexpr (kPrecision == Precision::kTf32) {
      float largest = 0;
      for (const float value : values) largest = fmaxf(largest, fabsf(value));
      for (int lanes : {1, 2, 4}) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, lanes));
      const float scale = ScaleFor(__float_as_uint(largest));
      for (float& value : values) value *= scale;
      const int bit = 23 + thread_ % 2 * 4 + thread_ % 8 / 2;
      high = Flagged(values[2], values[3], __float_as_uint(Inverse(scale)) >> bit & 1);
    }
    Store(true, round, Flagged(values[0], values[1], TagOf(round)), high);
  }

  // A warp's message number n lies in slot n % 2. A block that sends n + 2 has had n + 1 from all
  // the team, which sent that after it read n.
  __device__ void SendPartials(int round, int chunk) {
    const int rank = blockIdx.x % kTeam, slot = mails_ % 2;
    float partials[kCount][4];
    if (memory_.plan.clustered) {
      const Mbarrier barrier = Memory::MailboxBarrier(slot, thread_ / 32);
      if (thread_ % 32 == 0) barrier.ArriveExpectTx(kTeam * 32 * sizeof(float));
      const uint32_t to = SharedAddress(&Memory::Shared().mail[slot][rank][thread_]);
      ReduceSums(round, chunk, partials);
#pragma unroll
      for (int block = 0; block < kTeam; ++block)
        StAsync(MapSharedRank(to, block), MapSharedRank(barrier.address, block),
                __float_as_uint(partials[0][block]));
    } else {
      uint32_t* to = Mailbox(blockIdx.x - rank) + rank * kCellThreads;
      FenceOperand(to);
      ReduceSums(round, chunk, partials);
#pragma unroll
      for (int block = 0; block < kTeam; ++block) {
        StoreWordIf(true, to + block * kMailWords, Tagged(partials[0][block], TagOf(mails_)));
      }
    }
  }

  __device__ void ReceivePartials(int, int, bool, float (&sums)[kCount]) {
    uint32_t words[kTeam] = {};
    if (memory_.plan.clustered) {
      Memory::MailboxBarrier(mails_ % 2, thread_ / 32).Wait(mails_ / 2);
#pragma unroll
      for (int i = 0; i < kTeam; ++i) words[i] = Memory::Shared().mail[mails_ % 2][i][thread_];
    } else {
      const uint32_t* from = Mailbox(blockIdx.x);
      PollWords(words, TagOf(mails_), [&] {
#pragma unroll
        for (int i = 0; i < kTeam; ++i) LoadIf<4, true>(true, from + i * kCellThreads, words + i);
      });
    }
    static_assert(kTeam == 4);
    const auto partial = [&](int i) { return __uint_as_float(words[i] & ~1u); };
    sums[0] = (partial(0) + partial(1)) + (partial(2) + partial(3));
    ++mails_;
  }

 private:
  using Half = OperandOf<kPrecision>;
  static constexpr int kMailWords = sizeof(SharedStorage::mail) / sizeof(uint32_t);

  __device__ int Warpgroup() const { return thread_ / kWarpgroupThreads; }
  __device__ bool IsSeveral() const { return rows_ > slim::kRows; }

  // A pair whose first value gives up its last bit for a flag.
  __device__ static uint32_t Flagged(float first, float second, uint32_t flag) {
    constexpr int kLastBit = std::is_same_v<Half, Float16> ? 13 : 16;
    return (PackPair<Half>(DropBits<kLastBit>(first), second) & ~1u) | flag;
  }

  __device__ void Store(bool wanted, int round, uint32_t low, uint32_t high) const {
    StoreWordIf(wanted, to_, low | uint64_t{high} << 32);
    if (round > 0 && !IsSeveral()) Memory::EmptyBarrier(0).Arrive();
  }

  __device__ uint32_t* Mailbox(int block) const {
    return memory_.buffers.mailboxes +
           ((blockIdx.y * gridDim.x + block) * kMailWords + mails_ % 2 * kMailWords / 2 + thread_);
  }

  const Memory memory_;
  const int thread_, rows_;
  unsigned first_;  // where the thread publishes its first round and chunk
  unsigned mails_ = 0;
  char* to_;
};

}  // namespace seqfuse::gpu::persistent::slim
