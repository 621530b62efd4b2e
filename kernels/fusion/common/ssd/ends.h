// The stages that turn the user's state into W and back, at the ends of each sequence. A sequence
// whose tokens are all masked counts as empty.
#pragma once

#include "kernels/fusion/common/ssd/pairs.h"
#include "kernels/fusion/common/ssd/work.h"

namespace seqfuse::ssd {

// An element of a state's last outer product, but for the factor v_prev.
template <typename Acc>
SEQFUSE_HOST_DEVICE Acc KeysByRank(const Problem& p, const State& state, int64_t sequence,
                                   int64_t head, int64_t row, int64_t column) {
  Acc sum = 0;
  for (int rank = 0; rank < p.ranks; ++rank)
    sum += p.ValueWeight<Acc>(head, rank, row) * state.k.Load<Acc>(sequence, head, rank, column);
  return sum;
}

// Sets one row of `folded_initial`.
struct FoldInitialState {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    const int64_t row = at.part;
    const State& state = w.initial;
    const Acc weight =
        w.WeightForEarlier(at, at.first) * state.v.Load<Acc>(at.sequence, at.head, 0, row);
    for (int64_t i = team.lane; i < w.key_dim; i += Team::kSize) {
      w.folded_initial.template At<Acc>(at.sequence, at.head, row, i) =
          state.s.Load<Acc>(at.sequence, at.head, row, i) +
          weight * KeysByRank<Acc>(w, state, at.sequence, at.head, row, i);
    }
  }
};

// Stores all but s of the state after a task's tokens. `theta_of(pair)` gives its angles.
template <typename Acc, typename Team, typename ThetaOf>
SEQFUSE_HOST_DEVICE void StoreAllButS(const Work<Acc>& w, const SpanTask& at, const State& to,
                                      int64_t row, const ThetaOf& theta_of, const Team& team) {
  const State& initial = w.initial;
  const Inputs& in = w.in;
  const Coord coord = at.At(w.PreviousKept(at, at.end - 1));
  const bool is_empty = coord.step < at.first;
  const Acc nan_if_invalid = w.spans.NanIfInvalid();
  for (int64_t pair = team.lane; 2 * pair < w.key_dim; pair += Team::kSize) {
    const Acc theta = pair < w.angles ? theta_of(pair) : 0;
    if (pair < w.angles) to.theta.Store(row, at.head, 0, pair, theta);
    const Rotation<Acc> rotation = RotationBy<Acc>(theta, false);
    for (int rank = 0; rank < w.ranks; ++rank) {
      const Pair<Acc> k = is_empty ? PairOf<Acc>(w, initial.k, at.sequence, at.head, rank, pair)
                                   : Rotated(w, in.k, in.k_bias, coord, rank, pair, rotation);
      SetPair(w, pair, k, [&](int64_t i, Acc value) {
        to.k.Store(row, at.head, rank, i, value + nan_if_invalid);
      });
    }
  }
  for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) {
    const Acc v =
        is_empty ? initial.v.Load<Acc>(at.sequence, at.head, 0, i) : in.v.Load<Acc>(coord, i);
    to.v.Store(row, at.head, 0, i, v + nan_if_invalid);
  }
}

// Completes the final state, once `final_theta` is there.
struct StorePrevious {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    const auto theta_of = [&](int64_t pair) {
      return w.final_theta.template At<Acc>(at.sequence, at.head, 0, pair);
    };
    StoreAllButS(w, at, w.last, at.sequence, theta_of, team);
  }
};

