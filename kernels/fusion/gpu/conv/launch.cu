// Chooses among the causal convolution's GPU kernels.
#include "kernels/fusion/gpu/conv/launch.h"
#include "kernels/fusion/gpu/conv/vector_filter.cuh"

namespace seqfuse::gpu {
namespace {

// A layer decodes from a pool through the op for sequences. The step does that in one launch.
bool IsPoolStep(const conv::Problem& p) {
  const Serving& serving = p.serving;
  if (!serving.pool || serving.has_initial_state.data || serving.snapshot_every) return false;
  return p.seq_len == 1 && !p.packed && !p.mask.data && !Options::Get().batch_invariant;
}

void RunConv(Context& context, conv::Problem p) {
  if (IsPoolStep(p)) return RunConvStep(context, p);
  DispatchTokens(p, [&](auto type) {
    using Filter = VectorFilter<decltype(type), 4>;
    OpenWindows(context, p);
    if (p.backward || !Filter::Fits(p) || !LaunchSlideWindow<Filter>(context, p))
      LaunchTiledConv(context, p);
    CloseWindows(context, p, p.Outputs());
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(CausalConv1d, RunConv, conv::Describe)
SEQFUSE_DEFINE_KERNEL(CausalConv1dStep, RunConvStep, conv::Describe)
SEQFUSE_DEFINE_KERNEL(CausalConv1dStepGrad, RunConv, conv::Describe)

}  // namespace seqfuse::gpu
