// The cell warps: they turn the MMA warps' sums into the next vector, and move all else to and from
// global memory. common/rnn/cell.h has the maths. Only the code from the sums' arrival to Publish
// holds up the other blocks, so all that can be is done before it or after it.
//
// A kernel's `Exchange` class connects them to its MMA warps and to the other blocks. It has kUnits
// in a block, kRows in a chunk and kCount units in a thread, kWhole as in `Units`, the warp's
// `Chunks()`, shared memory for `States()` and `Rows()`, and for a round of a chunk:
//
//   PrepareAddress                  works out ahead where the round is published
//   ReduceSums, Publish             forward: adds up the MMA warps' sums, and sends the next h
//   SendPartials, ReceivePartials   backward: partial sums of h's gradient from the round before
//   PublishGrads                    backward: sends the gradients of the recurrent sums
#pragma once

#include "kernels/fusion/common/rnn/recurrence.h"
#include "kernels/fusion/gpu/rnn/common/accesses.cuh"
#include "kernels/fusion/gpu/rnn/common/scales.cuh"

namespace seqfuse::gpu::persistent {

inline constexpr int kPrefetchSteps = 4;  // how far ahead a step's inputs are brought into L2

template <typename T, typename O, Precision kPrecision, typename Exchange, bool kPacked>
class CellWarp {
 public:
  // The block's group has this many rows of the batch, from `first` on.
  __device__ CellWarp(const rnn::Recurrence<T, O>& r, const Exchange& exchange,
                      const uint32_t* largest, int first, int rows)
      : r_(r),
        exchange_(exchange),
        thread_(threadIdx.x - kMmaThreads),
        row_(thread_ * kCount / kUnits),
        unit_(blockIdx.x * kUnits + thread_ * kCount % kUnits),
        units_{int(r.hidden) - unit_},
        batch_(first + row_),
        rows_(rows),
        chunks_(exchange.Chunks()),
        hidden_(r.hidden),
        steps_(r.seq_len),
        gates_(rnn::GatesOf(r.cell)),
        time_rows_(r.RowOf(0, 1)),
        batch_rows_(r.RowOf(1, 0)),
        unscale_(kScaled ? Inverse(WeightScale(largest)) : 1),
        states_(exchange.States() + thread_),
        own_rows_(exchange.Rows() + row_) {
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (unit_ % kUnits == 0) {
        const int batch = batch_ + chunk * kChunkRows;
        own_rows_[chunk * kChunkRows] =
            HasRow(chunk) ? Row{int(r.lengths[batch]), kScaled ? RowScale(largest, batch) : 1}
                          : Row{0, 1};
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
    for (int chunk = 0; chunk < chunks_; ++chunk)
      units_.Store(HasRow(chunk), r_.state + StateIndex(chunk, 0),
                   [&](int i) { return State(chunk, i); });
  }

 private:
  __device__ void Forward() {
    // Prologue: publish the initial h. Only a GRU's third recurrent bias cannot join the input's.
    float biases[kCount][4] = {}, gated_biases[kCount] = {};
#pragma unroll
    for (int at = 0; at < 4 * kCount; ++at) {
      const int i = at / 4, gate = at % 4;
      if (gate >= gates_ || !HasUnit(i)) continue;
      const float recurrent = r_.biases[(gates_ + gate) * hidden_ + unit_ + i];
      const bool gated = gate == 2 && r_.cell == rnn::Cell::kGru;
      biases[i][gate] = r_.biases[gate * hidden_ + unit_ + i] + (gated ? 0 : recurrent);
      if (gated) gated_biases[i] = recurrent;
    }
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      float h[kCount];
      for (int i = 0; i < kCount; ++i)
        h[i] = Has(chunk, i) ? r_.h[StateIndex(chunk, i)] * ScaleOf(chunk) + 0.0f : 0;
      exchange_.PrepareAddress(0, chunk);
      exchange_.Publish(0, chunk, h);
    }

    Pending<T> loaded[4];
    Site next = FetchInputs(0, 0, loaded);
    while (next.step < steps_) {
      // Take this step's inputs, and start to load the next one's.
      const Site site = next;
      float input[kCount][4], state[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        for (int gate = 0; gate < 4; ++gate)
          FenceOperand(input[i][gate] = loaded[gate][i] + biases[i][gate]);
        state[i] = State(site.chunk, i);
      }
      float scale = ScaleOf(site.chunk), unscale = kScaled ? unscale_ * Inverse(scale) : 1;
      if (kScaled) FenceOperand(scale);
      if (kScaled) FenceOperand(unscale);
      const bool wraps = site.chunk + 1 == chunks_;
      next = FetchInputs(site.step + wraps, wraps ? 0 : site.chunk + 1, loaded);
      exchange_.PrepareAddress(site.step + 1, site.chunk);

      // Critical path: wait for the sums, run the cell and publish h.
      float sums[kCount][4], saved[kCount][rnn::kSaved], h[kCount], scaled[kCount];
      exchange_.ReduceSums(site.step, site.chunk, sums);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        for (float& sum : sums[i]) sum *= unscale;
        sums[i][2] += gated_biases[i];
      }
      const auto advance = [&](rnn::Cell cell) {
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          h[i] = rnn::CellForward<kApprox>(cell, input[i], sums[i], state[i], saved[i]);
      };
      r_.cell == rnn::Cell::kLstm ? advance(rnn::Cell::kLstm) : advance(rnn::Cell::kGru);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        h[i] = site.active & HasUnit(i) ? h[i] : 0;
        scaled[i] = h[i] * scale;
      }
      exchange_.Publish(site.step + 1, site.chunk, scaled);
      StoreOutputs(site, h, state, saved);
    }
  }

  __device__ void Backward() {
    Grads next = FetchGrads(0, 0);
    for (int chunk = 0; chunk < chunks_; ++chunk) StepBackward<true>(0, chunk, next);
    for (int round = 1; round <= steps_; ++round) {
      for (int chunk = 0; chunk < chunks_; ++chunk) StepBackward<false>(round, chunk, next);
    }
    if (!r_.gate_grad_sums) return;
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      float* sums = r_.gate_grad_sums + unit_ +
                    int64_t{batch_ + chunk * kChunkRows} * rnn::kGateGrads * hidden_;
#pragma unroll
      for (int gate = 0; gate < rnn::kGateGrads; ++gate)
        units_.Store(HasRow(chunk), sums + gate * hidden_,
                     [&](int i) { return chunk == 0 ? grad_sums_[gate][i] : 0; });
    }
  }

  static constexpr int kUnits = Exchange::kUnits, kCount = Exchange::kCount,
                       kChunkRows = Exchange::kRows;
  static constexpr int kThreads = kChunkRows * kUnits / kCount;
  static_assert(32 % (kUnits / kCount) == 0, "a row's threads are in one warp");
  static constexpr bool kApprox = kPrecision != Precision::kFloat32,
                        kScaled = kPrecision == Precision::kTf32;
  using OwnUnits = Units<kCount, Exchange::kWhole>;
  template <typename Value>
  using Pending = typename OwnUnits::template Pending<Value>;

  // Where a thread's cells are at one step.
  struct Site {
    int step, chunk, length, position;
    unsigned row;
    bool active;
  };

  // What a backward step reads: the saved values, and the gradients of y, c and the final h.
  struct Grads {
    Site site;
    Pending<T> saved[rnn::kSaved], y, cells;
    Pending<float> h;
  };

  __device__ bool HasRow(int chunk) const { return chunk * kChunkRows + row_ < rows_; }
  __device__ bool HasUnit(int i) const { return units_.Has(i); }
  __device__ bool Has(int chunk, int i) const { return HasRow(chunk) & HasUnit(i); }

  __device__ float& State(int chunk, int i) const {
    return states_[(chunk * kCount + i) * kThreads];
  }
  __device__ float ScaleOf(int chunk) const {
    return kScaled ? own_rows_[chunk * kChunkRows].scale : 1;
  }

  __device__ int64_t StateIndex(int chunk, int i) const {
    return int64_t{batch_ + chunk * kChunkRows} * hidden_ + unit_ + i;
  }

  __device__ Site SiteOf(int step, int chunk) const {
    const int length = own_rows_[chunk * kChunkRows].length;
    const bool active = static_cast<unsigned>(step) < static_cast<unsigned>(length);
    int position = r_.reverse & active ? length - 1 - step : step;
    if (kPacked && active) position = r_.starts[position];
    return {step,
            chunk,
            length,
            position,
            unsigned(position * time_rows_ + (batch_ + chunk * kChunkRows) * batch_rows_),
            active};
  }

  // Whether the tensors have a row for it, if only of padding.
  __device__ bool Exists(const Site& site) const {
    return HasRow(site.chunk) & (site.active | !kPacked);
  }

  // The thread's first unit in a site's row of a matrix.
  template <typename Value>
  __device__ Value* Place(Value* matrix, const Site& site, unsigned pitch) const {
    return matrix + unit_ + uint64_t{site.row} * pitch;
  }

  // From a row of `gates` to the one that is kPrefetchSteps later in the forward pass.
  __device__ int64_t GatesAhead() const {
    return (r_.reverse ? -kPrefetchSteps : kPrefetchSteps) *
           ((kPacked ? r_.step_rows : time_rows_) * r_.gate_pitch);
  }

  __device__ Site FetchInputs(int step, int chunk, Pending<T> (&loaded)[4]) const {
    const Site site = SiteOf(step, chunk);
    const T* gates = Place(r_.gates, site, r_.gate_pitch);
#pragma unroll
    for (int gate = 0; gate < 4; ++gate)
      loaded[gate] = units_.Load(site.active & (gate < 3 || gates_ == 4), gates + gate * hidden_);
    const int gate = thread_ % 4;
    PrefetchIf((step + kPrefetchSteps < site.length) & (gate < gates_) & HasUnit(0),
               gates + (GatesAhead() + gate * hidden_));
    return site;
  }

  __device__ void StoreOutputs(const Site& site, const float (&h)[kCount],
                               const float (&state)[kCount],
                               float (&saved)[kCount][rnn::kSaved]) const {
    const bool has_row = Exists(site);
    const auto h_of = [&](int i) { return h[i]; };
    for (int i = 0; i < kCount; ++i) {
      if (site.active) State(site.chunk, i) = state[i];
    }
    units_.Store(has_row, Place(r_.y, site, r_.y_pitch), h_of);
    units_.Store(has_row & (r_.cells != nullptr), Place(r_.cells, site, r_.cell_pitch),
                 [&](int i) { return site.active ? state[i] : 0; });
    if (r_.save) {
      T* gates = Place(r_.gates, site, r_.gate_pitch);
#pragma unroll
      for (int i = 0; i < kCount; ++i) rnn::EncodeSaved<T>(r_.cell, saved[i]);
#pragma unroll
      for (int value = 0; value < rnn::kSaved; ++value)
        units_.Store(has_row, gates + value * hidden_,
                     [&](int i) { return site.active ? saved[i][value] : 0; });
    }
    if (site.step == site.length - 1) units_.Store(true, r_.h + StateIndex(site.chunk, 0), h_of);
  }

  // Round n takes the product of round n - 1, and does step T - 1 - n. Round T only stores it.
  template <bool kFirst>
  __device__ void StepBackward(int round, int chunk, Grads& next) {
    const Site site = next.site;
    const bool last = site.active & (site.step == site.length - 1);
    float* const h = r_.h + StateIndex(chunk, 0);
    if (!kFirst) exchange_.SendPartials(round, chunk);

    // While the partial sums travel, work out the derivatives and start the next step's loads.
    rnn::CellSlopes<float> slopes[kCount];
    float y_grad[kCount], state_grad[kCount], h_grad[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float saved[rnn::kSaved];
      for (int value = 0; value < rnn::kSaved; ++value) saved[value] = next.saved[value][i];
      rnn::DecodeSaved<T>(r_.cell, saved);
      slopes[i] = rnn::CellSlopes<float>::Of<kApprox>(r_.cell, saved);
      for (float& slope : slopes[i].gates) FenceOperand(slope);
      FenceOperand(slopes[i].into_state);
      FenceOperand(y_grad[i] = next.y[i] + next.h[i]);
      FenceOperand(state_grad[i] = State(chunk, i) + next.cells[i]);
    }
    const bool wraps = chunk + 1 == chunks_;
    next = FetchGrads(round + wraps, wraps ? 0 : chunk + 1);
    exchange_.PrepareAddress(round, chunk);

    // Critical path: wait for h's gradient, and publish those of the gates.
    if (!kFirst) exchange_.ReceivePartials(round, chunk, Has(chunk, 0), h_grad);
    float grads[rnn::kGateGrads][kCount], recurrent[4][kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float own[rnn::kGateGrads];
      if (kScaled) h_grad[i] *= unscale_;
      slopes[i].Apply(r_.cell, (last ? 0 : h_grad[i]) + y_grad[i], state_grad[i], own);
      for (int gate = 0; gate < rnn::kGateGrads; ++gate)
        grads[gate][i] = site.active & HasUnit(i) ? own[gate] : 0;
      for (int gate = 0; gate < 4; ++gate) recurrent[gate][i] = grads[gate][i];
      if (r_.cell == rnn::Cell::kGru) recurrent[2][i] = grads[3][i];
    }
    exchange_.PublishGrads(round, chunk, recurrent);

    // Epilogue: store them for the large products.
    O* gate_grads = Place(r_.gate_grads, site, r_.grad_pitch);
#pragma unroll
    for (int gate = 0; gate < rnn::kGateGrads; ++gate)
      units_.Store(Exists(site) & (site.step >= 0), gate_grads + gate * hidden_,
                   [&](int i) { return grads[gate][i]; });
    for (int i = 0; i < kCount; ++i) {
      if (site.active) State(chunk, i) = state_grad[i];
      for (int gate = 0; gate < rnn::kGateGrads; ++gate) grad_sums_[gate][i] += grads[gate][i];
    }
    units_.Store((site.step < 0) & (site.length > 0), h, [&](int i) { return h_grad[i]; });
  }

  __device__ Grads FetchGrads(int round, int chunk) const {
    Grads grads{SiteOf(steps_ - 1 - round, chunk)};
    const Site& site = grads.site;
    const T* gates = Place(r_.gates, site, r_.gate_pitch);
    const unsigned batch = batch_ + site.chunk * kChunkRows, position = site.position;
    const T *y_grad = r_.y_grad.At(batch, position) + unit_,
            *cells_grad = r_.cells_grad.At(batch, position) + unit_;
#pragma unroll
    for (int value = 0; value < rnn::kSaved; ++value)
      grads.saved[value] = units_.Load(site.active, gates + value * hidden_);
    grads.y = units_.Load(site.active, y_grad);
    grads.cells = units_.Load(site.active, cells_grad);
    grads.h =
        units_.Load(site.active & (site.step == site.length - 1), r_.h + StateIndex(chunk, 0));
    const bool wanted = site.active & (site.step >= kPrefetchSteps) & HasUnit(0);
    const int quarter = thread_ % 4;
    const int ahead =
        (r_.reverse ? kPrefetchSteps : -kPrefetchSteps) * (kPacked ? int(r_.step_rows) : 1);
    PrefetchIf(wanted, gates + (quarter * hidden_ - GatesAhead()));
    PrefetchIf(wanted & (quarter == 0), gates + (4 * hidden_ - GatesAhead()));
    PrefetchIf(wanted & (quarter == 1), y_grad + ahead * r_.y_grad.time_stride);
    PrefetchIf(wanted & (quarter == 2) & (r_.cells_grad.time_stride != 0),
               cells_grad + ahead * r_.cells_grad.time_stride);
    return grads;
  }

  const rnn::Recurrence<T, O>& r_;
  Exchange exchange_;
  const int thread_, row_, unit_;
  const OwnUnits units_;
  const int batch_;  // in the first chunk
  const int rows_, chunks_, hidden_, steps_, gates_, time_rows_, batch_rows_;
  const float unscale_;  // undoes the weights' scale
  float* const states_;
  Row* const own_rows_;
  float grad_sums_[rnn::kGateGrads][kCount] = {};  // over all steps and chunks
};

// Looking up a packed batch's rows would cost the others up to a tenth, so it has code of its own.
template <Precision kPrecision, bool kBackward, typename T, typename O, typename Exchange>
__device__ __forceinline__ void RunCells(const rnn::Recurrence<T, O>& r, const Exchange& exchange,
                                         const uint32_t* largest, int first, int rows) {
  if (r.starts) {
    CellWarp<T, O, kPrecision, Exchange, true>(r, exchange, largest, first, rows)
        .template Run<kBackward>();
  } else {
    CellWarp<T, O, kPrecision, Exchange, false>(r, exchange, largest, first, rows)
        .template Run<kBackward>();
  }
}

}  // namespace seqfuse::gpu::persistent
