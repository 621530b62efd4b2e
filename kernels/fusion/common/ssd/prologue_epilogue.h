// What comes before and after the scan proper, on every path: the ends of the sequences, and the
// sums of the gradients' parts.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/fusion/common/ssd/ends.h"

namespace seqfuse::ssd {

// Turns the terms into the gradients of adt, dt and trap, or in Mamba-2 of dt, A and dt_bias.
struct FinishScalars {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    const Inputs& grads = w.grads;
    const Acc blank = w.spans.NanIfInvalid();
    Acc a_grad = blank, bias_grad = blank;
    for (int64_t step = at.begin + team.lane; step < at.end; step += Team::kSize) {
      const Coord coord = at.At(step);
      if (!w.mask.Keeps(at.batch, step)) {
        grads.adt.Store(coord, 0, blank);
        grads.dt.Store(coord, 0, blank);
        grads.trap.Store(coord, 0, blank);
        continue;
      }
      const int64_t before = w.PreviousKept(at, step - 1);
      const bool starts = before < at.first;
      Acc adt = 0, angle_dt = 0, g = 0, p = 0;
      for (int64_t slice = 0; slice < w.slices; ++slice) {
        const Acc* factor = &w.TermAt(slice, kFactor, coord);
        adt += w.TermAt(slice, kAdt, coord);
        angle_dt += w.TermAt(slice, kAngleDt, coord);
        g += *factor + w.TermAt(slice, kGamma, coord);
        p += factor[starts ? 0 : before - step];
      }
      if (w.form == Form::kMamba2) {
        const StepSize<Acc> size = w.template StepSizeAt<Acc>(coord);
        const Acc dt_grad = (g + adt * w.in.a.template Load<Acc>(coord, 0)) * size.slope;
        grads.dt.Store(coord, 0, dt_grad);
        a_grad += adt * size.value;
        bias_grad += dt_grad;
        continue;
      }
      if (starts) p = w.initial.k ? w.initial_weight_grads[at.sequence * w.heads + at.head] : 0;
      const Trapezoid<Acc> trapezoid = w.template TrapezoidAt<Acc>(coord);
      grads.adt.Store(coord, 0, adt);
      grads.dt.Store(coord, 0, trapezoid.DtGrad(g, p) + angle_dt);
      grads.trap.Store(coord, 0, trapezoid.TrapGrad(g, p));
    }
    if (w.form != Form::kMamba2) return;
    a_grad = team.Sum(a_grad);
    bias_grad = team.Sum(bias_grad);
    if (team.lane != 0) return;
    w.a_parts[at.slot * w.heads + at.head] = a_grad;
    w.dt_bias_parts[at.slot * w.heads + at.head] = bias_grad;
  }
};

// Sets `folded_initial`, and what the backward pass needs of the sequences' ends.
template <typename Acc, typename Backend>
void BeginSequences(Backend& backend, Work<Acc>& work) {
  const auto new_states = [&](int64_t rows, int64_t columns) {
    const int64_t count = work.spans.count * work.heads * rows * columns;
    return StateView::Dense(backend.context.template Workspace<Acc>(count), work.heads, rows,
                            columns);
  };
  work.folded_initial = work.initial.s;
  work.final_theta =
      work.rows.targets && work.angles > 0 ? new_states(1, work.angles) : work.last.theta;
  if (work.initial.k) {
    work.folded_initial = new_states(work.value_dim, work.key_dim);
    ForSequences<FoldInitialState>(backend, work, work.value_dim);
  }
  if (!work.backward || work.summarises) return;
  if (work.initial.k) work.initial_weight_grads = static_cast<Acc*>(new_states(1, 1).data);
  if (work.last_grad.HasAny() && work.angles > 0) {
    work.final_theta_grads = new_states(1, work.angles);
    ForSequences<FindFinalThetaGrads>(backend, work);
  }
}

// Completes the final state, or the gradients of the initial one and of the tokens' scalars.
template <typename Acc, typename Backend>
void EndSequences(Backend& backend, const Work<Acc>& work) {
  if (!work.backward) {
    if (work.last.k) ForSequences<StorePrevious>(backend, work);
    return;
  }
  if (work.last_grad.k || work.last_grad.v) ForSequences<StorePreviousGrad>(backend, work);
  if (work.initial.k) ForSequences<FoldInitialStateGrad>(backend, work, 1 + work.value_dim);
  ForSpans<FinishScalars>(backend, work, kChunk);
}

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

// Sums the parts of all parameters' gradients. A task is one of their elements.
template <typename Acc>
struct SumParameterParts {
  SumParts<Acc, 1> parameters[kParameters + 2];
  int count = 0;
  int64_t elements = 0;

  // An absent parameter is left out.
  void Add(const Acc* parts, int64_t rows, int64_t width, const TokenView& grad) {
    if (!grad) return;
    parameters[count++] = {parts, rows, width, grad.values};
    elements += width;
  }

