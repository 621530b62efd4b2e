// A whole layer on either device: the large matrix products, around the recurrence.
//
//   forward    gates = x W_ih^T for all steps, then the recurrence
//   backward   the recurrence, which gives the gates' gradients dg for all steps, and then
//              dx = dg W_ih,  dW_ih = dg^T x,  dW_hh = dg^T (each step's previous h)
//
// A backend has `context`, `kUnits`, the number of units in its widest access, and these:
//
//   Gemm(out, a, b, adds)
//   Hold(b, products)                 prepares a b that is used again and again
//   Share(b, rows)                    does so for the next few large products
//   ForRows(rows, widest_loop, task)
//   ForSteps(sizes, body)             calls `body(team)`, with `ForRows` and a `Gemm` of a held b
//   ForBoth(body)                     calls `body(backend, direction)` for both, perhaps at once
//   CutCost(problem)                  in tokens of a packed batch's padding
//   Folds(problem)                    whether to run a projected layer as folding.h does
//   WantsInputSums(problem)           see Recurrence
//   RunPersistent(recurrence, weight, initial_h, backward)    returns false if it declines
#pragma once

#include <numeric>

#include "kernels/fusion/common/rnn/folding.h"
#include "kernels/fusion/common/rnn/packing.h"
#include "kernels/fusion/common/rnn/stepwise.h"

namespace seqfuse::rnn {

// One direction. RunLayer calls its phases in their order.
template <typename Backend, typename T, typename O>
class Layer {
 public:
  using Acc = AccumulatorOf<T>;

  Layer(Backend& backend, const Direction<Acc>& direction)
      : backend_(backend), context_(backend.context), p_(direction), r_{} {
    static_cast<Sizes&>(r_) = p_.sizes;
    static_cast<Carried<Acc>&>(r_) = direction.carried;
    weight_ih_ = Operand<O>(backend_, p_.weight_ih, r_.GateWidth(), p_.input_size);
    p_.backward ? PrepareBackward() : PrepareForward();
  }

  // The recurrence, and backward the weights' gradients. It may have a backend of its own. With
  // `borrows`, it may use the memory of x's gradient.
  void Run(Backend& backend, bool borrows) {
    Recur(backend);
    if (!p_.backward) return;
    MultiplyOutGrads(backend, borrows);
    if (p_.bias_ih_grad || p_.bias_hh_grad) SumBiasGrads(backend);
  }

  void FindInputGrad(bool adds) {
    backend_.Gemm(Output(p_.x_grad, r_.Rows(), p_.input_size),
                  GateGrads().Columns(0, r_.GateWidth()), weight_ih_, adds);
  }

 private:
  // What the recurrence reads from the op's own tensors. The last two may be absent.
  struct RecurrentInputs {
    View weight_hh, weight_ho, initial_h;
  };

  void Recur(Backend& backend) {
    if (!p_.projects || !backend.Folds(p_))
      return RecurInSpans(backend, r_, {p_.weight_hh, p_.weight_ho, p_.initial_h});
    RecurFolded(backend, r_, p_, [&](Recurrence<T, O>& plain, const View& weight) {
      RecurInSpans(backend, plain, {weight, {}, {}});
    });
  }

  void PrepareForward() {
    const int64_t rows = r_.Rows(), width = r_.GateWidth();
    r_.y = static_cast<T*>(p_.y.values.data);
    r_.y_pitch = p_.y.Pitch(r_.output);
    r_.cells = static_cast<T*>(p_.cells.values.data);
    r_.cell_pitch = p_.cells.Pitch(r_.hidden);
    r_.save = bool(p_.saved);
    r_.gate_pitch = r_.save ? p_.saved.Pitch(kSaved * r_.hidden) : width;
    r_.gates = static_cast<T*>(p_.saved.values.data);
    if (backend_.WantsInputSums(p_)) {
      r_.input_sums = context_.Workspace<Acc>(rows * width);
    } else if (!r_.save) {
      r_.gates = context_.Workspace<T>(rows * width);
    }
    // What x holds in the padding stays in rows that nothing reads.
    const Context::Scope copy(context_);
    backend_.Gemm(r_.input_sums ? Dense(r_.input_sums, rows, width)
                                : Matrix{r_.gates, DTypeOf<T>(), rows, width, r_.gate_pitch},
                  Sequence<O>(backend_, p_.x, p_.input_size, /*copies=*/false),
                  weight_ih_.Transposed());
  }

