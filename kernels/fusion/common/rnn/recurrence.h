// The serial part of a layer, on buffers with dense rows. T is the tensors' type and O the
// operands'.
//
// Every row of `y`, `cells` and `gate_grads` is overwritten, with zeros past a sequence's length.
// A packed batch has no rows there.
#pragma once

#include "kernels/fusion/common/rnn/problem.h"

namespace seqfuse::rnn {

// A sequence whose channels are dense.
template <typename T>
struct Tokens {
  const T* data;
  int64_t batch_stride, time_stride;

  SEQFUSE_HOST_DEVICE const T* At(int64_t batch, int64_t time) const {
    return data + batch * batch_stride + time * time_stride;
  }
};

// What stack.h loads before a layer, and stores after it.
template <typename Acc>
struct Carried {
  int64_t* lengths;  // [batch_size], all valid
  Acc* biases;       // [2, gates, hidden]: b_ih, then b_hh
  Acc* zeros;        // as many as a token has outputs, or units

  // [batch_size, output] and [batch_size, hidden]. Forward, they go from the initial h and state
  // to the final ones. Backward, they go from the final ones' gradients to the initial ones'. A
  // GRU's h is its state as well, and has the sum of the two as its gradient.
  Acc *h, *state;
};

template <typename Acc>
struct Direction : Problem {
  Carried<Acc> carried;
};

// The one or two of a layer.
template <typename Acc>
using Directions = std::vector<Direction<Acc>>;

template <typename T, typename O>
struct Recurrence : Sizes, Carried<AccumulatorOf<T>> {
  using Acc = AccumulatorOf<T>;

  // Forward, each row starts with W x, which with `save` gives way to the cell's saved values.
  T* gates;
  int64_t gate_pitch;
  bool save;
  T* y;      // [rows, output]
  T* cells;  // [rows, hidden], or null
  int64_t y_pitch, cell_pitch;

  // [rows, gates, hidden]. If a backend asks for it, W x is here instead, and not rounded.
  Acc* input_sums;

  Tokens<T> y_grad, cells_grad;
  O* gate_grads;  // each row starts with [kGateGrads, hidden]
  int64_t grad_pitch;

  // In a packed batch, the fewest rows from one of a sequence's tokens to the next.
  int64_t step_rows;

  // [batch_size, kGateGrads, hidden], with the same column sums, or null. Persistent kernels fill
  // it.
  Acc* gate_grad_sums;

  // With a projection, the backward pass also leaves the factors of its gradient.
  O* output_grads;  // [rows, output]
  O* unprojected;   // [rows, hidden]

  // Turns a packed span in which no sequence ends into a plain batch, which is quicker.
  void MakePlain(int64_t first_row) {
    const auto skip = [&](auto*& rows, int64_t pitch) {
      rows = rows ? rows + first_row * pitch : rows;
    };
    skip(gates, gate_pitch);
    skip(y, y_pitch);
    skip(cells, cell_pitch);
    skip(input_sums, GateWidth());
    skip(gate_grads, grad_pitch);
    skip(output_grads, output);
    skip(unprojected, hidden);
    for (Tokens<T>* tokens : {&y_grad, &cells_grad}) {
      skip(tokens->data, tokens->time_stride);
      tokens->time_stride *= batch_size;
    }
    starts = nullptr;
    packed_rows = 0;
    time_major = true;
  }
};

}  // namespace seqfuse::rnn
