// What comes before and after the scan proper, on every path: the ends of the sequences, and the
// sums of the gradients' parts.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/fusion/common/mamba3/ends.h"

namespace seqfuse::mamba3 {

// Turns the terms into the gradients of adt, dt and trap.
struct FinishScalars {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    for (int64_t step = at.begin + team.lane; step < at.end; step += Team::kSize) {
      const Coord coord = at.At(step);
      const bool starts = step == at.first;
      Acc adt = 0, angle_dt = 0, g = 0, p = 0;
      for (int64_t slice = 0; slice < w.slices; ++slice) {
        const Acc* factor = &w.TermAt(slice, kFactor, coord);
        adt += w.TermAt(slice, kAdt, coord);
        angle_dt += w.TermAt(slice, kAngleDt, coord);
        g += *factor + w.TermAt(slice, kGamma, coord);
        p += factor[starts ? 0 : -1];
      }
      if (starts)
        p = w.folded_initial ? w.initial_weight_grads[at.sequence * w.heads + at.head] : 0;
      const Trapezoid<Acc> trapezoid = w.template TrapezoidAt<Acc>(coord);
      w.grads.adt.Store(coord, 0, adt);
      w.grads.dt.Store(coord, 0, trapezoid.DtGrad(g, p) + angle_dt);
      w.grads.trap.Store(coord, 0, trapezoid.TrapGrad(g, p));
    }
  }
};

// Sums [rows, count, width] over its middle axis. A task is kWidth channels.
template <typename T, int kWidth>
struct SumParts {
  const T* parts;
  int64_t count, width;
  FloatPointer sums;

  SEQFUSE_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t own = index * kWidth;
    const T* from = parts + own / width * count * width + own % width;
    AccumulatorOf<T> sum[kWidth] = {};
    if constexpr (kWidth == 1) {
      for (int64_t part = 0; part < count; ++part) sum[0] += from[part * width];
      sums.Store(own, sum[0]);
    } else {
      using Vector = AlignedVector<T, kWidth>;
      for (int64_t part = 0; part < count; ++part) {
        float values[kWidth];
        Vector::Load(from + part * width).Widen(values);
        for (int i = 0; i < kWidth; ++i) sum[i] += values[i];
      }
      Vector::Round(sum).Store(static_cast<T*>(sums.data) + own);
    }
  }
};

// Sums the parts of the gradients of the two biases and of d. A task is one of their elements.
template <typename Acc>
struct SumParameterParts {
  SumParts<Acc, 1> q_bias, k_bias, d;

  SEQFUSE_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t which = index / q_bias.width;
    const SumParts<Acc, 1>& sum = which == 0 ? q_bias : which == 1 ? k_bias : d;
    if (sum.sums) sum(index % q_bias.width);
  }
};

// `Part` is the type of the parts of q's and k's gradients.
template <typename Acc, typename Part, typename Backend>
class PrologueEpilogue {
 public:
  PrologueEpilogue(Backend& backend, const Problem& problem, const Spans& spans, int64_t slices,
                   int64_t span_length)
      : work{}, backend_(backend) {
    static_cast<Problem&>(work) = problem;
    work.spans = spans;
    work.slices = slices;
    work.span_length = span_length;
    if (work.initial.s) {
      work.folded_initial = NewStates(work.value_dim, work.key_dim);
      ForSequences<FoldInitialState>(backend, work, work.value_dim);
    }
    if (!work.backward) return;

    work.q_parts = PartsFor<Part>(work.grads.q, work.groups, work.key_dim);
    work.k_parts = PartsFor<Part>(work.grads.k, work.groups, work.key_dim);
    work.angle_parts = PartsFor<Acc>(work.grads.angles, work.angle_heads, work.angles);
    // The terms have been used by the time that the angles' parts are summed.
    const bool reuses = work.angle_parts.values.data != work.grads.angles.values.data &&
                        work.grads.angles.values.dtype == DTypeOf<Acc>() &&
                        work.angle_heads * work.angles >= slices * kTerms * work.heads;
    work.terms = reuses ? static_cast<Acc*>(work.grads.angles.values.data)
                        : New<Acc>(slices * kTerms * Tokens() * work.heads);
    const int64_t heads = Rows() * work.heads, count = heads * (2 * work.key_dim + 1);
    work.q_bias_parts = New<Acc>(count);
    work.k_bias_parts = work.q_bias_parts + heads * work.key_dim;
    work.d_parts = work.k_bias_parts + heads * work.key_dim;
    backend.context.Fill(work.q_bias_parts, 0, count * sizeof(Acc));
    if (work.initial.s) work.initial_weight_grads = New<Acc>(spans.count * work.heads);
    if (work.last_grad.HasAny()) {
      work.final_theta_grads = NewStates(1, work.angles);
      ForSequences<FindFinalThetaGrads>(backend, work);
    }
  }

