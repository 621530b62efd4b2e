// The generalized delta rule on the CPU: a thread runs one head of one sequence token by token.
// common/rwkv7/problem.h has the maths.
#include "kernels/funcs/core/parallel.h"
#include "kernels/funcs/core/simd.h"
#include "kernels/funcs/sequence/spans.h"
#include "kernels/fusion/common/rwkv7/problem.h"

namespace seqfuse::cpu {
namespace {

using namespace rwkv7;

template <typename Acc>
class Head {
 public:
  static int64_t ScratchSize(const Problem& p) {
    const int64_t states = p.backward ? CeilDiv(p.seq_len, kChunk) + kChunk + 2 : 1;
    return states * p.StateSize() + kVectors * std::max(p.key_dim, p.value_dim);
  }

  Head(const Problem& problem, const Span& span, int64_t head, Acc* scratch)
      : p_(problem),
        span_(span),
        head_(head),
        size_(problem.StateSize()),
        pitch_(std::max(problem.key_dim, problem.value_dim)),
        vectors_(scratch),
        states_(scratch + kVectors * pitch_) {}

  void Forward() {
    Copy(p_.initial, span_.sequence, states_);
    for (int64_t step = span_.begin; step < span_.end; ++step) {
      if (Read(step)) {
        StepForward(states_, states_);
      } else {
        std::fill_n(Vector(kY), p_.value_dim, 0);
      }
      if (p_.y) p_.y.StoreRow(CoordOf(step), 0, p_.value_dim, Vector(kY));
      Copy(states_, p_.snapshots, p_.rows.After(span_, step));
    }
    Copy(states_, p_.last, span_.sequence);
  }

  void Backward() {
    Acc *grad = states_, *recent = grad + size_, *checkpoints = recent + (kChunk + 1) * size_;
    const int64_t chunks = CeilDiv(span_.end - span_.begin, kChunk);
    if (chunks > 0) Copy(p_.initial, span_.sequence, checkpoints);
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      Acc* state = checkpoints + chunk * size_;
      std::copy_n(state - size_, size_, state);
      for (int i = -kChunk; i < 0; ++i) {
        if (Read(span_.begin + chunk * kChunk + i)) StepForward(state, state);
      }
    }

    Copy(p_.last, span_.sequence, grad);
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      const int64_t first = span_.begin + chunk * kChunk, end = std::min(first + kChunk, span_.end);
      Acc* state = std::copy_n(checkpoints + chunk * size_, size_, recent) - size_;
      for (int64_t step = first; step < end; ++step) {
        if (Read(step)) {
          StepForward(state, state + size_);
          state += size_;
        }
      }
      for (int64_t step = end - 1; step >= first; --step) {
        std::fill_n(Vector(kGrads), kInputs * pitch_, 0);
        if (Read(step)) {
          p_.y.LoadRow(CoordOf(step), 0, p_.value_dim, Vector(kY));
          StepBackward(state - size_, state, grad);
          state -= size_;
        }
        for (int input = 0; !p_.summarises && input < kInputs; ++input) {
          p_.grads[input].StoreRow(CoordOf(step), 0, p_.WidthOf(input), Vector(kGrads + input));
        }
      }
    }
    Copy(grad, p_.initial_grad, span_.sequence);
  }

 private:
  // After the inputs. d has its rest in w's place.
  enum { kWhole = kInputs, kSlope, kY, kGrads, kVectors = kGrads + kInputs };

  Acc* Vector(int index) const { return vectors_ + index * pitch_; }
  Coord CoordOf(int64_t step) const { return {span_.batch, step, head_}; }

  void Copy(const StateView& from, int64_t sequence, Acc* to) const {
    for (int64_t row = 0; row < p_.value_dim; ++row) {
      for (int64_t i = 0; i < p_.key_dim; ++i) *to++ = from.Load<Acc>(sequence, head_, row, i);
    }
  }

  void Copy(const Acc* from, const StateView& to, int64_t sequence) const {
    for (int64_t row = 0; to.PlaceOf(sequence) >= 0 && row < p_.value_dim; ++row) {
      for (int64_t i = 0; i < p_.key_dim; ++i) to.Store(sequence, head_, row, i, *from++);
    }
  }

  // Returns false for a masked token.
  bool Read(int64_t step) {
    if (!p_.mask.Keeps(span_.batch, step)) return false;
    for (int input = 0; input < kInputs; ++input) {
      p_.inputs[input].LoadRow(CoordOf(step), 0, p_.WidthOf(input), Vector(input));
    }
    for (int64_t i = 0; i < p_.key_dim; ++i) {
      const DecayAt<Acc> decay(p_.decay, Vector(kW)[i]);
      const Decay<Acc> parts = decay.Parts();
      Vector(kWhole)[i] = parts.whole;
      Vector(kW)[i] = parts.rest;
      Vector(kSlope)[i] = decay.slope;
    }
    return true;
  }

