// The delta rule as the scans' driver sees it.
#pragma once

#include "kernels/fusion/gpu/delta_rule/backward.cuh"
#include "kernels/fusion/gpu/delta_rule/forward.cuh"
#include "kernels/fusion/gpu/scan/driver.cuh"

namespace seqfuse::gpu::rwkv7 {

template <typename T, int kKeys>
struct Scan : Shape<kKeys> {
  static auto Kernel(bool backward) {
    return backward ? BackwardKernel<T, kKeys> : ForwardKernel<T, kKeys>;
  }

  static size_t SharedBytes(bool backward, bool) {
    return backward ? sizeof(BackwardMemory<kKeys>) : sizeof(ForwardMemory<kKeys>);
  }

  static double LeastSegments(bool backward) { return backward ? 3 : 6; }

  template <typename Visit>
  static void ForEachInput(Problem& p, const Visit& visit) {
    for (int input = 0; input < kInputs; ++input) visit(p.inputs[input], p.heads, p.WidthOf(input));
  }

  Scan(Context& context, const Problem& p, const Pass& pass)
      : context(context), params{p}, other_slices(p.backward ? pass.slices - 1 : 0) {
    if (other_slices) params.partials = NewPartialGrads(context, p, other_slices);
  }

  void Chain(const Pass& pass) const { LaunchChain<Shape<kKeys>>(context, pass); }

  void Finish() const {
    if (other_slices) AddPartialGrads(context, params.problem, params.partials, other_slices);
  }

  Context& context;
  Params params;
  const int other_slices;
};

template <typename T, int kKeys>
bool RunChunked(Context& context, const Problem& problem, const Spans& spans) {
  return RunChunkedScan<Scan<T, kKeys>>(context, problem, spans);
}

}  // namespace seqfuse::gpu::rwkv7
