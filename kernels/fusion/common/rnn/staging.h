// The copies between a layer's tensors and its dense buffers.
//
// Each is a task for a backend's ForRows: `task(row, loop)` does one row, and calls
// `loop(count, body)` to have `body(column)` run for every column below `count`.
#pragma once

#include "kernels/fusion/common/rnn/recurrence.h"

namespace seqfuse::rnn {

template <typename O>
struct StageMatrix {
  View from;
  O* to;
  int64_t columns;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t row, const Loop& loop) const {
    loop(columns, [&](int64_t i) { to[row * columns + i] = O(from.At<AccumulatorOf<O>>(row, i)); });
  }
};

// Zeroes the padding. With `shifted`, a token gets the value of the step before it, or `initial`.
template <typename O>
struct StageSequence {
  Sizes sizes;
  const int64_t* lengths;
  View from;
  O* to;
  int64_t columns;
  bool shifted;
  View initial;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t row, const Loop& loop) const {
    int64_t batch, time;
    sizes.Split(row, batch, time);
    const int64_t length = lengths[batch], earlier = time + shifted * (sizes.reverse ? 1 : -1);
    const bool within = time < length && earlier >= 0 && earlier < length;
    const View source = within ? from : time < length ? initial : View{};
    const int64_t position = within ? sizes.PositionOf(earlier) : 0;
    loop(columns, [&](int64_t i) {
      to[row * columns + i] = O(source.At<AccumulatorOf<O>>(batch, i, position));
    });
  }
};

// Zeroes what follows the first `columns` of each row.
template <typename O>
struct ClearMargins {
  O* values;
  int64_t columns, pitch;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t row, const Loop& loop) const {
    loop(pitch - columns, [&](int64_t i) { values[row * pitch + columns + i] = O(0.0f); });
  }
};

// Task number i sums every `slices`-th row of `values` from i on, into row i of `partials`.
template <typename Value>
struct SumRows {
  using Acc = AccumulatorOf<Value>;
  const Value* values;
  int64_t rows, width, pitch;
  Acc* partials;
  int64_t slices;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t slice, const Loop& loop) const {
    constexpr int kRun = 8;  // rows that are read at once
    Acc* sums = partials + slice * width;
    loop(width, [&](int64_t i) { sums[i] = 0; });
    int64_t row = slice;
    for (; row + (kRun - 1) * slices < rows; row += kRun * slices) {
      loop(width, [&](int64_t i) {
        Acc sum = 0;
        for (int run = 0; run < kRun; ++run) sum += values[(row + run * slices) * pitch + i];
        sums[i] += sum;
      });
    }
    for (; row < rows; row += slices) {
      loop(width, [&](int64_t i) { sums[i] += values[row * pitch + i]; });
    }
  }
};

// Adds up `partials` [slices, kGateGrads, hidden]. A task is one gate of one of the two biases.
template <typename Acc>
struct StoreBiasGrads {
  Sizes sizes;
  const Acc* partials;
  int64_t slices;
  FloatPointer grads[2];  // of b_ih and b_hh

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t task, const Loop& loop) const {
    const FloatPointer& grad = grads[task % 2];
    const int gate = task / 2, source = task % 2 ? RecurrentGrad(sizes.cell, gate) : gate;
    loop(grad ? sizes.hidden : 0, [&](int64_t unit) {
      Acc sum = 0;
      for (int64_t slice = 0; slice < slices; ++slice)
        sum += partials[(slice * kGateGrads + source) * sizes.hidden + unit];
      grad.Store(gate * sizes.hidden + unit, sum);
    });
  }
};

}  // namespace seqfuse::rnn
