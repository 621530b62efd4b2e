// Mamba-3's scan for any dtype, layout and size, on both devices. It writes each head's rotated q
// and k to memory, and leaves the recurrences to the backend's `Scan`. problem.h has the maths.
#pragma once

#include "kernels/fusion/common/mamba3/prologue_epilogue.h"

namespace seqfuse::mamba3 {

// For each token in turn, `out = X probe` and then `X = decay X + gain left right^T`. The tensors
// are dense [batch_size, seq_len, heads, ...].
template <typename Acc>
struct LinearScan {
  Spans spans;
  int64_t heads, rows, columns;
  bool reverse;
  const Acc *left, *right, *probe, *decay, *gain;
  Acc* out;
  StateView from, to;  // either may be null
  PoolIndices pool;    // of `to`
  Acc* checkpoints;    // null, or [slots, heads, rows, columns]: X where each chunk starts

  SEQFUSE_HOST_DEVICE int64_t Index(const Span& span, int64_t step, int64_t head) const {
    return (span.batch * spans.seq_len + step) * heads + head;
  }

  // For the chunk that starts at this step, or else null.
  SEQFUSE_HOST_DEVICE Acc* CheckpointAt(const Span& span, int64_t step, int64_t head) const {
    if (!checkpoints || (step - span.first) % kChunk != 0) return nullptr;
    const int64_t slot = spans.FirstSlot(span.sequence, kChunk) + (step - span.first) / kChunk;
    return checkpoints + (slot * heads + head) * rows * columns;
  }
};

template <typename Acc>
struct General : Work<Acc> {
  // [batch_size, seq_len, heads, ...]. `theta` counts from the chunk's start. `out` is W q, and
  // later do.
  Acc *q, *k, *v, *theta, *decay, *factor, *out, *v_grad;
  // [slots, heads, ...]
  double* chunk_theta;  // each chunk's sum, and later theta at its start
  Acc *states, *state_grads, *step_grads;

  SEQFUSE_HOST_DEVICE int64_t Index(const Coord& coord) const {
    return (coord.batch * this->seq_len + coord.step) * this->heads + coord.head;
  }

  SEQFUSE_HOST_DEVICE Rotation<Acc> RotationAt(const SpanTask& at, int64_t step, int64_t pair,
                                               bool backward) const {
    if (pair >= this->angles) return {1, 1, 0, 0};
    const int64_t slot = this->spans.FirstSlot(at.sequence, kChunk) + (step - at.first) / kChunk;
    return RotationBy<Acc>(chunk_theta[(slot * this->heads + at.head) * this->angles + pair] +
                               theta[Index(at.At(step)) * this->angles + pair],
                           backward);
  }

  SEQFUSE_HOST_DEVICE Pair<Acc> PairIn(const Acc* row, int64_t pair) const {
    return {row[2 * pair], 2 * pair + 1 < this->key_dim ? row[2 * pair + 1] : 0};
  }

  SEQFUSE_HOST_DEVICE void SetPair(Acc* row, int64_t pair, const Pair<Acc>& value) const {
    row[2 * pair] = value.a;
    if (2 * pair + 1 < this->key_dim) row[2 * pair + 1] = value.b;
  }
};

template <typename Acc, typename Team>
SEQFUSE_HOST_DEVICE Acc Dot(const Acc* x, const Acc* y, int64_t count, const Team& team) {
  Acc sum = 0;
  for (int64_t i = team.lane; i < count; i += Team::kSize) sum += x[i] * y[i];
  return team.Sum(sum);
}

// The errors of a float32 tanh would add up in theta. This one is several times faster than libm's.
SEQFUSE_HOST_DEVICE double AngleTanh(double x) { return 1 - 2 / (1 + exp(2 * x)); }

struct AddAngles {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    const Inputs& in = w.in;
    for (int64_t pair = team.lane; pair < w.angles; pair += Team::kSize) {
      double sum = 0;
      for (int64_t step = at.begin; step < at.end; ++step) {
        const Coord coord = at.At(step);
        sum += M_PI * AngleTanh(in.angles.Load<Acc>(coord, pair)) * in.dt.Load<Acc>(coord, 0);
        w.theta[w.Index(coord) * w.angles + pair] = Wrapped(sum + M_PI) - M_PI;
      }
      w.chunk_theta[(at.slot * w.heads + at.head) * w.angles + pair] = sum;
    }
  }
};

struct ChainAngles {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    const int64_t own = w.pool[at.sequence], first = w.spans.FirstSlot(at.sequence, kChunk);
    const StateView &from = w.initial.theta, &to = w.last.theta;
    for (int64_t pair = team.lane; pair < w.angles; pair += Team::kSize) {
      double theta = w.spans.NanIfInvalid() + (own < 0 ? 0 : from.Load<Acc>(own, at.head, 0, pair));
      for (int64_t chunk = 0; chunk < CeilDiv(at.last - at.first, kChunk); ++chunk) {
        double& held = w.chunk_theta[((first + chunk) * w.heads + at.head) * w.angles + pair];
        const double after = Wrapped(theta + held);
        held = theta;
        theta = after;
      }
      if (to && own >= 0 && !w.backward) to.At<Acc>(own, at.head, 0, pair) = theta;
    }
  }
};

