// The cell warps: they turn the product's sums into the next vector, and move all else to and from
// global memory. common/rnn/cell.h has the maths.
//
// Only the stretch from the sums' arrival to Publish holds up the other blocks. So whatever can be
// worked out earlier is, and the results are stored afterwards.
#pragma once

#include "kernels/fusion/gpu/rnn/exchange.cuh"
#include "kernels/fusion/gpu/rnn/shared_memory.cuh"

namespace seqfuse::gpu::persistent {

inline constexpr int kPrefetchSteps = 4;  // how far ahead a step's inputs are brought into L2

// Has a value ready in a register at this point: the compiler would put its computation off.
__device__ __forceinline__ void Pin(float& value) { asm volatile("" : "+f"(value)); }
__device__ __forceinline__ void Pin(int& value) { asm volatile("" : "+r"(value)); }
template <typename T>
__device__ __forceinline__ void Pin(T*& value) {
  asm volatile("" : "+l"(value));
}

// Global accesses under a predicate, with no branch.
__device__ __forceinline__ void PrefetchIf(bool wanted, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(int{wanted}));
}

template <typename T>
__device__ __forceinline__ void StoreIf(bool wanted, T* to, float value) {
  if constexpr (sizeof(T) == 2) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(to),
                 "h"(T(value).bits), "r"(int{wanted}));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(to),
                 "f"(value), "r"(int{wanted}));
  }
}

// A loaded value, or 0. It is not converted until its use, so nothing waits for the load before.
template <typename T>
struct Pending {
  uint32_t bits;

  __device__ void LoadIf(bool wanted, const T* from) {
    bits = 0;
    if constexpr (sizeof(T) == 2) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                   : "+r"(bits)
                   : "l"(from), "r"(int{wanted}));
    } else {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                   : "+r"(bits)
                   : "l"(from), "r"(int{wanted}));
    }
  }

  __device__ float Widen() const {
    return sizeof(T) == 2
               ? float(BitCast<std::conditional_t<sizeof(T) == 2, T, Float16>>(uint16_t(bits)))
               : __uint_as_float(bits);
  }
};