  SEQFUSE_HOST_DEVICE void operator()(int64_t index) const {
    int which = 0;
    for (; index >= parameters[which].width; ++which) index -= parameters[which].width;
    parameters[which](index);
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
    BeginSequences(backend, work);
    if (!work.backward) return;

    work.q_parts = PartsFor<Part>(work.grads.q, work.ranks, work.groups, work.key_dim);
    work.k_parts = PartsFor<Part>(work.grads.k, work.ranks, work.groups, work.key_dim);
    work.angle_parts = PartsFor<Acc>(work.grads.angles, 1, work.angle_heads, work.angles);
    // The terms have been used by the time that the angles' parts are summed.
    const bool reuses = work.angle_parts.values.data != work.grads.angles.values.data &&
                        work.grads.angles.values.dtype == DTypeOf<Acc>() &&
                        work.angle_heads * work.angles >= slices * kTerms * work.heads;
    work.terms = reuses ? static_cast<Acc*>(work.grads.angles.values.data)
                        : New<Acc>(slices * kTerms * Tokens() * work.heads);
    NewParameterParts();
  }

  void Finish() {
    EndSequences(backend_, work);
    if (!work.backward) return;
    Sum<Part, /*kBeside=*/true>(work.q_parts, work.grads.q, work.ranks, work.groups, work.key_dim);
    Sum<Part, /*kBeside=*/true>(work.k_parts, work.grads.k, work.ranks, work.groups, work.key_dim);
    Sum<Acc, /*kBeside=*/false>(work.angle_parts, work.grads.angles, 1, work.angle_heads,
                                work.angles);
    SumParameters();
  }

  Work<Acc> work;

 private:
  int64_t Tokens() const { return work.batch_size * work.seq_len; }
  int64_t Rows() const { return work.spans.Slots(work.span_length) * work.slices; }
  int64_t Chunks() const { return work.spans.Slots(kChunk); }

  template <typename T>
  T* New(int64_t count) const {
    return backend_.context.template Workspace<T>(count);
  }

  void NewParameterParts() {
    int64_t offsets[kParameters + 1] = {};
    for (int i = 0; i < kParameters; ++i)
      offsets[i + 1] = offsets[i] + Rows() * work.heads * work.WidthOf(Parameter(i));
    const int64_t chunks = work.form == Form::kMamba2 ? Chunks() * work.heads : 0;
    const int64_t count = offsets[kParameters] + 2 * chunks;
    Acc* parts = New<Acc>(count);
    backend_.context.Fill(parts, 0, count * sizeof(Acc));
    for (int i = 0; i < kParameters; ++i) work.parameter_parts[i] = parts + offsets[i];
    work.a_parts = parts + offsets[kParameters];
    work.dt_bias_parts = work.a_parts + chunks;
  }

  void SumParameters() const {
    const Inputs& in = work.grads;
    const TokenView grads[kParameters] = {in.q_bias, in.k_bias,   in.d,          in.mimo_v,
                                          in.mimo_z, in.mimo_out, in.norm_weight};
    SumParameterParts<Acc> sums;
    for (int i = 0; i < kParameters; ++i)
      sums.Add(work.parameter_parts[i], Rows(), work.heads * work.WidthOf(Parameter(i)), grads[i]);
    sums.Add(work.a_parts, Chunks(), work.heads, in.a);
    sums.Add(work.dt_bias_parts, Chunks(), work.heads, in.dt_bias);
    backend_.ForEach(sums.elements, sums);
  }

  // A gradient that has only one part is written in its place.
  template <typename T>
  RankedView PartsFor(const TokenView& grad, int ranks, int64_t groups, int64_t width) const {
    const int64_t parts = work.heads * work.slices;
    const bool direct = parts == groups && grad.values.dtype == DTypeOf<T>();
    void* data = direct ? grad.values.data : New<T>(Tokens() * ranks * parts * width);
    return {TokenView::Dense({data, DTypeOf<T>()}, work.seq_len, ranks * parts, width),
            parts * width * int64_t{sizeof(T)}};
  }

  template <typename T, bool kBeside>
  void Sum(const TokenView& parts, const TokenView& grad, int ranks, int64_t groups,
           int64_t width) const {
    if (!grad || parts.values.data == grad.values.data) return;
    const T* from = static_cast<const T*>(parts.values.data);
    const int64_t count = work.heads * work.slices / groups;
    const int64_t size = Tokens() * ranks * groups * width;
    constexpr int kWidth = sizeof(T) > 4 ? 1 : kWidestAccess / sizeof(T);
    if (width % kWidth == 0 && grad.values.dtype == DTypeOf<T>()) {
      const SumParts<T, kWidth> task{from, count, width, grad.values};
      kBeside ? backend_.ForEachBeside(size / kWidth, task) : backend_.ForEach(size / kWidth, task);
    } else {
      backend_.ForEach(size, SumParts<T, 1>{from, count, width, grad.values});
    }
  }

  Backend& backend_;
};

}  // namespace seqfuse::ssd
