// Chooses among the causal convolution's GPU kernels.
#include "kernels/fusion/gpu/conv/launch.h"
#include "kernels/fusion/gpu/conv/vector_filter.cuh"

namespace seqfuse::gpu {
namespace {

void RunConv(Context& context, conv::Problem p) {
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
