// The gated delta rule on the CPU: a thread runs one value head of one sequence token by token.
// common/gated_delta/problem.h has the maths. Here a state is [key_dim, value_dim], so the loops
// run along the values, with one decay each.
#include "kernels/funcs/core/parallel.h"
#include "kernels/funcs/sequence/spans.h"
#include "kernels/fusion/common/gated_delta/recurrence.h"

namespace seqfuse::cpu {
namespace {

using namespace gated_delta;

template <typename Acc>
class Head {
 public:
  static int64_t ScratchSize(const Problem& p) {
    const int64_t interval = Interval(p.seq_len);
    const int64_t states = p.backward ? CeilDiv(p.seq_len, interval) + interval + 2 : 1;
    return states * p.key_dim * p.value_dim + kVectors * std::max(p.key_dim, p.value_dim);
  }

  Head(const Problem& problem, const Span& span, int64_t head, Acc* scratch)
      : p_(problem),
        span_(span),
        head_(head),
        size_(problem.key_dim * problem.value_dim),
        pitch_(std::max(problem.key_dim, problem.value_dim)),
        rate_(RateAt<Acc>(problem, {0, 0, head})),
        vectors_(scratch),
        states_(scratch + kVectors * pitch_) {}

  void Forward() {
    Copy(p_.initial, span_.sequence, states_);
    for (int64_t step = span_.begin; step < span_.end; ++step) {
      std::fill_n(Vector(kY), p_.value_dim, 0);
      if (Read(step)) StepForward(states_, states_);
      if (p_.y) p_.y.StoreRow(CoordOf(step), 0, p_.value_dim, Vector(kY));
      Copy(states_, p_.snapshots, p_.rows.After(span_, step));
    }
    Copy(states_, p_.last, span_.sequence);
  }

  void Backward(const InnerGrads<Acc>& inner) {
    const int64_t interval = Interval(p_.seq_len);
    const int64_t chunks = CeilDiv(span_.end - span_.begin, interval);
    Acc *grad = states_, *recent = grad + size_, *checkpoints = recent + (interval + 1) * size_;
    if (chunks > 0) Copy(p_.initial, span_.sequence, checkpoints);
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      Acc* state = checkpoints + chunk * size_;
      std::copy_n(state - size_, size_, state);
      for (int64_t i = -interval; i < 0; ++i) {
        if (Read(span_.begin + chunk * interval + i)) StepForward(state, state);
      }
    }

    Copy(p_.last, span_.sequence, grad);
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      const int64_t first = span_.begin + chunk * interval;
      const int64_t end = std::min(first + interval, span_.end);
      Acc* state = std::copy_n(checkpoints + chunk * size_, size_, recent) - size_;
      for (int64_t step = first; step < end; ++step) {
        if (Read(step)) {
          StepForward(state, state + size_);
          state += size_;
        }
      }
      for (int64_t step = end - 1; step >= first; --step) {
        std::fill_n(Vector(kVGrad), p_.value_dim, 0);
        if (Read(step)) {
          p_.y.LoadRow(CoordOf(step), 0, p_.value_dim, Vector(kY));
          StepBackward(state - size_, state, grad, inner.At(p_, CoordOf(step)));
          state -= size_;
        }
        if (p_.grads.v) p_.grads.v.StoreRow(CoordOf(step), 0, p_.value_dim, Vector(kVGrad));
      }
    }
    Copy(grad, p_.initial_grad, span_.sequence);
  }

 private:
  // kW holds v at first. kY holds y, or in the backward pass its gradient.
  enum { kQ, kK, kWhole, kRest, kW, kY, kVGrad, kVectors };

  // The tokens between checkpoints.
  static int64_t Interval(int64_t seq_len) { return 1 + int64_t(std::sqrt(seq_len) / 2); }

  Acc* Vector(int index) const { return vectors_ + index * pitch_; }
  Coord CoordOf(int64_t step) const { return {span_.batch, step, head_}; }
  Decay<Acc> DecayOf(int64_t i) const { return {Vector(kWhole)[i], Vector(kRest)[i]}; }

