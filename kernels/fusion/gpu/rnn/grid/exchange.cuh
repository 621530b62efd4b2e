// The grid kernel's exchange, through L2. common/cells.cuh lists what an exchange does.
#pragma once

#include "kernels/fusion/gpu/rnn/grid/memory.cuh"

namespace seqfuse::gpu::persistent::grid {

template <Precision kPrecision, int kBlockUnits>
class Exchange {
  static constexpr Shape kShape{kPrecision, kBlockUnits};

 public:
  static constexpr int kUnits = kBlockUnits, kCount = kShape.ThreadUnits(), kRows = kChunkRows;
  static constexpr bool kWhole = false;

  __device__ Exchange(const Plan& plan, const Buffers& buffers, int gates, int rows)
      : plan_(plan),
        slots_(plan, buffers),
        thread_(threadIdx.x - kMmaThreads),
        row_(thread_ * kCount / kUnits),
        unit_(blockIdx.x * kUnits + thread_ * kCount % kUnits),
        rows_(rows),
        gates_(gates),
        several_(rows > kRows),
        sums_(Storage::Sums() + row_ * Storage::kPitch + thread_ % (kUnits / kCount)),
        mailboxes_(buffers.mailboxes) {
    slots_.first += Tiles::OffsetOf(row_, unit_);
    // Lanes read rows in pairs and units in tiles, so the padding of both is published too.
    const bool publishes =
        Tiles::StartsWord(row_, unit_) && unit_ < plan.tiles * kShape.TileUnits();
    published_rows_ = publishes ? rows - row_ / 2 * 2 : 0;
    if (several_) Storage::EmptyBarrier().Arrive();
  }

  __device__ int Chunks() const { return (rows_ + kRows - 1) / kRows; }
  __device__ float* States() const {
    return reinterpret_cast<float*>(Storage::Weights() + plan_.shared_tiles * kTileWords);
  }
  __device__ Row* Rows() const { return reinterpret_cast<Row*>(States() + plan_.chunks * kCells); }

  __device__ void PrepareAddress(int round, int chunk) {
    FenceOperand(to_ = slots_.At(round, chunk));
  }

  __device__ void ReduceSums(int, int, float (&sums)[kCount][4]) {
    Storage::FullBarrier().Wait(full_phase_++);
#pragma unroll
    for (int i = 0; i < kCount; ++i) Storage::ReduceSums(sums_ + 8 * i, sums[i]);
    if (several_) Storage::EmptyBarrier().Arrive();
  }

  __device__ void Publish(int round, int chunk, const float (&h)[kCount]) const {
    PublishPart(0, Publishes(chunk), h, round);
    if (round > 0 && !several_) Storage::EmptyBarrier().Arrive();
  }

  __device__ void PublishGrads(int round, int chunk, const float (&grads)[4][kCount]) const {
#pragma unroll
    for (int gate = 0; gate < 4; ++gate)
      PublishPart(gate, Publishes(chunk) & (gate < 3 || gates_ == 4), grads[gate], round);
    if (round > 0 && !several_) Storage::EmptyBarrier().Arrive();
  }

  __device__ void SendPartials(int round, int chunk) {
    const int gate = gates_ == 4 ? blockIdx.x % 4 : blockIdx.x % 3;
    uint32_t* first = Mailbox(chunk) - 3 * gate * kCells;  // this sender's at the team's first
    FenceOperand(first);
    float partials[kCount][4];
    ReduceSums(round, chunk, partials);
#pragma unroll
    for (int at = 0; at < 4 * kCount; ++at) {
      const int i = at % kCount, block = at / kCount;
      StoreWordIf((chunk * kRows + row_ < rows_) & (block < 3 || gates_ == 4),
                  first + 4 * block * kCells + i * kCellThreads,
                  Tagged(partials[i][block], round & 1));
    }
  }

  __device__ void ReceivePartials(int round, int chunk, bool wanted, float (&sums)[kCount]) const {
    const uint32_t* from = Mailbox(chunk);
    const uint32_t tag = round & 1;
    uint32_t words[4 * kCount];
    for (uint32_t& word : words) word = tag;
    PollWords(words, tag, [&] {
#pragma unroll
      for (int at = 0; at < 4 * kCount; ++at)
        LoadIf<4, true>(wanted & (at < 3 * kCount || gates_ == 4), from + at * kCellThreads,
                        words + at);
    });
#pragma unroll
    for (int at = 0; at < 4 * kCount; ++at) sums[at % kCount] += __uint_as_float(words[at] & ~1u);
  }

 private:
  static constexpr int kCells = kRows * kUnits, kCellThreads = kShape.CellThreads();
  static constexpr int kTileWords = kShape.Pieces() * kMmaThreads;
  using Storage = Shared<kPrecision, kUnits>;
  using Tiles = Vector<kPrecision>;

  __device__ bool Publishes(int chunk) const { return chunk * kRows < published_rows_; }

  __device__ void PublishPart(int part, bool wanted, const float (&values)[kCount],
                              int round) const {
    Tiles::template Publish<kUnits / kCount>(to_ + part * slots_.part_bytes, wanted, values,
                                             Tiles::TagBit(row_, unit_), TagOf(round));
  }

  // The mailboxes are [groups][chunks][blocks][4 senders][kCount][kCellThreads]. One slot is
  // enough, since a block reads its mail before it publishes what the next mail is computed from.
  __device__ uint32_t* Mailbox(int chunk) const {
    const unsigned index = (blockIdx.y * plan_.chunks + chunk) * plan_.blocks + blockIdx.x;
    return mailboxes_ + (index * 4 * kCells + thread_);
  }

  const Plan& plan_;
  int full_phase_ = 0;
  Slots slots_;
  const int thread_, row_, unit_, rows_, gates_;
  const bool several_;  // chunks
  int published_rows_;
  const float4* const sums_;
  uint32_t* const mailboxes_;
  char* to_;
};

}  // namespace seqfuse::gpu::persistent::grid
