// Chooses among the causal convolution's GPU kernels.
#include "kernels/fusion/gpu/conv/launch.h"
#include "kernels/fusion/gpu/conv/vector_filter.cuh"

namespace seqfuse::gpu {
namespace {

void RunForward(Context& context, const conv::Problem& p) {
  DispatchTokens(p, [&](auto type) {
    using Filter = VectorFilter<decltype(type), 4>;
    const bool slides = !p.packed && !p.mask.data && Filter::Fits(p);
    if (!slides || !LaunchSlideWindow<Filter>(context, p)) RunTiledConv(context, p);
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNEL(CausalConv1d, RunForward, conv::Describe)
SEQFUSE_DEFINE_KERNEL(CausalConv1dGrad, RunTiledConv, conv::Describe)
SEQFUSE_DEFINE_KERNEL(CausalConv1dStep, RunConvStep, conv::Describe)
SEQFUSE_DEFINE_KERNEL(CausalConv1dStepGrad, RunTiledConv, conv::Describe)

}  // namespace seqfuse::gpu