  void Finish() {
    if (!work.backward) {
      if (work.last.s) ForSequences<StorePrevious>(backend_, work);
      return;
    }
    if (work.last_grad.k || work.last_grad.v) ForSequences<StorePreviousGrad>(backend_, work);
    if (work.initial.s) ForSequences<FoldInitialStateGrad>(backend_, work, 1 + work.value_dim);
    ForSpans<FinishScalars>(backend_, work, kChunk);
    Sum<Part>(work.q_parts, work.grads.q, work.groups, work.key_dim);
    Sum<Part>(work.k_parts, work.grads.k, work.groups, work.key_dim);
    Sum<Acc>(work.angle_parts, work.grads.angles, work.angle_heads, work.angles);
    const int64_t width = work.heads * work.key_dim;
    backend_.ForEach(
        2 * width + work.heads,
        SumParameterParts<Acc>{{work.q_bias_parts, Rows(), width, work.grads.q_bias.values},
                               {work.k_bias_parts, Rows(), width, work.grads.k_bias.values},
                               {work.d_parts, Rows(), work.heads, work.grads.d.values}});
  }

  Work<Acc> work;

 private:
  int64_t Tokens() const { return work.batch_size * work.seq_len; }
  int64_t Rows() const { return work.spans.Slots(work.span_length) * work.slices; }

  template <typename T>
  T* New(int64_t count) const {
    return backend_.context.template Workspace<T>(count);
  }

  StateView NewStates(int64_t rows, int64_t columns) const {
    return StateView::Dense(New<Acc>(work.spans.count * work.heads * rows * columns), work.heads,
                            rows, columns);
  }

  // A gradient that has only one part is written in its place.
  template <typename T>
  TokenView PartsFor(const TokenView& grad, int64_t groups, int64_t width) const {
    const int64_t parts = work.heads * work.slices;
    const bool direct = parts == groups && grad.values.dtype == DTypeOf<T>();
    void* data = direct ? grad.values.data : New<T>(Tokens() * parts * width);
    return TokenView::Dense({data, DTypeOf<T>()}, work.seq_len, parts, width);
  }

  template <typename T>
  void Sum(const TokenView& parts, const TokenView& grad, int64_t groups, int64_t width) const {
    if (!grad || parts.values.data == grad.values.data) return;
    const T* from = static_cast<const T*>(parts.values.data);
    const int64_t count = work.heads * work.slices / groups, size = Tokens() * groups * width;
    constexpr int kWidth = sizeof(T) > 4 ? 1 : kWidestAccess / sizeof(T);
    if (width % kWidth == 0 && grad.values.dtype == DTypeOf<T>()) {
      backend_.ForEach(size / kWidth, SumParts<T, kWidth>{from, count, width, grad.values});
    } else {
      backend_.ForEach(size, SumParts<T, 1>{from, count, width, grad.values});
    }
  }

  Backend& backend_;
};

}  // namespace seqfuse::mamba3