  void PrepareBackward() {
    const int64_t rows = r_.Rows(), hidden = r_.hidden;
    const Matrix saved =
        Sequence<T>(backend_, p_.saved, kSaved * hidden, /*copies=*/!IsAligned(p_.saved));
    r_.gates = static_cast<T*>(saved.data);
    r_.gate_pitch = saved.pitch;
    r_.y_grad = Gradient(p_.y_grad, r_.output);
    r_.cells_grad = Gradient(p_.cells_grad, hidden);
    const int64_t grads = kGateGrads * hidden, whole = 16 / sizeof(O);
    r_.grad_pitch = CeilDiv(grads, whole) * whole;
    r_.gate_grads = context_.Workspace<O>(rows * r_.grad_pitch);
    if (r_.grad_pitch > grads)
      backend_.ForRows(rows, whole, ClearMargins<O>{r_.gate_grads, grads, r_.grad_pitch});
    if (!r_.packed_rows && (p_.bias_ih_grad || p_.bias_hh_grad))
      r_.gate_grad_sums = context_.Workspace<Acc>(r_.batch_size * grads);
    if (p_.projects) {
      r_.output_grads = context_.Workspace<O>(rows * r_.output);
      r_.unprojected = context_.Workspace<O>(rows * hidden);
    }
  }

  // In a packed batch the states pass from span to span in place, since each takes their first
  // rows.
  void RecurInSpans(Backend& backend, Recurrence<T, O>& r, const RecurrentInputs& inputs) {
    if (!r.packed_rows) return RecurInSpan(backend, r, inputs, bool(inputs.initial_h));
    const std::vector<TimeSpan> spans = CutIntoSpans(StretchesOf(*p_.packing), backend.CutCost(p_));
    int64_t* lengths = backend.context.template Workspace<int64_t>(r.batch_size);
    for (size_t done = 0, last = spans.size() - 1; done <= last; ++done) {
      const size_t earlier = p_.backward ? last - done : done;  // spans, in forward order
      const TimeSpan& span = spans[r.reverse ? last - earlier : earlier];
      Recurrence<T, O> part = r;
      part.batch_size = span.most;
      part.seq_len = span.steps;
      part.step_rows = span.fewest;
      part.starts = r.starts + span.first_step;
      part.lengths = lengths;
      if (span.most == span.fewest) part.MakePlain(span.first_row);
      backend.ForRows(1, span.most, ClipLengths{span, r.lengths, lengths});
      RecurInSpan(backend, part, inputs, inputs.initial_h || earlier > 0);
    }
  }

  void RecurInSpan(Backend& backend, Recurrence<T, O>& r, const RecurrentInputs& inputs,
                   bool has_initial_h) {
    const Context::Scope buffers(backend.context);
    const bool projects = bool(inputs.weight_ho);
    if (!projects && backend.RunPersistent(r, inputs.weight_hh, inputs.initial_h, p_.backward))
      return;
    r.gate_grad_sums = nullptr;
    const Matrix weight_hh = Operand<O>(backend, inputs.weight_hh, r.GateWidth(), r.output);
    const Matrix weight_ho =
        projects ? Operand<O>(backend, inputs.weight_ho, r.output, r.hidden) : Matrix{};
    const auto steps = p_.backward ? StepBackward<Backend, T, O> : StepForward<Backend, T, O>;
    steps(backend, r, weight_hh, projects ? &weight_ho : nullptr, has_initial_h);
  }

  static Matrix Output(const FloatPointer& to, int64_t rows, int64_t columns) {
    return {to.data, to.dtype, rows, columns, columns};
  }

  Matrix GateGrads() const {
    Matrix grads = Dense(r_.gate_grads, r_.Rows(), r_.grad_pitch);
    grads.margins = true;
    return grads;
  }

  void MultiplyOutGrads(Backend& backend, bool borrows) {
    const int64_t rows = r_.Rows(), hidden = r_.hidden, width = r_.GateWidth();
    const Matrix all_grads = GateGrads(), grads = all_grads.Columns(0, width);
    {
      const Context::Scope copy(backend.context);
      backend.Gemm(Output(p_.weight_ih_grad, width, p_.input_size), grads.Transposed(),
                   Sequence<O>(backend, p_.x, p_.input_size, /*copies=*/p_.lengths && !r_.starts));
    }
    {
      const Context::Scope copies(backend.context);
      const auto [later_grads, earlier] = PairWithPreviousH(backend, all_grads, borrows);
      const Matrix previous = backend.Share(earlier, width);
      const Matrix weight_hh_grad = Output(p_.weight_hh_grad, width, r_.output);
      const int64_t shared = r_.cell == Cell::kGru ? 2 * hidden : width;
      backend.Gemm(weight_hh_grad.Rows(0, shared), later_grads.Columns(0, shared).Transposed(),
                   previous);
      backend.Gemm(weight_hh_grad.Rows(shared, width - shared),
                   later_grads.Columns(width, width - shared).Transposed(), previous);
    }
    if (!p_.projects) return;
    backend.Gemm(Output(p_.weight_ho_grad, r_.output, hidden),
                 Dense(r_.output_grads, rows, r_.output).Transposed(),
                 Dense(r_.unprojected, rows, hidden));
  }

