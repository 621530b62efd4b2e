// Runs a projected LSTM as a plain one, which has half as many exchanges in a step.
//
// With m = o tanh(c') and h = P m, the next step's U h is (U P) m. So the recurrence runs on m with
// the weights U P, and y = m P^T is one large product. The initial h enters through the first
// token's gates. Backward, m's gradient from outside is dy P, and h's from the next step is dg U.
#pragma once

#include "kernels/fusion/common/rnn/operands.h"

namespace seqfuse::rnn {

// The row of a step that a sequence has.
template <typename T, typename O>
SEQFUSE_HOST_DEVICE int64_t RowAtStep(const Recurrence<T, O>& r, int64_t batch, int64_t step) {
  return r.RowOf(batch, r.PositionOf(r.TimeOf(step, r.lengths[batch])));
}

// The three tasks have staging.h's form. This one has a row for each sequence, and adds U h.
template <typename T, typename O>
struct AddToFirstToken {
  Recurrence<T, O> r;
  View sums;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t batch, const Loop& loop) const {
    if (r.lengths[batch] == 0) return;
    T* gates = r.gates + RowAtStep(r, batch, 0) * r.gate_pitch;
    loop(r.GateWidth(),
         [&](int64_t i) { gates[i] = T(gates[i] + sums.At<AccumulatorOf<T>>(batch, i)); });
  }
};

// Sets each sequence's h to a matrix's row at its first step, or at its last.
template <typename T, typename O>
struct TakeEndToken {
  Recurrence<T, O> r;
  View matrix;
  bool last;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t batch, const Loop& loop) const {
    if (r.lengths[batch] == 0) return;
    const int64_t row = RowAtStep(r, batch, last ? r.lengths[batch] - 1 : 0);
    loop(r.output,
         [&](int64_t i) { r.h[batch * r.output + i] = matrix.At<AccumulatorOf<T>>(row, i); });
  }
};

// Stores a token's m, and all of its h's gradient.
template <typename T, typename O>
struct CollectProjectionFactors {
  using Acc = AccumulatorOf<T>;
  Recurrence<T, O> r;
  const Acc* earlier_grads;  // dg U

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t row, const Loop& loop) const {
    int64_t batch, time;
    r.Split(row, batch, time);
    const int64_t length = r.lengths[batch], next = r.TimeOf(time, length) + 1;
    O *grads = r.output_grads + row * r.output, *unprojected = r.unprojected + row * r.hidden;
    if (time >= length) {
      loop(r.output, [&](int64_t i) { grads[i] = O(0.0f); });
      return loop(r.hidden, [&](int64_t i) { unprojected[i] = O(0.0f); });
    }
    const Acc* later = next == length ? r.h + batch * r.output
                                      : earlier_grads + RowAtStep(r, batch, next) * r.output;
    const T *y_grad = r.y_grad.At(batch, r.PositionOf(time)), *gates = r.gates + row * r.gate_pitch;
    loop(r.output, [&](int64_t i) { grads[i] = O(later[i] + y_grad[i]); });
    loop(r.hidden, [&](int64_t unit) {
      Acc saved[kSaved];
      for (int i = 0; i < kSaved; ++i) saved[i] = gates[i * r.hidden + unit];
      DecodeSaved<T>(Cell::kLstm, saved);
      unprojected[unit] = O(saved[3] * CellTanh(saved));
    });
  }
};

// `recur(plain, weight)` runs the plain recurrence, whose initial h is zeros.
template <typename Backend, typename T, typename O, typename Recur>
void RecurFolded(Backend& backend, Recurrence<T, O>& r, const Problem& p, const Recur& recur) {
  using Acc = AccumulatorOf<T>;
  Context& context = backend.context;
  const Context::Scope buffers(context);
  const int64_t rows = r.Rows(), batch_size = r.batch_size, width = r.GateWidth();
  const Matrix weight_hh = Operand<O>(backend, p.weight_hh, width, r.output),
               weight_ho = Operand<O>(backend, p.weight_ho, r.output, r.hidden);
  const auto product = [&](auto type, const Matrix& a, const Matrix& b) {
    const Matrix out = NewMatrix<decltype(type)>(context, a.rows, b.columns);
    backend.Gemm(out, a, b);
    return out;
  };
  const auto h = [&] { return Operand<O>(backend, Dense(r.h, batch_size, r.output)); };
  const View weight = ViewOf(product(T{}, weight_hh, weight_ho));
  Recurrence<T, O> plain = r;
  plain.output = plain.y_pitch = r.hidden;

  if (!p.backward) {
    if (p.initial_h) {
      const View sums = ViewOf(product(Acc{}, h(), weight_hh.Transposed()));
      backend.ForRows(batch_size, width, AddToFirstToken<T, O>{r, sums});
    }
    plain.h = context.Workspace<Acc>(batch_size * r.hidden);
    context.Fill(plain.h, 0, batch_size * r.hidden * sizeof(Acc));
    plain.y = context.Workspace<T>(rows * r.hidden);
    recur(plain, weight);
    const Matrix y{r.y, DTypeOf<T>(), rows, r.output, r.y_pitch};
    backend.Gemm(y, Operand<O>(backend, Dense(plain.y, rows, r.hidden)), weight_ho.Transposed());
    return backend.ForRows(batch_size, r.output, TakeEndToken<T, O>{r, ViewOf(y), /*last=*/true});
  }

  {
    const Context::Scope unprojected_grads(context);
    const Matrix y_grad = SequenceOperand<O>(backend, r, r.lengths, p.y_grad, r.output, false);
    plain.y_grad = {static_cast<T*>(product(T{}, y_grad, weight_ho).data), r.RowOf(1, 0) * r.hidden,
                    r.RowOf(0, 1) * r.hidden};
    plain.h = static_cast<Acc*>(product(Acc{}, h(), weight_ho).data);
    recur(plain, weight);
  }
  r.gate_grad_sums = plain.gate_grad_sums;
  const Matrix earlier_grads =
      product(Acc{}, Dense(r.gate_grads, rows, r.grad_pitch).Columns(0, width), weight_hh);
  backend.ForRows(rows, r.hidden,
                  CollectProjectionFactors<T, O>{r, static_cast<Acc*>(earlier_grads.data)});
  backend.ForRows(batch_size, r.output, TakeEndToken<T, O>{r, ViewOf(earlier_grads), false});
}

}  // namespace seqfuse::rnn
