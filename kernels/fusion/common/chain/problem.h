// Chains the summaries of consecutive stretches, from a state of zeros: the stretches of a group's
// ranks, or the segments of one call. funcs/sequence/summary.h explains the transitions.
#pragma once

#include "generated/ops.h"
#include "kernels/fusion/common/ssd/pairs.h"

namespace seqfuse::chain {

// A state for each stretch.
struct Stretches {
  StateView first;
  int64_t bytes;  // from one to the next

  SEQFUSE_HOST_DEVICE StateView operator[](int64_t stretch) const {
    StateView view = first;
    if (view) view.data = static_cast<char*>(view.data) + stretch * bytes;
    return view;
  }
};

struct Problem {
  DType dtype;
  int64_t count, batch_size, heads, value_dim, key_dim;
  bool reverse = false, has_matrices = true;
  IndexPointer offsets{};  // null if all stretches count
  Stretches transitions{}, states{};
  ssd::State out{};
  StateView product{};  // of the matrices; null if it is not wanted

  // Only Mamba-3 has these.
  int64_t angles = 0;
  int ranks = 1;
  Stretches thetas{}, keys{}, values{};
  ssd::RankedView mimo_v{};

  // Calls `visit(stretch, is_first)` for those that count, in order.
  template <typename Visit>
  SEQFUSE_HOST_DEVICE void ForEachStretch(const Visit& visit) const {
    bool is_first = true;
    for (int64_t step = 0; step < count; ++step) {
      const int64_t stretch = reverse ? count - 1 - step : step;
      if (offsets && (reverse ? offsets[stretch] <= 0 : offsets[stretch] >= 0)) continue;
      visit(stretch, is_first);
      is_first = false;
    }
  }

  SEQFUSE_HOST_DEVICE int64_t Pairs() const { return (key_dim + 1) / 2; }
};

// Mamba's chain, for one pair of channels in one row of the state. Each stretch has counted its
// theta from 0, so its keys turn by the theta before it.
template <typename Acc>
SEQFUSE_HOST_DEVICE void ChainPair(const Problem& p, int64_t index) {
  const int64_t pair = index % p.Pairs(), row = index / p.Pairs() % p.value_dim;
  const int64_t of_head = index / p.Pairs() / p.value_dim;
  const int64_t batch = of_head / p.heads, head = of_head % p.heads;
  const ssd::Channels channels = ssd::ChannelsOf(bool(p.mimo_v), p.key_dim, pair);
  const bool has_second = channels.b < p.key_dim;
  const auto rotated = [&](const StateView& view, int64_t of_row, double theta) {
    Pair<Acc> x{view.Load<Acc>(batch, head, of_row, channels.a),
                has_second ? view.Load<Acc>(batch, head, of_row, channels.b) : 0};
    if (pair < p.angles) ssd::RotationBy<Acc>(theta, false).Apply(x.a, x.b);
    return x;
  };
  const auto store = [&](const StateView& view, int64_t of_row, const Pair<Acc>& x) {
    view.Store(batch, head, of_row, channels.a, x.a);
    if (has_second) view.Store(batch, head, of_row, channels.b, x.b);
  };

  Pair<Acc> s{};
  StateView keys;  // of the last token so far
  Acc value = 0;
  double theta = 0, keys_theta = 0;
  p.ForEachStretch([&](int64_t stretch, bool is_first) {
    const auto number = [&](int i) { return p.transitions[stretch].Load<Acc>(batch, head, 0, i); };
    for (int rank = 0; keys && rank < p.ranks; ++rank) {
      const Acc weight = number(kFirstWeight) * value *
                         (p.mimo_v ? p.mimo_v.Rank(rank).Load<Acc>({0, 0, head}, row) : 1);
      const Pair<Acc> k = rotated(keys, rank, keys_theta);
      s = {s.a + weight * k.a, s.b + weight * k.b};
    }
    const Pair<Acc> added = rotated(p.states[stretch], row, theta);
    s = {number(kWholeDecay) * s.a + added.a, number(kWholeDecay) * s.b + added.b};
    if (is_first || number(kHasTokens) != 0) {  // the first has taken in any initial state
      keys = p.keys[stretch];
      keys_theta = theta;
      value = p.values[stretch].Load<Acc>(batch, head, 0, row);
    }
    if (pair < p.angles) theta += p.thetas[stretch].Load<Acc>(batch, head, 0, pair);
  });
  store(p.out.s, row, s);
  if (pair == 0) p.out.v.Store(batch, head, 0, row, value);
  if (row != 0) return;
  if (pair < p.angles) p.out.theta.Store(batch, head, 0, pair, Acc(Wrapped(theta)));
  for (int rank = 0; rank < p.ranks; ++rank) store(p.out.k, rank, rotated(keys, rank, keys_theta));
}

Problem Describe(const Context&, const ChainSummariesArgs&, const ChainSummariesOuts&);

}  // namespace seqfuse::chain

namespace seqfuse::gpu {
void RunChain(const Context& context, const chain::Problem& problem);
}