  Acc Dot(const Acc* x, const Acc* y) const { return DotProduct(x, y, p_.key_dim); }

  void StepForward(const Acc* from, Acc* to) const {
    const Acc *whole = Vector(kWhole), *rest = Vector(kW), *k = Vector(kK), *b = Vector(kB);
    const int64_t width = p_.key_dim;
    for (int64_t row = 0; row < p_.value_dim; ++row, from += width, to += width) {
      const Acc u = Dot(from, Vector(kA)), v = Vector(kV)[row];
#pragma omp simd
      for (int64_t i = 0; i < width; ++i)
        to[i] = Decay<Acc>{whole[i], rest[i]}.MultiplyAdd(from[i], u * b[i] + v * k[i]);
      if (!p_.backward) Vector(kY)[row] = Acc(p_.scale) * Dot(to, Vector(kR));
    }
  }

  void StepBackward(const Acc* before, const Acc* after, Acc* grad) const {
    const Acc *r = Vector(kR), *whole = Vector(kWhole), *rest = Vector(kW), *a = Vector(kA);
    Acc *dr = Vector(kGrads + kR), *dw = Vector(kGrads + kW), *dk = Vector(kGrads + kK);
    Acc *da = Vector(kGrads + kA), *db = Vector(kGrads + kB);
    const int64_t width = p_.key_dim;
    for (int64_t row = 0; row < p_.value_dim; ++row) {
      const Acc u = Dot(before, a), v = Vector(kV)[row], dy = Acc(p_.scale) * Vector(kY)[row];
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        grad[i] += dy * r[i];
        dr[i] += dy * after[i];
      }
      const Acc du = Dot(grad, Vector(kB));
      Vector(kGrads + kV)[row] = Dot(grad, Vector(kK));
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        dk[i] += grad[i] * v;
        db[i] += grad[i] * u;
        da[i] += before[i] * du;
        dw[i] += grad[i] * before[i];
        grad[i] = Decay<Acc>{whole[i], rest[i]}.MultiplyAdd(grad[i], du * a[i]);
      }
      before += width;
      after += width;
      grad += width;
    }
    for (int64_t i = 0; i < width; ++i) dw[i] *= Vector(kSlope)[i];
  }

  const Problem& p_;
  const Span span_;
  const int64_t head_, size_, pitch_;
  Acc *const vectors_, *const states_;
};

template <typename Acc>
void RunIn(Context& context, Problem problem) {
  const Spans spans = SpansOf(context, problem.packed, problem.batch_size, problem.seq_len);
  problem.UseRows(RowsOf(context, problem.serving, spans));
  const int64_t state_size = problem.heads * problem.StateSize();
  Acc* const shared_grad = static_cast<Acc*>(problem.initial_grad.data);
  if (problem.broadcasts) {
    problem.initial_grad = StateView::Dense(context.Workspace<Acc>(spans.count * state_size),
                                            problem.heads, problem.value_dim, problem.key_dim);
  }
  ParallelForWithScratch<Acc>(
      context, spans.count * problem.heads, Head<Acc>::ScratchSize(problem),
      [&](int64_t task, Acc* scratch) {
        Head<Acc> head(problem, spans.Whole(task / problem.heads), task % problem.heads, scratch);
        WithWidestVectors([&](auto) { problem.backward ? head.Backward() : head.Forward(); });
      });
  FillPadding(context, problem, spans, FillSpans);
  if (problem.broadcasts) {
    SumRows(static_cast<Acc*>(problem.initial_grad.data), spans.count, state_size, state_size,
            {shared_grad, DTypeOf<Acc>()});
  }
}

void RunDeltaRule(Context& context, const Problem& problem) {
  problem.ClearSaved(context);
  const auto run = [&](auto type) {
    using Acc = decltype(type);
    RunIn<Acc>(context, problem);
    if (problem.transition) RunIn<Acc>(context, ForTransition<Acc>(context, problem));
  };
  problem.dtype == DType::kFloat64 ? run(double{}) : run(float{});
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(GeneralizedDeltaRule, RunDeltaRule, rwkv7::Describe)
SEQFUSE_DEFINE_KERNELS(GeneralizedDeltaRuleStep, RunDeltaRule, rwkv7::Describe)

}  // namespace seqfuse::cpu
