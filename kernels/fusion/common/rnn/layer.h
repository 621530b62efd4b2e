// A whole layer on either device: the large matrix products, around the recurrence.
//
//   forward    gates = x W_ih^T for all steps, then the recurrence
//   backward   the recurrence, which gives the gates' gradients dg for all steps, and then
//              dx = dg W_ih,  dW_ih = dg^T x,  dW_hh = dg^T (each step's previous h)
//
// A backend has `context`, `Gemm(out, a, b)`, `Hold(b, products)`, which prepares a b that
// is used again and again, `Share(b, rows)`, which does so for the next few large products,
// `ForRows(rows, widest_loop, task)`, `ForSteps(sizes, body)`, which calls `body(team)` with
// something that has `ForRows` and a `Gemm` of held operands, `CutCost(sizes)` in tokens of a
// packed batch's padding, and `RunPersistent(recurrence, problem)`, which returns false if it
// declines.
#pragma once

#include <numeric>

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/fusion/common/rnn/one_token.h"
#include "kernels/fusion/common/rnn/packing.h"
#include "kernels/fusion/common/rnn/stepwise.h"

namespace seqfuse::rnn {

template <typename Backend, typename T, typename O>
class Layer {
 public:
  Layer(Backend& backend, const Problem& problem)
      : backend_(backend), context_(backend.context), p_(problem), r_{} {
    static_cast<Sizes&>(r_) = problem.sizes;
    r_.lengths = context_.Workspace<int64_t>(r_.batch_size);
    r_.biases = context_.Workspace<Acc>(2 * r_.GateWidth());
    r_.h = context_.Workspace<Acc>(r_.batch_size * r_.output);
    r_.state = context_.Workspace<Acc>(r_.batch_size * r_.hidden);
    weight_ih_ = Operand(p_.weight_ih, r_.GateWidth(), p_.input_size);
    if (p_.projects) weight_ho_ = Operand(p_.weight_ho, r_.output, r_.hidden);
  }

  void Forward() {
    Start(p_.initial_h, r_.cell == Cell::kGru ? p_.initial_h : p_.initial_c);
    r_.y = static_cast<T*>(p_.y.values.data);
    r_.cells = static_cast<T*>(p_.cells.data);
    r_.save = bool(p_.saved);
    r_.gate_pitch = r_.save ? kSaved * r_.hidden : r_.GateWidth();
    r_.gates = r_.save ? static_cast<T*>(p_.saved.values.data)
                       : context_.Workspace<T>(r_.Rows() * r_.gate_pitch);
    // What x holds in the padding stays in rows that nothing reads.
    backend_.Gemm(Matrix{r_.gates, DTypeOf<T>(), r_.Rows(), r_.GateWidth(), r_.gate_pitch},
                  Sequence<O>(p_.x, p_.input_size, /*copy=*/false), weight_ih_.Transposed());
    Recur();
    backend_.ForRows(r_.batch_size, r_.hidden,
                     StoreStates<T, O>{r_, p_.final_h, p_.final_c, false});
  }

  // A quicker forward pass, where `IsOneToken` holds.
  void Decode() {
    const int64_t rows = r_.batch_size, width = r_.GateWidth();
    Acc* input = context_.Workspace<Acc>(rows * width);
    Acc* recurrent = p_.initial_h ? context_.Workspace<Acc>(rows * width) : nullptr;
    backend_.Gemm(Dense(input, rows, width), Operand(p_.x, rows, p_.input_size),
                  weight_ih_.Transposed());
    if (recurrent) {
      backend_.Gemm(Dense(recurrent, rows, width), Operand(p_.initial_h, rows, r_.hidden),
                    RecurrentWeight().Transposed());
    }
    backend_.ForRows(rows, r_.hidden, OneToken<Acc>{p_, input, recurrent});
  }

  void Backward() {
    const int64_t rows = r_.Rows(), hidden = r_.hidden;
    Start(p_.final_h_grad, p_.final_c_grad);
    const Matrix saved = Sequence<T>(p_.saved, kSaved * hidden, /*copy=*/!IsAligned(p_.saved));
    r_.gates = static_cast<T*>(saved.data);
    r_.gate_pitch = saved.pitch;
    r_.y_grad = Gradient(p_.y_grad, r_.output);
    r_.cells_grad = Gradient(p_.cells_grad, hidden);
    const int64_t grads = kGateGrads * hidden, whole = 16 / sizeof(O);
    r_.grad_pitch = CeilDiv(grads, whole) * whole;
    r_.gate_grads = context_.Workspace<O>(rows * r_.grad_pitch);
    if (r_.grad_pitch > grads)
      backend_.ForRows(rows, whole, ClearMargins<O>{r_.gate_grads, grads, r_.grad_pitch});
    if (p_.projects) {
      r_.output_grads = context_.Workspace<O>(rows * r_.output);
      r_.unprojected = context_.Workspace<O>(rows * hidden);
    }
    Recur();
    backend_.ForRows(
        r_.batch_size, hidden,
        StoreStates<T, O>{r_, p_.initial_h_grad, p_.initial_c_grad, r_.cell == Cell::kGru});
    MultiplyOutGrads();
    if (p_.bias_ih_grad || p_.bias_hh_grad) SumBiasGrads();
  }

