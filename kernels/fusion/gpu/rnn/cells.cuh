// The cell warps: they turn the product's sums into the next vector, and move all else to and from
// global memory. common/rnn/cell.h has the maths.
//
// Only the stretch from the sums' arrival to Publish holds up the other blocks. So whatever can be
// worked out earlier is, and the results are stored afterwards.
//
// A link ties them to the rest. It has kUnits in a block, kRows in a chunk and kCount units in a
// thread, the warp's `Chunks()`, shared memory for `States()` and `Lengths()`, and for a round of a
// chunk:
//
//   Aim                         works out ahead where the round is published
//   Gather, Publish             forward: the product's sums, and the next h
//   SendShares, ReceiveShares   backward: h's gradient from the round before
//   PublishGrads                backward: the gradients of the recurrent sums
#pragma once

#include "kernels/fusion/gpu/rnn/accesses.cuh"
#include "kernels/fusion/gpu/rnn/launch.h"

namespace seqfuse::gpu::persistent {

inline constexpr int kPrefetchSteps = 4;  // how far ahead a step's inputs are brought into L2

template <typename T, typename O, typename Link>
class CellWarp {
 public:
  // The block's group has this many rows of the batch, from `first` on.
  __device__ CellWarp(const rnn::Recurrence<T, O>& r, const Link& link, int first, int rows)
      : r_(r),
        link_(link),
        thread_(threadIdx.x - kProductThreads),
        row_(thread_ * kCount / kUnits),
        unit_(blockIdx.x * kUnits + thread_ * kCount % kUnits),
        batch_(first + row_),
        rows_(rows),
        chunks_(link.Chunks()),
        hidden_(r.hidden),
        steps_(r.seq_len),
        gates_(rnn::GatesOf(r.cell)),
        time_rows_(r.RowOf(0, 1)),
        batch_rows_(r.RowOf(1, 0)),
        states_(link.States() + thread_ * kCount),
        lengths_(link.Lengths() + row_) {
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (unit_ % kUnits == 0) {
        lengths_[chunk * kChunkRows] = HasRow(chunk) ? r.lengths[batch_ + chunk * kChunkRows] : 0;
      }
      for (int i = 0; i < kCount; ++i)
        State(chunk, i) = Has(chunk, i) ? r.state[StateIndex(chunk, i)] : 0;
    }
    __syncwarp();
  }

  template <bool kBackward>
  __device__ void Run() {
    if constexpr (kBackward) {
      Backward();
    } else {
      Forward();
    }
    StoreStates();
  }

 private:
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
      link_.Aim(0, chunk), link_.Publish(0, chunk, h);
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
      link_.Aim(site.step + 1, site.chunk);