  void Copy(const StateView& from, int64_t sequence, Acc* to) const {
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      for (int64_t j = 0; j < p_.value_dim; ++j) *to++ = from.Load<Acc>(sequence, head_, j, i);
    }
  }

  void Copy(const Acc* from, const StateView& to, int64_t sequence) const {
    for (int64_t i = 0; to.PlaceOf(sequence) >= 0 && i < p_.key_dim; ++i) {
      for (int64_t j = 0; j < p_.value_dim; ++j) to.Store(sequence, head_, j, i, *from++);
    }
  }

  // Returns false for a masked token. q takes the scale.
  bool Read(int64_t step) {
    if (!p_.mask.Keeps(span_.batch, step)) return false;
    const Coord coord = CoordOf(step);
    ReadKeys(p_.in.q, coord, p_.scale, Vector(kQ));
    ReadKeys(p_.in.k, coord, 1, Vector(kK));
    p_.in.v.LoadRow(coord, 0, p_.value_dim, Vector(kW));
    beta_ = BetaAt<Acc>(p_, coord).value;
    Decay<Acc> decay{};
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      if (i < p_.GateDim()) decay = Decay<Acc>::Of(LogDecayAt(p_, coord, i, rate_).value);
      Vector(kWhole)[i] = decay.whole;
      Vector(kRest)[i] = decay.rest;
    }
    return true;
  }

  void ReadKeys(const TokenView& view, const Coord& coord, Acc scale, Acc* to) const {
    view.LoadRow(p_.OfKeys(coord), 0, p_.key_dim, to);
    const Acc factor = scale * NormFactor(p_, Dot(to, to, p_.key_dim));
    for (int64_t i = 0; i < p_.key_dim; ++i) to[i] *= factor;
  }

  static Acc Dot(const Acc* x, const Acc* y, int64_t count) {
    Acc sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t j = 0; j < count; ++j) sum += x[j] * y[j];
    return sum;
  }

  void AddScaled(Acc factor, const Acc* x, Acc* to) const {
    const int64_t width = p_.value_dim;
#pragma omp simd
    for (int64_t j = 0; j < width; ++j) to[j] += factor * x[j];
  }

  // Turns v into w.
  void SubtractRecalled(const Acc* state) const {
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      AddScaled(-DecayOf(i).Value() * Vector(kK)[i], state + i * p_.value_dim, Vector(kW));
    }
  }

  SEQFUSE_VECTORISED void StepForward(const Acc* from, Acc* to) const {
    SubtractRecalled(from);
    const Acc* w = Vector(kW);
    const int64_t width = p_.value_dim;
    for (int64_t i = 0; i < p_.key_dim; ++i, from += width, to += width) {
      const Decay<Acc> decay = DecayOf(i);
      const Acc k = beta_ * Vector(kK)[i];
#pragma omp simd
      for (int64_t j = 0; j < width; ++j) to[j] = decay.MultiplyAdd(from[j], k * w[j]);
      if (!p_.backward) AddScaled(Vector(kQ)[i], to, Vector(kY));
    }
  }

  SEQFUSE_VECTORISED void StepBackward(const Acc* before, const Acc* after, Acc* grad,
                                       const InnerGrads<Acc>& inner) const {
    SubtractRecalled(before);
    const Acc *w = Vector(kW), *dy = Vector(kY);
    Acc* dv = Vector(kVGrad);  // z at first
    const int64_t width = p_.value_dim;
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      AddScaled(Vector(kQ)[i], dy, grad + i * width);
      AddScaled(Vector(kK)[i], grad + i * width, dv);
      inner.q[i] = Acc(p_.scale) * Dot(after + i * width, dy, width);
    }
    *inner.beta = Dot(dv, w, width);
    for (int64_t j = 0; j < width; ++j) dv[j] *= beta_;

    std::fill_n(inner.log_decay, p_.GateDim(), 0);
    for (int64_t i = 0; i < p_.key_dim; ++i, before += width, grad += width) {
      const Decay<Acc> decay = DecayOf(i);
      const Acc d = decay.Value(), k = d * Vector(kK)[i], beta = beta_;
      Acc dk = 0, dlog = 0;
#pragma omp simd reduction(+ : dk, dlog)
      for (int64_t j = 0; j < width; ++j) {
        dk += beta * grad[j] * w[j] - d * before[j] * dv[j];
        grad[j] = decay.MultiplyAdd(grad[j], -k * dv[j]);
        dlog += grad[j] * before[j];
      }
      inner.k[i] = dk;
      inner.log_decay[p_.per_channel ? i : 0] += dlog;
    }
  }

  const Problem& p_;
  const Span span_;
  const int64_t head_, size_, pitch_;
  const Acc rate_;
  Acc *const vectors_, *const states_;
  Acc beta_ = 0;
};

// A parameter's gradient from its terms, [tokens, heads, channels]. There may be too many tokens
// for a sum in float.
template <typename Acc>
void SumTokens(const Context& context, const Problem& p, const Acc* terms, int64_t channels,
               const TokenView& grad) {
  ParallelFor(context, grad ? p.heads * channels : 0, [&](int64_t column) {
    double sum = 0;
    for (int64_t token = 0; token < p.batch_size * p.seq_len; ++token) {
      sum += terms[token * p.heads * channels + column];
    }
    grad.values.Store(column, sum);
  });
}

template <typename Acc>
void RunIn(Context& context, const Problem& p, const Spans& spans) {
  const auto inner = p.backward ? InnerGrads<Acc>::Allocate(context, p) : InnerGrads<Acc>{};
  ParallelForWithScratch<Acc>(
      context, spans.count * p.heads, Head<Acc>::ScratchSize(p), [&](int64_t task, Acc* scratch) {
        Head<Acc> head(p, spans.Whole(task / p.heads), task % p.heads, scratch);
        p.backward ? head.Backward(inner) : head.Forward();
      });
  if (!p.backward || p.summarises) return;
  ParallelFor(context, p.batch_size * p.seq_len * p.key_heads,
              [&](int64_t index) { inner.Finish(p, spans, index); });
  SumTokens(context, p, inner.beta, 1, p.grads.a_log);
  SumTokens(context, p, inner.log_decay, p.GateDim(), p.grads.dt_bias);
}

void RunGatedDelta(Context& context, Problem p) {
  const Spans spans = SpansOf(context, p.packed, p.batch_size, p.seq_len);
  p.UseRows(RowsOf(context, p.serving, spans));
  p.ClearSaved(context);
  const auto run = [&](auto type) {
    using Acc = decltype(type);
    RunIn<Acc>(context, p, spans);
    if (p.transition) RunIn<Acc>(context, ForTransition<Acc>(context, p), spans);
  };
  p.dtype == DType::kFloat64 ? run(double{}) : run(float{});
  FillPadding(context, p, spans, FillSpans);
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(GatedDeltaRule, RunGatedDelta, gated_delta::Describe)
SEQFUSE_DEFINE_KERNELS(GatedDeltaRuleStep, RunGatedDelta, gated_delta::Describe)

}  // namespace seqfuse::cpu
