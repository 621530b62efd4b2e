// The delta rule as the scans' driver sees it.
#pragma once

#include "kernels/fusion/gpu/delta_rule/backward.cuh"
#include "kernels/fusion/gpu/delta_rule/forward.cuh"
#include "kernels/fusion/gpu/scan/driver.cuh"

namespace seqfuse::gpu::rwkv7 {

template <typename S>
struct Scan : S {
  static auto Kernel(bool backward) { return backward ? BackwardKernel<S> : ForwardKernel<S>; }

  // Where two blocks share the registers, the levels spill some and take far longer.
  static auto KernelForFewBlocks(bool backward) {
    constexpr bool kSpills = S::kKeys == 128 && !S::kCompact && !S::kFloat;
    if constexpr (kSpills) return backward ? BackwardKernel<S> : ForwardKernel<S, 1>;
    return Kernel(backward);
  }

  static size_t SharedBytes(bool backward, bool) {
    return backward ? sizeof(BackwardMemory<S>) : sizeof(ForwardMemory<S>);
  }

  static double LeastSegments(bool backward) { return backward ? 3 : 6; }

  template <typename Visit>
  static void ForEachInput(Problem& p, const Visit& visit) {
    for (int input = 0; input < kInputs; ++input) visit(p.inputs[input], p.heads, p.WidthOf(input));
  }

  Scan(Context& context, const Problem& p, const Pass& pass)
      : context(context),
        params{p},
        other_slices(p.backward && !p.summarises ? pass.slices - 1 : 0) {
    if (other_slices) params.partials = NewPartialGrads(context, p, other_slices);
  }

  void Chain(const Pass& pass) const { LaunchChain<S>(context, pass, params.problem); }

  void Finish() const {
    if (other_slices) AddPartialGrads(context, params.problem, params.partials, other_slices);
  }

  Context& context;
  Params params;
  const int other_slices;
};

template <typename T, int kKeys, bool kCompact>
bool RunChunked(Context& context, const Problem& p, const Spans& spans) {
  using S = Shape<T, kKeys, kCompact>;
  // A compact shape has checkpoints of its own, so it serves both passes or neither.
  const bool has_compact = !kCompact && kKeys == 128;
  if (has_compact && p.saved && !FitsShared<Scan<S>>(context, /*backward=*/true)) return false;
  const int64_t rows = CeilDiv(p.value_dim, S::kSliceRows) * S::kSliceRows;
  if (rows * kKeys / kChunk < SavedWidth(p.key_dim, p.value_dim)) p.ClearSaved(context);
  if (!RunChunkedScan<Scan<S>>(context, p, spans)) return false;
  if (!spans.bounds || p.backward) return true;
  const int64_t slices = p.heads * rows / S::kSliceRows, width = S::kSliceRows * kKeys / kChunk;
  FillSpans(context, spans, {}, {TokenOutput::OfHeadsFirst(p.saved, slices, p.seq_len, width)});
  return true;
}

}  // namespace seqfuse::gpu::rwkv7