struct PrepareTokens {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    const Inputs& in = w.in;
    for (int64_t step = at.begin; step < at.end; ++step) {
      const Coord coord = at.At(step);
      const int64_t index = w.Index(coord);
      for (int64_t pair = team.lane; 2 * pair < w.key_dim; pair += Team::kSize) {
        const Rotation<Acc> rotation = w.RotationAt(at, step, pair, false);
        w.SetPair(w.q + index * w.key_dim, pair,
                  Rotated(w, in.q, in.q_bias, coord, pair, rotation));
        w.SetPair(w.k + index * w.key_dim, pair,
                  Rotated(w, in.k, in.k_bias, coord, pair, rotation));
      }
      for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize)
        w.v[index * w.value_dim + i] = in.v.Load<Acc>(coord, i);
      if (team.lane != 0) continue;
      w.decay[index] = exp(in.adt.Load<double>(coord, 0));
      w.factor[index] =
          w.template TrapezoidAt<Acc>(coord).Gamma() +
          (step + 1 < at.last ? w.template TrapezoidAt<Acc>(at.At(step + 1)).ForEarlier() : 0);
    }
  }
};

// Finds y, or in the backward pass dz and do.
struct GateTokens {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    const Inputs& in = w.in;
    const TokenView& y = w.y;
    const int64_t own = w.pool[at.sequence];
    for (int64_t step = at.begin; step < at.end; ++step) {
      const Coord coord = at.At(step);
      const int64_t index = w.Index(coord);
      const Acc score = Dot(w.q + index * w.key_dim, w.k + index * w.key_dim, w.key_dim, team);
      const Acc direct =
          w.template TrapezoidAt<Acc>(coord).Gamma() * score + in.d.Load<Acc>(coord, 0);
      for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) {
        Acc& out = w.out[index * w.value_dim + i];
        const Acc o = w.decay[index] * out + direct * w.v[index * w.value_dim + i];
        const Gate<Acc> gate(in.z.Load<Acc>(coord, i));
        const Acc opening = in.z ? gate.value : 1;
        if (!w.backward) {
          y.Store<Acc>(coord, i, own >= 0 ? o * opening : own == PoolIndices::kBad ? NAN : 0);
          continue;
        }
        const Acc dy = y.Load<Acc>(coord, i);
        if (in.z) w.grads.z.Store(coord, i, dy * gate.slope * o);
        out = dy * opening;
      }
    }
  }
};

// Turns a chunk's W^T do, G'^T v and G' k into its gradients, or their parts.
struct FinishTokens {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    const Inputs& in = w.in;
    const int64_t chunk = at.slot * w.heads + at.head;
    Acc adt_grad = at.IsEmpty() ? 0 : SumAtStart(w, at, team), d_grad = 0;
    for (int64_t step = at.begin; step < at.end; ++step) {
      const Coord coord = at.At(step);
      const int64_t index = w.Index(coord);
      const Acc *q = w.q + index * w.key_dim, *k = w.k + index * w.key_dim;
      const Acc *v = w.v + index * w.value_dim, *out = w.out + index * w.value_dim;
      const Acc* v_grad = w.v_grad + index * w.value_dim;
      const Trapezoid<Acc> trapezoid = w.template TrapezoidAt<Acc>(coord);
      const Acc score = Dot(q, k, w.key_dim, team), score_grad = Dot(out, v, w.value_dim, team);
      const Acc factor_grad = Dot(v, v_grad, w.value_dim, team), factor = w.factor[index];
      const Acc direct = trapezoid.Gamma() * score + in.d.Load<Acc>(coord, 0);
      for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) {
        w.grads.v.Store(coord, i, factor * v_grad[i] + direct * out[i]);
      }