      float sums[kCount][4], saved[kCount][rnn::kSaved], h[kCount];
      link_.Gather(site.step, site.chunk, sums);
#pragma unroll
      for (int at = 0; at < 4 * kCount; ++at) {
        sums[at / 4][at % 4] += biases[at / 4][1][at % 4];
      }
      const auto advance = [&](rnn::Cell cell) {
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          h[i] = rnn::CellForward<Link::kRough>(cell, input[i], sums[i], state[i], saved[i]);
      };
      r_.cell == rnn::Cell::kLstm ? advance(rnn::Cell::kLstm) : advance(rnn::Cell::kGru);
#pragma unroll
      for (int i = 0; i < kCount; ++i) h[i] = site.active & HasUnit(i) ? h[i] : 0;
      link_.Publish(site.step + 1, site.chunk, h);
      StoreOutputs(site, h, state, saved);
    }
  }

  __device__ void Backward() {
    Grads next = FetchGrads(0, 0);
    for (int chunk = 0; chunk < chunks_; ++chunk) StepBackward<true>(0, chunk, next);
    for (int round = 1; round <= steps_; ++round) {
      for (int chunk = 0; chunk < chunks_; ++chunk) StepBackward<false>(round, chunk, next);
    }
  }

  static constexpr int kUnits = Link::kUnits, kCount = Link::kCount, kChunkRows = Link::kRows;
  static constexpr int kCells = kChunkRows * kUnits;

  // Where a thread's cells are at one step.
  struct Site {
    int step, chunk, length, time;
    unsigned row;
    bool active;
  };

  // What a backward step reads: the saved values, and the gradients of y, the cells and the final
  // h.
  struct Grads {
    Site site;
    Pending<T> loaded[kCount][rnn::kSaved + 2];
    Pending<float> finals[kCount];
  };

  __device__ bool HasRow(int chunk) const { return chunk * kChunkRows + row_ < rows_; }
  __device__ bool HasUnit(int i) const { return unit_ + i < hidden_; }
  __device__ bool Has(int chunk, int i) const { return HasRow(chunk) & HasUnit(i); }

  __device__ float& State(int chunk, int i) const { return states_[chunk * kCells + i]; }

  __device__ int64_t StateIndex(int chunk, int i) const {
    return int64_t{batch_ + chunk * kChunkRows} * hidden_ + unit_ + i;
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
  __device__ void StepBackward(int round, int chunk, Grads& next) {
    const Site site = next.site;
    const auto& loaded = next.loaded;
    const bool last = site.active & (site.step == site.length - 1);
    float* const h = r_.h + StateIndex(chunk, 0);
    if (!kFirst) link_.SendShares(round, chunk);

    rnn::CellSlopes<float> slopes[kCount];
    float y_grad[kCount], state_grad[kCount], h_grad[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float saved[rnn::kSaved];
      for (int value = 0; value < rnn::kSaved; ++value) saved[value] = loaded[i][value].Widen();
      slopes[i] = rnn::CellSlopes<float>::Of<Link::kRough>(r_.cell, saved);
      for (float& slope : slopes[i].gates) Pin(slope);
      Pin(slopes[i].into_state);
      Pin(y_grad[i] = loaded[i][rnn::kSaved].Widen() + next.finals[i].Widen());
      Pin(state_grad[i] = State(chunk, i) + loaded[i][rnn::kSaved + 1].Widen());
    }
    const bool wraps = chunk + 1 == chunks_;
    next = FetchGrads(round + wraps, wraps ? 0 : chunk + 1);
    link_.Aim(round, chunk);
    if (!kFirst) link_.ReceiveShares(round, chunk, Has(chunk, 0), h_grad);

    float grads[rnn::kGateGrads][kCount], recurrent[4][kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float own[rnn::kGateGrads];
      slopes[i].Apply(r_.cell, (last ? 0 : h_grad[i]) + y_grad[i], state_grad[i], own);
      for (int gate = 0; gate < rnn::kGateGrads; ++gate)
        grads[gate][i] = site.active & HasUnit(i) ? own[gate] : 0;
      for (int gate = 0; gate < 4; ++gate) recurrent[gate][i] = grads[gate][i];
      if (r_.cell == rnn::Cell::kGru) recurrent[2][i] = grads[3][i];
    }
    link_.PublishGrads(round, chunk, recurrent);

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

  __device__ Grads FetchGrads(int round, int chunk) const {
    Grads grads{SiteOf(steps_ - 1 - round, chunk)};
    const Site& site = grads.site;
    auto& loaded = grads.loaded;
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
      grads.finals[i].LoadIf(wanted & (site.step == site.length - 1), r_.h + StateIndex(chunk, i));
    }
    const bool wanted = site.active & (site.step >= kPrefetchSteps) & HasUnit(0);
    const int quarter = thread_ % 4, ahead = r_.reverse ? kPrefetchSteps : -kPrefetchSteps;
    PrefetchIf(wanted, gates + (quarter * hidden_ - GatesAhead()));
    PrefetchIf(wanted & (quarter == 0), gates + (4 * hidden_ - GatesAhead()));
    PrefetchIf(wanted & (quarter == 1), y_grad + ahead * r_.y_grad.time_stride);
    PrefetchIf(wanted & (quarter == 2) & (r_.cells_grad.time_stride != 0),
               cells_grad + ahead * r_.cells_grad.time_stride);
    return grads;
  }

  __device__ void StoreStates() const {
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      for (int i = 0; i < kCount; ++i)
        StoreIf(Has(chunk, i), r_.state + StateIndex(chunk, i), State(chunk, i));
    }
  }

  const rnn::Recurrence<T, O>& r_;
  Link link_;
  const int thread_, row_, unit_, batch_;  // in the first chunk
  const int rows_, chunks_, hidden_, steps_, gates_, time_rows_, batch_rows_;
  float* const states_;
  int* const lengths_;
};

}  // namespace seqfuse::gpu::persistent
