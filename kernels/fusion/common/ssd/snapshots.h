// Completes the states that a scan stores on its way, of which it has only set s.
#pragma once

#include "kernels/fusion/common/ssd/ends.h"

namespace seqfuse::ssd {

// Its tasks end at those states. `Shared` has `ThetaAfter(task, snapshot's row, pair)`.
struct StoreSnapshotParts {
  template <typename Acc, typename Shared, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Shared& w, const SpanTask& at, const Team& team) {
    const int64_t row = w.rows.After(at, at.end - 1);
    const auto theta_of = [&](int64_t pair) { return w.ThetaAfter(at, row, pair); };
    if (row >= 0) StoreAllButS<Acc>(w, at, w.snapshots, row, theta_of, team);
  }
};

// Turns one row of a snapshot's W into that of S, as FoldInitialState does in reverse.
struct UnfoldSnapshot {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const Work<Acc>& w, const SpanTask& at, const Team& team) {
    const int64_t own = w.rows.After(at, at.end - 1), row = at.part;
    if (own < 0) return;
    const State& state = w.snapshots;
    const Acc weight = w.WeightForEarlier(at, at.end) * state.v.At<Acc>(own, at.head, 0, row);
    for (int64_t i = team.lane; i < w.key_dim; i += Team::kSize)
      state.s.At<Acc>(own, at.head, row, i) -=
          weight * KeysByRank<Acc>(w, state, own, at.head, row, i);
  }
};

// It comes before the final state replaces the initial one. A step's `saves` hold S already.
template <typename Backend, typename Shared>
void CompleteSnapshots(Backend& backend, const Shared& w) {
  if (!w.rows.StoresOnTheWay() || w.form == Form::kMamba2) return;
  const int64_t every = w.rows.snapshot_every;
  ForSpans<StoreSnapshotParts>(backend, w, every ? every : 1);
  if (every) ForSpans<UnfoldSnapshot>(backend, w, every, w.value_dim);
}

}  // namespace seqfuse::ssd