  // The gates' gradients, and the h that each row of them started from.
  std::pair<Matrix, Matrix> PairWithPreviousH(Backend& backend, const Matrix& grads, bool borrows) {
    const int64_t rows = r_.Rows(), step = r_.batch_size;
    if ((r_.time_major || step == 1) && !p_.lengths && !p_.initial_h && rows > 0) {
      const Matrix y = Sequence<O>(backend, p_.y, r_.output, /*copies=*/false);
      return {grads.Rows(r_.reverse ? 0 : step, rows - step),
              y.Rows(r_.reverse ? step : 0, rows - step)};
    }
    // x's gradient comes last, so until then its memory can hold them.
    const bool fits = borrows && p_.input_size * sizeof(T) >= r_.output * sizeof(O);
    O* earlier = fits ? static_cast<O*>(p_.x_grad.data)
                      : backend.context.template Workspace<O>(rows * r_.output);
    backend.ForRows(rows, r_.output,
                    StageSequence<O>{r_, r_.lengths, p_.y, earlier, r_.output, true, p_.initial_h});
    return {grads, Dense(earlier, rows, r_.output)};
  }

  // They are the column sums of the gates' gradients.
  void SumBiasGrads(Backend& backend) {
    const int64_t width = kGateGrads * r_.hidden;
    const Acc* partials = r_.gate_grad_sums;
    int64_t slices = r_.batch_size;
    const auto reduce = [&](auto* values, int64_t rows, int64_t pitch) {
      slices = std::min<int64_t>(rows / 32 + 1, 128);
      Acc* sums = backend.context.template Workspace<Acc>(slices * width);
      backend.ForRows(
          slices, width,
          SumRows<std::decay_t<decltype(*values)>>{values, rows, width, pitch, sums, slices});
      partials = sums;
    };
    if (!partials) reduce(r_.gate_grads, r_.Rows(), r_.grad_pitch);
    if (slices > 64) reduce(partials, slices, width);
    backend.ForRows(2 * GatesOf(r_.cell), r_.hidden,
                    StoreBiasGrads<Acc>{r_, partials, slices, {p_.bias_ih_grad, p_.bias_hh_grad}});
  }

  // The GPU moves two or four units at once where that divides hidden_size.
  bool IsAligned(const View& view) const {
    const int64_t first = reinterpret_cast<uintptr_t>(view.values.data) / sizeof(T);
    return (first | view.row_stride | view.time_stride) % std::gcd(r_.hidden, 4) == 0;
  }

  template <typename U>
  Matrix Sequence(Backend& backend, const View& view, int64_t columns, bool copies) {
    return SequenceOperand<U>(backend, r_, r_.lengths, view, columns, copies);
  }

  // An absent gradient is one row of zeros, which all tokens share.
  Tokens<T> Gradient(const View& view, int64_t columns) {
    if (!view) return {reinterpret_cast<T*>(r_.zeros), 0, 0};
    if (HasDenseRows<T>(view, columns) && IsAligned(view)) {
      return {static_cast<T*>(view.values.data), view.row_stride, view.time_stride};
    }
    const Matrix copy = Sequence<T>(backend_, view, columns, /*copies=*/true);
    return {static_cast<T*>(copy.data), r_.RowOf(1, 0) * columns, r_.RowOf(0, 1) * columns};
  }

  Backend& backend_;
  Context& context_;
  const Problem& p_;
  Recurrence<T, O> r_;
  Matrix weight_ih_;
};

template <typename T, typename O, typename Backend>
void RunLayer(Backend& backend, const Directions<AccumulatorOf<T>>& directions) {
  std::vector<Layer<Backend, T, O>> layers;
  layers.reserve(directions.size());
  for (const auto& direction : directions) layers.emplace_back(backend, direction);
  if (layers.size() == 1) {
    layers[0].Run(backend, /*borrows=*/true);
  } else {
    backend.ForBoth([&](Backend& own, int direction) {
      layers[direction].Run(own, /*borrows=*/direction == 1);
    });
  }
  if (!directions[0].backward) return;
  for (size_t i = 0; i < layers.size(); ++i) layers[i].FindInputGrad(/*adds=*/i > 0);
}

}  // namespace seqfuse::rnn
