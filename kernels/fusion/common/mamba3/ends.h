// The stages that turn the user's state into W and back, at the ends of each sequence.
#pragma once

#include "kernels/funcs/core/rotation.h"
#include "kernels/fusion/common/mamba3/work.h"

namespace seqfuse::mamba3 {

template <typename Acc>
SEQFUSE_HOST_DEVICE Rotation<Acc> RotationBy(double angle, bool backward) {
  Acc sine, cosine;
  SinCos(angle, sine, cosine);
  return Rotation<Acc>::Of(cosine, cosine, sine, sine, backward);
}

template <typename Acc>
SEQFUSE_HOST_DEVICE Pair<Acc> PairOf(const Problem& p, const TokenView& view, const Coord& coord,
                                     int64_t pair) {
  return {view.Load<Acc>(coord, 2 * pair),
          2 * pair + 1 < p.key_dim ? view.Load<Acc>(coord, 2 * pair + 1) : 0};
}

template <typename Acc>
SEQFUSE_HOST_DEVICE Pair<Acc> PairOf(const Problem& p, const StateView& view, int64_t sequence,
                                     int64_t head, int64_t row, int64_t pair) {
  return {view.Load<Acc>(sequence, head, row, 2 * pair),
          2 * pair + 1 < p.key_dim ? view.Load<Acc>(sequence, head, row, 2 * pair + 1) : 0};
}

// q or k with its bias, and rotated.
template <typename Acc>
SEQFUSE_HOST_DEVICE Pair<Acc> Rotated(const Problem& p, const TokenView& view,
                                      const TokenView& bias, const Coord& coord, int64_t pair,
                                      const Rotation<Acc>& rotation) {
  const Pair<Acc> own = PairOf<Acc>(p, view, p.InGroup(coord), pair),
                  shift = PairOf<Acc>(p, bias, coord, pair);
  Pair<Acc> sum{own.a + shift.a, own.b + shift.b};
  if (pair < p.angles) rotation.Apply(sum.a, sum.b);
  return sum;
}

template <typename Acc>
SEQFUSE_HOST_DEVICE Acc InitialWeight(const Problem& p, const SpanTask& at) {
  return at.IsEmpty() ? 0 : p.TrapezoidAt<Acc>(at.At(at.first)).ForEarlier();
}

// Sets one row of `entering`.
struct FoldInitialState {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    const int64_t own = w.pool[at.sequence];
    const State& state = w.initial;
    const Acc weight =
        own < 0 ? 0 : InitialWeight<Acc>(w, at) * state.v.At<Acc>(own, at.head, 0, at.part);
    for (int64_t i = team.lane; i < w.key_dim; i += Team::kSize) {
      w.folded_initial.template At<Acc>(at.sequence, at.head, at.part, i) =
          own < 0 ? 0
                  : state.s.At<Acc>(own, at.head, at.part, i) +
                        weight * state.k.At<Acc>(own, at.head, 0, i);
    }
  }
};

// Sets the final k_prev and v_prev, once theta is there.
struct StorePrevious {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    const int64_t own = w.pool[at.sequence];
    if (own < 0) return;
    const State &initial = w.initial, &last = w.last;
    const Inputs& in = w.in;
    const Coord coord = at.At(at.last - 1);
    const Acc nan_if_invalid = w.spans.NanIfInvalid();
    for (int64_t pair = team.lane; 2 * pair < w.key_dim; pair += Team::kSize) {
      const Acc theta = pair < w.angles ? last.theta.At<Acc>(own, at.head, 0, pair) : 0;
      const Pair<Acc> k =
          at.IsEmpty() ? PairOf<Acc>(w, initial.k, own, at.head, 0, pair)
                       : Rotated(w, in.k, in.k_bias, coord, pair, RotationBy<Acc>(theta, false));
      last.k.At<Acc>(own, at.head, 0, 2 * pair) = k.a + nan_if_invalid;
      if (2 * pair + 1 < w.key_dim)
        last.k.At<Acc>(own, at.head, 0, 2 * pair + 1) = k.b + nan_if_invalid;
    }
    for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) {
      last.v.At<Acc>(own, at.head, 0, i) =
          nan_if_invalid +
          (at.IsEmpty() ? initial.v.Load<Acc>(own, at.head, 0, i) : in.v.Load<Acc>(coord, i));
    }
  }
};