 private:
  using Acc = AccumulatorOf<T>;

  // The states pass from span to span in place, since each takes their first rows.
  void Recur() {
    if (spans_.empty()) return Recur(r_, bool(p_.initial_h));
    int64_t* lengths = context_.Workspace<int64_t>(r_.batch_size);
    for (size_t done = 0, last = spans_.size() - 1; done <= last; ++done) {
      const size_t earlier = p_.backward ? last - done : done;  // spans, in forward order
      const TimeSpan& span = spans_[r_.reverse ? last - earlier : earlier];
      Recurrence<T, O> part = r_;
      part.batch_size = span.most;
      part.seq_len = span.steps;
      part.step_rows = span.fewest;
      part.starts = r_.starts + span.first_step;
      part.lengths = lengths;
      if (span.most == span.fewest) part.MakePlain(span.first_row);
      backend_.ForRows(1, span.most, ClipLengths{span, r_.lengths, lengths});
      Recur(part, p_.initial_h || earlier > 0);
    }
  }

  void Recur(Recurrence<T, O>& r, bool has_initial_h) {
    if (backend_.RunPersistent(r, p_)) return;
    const Context::Scope buffers(context_);
    const auto steps = p_.backward ? StepBackward<Backend, T, O> : StepForward<Backend, T, O>;
    steps(backend_, r, RecurrentWeight(), p_.projects ? &weight_ho_ : nullptr, has_initial_h);
  }

  void MultiplyOutGrads() {
    const int64_t rows = r_.Rows(), hidden = r_.hidden, width = r_.GateWidth();
    const auto output = [](const FloatPointer& to, int64_t rows, int64_t columns) {
      return Matrix{to.data, to.dtype, rows, columns, columns};
    };
    Matrix all_grads = Dense(r_.gate_grads, rows, r_.grad_pitch);
    all_grads.margins = true;
    const Matrix grads = all_grads.Columns(0, width);
    {
      const Context::Scope copy(context_);
      backend_.Gemm(output(p_.weight_ih_grad, width, p_.input_size), grads.Transposed(),
                    Sequence<O>(p_.x, p_.input_size, /*copy=*/p_.lengths && !r_.starts));
    }
    {
      const Context::Scope copies(context_);
      const auto [later_grads, earlier] = PairWithPreviousH(all_grads);
      const Matrix previous = backend_.Share(earlier, width);
      const Matrix weight_hh_grad = output(p_.weight_hh_grad, width, r_.output);
      const int64_t shared = r_.cell == Cell::kGru ? 2 * hidden : width;
      backend_.Gemm(weight_hh_grad.Rows(0, shared), later_grads.Columns(0, shared).Transposed(),
                    previous);
      backend_.Gemm(weight_hh_grad.Rows(shared, width - shared),
                    later_grads.Columns(width, width - shared).Transposed(), previous);
    }
    backend_.Gemm(output(p_.x_grad, rows, p_.input_size), grads, weight_ih_);

    if (!p_.projects) return;
    backend_.Gemm(output(p_.weight_ho_grad, r_.output, hidden),
                  Dense(r_.output_grads, rows, r_.output).Transposed(),
                  Dense(r_.unprojected, rows, hidden));
  }

  // The gates' gradients, and the h that each row of them started from.
  std::pair<Matrix, Matrix> PairWithPreviousH(const Matrix& grads) {
    const int64_t rows = r_.Rows(), step = r_.batch_size;
    if ((r_.time_major || step == 1) && !p_.lengths && !p_.initial_h && rows > 0) {
      const Matrix y = Sequence<O>(p_.y, r_.output, /*copy=*/false);
      return {grads.Rows(r_.reverse ? 0 : step, rows - step),
              y.Rows(r_.reverse ? step : 0, rows - step)};
    }
    // x's gradient comes last, so until then its memory can hold them.
    const bool fits = p_.input_size * sizeof(T) >= r_.output * sizeof(O);
    O* earlier = fits ? static_cast<O*>(p_.x_grad.data) : context_.Workspace<O>(rows * r_.output);
    backend_.ForRows(
        rows, r_.output,
        StageSequence<O>{r_, r_.lengths, p_.y, earlier, r_.output, true, p_.initial_h});
    return {grads, Dense(earlier, rows, r_.output)};
  }

