// The rows of the tensors of states that each sequence reads and writes, as tables on the device.
// They are free of conflicts: a sequence whose indices are bad reads zeros and writes nothing.
#pragma once

#include "kernels/funcs/sequence/serving.h"
#include "kernels/funcs/sequence/spans.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse {

// A negative entry is no row.
struct StateRows {
  static constexpr int64_t kFresh = -3;  // beside PoolIndices' two: a source that reads as zeros

  // [sequences], for a StateView's `rows`. Each is null where a sequence has its own row.
  const int64_t *sources = nullptr, *targets = nullptr;
  const int64_t* saves = nullptr;  // [sequences, seq_len]

  int64_t snapshot_every = 0;
  Spans snapshots;  // which counts them as if they were tokens

  // Makes a problem's views follow the tables. With `saves`, its snapshots go to the pool.
  void Apply(StateView& initial, StateView& last, StateView& snapshot_states) const {
    if (saves) snapshot_states = last;
    initial.rows = sources;
    last.rows = targets;
  }

  // Whether any state is stored before a sequence's end.
  SEQFUSE_HOST_DEVICE bool StoresOnTheWay() const { return saves || snapshot_every; }

  // The row for the state after a token: of the pool with `saves`, and else of the snapshots.
  SEQFUSE_HOST_DEVICE int64_t After(const Span& span, int64_t step) const {
    const int64_t tokens = step + 1 - span.first;
    if (tokens == 0) return PoolIndices::kSkipped;
    if (saves) return saves[span.sequence * span.last + step];
    if (!snapshot_every || tokens % snapshot_every != 0) return PoolIndices::kSkipped;
    const Span own = snapshots.Whole(span.sequence);
    return own.batch * snapshots.seq_len + own.first + tokens / snapshot_every - 1;
  }
};

// What fills the tables, on either device.
struct StateRowTables {
  Serving serving;
  Spans spans;
  int64_t *sources = nullptr, *targets = nullptr, *saves = nullptr, *snapshot_bounds = nullptr;

  StateRowTables(Context& context, const Serving& serving, const Spans& spans)
      : serving(serving), spans(spans) {
    const auto table = [&](bool wanted, int64_t size) {
      return wanted && spans.count > 0 ? context.Workspace<int64_t>(size) : nullptr;
    };
    sources = table(serving.pool || serving.has_initial_state.data, spans.count);
    targets = table(bool(serving.pool), spans.count);
    saves = table(bool(serving.saves), spans.count * spans.seq_len);
    snapshot_bounds = table(serving.snapshot_every && spans.bounds, spans.count + 2);
  }

  // `row` is the sequence's checked index.
  SEQFUSE_HOST_DEVICE void Set(int64_t sequence, int64_t row) const {
    const bool is_fresh = row >= 0 && !serving.has_initial_state.Keeps(sequence, 0);
    sources[sequence] = is_fresh ? StateRows::kFresh : row;
    if (targets) targets[sequence] = serving.saves ? PoolIndices::kSkipped : row;
    for (int64_t step = 0; saves && step < spans.seq_len; ++step)
      saves[sequence * spans.seq_len + step] = row < 0 ? row : serving.saves.At(sequence, step);
  }

  SEQFUSE_HOST_DEVICE int64_t SnapshotsOf(int64_t sequence) const {
    const Span span = spans.Whole(sequence);
    return (span.last - span.first) / serving.snapshot_every;
  }

  StateRows Rows() const {
    const int64_t every = serving.snapshot_every <= spans.seq_len ? serving.snapshot_every : 0;
    return {sources, targets, saves, every,
            Spans{snapshot_bounds, spans.count, every ? spans.seq_len / every : 0}};
  }
};

namespace cpu {
StateRows RowsOf(Context& context, const Serving& serving, const Spans& spans);
}

namespace gpu {
StateRows RowsOf(Context& context, const Serving& serving, const Spans& spans);
}

}  // namespace seqfuse