// The sum of `state * grad` over the rows.
template <typename Acc>
SEQFUSE_HOST_DEVICE Acc CrossOfColumns(const Problem& p, const StateView& state,
                                       const StateView& grad, const SpanTask& at, int64_t pair,
                                       int64_t rows) {
  Acc sum = 0;
  for (int64_t row = 0; grad && row < rows; ++row) {
    sum += PairOf<Acc>(p, state, at.sequence, at.head, row, pair)
               .Cross(PairOf<Acc>(p, grad, at.sequence, at.head, row, pair));
  }
  return sum;
}

struct FindFinalThetaGrads {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    const State &last = w.last, &grad = w.last_grad;
    for (int64_t pair = team.lane; pair < w.angles; pair += Team::kSize) {
      w.final_theta_grads.template At<Acc>(at.sequence, at.head, 0, pair) =
          grad.theta.Load<Acc>(at.sequence, at.head, 0, pair) +
          CrossOfColumns<Acc>(w, last.s, grad.s, at, pair, w.value_dim) +
          CrossOfColumns<Acc>(w, last.k, grad.k, at, pair, 1);
    }
  }
};

// Adds the gradients of the final k_prev and v_prev to those of the last token.
struct StorePreviousGrad {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    if (at.IsEmpty()) return;
    const State &last = w.last, &grad = w.last_grad;
    const Coord coord = at.At(at.last - 1);
    const auto add = [](const TokenView& to, const Coord& where, int64_t i, Acc value) {
      to.Store(where, i, to.Load<Acc>(where, i) + value);
    };
    Acc* bias = w.k_bias_parts +
                w.PartRow(w.spans.FirstSlot(at.sequence, w.span_length), 0, at.head) * w.key_dim;
    for (int64_t pair = team.lane; grad.k && 2 * pair < w.key_dim; pair += Team::kSize) {
      Pair<Acc> k = PairOf<Acc>(w, grad.k, at.sequence, at.head, 0, pair);
      if (pair < w.angles)
        RotationBy<Acc>(last.theta.Load<Acc>(at.sequence, at.head, 0, pair), true).Apply(k.a, k.b);
      for (int64_t i = 2 * pair; i < 2 * pair + 2 && i < w.key_dim; ++i) {
        add(w.k_parts, w.PartAt(0, coord), i, i % 2 ? k.b : k.a);
        bias[i] += i % 2 ? k.b : k.a;
      }
    }
    for (int64_t i = team.lane; grad.v && i < w.value_dim; i += Team::kSize) {
      add(w.grads.v, coord, i, grad.v.At<Acc>(at.sequence, at.head, 0, i));
    }
  }
};

// Finds the initial state's other gradients from that of s. Part 0 takes theta and k_prev, and each
// other part one channel of v_prev.
struct FoldInitialStateGrad {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    const State &initial = w.initial, &grad = w.initial_grad, &after = w.last_grad;
    const auto get = [&](const StateView& view, int64_t i, int64_t row = 0) {
      return view.Load<Acc>(at.sequence, at.head, row, i);
    };
    // An empty sequence hands the gradient on.
    const auto set = [&](const StateView& to, const StateView& from, int64_t i, Acc value) {
      to.At<Acc>(at.sequence, at.head, 0, i) =
          at.IsEmpty() ? get(from, i) + w.spans.NanIfInvalid() : value;
    };
    const Acc weight = InitialWeight<Acc>(w, at);
    Acc sum = 0;
    if (const int64_t row = at.part - 1; row >= 0) {
      for (int64_t i = team.lane; i < w.key_dim; i += Team::kSize)
        sum += get(grad.s, i, row) * get(initial.k, i);
      sum = team.Sum(sum);
      if (team.lane == 0) set(grad.v, after.v, row, weight * sum);
      return;
    }
    for (int64_t i = team.lane; i < w.key_dim; i += Team::kSize) {
      Acc column = 0;
      for (int64_t row = 0; row < w.value_dim; ++row)
        column += get(grad.s, i, row) * get(initial.v, row);
      set(grad.k, after.k, i, weight * column);
      sum += column * get(initial.k, i);
    }
    sum = team.Sum(sum);
    if (team.lane == 0) w.initial_weight_grads[at.sequence * w.heads + at.head] = sum;
    for (int64_t pair = team.lane; pair < w.angles; pair += Team::kSize) {
      set(grad.theta, after.theta, pair,
          get(w.final_theta_grads, pair) -
              CrossOfColumns<Acc>(w, w.folded_initial, grad.s, at, pair, w.value_dim));
    }
  }
};

}  // namespace seqfuse::mamba3