  // They are the column sums of the gates' gradients.
  void SumBiasGrads() {
    const int64_t width = kGateGrads * r_.hidden;
    const Acc* partials = r_.gate_grad_sums;
    int64_t slices = r_.batch_size;
    const auto reduce = [&](auto* values, int64_t rows, int64_t pitch) {
      slices = std::min<int64_t>(rows / 32 + 1, 128);
      Acc* sums = context_.Workspace<Acc>(slices * width);
      backend_.ForRows(
          slices, width,
          SumRows<std::decay_t<decltype(*values)>>{values, rows, width, pitch, sums, slices});
      partials = sums;
    };
    if (!partials) reduce(r_.gate_grads, r_.Rows(), r_.grad_pitch);
    if (slices > 64) reduce(partials, slices, width);
    backend_.ForRows(2 * GatesOf(r_.cell), r_.hidden,
                     StoreBiasGrads<Acc>{r_, partials, slices, {p_.bias_ih_grad, p_.bias_hh_grad}});
  }

  void Start(const View& h, const View& state) {
    if (r_.packed_rows) {
      const std::vector<Stretch> stretches = StretchesOf(*p_.packing);
      int64_t* starts = context_.Workspace<int64_t>(r_.seq_len + r_.batch_size);
      LayOut(backend_, stretches, starts, starts + r_.seq_len);
      r_.starts = starts;
      p_.lengths = {starts + r_.seq_len, /*wide=*/true};
      p_.lengths_stride = 1;
      spans_ = CutIntoSpans(stretches, backend_.CutCost(r_));
    }
    backend_.ForRows(
        r_.batch_size + 1, r_.GateWidth(),
        LoadStates<T, O>{r_, p_.lengths, p_.lengths_stride, h, state, p_.bias_ih, p_.bias_hh});
  }

  // Whether a view's rows are dense and of type U.
  template <typename U>
  static bool HasDenseRows(const View& view, int64_t columns) {
    return view.values.dtype == DTypeOf<U>() && (view.column_stride == 1 || columns == 1);
  }

  // The GPU moves two or four units at once where that divides hidden_size.
  bool IsAligned(const View& view) const {
    const int64_t first = reinterpret_cast<uintptr_t>(view.values.data) / sizeof(T);
    return (first | view.row_stride | view.time_stride) % std::gcd(r_.hidden, 4) == 0;
  }

  // The next three use a tensor in place if its type and layout allow, and else copy it.
  Matrix Operand(const View& view, int64_t rows, int64_t columns) {
    if (HasDenseRows<O>(view, columns) && view.row_stride >= columns) {
      return {view.values.data, DTypeOf<O>(), rows, columns, view.row_stride};
    }
    O* copy = context_.Workspace<O>(rows * columns);
    backend_.ForRows(rows, columns, StageMatrix<O>{view, copy, columns});
    return Dense(copy, rows, columns);
  }

  // A copy has zeros in the padding.
  template <typename U>
  Matrix Sequence(const View& view, int64_t columns, bool copy) {
    const int64_t next_time = r_.RowOf(0, 1), next_batch = r_.RowOf(1, 0);
    const bool batch_is_inner = r_.batch_size > 1 && next_batch == 1;
    const int64_t pitch = batch_is_inner ? view.row_stride : view.time_stride;
    const bool even = (r_.seq_len <= 1 || view.time_stride == next_time * pitch) &&
                      (r_.batch_size <= 1 || view.row_stride == next_batch * pitch);
    if (HasDenseRows<U>(view, columns) && even && pitch >= columns && !copy) {
      return {view.values.data, DTypeOf<U>(), r_.Rows(), columns, pitch};
    }
    U* dense = context_.Workspace<U>(r_.Rows() * columns);
    backend_.ForRows(r_.Rows(), columns,
                     StageSequence<U>{r_, r_.lengths, view, dense, columns, false, View{}});
    return Dense(dense, r_.Rows(), columns);
  }

  // An absent gradient is one row of zeros, which all tokens share.
  Tokens<T> Gradient(const View& view, int64_t columns) {
    if (!view) {
      T* zeros = context_.Workspace<T>(columns);
      context_.Fill(zeros, 0, columns * sizeof(T));
      return {zeros, 0, 0};
    }
    if (HasDenseRows<T>(view, columns) && IsAligned(view)) {
      return {static_cast<T*>(view.values.data), view.row_stride, view.time_stride};
    }
    const Matrix copy = Sequence<T>(view, columns, /*copy=*/true);
    return {static_cast<T*>(copy.data), r_.RowOf(1, 0) * columns, r_.RowOf(0, 1) * columns};
  }

  Matrix RecurrentWeight() { return Operand(p_.weight_hh, r_.GateWidth(), r_.output); }

  Backend& backend_;
  Context& context_;
  Problem p_;
  Recurrence<T, O> r_;
  std::vector<TimeSpan> spans_;  // of a packed batch
  Matrix weight_ih_{}, weight_ho_{};
};

}  // namespace seqfuse::rnn