      Acc ending = 0, angle_dt = 0;
      for (int64_t pair = team.lane; 2 * pair < w.key_dim; pair += Team::kSize) {
        const Rotation<Acc> back = w.RotationAt(at, step, pair, true);
        const Pair<Acc> query = w.PairIn(q, pair), key = w.PairIn(k, pair);
        // Returns the gradient through W, before it is rotated back.
        const auto finish = [&](const TokenView& parts, Acc* bias, Acc scale,
                                const Pair<Acc>& other) {
          Acc* row = parts.At<Acc>(coord);
          const Pair<Acc> raw = w.PairIn(row, pair), grad{scale * raw.a, scale * raw.b};
          const Acc weight = trapezoid.Gamma() * score_grad;
          Pair<Acc> whole{grad.a + weight * other.a, grad.b + weight * other.b};
          back.Apply(whole.a, whole.b);
          w.SetPair(row, pair, whole);
          const Pair<Acc> sum = w.PairIn(bias + chunk * w.key_dim, pair);
          w.SetPair(bias + chunk * w.key_dim, pair, {sum.a + whole.a, sum.b + whole.b});
          return grad;
        };
        const Pair<Acc> q_grad = finish(w.q_parts, w.q_bias_parts, w.decay[index], key);
        const Pair<Acc> k_grad = finish(w.k_parts, w.k_bias_parts, factor, query);
        ending += query.Dot(q_grad);
        if (pair >= w.angles) continue;
        Acc& step_grad = w.step_grads[chunk * w.angles + pair];
        const double rate = AngleTanh(in.angles.Load<Acc>(coord, pair));
        w.angle_parts.Store(coord, pair, Acc(step_grad * M_PI * trapezoid.dt * (1 - rate * rate)));
        angle_dt += step_grad * Acc(M_PI * rate);
        step_grad -= query.Cross(q_grad) + key.Cross(k_grad);
      }
      const Acc terms[kTerms] = {adt_grad, factor_grad, score * score_grad, team.Sum(angle_dt)};
      for (int term = 0; term < kTerms && team.lane == 0; ++term)
        w.TermAt(0, term, coord) = terms[term];
      adt_grad -= team.Sum(ending) - factor * factor_grad;
      d_grad += score_grad;
    }
    if (team.lane == 0) w.d_parts[chunk] = d_grad;
  }

 private:
  // Sets the gradients of the first token's steps of theta, and returns that of its adt.
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static Acc SumAtStart(const General<Acc>& w, const SpanTask& at,
                                            const Team& team) {
    const int64_t chunk = at.slot * w.heads + at.head;
    Acc along = 0;
    for (int64_t pair = team.lane; 2 * pair < w.key_dim; pair += Team::kSize) {
      Acc dot = 0, cross = 0;
      for (int64_t row = chunk * w.value_dim; row < (chunk + 1) * w.value_dim; ++row) {
        const Pair<Acc> state = w.PairIn(w.states + row * w.key_dim, pair);
        const Pair<Acc> grad = w.PairIn(w.state_grads + row * w.key_dim, pair);
        dot += state.Dot(grad);
        cross += state.Cross(grad);
      }
      along += dot;
      if (pair >= w.angles) continue;
      w.step_grads[chunk * w.angles + pair] =
          w.final_theta_grads.template Load<Acc>(at.sequence, at.head, 0, pair) - cross;
    }
    return team.Sum(along);
  }
};

template <typename Acc, typename Backend>
void RunGeneral(Backend& backend, const Problem& p, const Spans& spans) {
  constexpr int kFewTokens = 8;  // a team's, in the stages where tokens are independent
  Context& context = backend.context;
  p.ClearSaved(context);
  PrologueEpilogue<Acc, Acc, Backend> ends(backend, p, spans, 1, kChunk);
  General<Acc> w{};
  static_cast<Work<Acc>&>(w) = ends.work;
  const int64_t chunks = spans.Slots(kChunk) * p.heads;
  const auto for_tokens = [&](int64_t width) {
    return context.Workspace<Acc>(p.batch_size * p.seq_len * p.heads * width);
  };
  w.q = for_tokens(p.key_dim);
  w.k = for_tokens(p.key_dim);
  w.theta = for_tokens(p.angles);
  w.v = for_tokens(p.value_dim);
  w.out = for_tokens(p.value_dim);
  w.decay = for_tokens(1);
  w.factor = for_tokens(1);
  w.chunk_theta = context.Workspace<double>(chunks * p.angles);
  if (p.backward) {
    w.v_grad = for_tokens(p.value_dim);
    w.step_grads = context.Workspace<Acc>(chunks * p.angles);
    w.states = context.Workspace<Acc>(chunks * p.StateSize());
    w.state_grads = context.Workspace<Acc>(chunks * p.StateSize());
  }

  ForSpans<AddAngles>(backend, w, kChunk);
  ForSequences<ChainAngles>(backend, w);
  ForSpans<PrepareTokens>(backend, w, kFewTokens);
  const StateView last = p.backward ? StateView{} : p.last.s;
  const LinearScan<Acc> ahead{spans, p.heads, p.value_dim, p.key_dim, false, w.v,
                              w.k,   w.q,     w.decay,     w.factor,  w.out, w.folded_initial,
                              last,  p.pool,  w.states};
  backend.Scan(ahead);
  ForSpans<GateTokens>(backend, w, kFewTokens);
  if (p.backward) {
    const LinearScan<Acc> back{
        spans,   p.heads,  p.value_dim,   p.key_dim,        true, w.out,        w.q, w.k, w.decay,
        w.decay, w.v_grad, p.last_grad.s, p.initial_grad.s, {},   w.state_grads};
    const auto transposed = [](LinearScan<Acc> scan, const Acc* probe, const TokenView& out) {
      std::swap(scan.rows, scan.columns);
      std::swap(scan.left, scan.right);
      scan.probe = probe;
      scan.out = static_cast<Acc*>(out.values.data);
      scan.from = scan.from.Transposed();
      scan.to = {};
      scan.checkpoints = nullptr;
      return scan;
    };
    backend.Scan(back);
    backend.Scan(transposed(ahead, w.out, w.q_parts));
    backend.Scan(transposed(back, w.v, w.k_parts));
    ForSpans<FinishTokens>(backend, w, kChunk);
  }
  ends.Finish();
}

}  // namespace seqfuse::mamba3