// Stores a summary's transition, with its decay only if kWithDecay.
template <bool kWithDecay>
struct StoreTransition {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    const auto store = [&](int index, Acc value) {
      if (team.lane == 0) w.transition.Store(at.sequence, at.head, 0, index, value);
    };
    const int64_t first = w.NextKept(at, at.first);
    store(kFirstWeight, w.WeightForEarlier(at, first));
    store(kHasTokens, first < at.last);
    if constexpr (kWithDecay) {
      double sum = 0;
      for (int64_t step = first + team.lane; step < at.last; step += Team::kSize) {
        if (w.mask.Keeps(at.batch, step)) sum += w.template AdtAt<Acc>(at.At(step));
      }
      store(kWholeDecay, exp(team.Sum(Acc(sum))));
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
          CrossOfColumns<Acc>(w, last.k, grad.k, at, pair, w.ranks);
    }
  }
};

// Adds the gradients of the final k_prev and v_prev to those of the last token. Without `k_parts`
// the scan has added the former itself.
struct StorePreviousGrad {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    const Coord coord = at.At(w.PreviousKept(at, at.last - 1));
    if (coord.step < at.first) return;
    const State &last = w.last, &grad = w.last_grad;
    const auto add = [](const TokenView& to, const Coord& where, int64_t i, Acc value) {
      to.Store(where, i, to.Load<Acc>(where, i) + value);
    };
    Acc* bias = w.PartOf(kKBias, w.spans.FirstSlot(at.sequence, w.span_length), 0, at.head);
    for (int64_t pair = team.lane; grad.k && w.k_parts && 2 * pair < w.key_dim;
         pair += Team::kSize) {
      const Acc theta = pair < w.angles ? last.theta.Load<Acc>(at.sequence, at.head, 0, pair) : 0;
      const Rotation<Acc> back = RotationBy<Acc>(theta, true);
      for (int rank = 0; rank < w.ranks; ++rank) {
        Pair<Acc> k = PairOf<Acc>(w, grad.k, at.sequence, at.head, rank, pair);
        if (pair < w.angles) back.Apply(k.a, k.b);
        SetPair(w, pair, k, [&](int64_t i, Acc value) {
          add(w.k_parts.Rank(rank), w.PartAt(0, coord), i, value);
          bias[rank * w.key_dim + i] += value;
        });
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
    const bool is_empty = w.NextKept(at, at.first) == at.last;
    const auto get = [&](const StateView& view, int64_t i, int64_t row = 0) {
      return view.Load<Acc>(at.sequence, at.head, row, i);
    };
    // An empty sequence hands the gradient on.
    const auto set = [&](const StateView& to, const StateView& from, int64_t i, Acc value,
                         int64_t row = 0) {
      to.At<Acc>(at.sequence, at.head, row, i) =
          is_empty ? get(from, i, row) + w.spans.NanIfInvalid() : value;
    };
    const Acc weight = w.WeightForEarlier(at, at.first);
    Acc sum = 0;
    if (const int64_t row = at.part - 1; row >= 0) {
      Acc* mimo = w.PartOf(kMimoV, w.spans.FirstSlot(at.sequence, w.span_length), 0, at.head);
      for (int rank = 0; rank < w.ranks; ++rank) {
        Acc along = 0;
        for (int64_t i = team.lane; i < w.key_dim; i += Team::kSize)
          along += get(grad.s, i, row) * get(initial.k, i, rank);
        along = weight * team.Sum(along);
        sum += along * w.template ValueWeight<Acc>(at.head, rank, row);
        if (team.lane == 0 && w.form == Form::kMimo)
          mimo[rank * w.value_dim + row] += along * get(initial.v, row);
      }
      if (team.lane == 0) set(grad.v, after.v, row, sum);
      return;
    }
    for (int rank = 0; rank < w.ranks; ++rank) {
      for (int64_t i = team.lane; i < w.key_dim; i += Team::kSize) {
        Acc column = 0;
        for (int64_t row = 0; row < w.value_dim; ++row) {
          column += get(grad.s, i, row) * get(initial.v, row) *
                    w.template ValueWeight<Acc>(at.head, rank, row);
        }
        set(grad.k, after.k, i, weight * column, rank);
        sum += column * get(initial.k, i, rank);
      }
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

}  // namespace seqfuse::ssd
