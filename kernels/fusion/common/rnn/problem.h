// The layers and directions of an LSTM or a GRU, as the ops hand them to the kernels.
#pragma once

#include <string>
#include <vector>

#include "generated/ops.h"
#include "kernels/funcs/core/any_pointer.h"
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/fusion/common/rnn/cell.h"

namespace seqfuse::rnn {

// What the operands of the matrix products are rounded to on the GPU.
enum class Precision { kFloat32, kTf32, kBFloat16, kFloat16 };

// Raises unless `name` is "tf32", "fp32" or "bf16". Half tensors use their own type.
Precision PrecisionOf(DType dtype, const std::string& name);

// Raises unless `name` is "lstm" or "gru".
Cell CellNamed(const std::string& name);

inline constexpr int kMostProblems = 8;  // of a stack: the size of the op's arrays

// The tensors at the front of such an array that are given.
int CountGiven(const Tensor* array);

// A token's saved values are those of each problem, and then the outputs of all layers but the
// last. With several problems, zeros round them up to whole vectors.
inline int64_t SavedValues(int count, int directions, int64_t hidden, int64_t output) {
  return count * kSaved * hidden + (count - directions) * output;
}

inline int64_t SavedWidth(int count, int directions, int64_t hidden, int64_t output) {
  const int64_t whole = count == 1 ? 1 : 8;
  return CeilDiv(SavedValues(count, directions, hidden, output), whole) * whole;
}

// A sequence's tokens are its rows, in the order of x's first two axes, or as packing.h describes.
struct Sizes {
  Cell cell;
  bool reverse, time_major;
  int64_t batch_size, seq_len, hidden;
  int64_t output;  // proj_size, or else hidden

  // A packed batch's number of tokens, and each step's first row, which stack.h fills in.
  int64_t packed_rows = 0;
  const int64_t* starts = nullptr;

  SEQFUSE_HOST_DEVICE int64_t Rows() const {
    return packed_rows ? packed_rows : batch_size * seq_len;
  }
  SEQFUSE_HOST_DEVICE int64_t GateWidth() const { return GatesOf(cell) * hidden; }

  // Where a time lies on the tensors' time axis. In a packed batch both axes have a row's stride.
  SEQFUSE_HOST_DEVICE int64_t PositionOf(int64_t time) const {
    return starts ? starts[time] : time;
  }

  SEQFUSE_HOST_DEVICE int64_t RowOf(int64_t batch, int64_t position) const {
    if (starts) return position + batch;
    return time_major ? position * batch_size + batch : batch * seq_len + position;
  }

  SEQFUSE_HOST_DEVICE void Split(int64_t row, int64_t& batch, int64_t& time) const {
    if (starts) {
      time = 0;
      for (int64_t end = seq_len; end - time > 1;) {
        const int64_t middle = (time + end) / 2;
        starts[middle] <= row ? time = middle : end = middle;
      }
      batch = row - starts[time];
      return;
    }
    const int64_t inner = time_major ? batch_size : seq_len, outer = row / inner;
    batch = time_major ? row - outer * inner : outer;
    time = time_major ? outer : row - outer * inner;
  }

  // The token that a step works on. The steps from `length` on visit the padding.
  SEQFUSE_HOST_DEVICE int64_t TimeOf(int64_t step, int64_t length) const {
    return reverse && step < length ? length - 1 - step : step;
  }
};

// A strided tensor of up to three axes. An absent one reads as zeros.
struct View {
  FloatPointer values;
  int64_t row_stride = 0;  // of the batch axis, or of a weight's rows
  int64_t time_stride = 0, column_stride = 0;

  SEQFUSE_HOST_DEVICE explicit operator bool() const { return values.data != nullptr; }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE Acc At(int64_t row, int64_t column, int64_t time = 0) const {
    if (!values) return 0;
    return values.Load<Acc>(row * row_stride + time * time_stride + column * column_stride);
  }

  // It starts this many elements further on.
  View operator+(int64_t offset) const {
    return {values + offset, row_stride, time_stride, column_stride};
  }
  View From(int64_t column) const { return *this + column * column_stride; }

  // From row to row of an output with this many columns. An axis of size 1 has a stride of 0.
  SEQFUSE_HOST_DEVICE int64_t Pitch(int64_t columns) const {
    const bool by_row = row_stride && (!time_stride || row_stride < time_stride);
    return by_row ? row_stride : time_stride ? time_stride : columns;
  }
};

// One layer and direction.
struct Problem {
  Sizes sizes;
  int64_t input_size;
  DType dtype;
  Precision precision;
  bool projects;
  View x, weight_ih, weight_hh, weight_ho, bias_ih, bias_hh, initial_h, initial_c;
  IndexPointer lengths;
  int64_t lengths_stride;
  const std::vector<int64_t>* packing;  // the attribute

  // The forward op's outputs, and the backward op's inputs. `saved` is [rows, kSaved, hidden].
  View y, saved, cells;
  FloatPointer final_h, final_c;

  bool backward;
  View y_grad, final_h_grad, final_c_grad, cells_grad;
  FloatPointer x_grad, weight_ih_grad, weight_hh_grad, weight_ho_grad, bias_ih_grad, bias_hh_grad;
  FloatPointer initial_h_grad, initial_c_grad;
};

// The problems' y, `saved` and gradients of x and y, and x after the first layer, are left for
// stack.h to set.
struct Stack {
  std::vector<Problem> problems;  // [layers, directions]
  int directions = 1;
  View y, saved, y_grad;
  FloatPointer x_grad;
};

// For the arguments and outputs of any of the ops.
template <typename Args, typename Outs>
Stack Describe(const Context& context, const Args& args, const Outs& outs);

}  // namespace seqfuse::rnn