template <typename T, typename O, Precision kPrecision, int kUnits>
class CellWarp {
 public:
  __device__ CellWarp(const rnn::Recurrence<T, O>& r, const Plan& plan, const Buffers& buffers,
                      int rows)
      : r_(r),
        plan_(plan),
        shared_(plan),
        slots_(plan, buffers),
        thread_(threadIdx.x - kProductThreads),
        row_(thread_ * kCount / kUnits),
        unit_(blockIdx.x * kUnits + thread_ * kCount % kUnits),
        batch_(blockIdx.y * plan.group_rows + row_),
        rows_(rows),
        chunks_((rows + kChunkRows - 1) / kChunkRows),
        hidden_(r.hidden),
        steps_(r.seq_len),
        gates_(rnn::GatesOf(r.cell)),
        time_rows_(r.RowOf(0, 1)),
        batch_rows_(r.RowOf(1, 0)),
        unscale_(1 / WeightScale(*buffers.largest)),
        sums_(shared_.SumsOfCell(row_, thread_ % (kUnits / kCount))),
        states_(shared_.States() + thread_ * kCount),
        lengths_(shared_.Lengths() + row_),
        mailboxes_(buffers.mailboxes) {
    slots_.first += Tiles::OffsetOf(row_, unit_);
    // Lanes read rows in pairs and units in tiles, so the padding of both is published too.
    published_rows_ =
        Tiles::StartsWord(row_, unit_) && unit_ < plan.tiles * kTileUnits ? rows - row_ / 2 * 2 : 0;
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (unit_ % kUnits == 0) {
        lengths_[chunk * kChunkRows] = HasRow(chunk) ? r.lengths[batch_ + chunk * kChunkRows] : 0;
      }
      for (int i = 0; i < kCount; ++i)
        State(chunk, i) = Has(chunk, i) ? r.state[StateIndex(chunk, i)] : 0;
    }
    __syncwarp();
    if (chunks_ > 1) shared_.Empty().Signal();
  }

  __device__ void Forward() {
    float biases[kCount][2][4] = {};
#pragma unroll
    for (int at = 0; at < 4 * kCount; ++at) {
      const int i = at / 4, gate = at % 4;
      if (gate >= gates_ || !HasUnit(i)) continue;
      biases[i][0][gate] = r_.biases[gate * hidden_ + unit_ + i];
      biases[i][1][gate] = r_.biases[(gates_ + gate) * hidden_ + unit_ + i];
    }
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      float h[kCount];
      for (int i = 0; i < kCount; ++i) h[i] = Has(chunk, i) ? r_.h[StateIndex(chunk, i)] + 0.0f : 0;
      Publish(slots_.At(0, chunk), Publishes(chunk), h, TagOf(0));
    }

    Pending<T> loaded[kCount][4];
    Site next = FetchInputs(0, 0, loaded);
    while (next.step < steps_) {
      const Site site = next;
      float input[kCount][4], state[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        for (int gate = 0; gate < 4; ++gate)
          Pin(input[i][gate] = loaded[i][gate].Widen() + biases[i][0][gate]);
        state[i] = State(site.chunk, i);
      }
      const bool wraps = site.chunk + 1 == chunks_;
      next = FetchInputs(site.step + wraps, wraps ? 0 : site.chunk + 1, loaded);
      char* to = slots_.At(site.step + 1, site.chunk);
      Pin(to);

      float sums[kCount][4], saved[kCount][rnn::kSaved], h[kCount];
      Gather(sums);
#pragma unroll
      for (int at = 0; at < 4 * kCount; ++at) {
        sums[at / 4][at % 4] = Unscaled(sums[at / 4][at % 4]) + biases[at / 4][1][at % 4];
      }
      const auto advance = [&](rnn::Cell cell) {
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          h[i] = rnn::CellForward(cell, input[i], sums[i], state[i], saved[i]);
      };
      r_.cell == rnn::Cell::kLstm ? advance(rnn::Cell::kLstm) : advance(rnn::Cell::kGru);
#pragma unroll
      for (int i = 0; i < kCount; ++i) h[i] = site.active & HasUnit(i) ? h[i] : 0;
      Publish(to, Publishes(site.chunk), h, TagOf(site.step + 1));
      if (chunks_ == 1) shared_.Empty().Signal();
      StoreOutputs(site, h, state, saved);
    }
    StoreStates();
  }

  __device__ void Backward() {
    for (int chunk = 0; chunk < chunks_; ++chunk) StepBackward<true>(0, chunk);
    for (int round = 1; round <= steps_; ++round) {
      for (int chunk = 0; chunk < chunks_; ++chunk) StepBackward<false>(round, chunk);
    }
    StoreStates();
  }

 private:
  static constexpr Shape kShape{kPrecision, kUnits};
  static constexpr int kCount = kShape.ThreadUnits(), kTileUnits = kShape.TileUnits();
  static constexpr int kCells = kChunkRows * kUnits, kCellThreads = kShape.CellThreads();
  using Tiles = Vector<kPrecision>;

  // Where a thread's cells are at one step.
  struct Site {
    int step, chunk, length, time;
    unsigned row;
    bool active;
  };

  __device__ bool HasRow(int chunk) const { return chunk * kChunkRows + row_ < rows_; }
  __device__ bool HasUnit(int i) const { return unit_ + i < hidden_; }
  __device__ bool Has(int chunk, int i) const { return HasRow(chunk) & HasUnit(i); }
  __device__ bool Publishes(int chunk) const { return chunk * kChunkRows < published_rows_; }
  __device__ float& State(int chunk, int i) const { return states_[chunk * kCells + i]; }
  __device__ float Unscaled(float sum) const {
    return kPrecision == Precision::kTf32 ? sum * unscale_ : sum;
  }

  __device__ int64_t StateIndex(int chunk, int i) const {
    return int64_t{batch_ + chunk * kChunkRows} * hidden_ + unit_ + i;
  }

  __device__ void Publish(char* to, bool wanted, const float (&values)[kCount],
                          uint32_t tag) const {
    Tiles::template Publish<kUnits / kCount>(to, wanted, values, Tiles::TagBit(row_, unit_), tag);
  }

  __device__ Site SiteOf(int step, int chunk) const {
    const int length = lengths_[chunk * kChunkRows];
    const bool active = static_cast<unsigned>(step) < static_cast<unsigned>(length);
    const int time = r_.reverse & active ? length - 1 - step : step;
    return {step,
            chunk,
            length,
            time,
            unsigned(time * time_rows_ + (batch_ + chunk * kChunkRows) * batch_rows_),
            active};
  }

  // The thread's first unit in a site's row of a matrix.
  template <typename Value>
  __device__ Value* Place(Value* matrix, const Site& site, unsigned pitch) const {
    return matrix + unit_ + uint64_t{site.row} * pitch;
  }

  // From a row of `gates` to the one that is kPrefetchSteps later in the forward pass.
  __device__ int64_t GatesAhead() const {
    return (r_.reverse ? -kPrefetchSteps : kPrefetchSteps) * (time_rows_ * r_.gate_pitch);
  }

  __device__ Site FetchInputs(int step, int chunk, Pending<T> (&loaded)[kCount][4]) const {
    const Site site = SiteOf(step, chunk);
    const T* gates = Place(r_.gates, site, r_.gate_pitch);
#pragma unroll
    for (int gate = 0; gate < 4; ++gate) {
      for (int i = 0; i < kCount; ++i) {
        loaded[i][gate].LoadIf(site.active & HasUnit(i) & (gate < 3 || gates_ == 4),
                               gates + gate * hidden_ + i);
      }
    }
    const int gate = thread_ % 4;
    PrefetchIf((step + kPrefetchSteps < site.length) & (gate < gates_) & HasUnit(0),
               gates + (GatesAhead() + gate * hidden_));
    return site;
  }

  __device__ void Gather(float (&sums)[kCount][4]) {
    full_.Await();
#pragma unroll
    for (int i = 0; i < kCount; ++i) shared_.Gather(sums_ + 8 * i, sums[i]);
    if (chunks_ > 1) shared_.Empty().Signal();
  }

  __device__ void StoreOutputs(const Site& site, const float (&h)[kCount],
                               const float (&state)[kCount],
                               const float (&saved)[kCount][rnn::kSaved]) const {
    T *y = Place(r_.y, site, hidden_), *cells = Place(r_.cells, site, hidden_);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (site.active) State(site.chunk, i) = state[i];
      StoreIf(Has(site.chunk, i), y + i, h[i]);
      StoreIf(Has(site.chunk, i) & (r_.cells != nullptr), cells + i, site.active ? state[i] : 0);
    }
    if (r_.save) {
      T* gates = Place(r_.gates, site, r_.gate_pitch);
#pragma unroll
      for (int at = 0; at < rnn::kSaved * kCount; ++at) {
        const int i = at % kCount, value = at / kCount;
        StoreIf(Has(site.chunk, i), gates + value * hidden_ + i, site.active ? saved[i][value] : 0);
      }
    }
    if (site.step != site.length - 1) return;
    for (int i = 0; i < kCount; ++i) StoreIf(HasUnit(i), r_.h + StateIndex(site.chunk, i), h[i]);
  }

  // Round n takes the product of round n - 1, and does step T - 1 - n. Round T only stores it.
  template <bool kFirst>
  __device__ void StepBackward(int round, int chunk) {
    const Site site = SiteOf(steps_ - 1 - round, chunk);
    Pending<T> loaded[kCount][rnn::kSaved + 2];
    Pending<float> final_grads[kCount];
    FetchGrads(site, loaded);
    const bool last = site.active & (site.step == site.length - 1);
    float* const h = r_.h + StateIndex(chunk, 0);
    for (int i = 0; i < kCount; ++i) final_grads[i].LoadIf(last & HasUnit(i), h + i);
    if (!kFirst) SendShares(round, chunk);

    rnn::CellSlopes<float> slopes[kCount];
    float y_grad[kCount], state_grad[kCount], h_grad[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float saved[rnn::kSaved];
      for (int value = 0; value < rnn::kSaved; ++value) saved[value] = loaded[i][value].Widen();
      slopes[i] = rnn::CellSlopes<float>::Of(r_.cell, saved);
      for (float& slope : slopes[i].gates) Pin(slope);
      Pin(slopes[i].into_state);
      Pin(y_grad[i] = loaded[i][rnn::kSaved].Widen() + final_grads[i].Widen());
      Pin(state_grad[i] = State(chunk, i) + loaded[i][rnn::kSaved + 1].Widen());
    }
    char* to = slots_.At(round, chunk);
    Pin(to);
    if (!kFirst) ReceiveShares(round, chunk, h_grad);

    float grads[rnn::kGateGrads][kCount], third[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float own[rnn::kGateGrads];
      slopes[i].Apply(r_.cell, (last ? 0 : h_grad[i]) + y_grad[i], state_grad[i], own);
      for (int gate = 0; gate < rnn::kGateGrads; ++gate)
        grads[gate][i] = site.active & HasUnit(i) ? own[gate] : 0;
      third[i] = r_.cell == rnn::Cell::kGru ? grads[3][i] : grads[2][i];
    }
    const bool publishes = Publishes(chunk);
    Publish(to, publishes, grads[0], TagOf(round));
    Publish(to + slots_.part_bytes, publishes, grads[1], TagOf(round));
    Publish(to + 2 * slots_.part_bytes, publishes, third, TagOf(round));
    Publish(to + 3 * slots_.part_bytes, publishes & (gates_ == 4), grads[3], TagOf(round));
    if (!kFirst && chunks_ == 1) shared_.Empty().Signal();

    O* gate_grads = Place(r_.gate_grads, site, rnn::kGateGrads * hidden_);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (site.active) State(chunk, i) = state_grad[i];
      for (int gate = 0; gate < rnn::kGateGrads; ++gate) {
        StoreIf(Has(chunk, i) & (site.step >= 0), gate_grads + gate * hidden_ + i, grads[gate][i]);
      }
      StoreIf((site.step < 0) & (site.length > 0) & HasUnit(i), h + i, h_grad[i]);
    }
  }

  __device__ void FetchGrads(const Site& site,
                             Pending<T> (&loaded)[kCount][rnn::kSaved + 2]) const {
    const T* gates = Place(r_.gates, site, r_.gate_pitch);
    const unsigned batch = batch_ + site.chunk * kChunkRows, time = site.time;
    const T *y_grad = r_.y_grad.At(batch, time) + unit_,
            *cells_grad = r_.cells_grad.At(batch, time) + unit_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool wanted = site.active & HasUnit(i);
      for (int value = 0; value < rnn::kSaved; ++value)
        loaded[i][value].LoadIf(wanted, gates + value * hidden_ + i);
      loaded[i][rnn::kSaved].LoadIf(wanted, y_grad + i);
      loaded[i][rnn::kSaved + 1].LoadIf(wanted, cells_grad + i);
    }
    const bool wanted = site.active & (site.step >= kPrefetchSteps) & HasUnit(0);
    const int quarter = thread_ % 4, ahead = r_.reverse ? kPrefetchSteps : -kPrefetchSteps;
    PrefetchIf(wanted, gates + (quarter * hidden_ - GatesAhead()));
    PrefetchIf(wanted & (quarter == 0), gates + (4 * hidden_ - GatesAhead()));
    PrefetchIf(wanted & (quarter == 1), y_grad + ahead * r_.y_grad.time_stride);
    PrefetchIf(wanted & (quarter == 2) & (r_.cells_grad.time_stride != 0),
               cells_grad + ahead * r_.cells_grad.time_stride);
  }

  // The mailboxes are [groups][chunks][blocks][4 senders][kCount][kCellThreads]. One slot is
  // enough, since a block reads its mail before it publishes what the next mail is computed from.
  __device__ uint32_t* Mailbox(int chunk) const {
    const unsigned index = (blockIdx.y * plan_.chunks + chunk) * plan_.blocks + blockIdx.x;
    return mailboxes_ + (index * 4 * kCells + thread_);
  }

  __device__ void SendShares(int round, int chunk) {
    const int gate = gates_ == 4 ? blockIdx.x % 4 : blockIdx.x % 3;
    uint32_t* first =
        Mailbox(chunk) - 3 * gate * kCells;  // this sender's place at the team's first
    Pin(first);
    float shares[kCount][4];
    Gather(shares);
#pragma unroll
    for (int at = 0; at < 4 * kCount; ++at) {
      const int i = at % kCount, block = at / kCount;
      StoreWordIf(HasRow(chunk) & (block < 3 || gates_ == 4),
                  first + 4 * block * kCells + i * kCellThreads,
                  Tagged(Unscaled(shares[i][block]), round & 1));
    }
  }

  __device__ void ReceiveShares(int round, int chunk, float (&sums)[kCount]) const {
    const uint32_t* from = Mailbox(chunk);
    const uint32_t tag = round & 1;
    uint32_t words[4 * kCount];
    for (uint32_t& word : words) word = tag;
    for (int retries = 0;; CountRetry(retries)) {
      uint32_t stale = 0;
#pragma unroll
      for (int at = 0; at < 4 * kCount; ++at) {
        LoadWordIf(Has(chunk, 0) & (at < 3 * kCount || gates_ == 4), from + at * kCellThreads,
                   words[at]);
      }
      for (uint32_t word : words) stale |= word ^ tag;
      if (!__any_sync(~0u, stale & 1)) break;
    }
#pragma unroll
    for (int at = 0; at < 4 * kCount; ++at) sums[at % kCount] += __uint_as_float(words[at] & ~1u);
  }

  __device__ void StoreStates() const {
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      for (int i = 0; i < kCount; ++i)
        StoreIf(Has(chunk, i), r_.state + StateIndex(chunk, i), State(chunk, i));
    }
  }

  const rnn::Recurrence<T, O>& r_;
  const Plan& plan_;
  const Shared<kPrecision, kUnits> shared_;
  Barrier full_ = Shared<kPrecision, kUnits>::Full();
  Slots slots_;
  const int thread_, row_, unit_, batch_;  // in the first chunk
  const int rows_, chunks_, hidden_, steps_, gates_, time_rows_, batch_rows_;
  int published_rows_;
  const float unscale_;
  const float4* const sums_;
  float* const states_;
  int* const lengths_;
  uint32_t* const mailboxes_;
};

}  // namespace seqfuse::gpu::persistent
