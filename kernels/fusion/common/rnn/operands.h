// A layer's tensors as operands of matrix products. Each is used in place if its type and layout
// allow, and else copied.
#pragma once

#include "kernels/funcs/blas/gemm.h"
#include "kernels/fusion/common/rnn/staging.h"

namespace seqfuse::rnn {

template <typename Value>
Matrix Dense(Value* data, int64_t rows, int64_t columns) {
  return {data, DTypeOf<Value>(), rows, columns, columns};
}

inline View ViewOf(const Matrix& matrix) {
  return {{matrix.data, matrix.dtype}, matrix.pitch, 0, 1};
}

template <typename Value>
Matrix NewMatrix(Context& context, int64_t rows, int64_t columns) {
  return Dense(context.Workspace<Value>(rows * columns), rows, columns);
}

// A dense sequence in a new workspace.
inline View NewSequence(Context& context, const Sizes& sizes, DType dtype, int64_t width) {
  const FloatPointer values{context.Workspace<char>(sizes.Rows() * width * SizeOf(dtype)), dtype};
  if (sizes.packed_rows) return {values, width, width, 1};
  return {values, sizes.RowOf(1, 0) * width, sizes.RowOf(0, 1) * width, 1};
}

// Whether a view's rows are dense and of type O.
template <typename O>
bool HasDenseRows(const View& view, int64_t columns) {
  return view.values.dtype == DTypeOf<O>() && (view.column_stride == 1 || columns == 1);
}

template <typename O, typename Backend>
Matrix CopyOf(Backend& backend, const View& view, int64_t rows, int64_t columns) {
  const Matrix copy = NewMatrix<O>(backend.context, rows, columns);
  backend.ForRows(rows, columns, StageMatrix<O>{view, static_cast<O*>(copy.data), columns});
  return copy;
}

template <typename O, typename Backend>
Matrix Operand(Backend& backend, const View& view, int64_t rows, int64_t columns) {
  if (HasDenseRows<O>(view, columns) && view.row_stride >= columns)
    return {view.values.data, DTypeOf<O>(), rows, columns, view.row_stride};
  return CopyOf<O>(backend, view, rows, columns);
}

template <typename O, typename Backend>
Matrix Operand(Backend& backend, const Matrix& matrix) {
  return Operand<O>(backend, ViewOf(matrix), matrix.rows, matrix.columns);
}

// With a row for each token. A copy has zeros in the padding.
template <typename O, typename Backend>
Matrix SequenceOperand(Backend& backend, const Sizes& sizes, const int64_t* lengths,
                       const View& view, int64_t columns, bool copies) {
  const int64_t next_time = sizes.RowOf(0, 1), next_batch = sizes.RowOf(1, 0);
  const bool batch_is_inner = sizes.batch_size > 1 && next_batch == 1;
  const int64_t pitch = batch_is_inner ? view.row_stride : view.time_stride;
  const bool even = (sizes.seq_len <= 1 || view.time_stride == next_time * pitch) &&
                    (sizes.batch_size <= 1 || view.row_stride == next_batch * pitch);
  if (HasDenseRows<O>(view, columns) && even && pitch >= columns && !copies)
    return {view.values.data, DTypeOf<O>(), sizes.Rows(), columns, pitch};
  const Matrix copy = NewMatrix<O>(backend.context, sizes.Rows(), columns);
  backend.ForRows(
      sizes.Rows(), columns,
      StageSequence<O>{sizes, lengths, view, static_cast<O*>(copy.data), columns, false, View{}});
  return copy;
}

}  // namespace seqfuse::rnn
