// What the kernels that go token by token share, on both devices.
#pragma once

#include "kernels/funcs/core/decay.h"
#include "kernels/fusion/common/gated_delta/problem.h"

namespace seqfuse::gated_delta {

template <typename Acc>
SEQFUSE_HOST_DEVICE Acc RateAt(const Problem& p, const Coord& coord) {
  return std::exp(p.in.a_log.Load<Acc>(coord, 0));
}

// A head's g has no channel stride, so it serves every channel.
template <typename Acc>
SEQFUSE_HOST_DEVICE LogDecay<Acc> LogDecayAt(const Problem& p, const Coord& coord, int64_t channel,
                                             Acc rate) {
  const Acc x = p.in.g.Load<Acc>(coord, channel) + p.in.dt_bias.Load<Acc>(coord, channel);
  return {p.gate, x, rate, Acc(p.lower_bound)};
}

template <typename Acc>
SEQFUSE_HOST_DEVICE Beta<Acc> BetaAt(const Problem& p, const Coord& coord) {
  return {p.beta_reach, p.in.beta.Load<Acc>(coord, 0)};
}

// What multiplies a q or a k with this sum of squares.
template <typename Acc>
SEQFUSE_HOST_DEVICE Acc NormFactor(const Problem& p, Acc squares) {
#ifdef __CUDA_ARCH__
  return p.normalises ? rsqrtf(squares + Acc(kNormEpsilon)) : 1;
#else
  return p.normalises ? 1 / std::sqrt(squares + Acc(kNormEpsilon)) : 1;
#endif
}

// The gradients of what the recurrence reads, for each token and value head: of the normalised q
// and k, of log d and of beta. Those of masked tokens are never read.
template <typename Acc>
struct InnerGrads {
  Acc *q, *k, *log_decay, *beta;

  static InnerGrads Allocate(Context& context, const Problem& p) {
    const int64_t count = p.batch_size * p.seq_len * p.heads;
    return {context.Workspace<Acc>(count * p.key_dim), context.Workspace<Acc>(count * p.key_dim),
            context.Workspace<Acc>(count * p.GateDim()), context.Workspace<Acc>(count)};
  }

  SEQFUSE_HOST_DEVICE InnerGrads At(const Problem& p, const Coord& coord) const {
    const int64_t at = (coord.batch * p.seq_len + coord.step) * p.heads + coord.head;
    return {q + at * p.key_dim, k + at * p.key_dim, log_decay + at * p.GateDim(), beta + at};
  }

  // Stores the gradients of q, k, g and beta for one of the batch_size * seq_len * key_heads. It
  // leaves the token's terms of dt_bias's gradient in `log_decay`, and those of A_log's in `beta`.
  SEQFUSE_HOST_DEVICE void Finish(const Problem& p, const Spans& spans, int64_t index) const {
    const Acc blank = spans.NanIfInvalid();
    const int64_t token = index / p.key_heads;
    const Coord keys{token / p.seq_len, token % p.seq_len, index % p.key_heads};
    const bool kept =
        blank == 0 && !spans.IsPadding(keys.step) && p.mask.Keeps(keys.batch, keys.step);
    Coord coord{keys.batch, keys.step, keys.head * p.HeadsPerKey()};
    FinishKeys(p, keys, p.in.q, p.grads.q, kept ? At(p, coord).q : nullptr, blank);
    FinishKeys(p, keys, p.in.k, p.grads.k, kept ? At(p, coord).k : nullptr, blank);
    for (int i = 0; i < p.HeadsPerKey(); ++i, ++coord.head) {
      At(p, coord).FinishGates(p, coord, kept, blank);
    }
  }

 private:
  // Sums over a key head's value heads, and goes back through the norm.
  SEQFUSE_HOST_DEVICE static void FinishKeys(const Problem& p, const Coord& keys,
                                             const TokenView& input, const TokenView& grad,
                                             Acc* inner, Acc blank) {
    Acc squares = 0, along = 0;
    for (int64_t i = 0; inner && i < p.key_dim; ++i) {
      for (int head = 1; head < p.HeadsPerKey(); ++head) inner[i] += inner[head * p.key_dim + i];
      const Acc x = input.Load<Acc>(keys, i);
      squares += x * x;
      along += x * inner[i];
    }
    const Acc factor = NormFactor(p, squares);
    along = p.normalises ? along * factor * factor : 0;
    for (int64_t i = 0; i < p.key_dim; ++i) {
      grad.Store(keys, i, inner ? factor * (inner[i] - along * input.Load<Acc>(keys, i)) : blank);
    }
  }

  SEQFUSE_HOST_DEVICE void FinishGates(const Problem& p, const Coord& coord, bool kept,
                                       Acc blank) const {
    p.grads.beta.Store(coord, 0, kept ? *beta * BetaAt<Acc>(p, coord).slope : blank);
    const Acc rate = RateAt<Acc>(p, coord);
    Acc rate_grad = blank;
    for (int64_t i = 0; i < p.GateDim(); ++i) {
      Acc grad = blank;
      if (kept && log_decay[i] != 0) {  // where d is 0, a slope may be infinite
        const LogDecay<Acc> log = LogDecayAt(p, coord, i, rate);
        grad = log_decay[i] * log.slope;
        rate_grad += log_decay[i] * log.rate_slope;
      }
      p.grads.g.Store(coord, i, log_decay[i] = grad);
    }
    *beta = rate_grad;
  }
};

}  // namespace seqfuse::gated_delta
