// Completes a scan's outputs after its kernels: zeros in the padding behind a packed batch and in a
// skipped sequence, and NaN in a sequence whose indices are bad. So the kernels may leave the
// padding unset, and run any sequence.
#pragma once

#include <vector>

#include "kernels/funcs/sequence/state_rows.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse {

// An absent one is left out.
struct TokenOutput {
  TokenView view;
  int64_t heads, channels;

  // A dense tensor of snapshots, each with this many rows and columns.
  static TokenOutput OfSnapshots(const StateView& view, const StateRows& state_rows, int64_t rows,
                                 int64_t columns) {
    const FloatPointer values{state_rows.snapshot_every ? view.data : nullptr, view.dtype};
    return {TokenView::Dense(values, state_rows.snapshots.seq_len, rows, columns), rows, columns};
  }

  // A dense [batch_size, heads, seq_len, channels].
  static TokenOutput OfHeadsFirst(const FloatPointer& values, int64_t heads, int64_t seq_len,
                                  int64_t channels) {
    return {{values, heads * seq_len * channels, channels, seq_len * channels, 1}, heads, channels};
  }

  // `Share` gives the caller's part: every `teams`-th head, and of it every `lanes`-th channel.
  template <typename Share>
  SEQFUSE_HOST_DEVICE void Fill(const Span& span, float value, const Share& share) const {
    for (int64_t at = share.team; at < (span.end - span.begin) * heads; at += share.teams) {
      const Coord coord{span.batch, span.begin + at / heads, at % heads};
      for (int64_t i = share.lane; i < channels; i += share.lanes) view.Store(coord, i, value);
    }
  }
};

using TokenOutputs = std::vector<TokenOutput>;

namespace cpu {
void FillSpans(const Context& context, const Spans& spans, const StateRows& rows,
               const TokenOutputs& outputs);
}

namespace gpu {
void FillSpans(const Context& context, const Spans& spans, const StateRows& rows,
               const TokenOutputs& outputs);
}

// `fill` is the device's FillSpans. The problem has `rows`, `Outputs()` and `Snapshots()`.
template <typename Problem, typename Fill>
void FillPadding(const Context& context, const Problem& p, const Spans& spans, const Fill& fill) {
  if (!spans.bounds && !p.rows.targets) return;
  fill(context, spans, p.rows, p.Outputs());
  if (p.rows.snapshot_every) fill(context, p.rows.snapshots, p.rows, p.Snapshots());
}

}  // namespace seqfuse
