#include "kernels/fusion/gpu/ssd/grads.cuh"
#include "kernels/fusion/gpu/ssd/state.cuh"

namespace seqfuse::gpu::ssd {
template void RunStates<float>(Context&, const Spans&, bool, const StateParams&);
template void RunGrads<float>(const Context&, const GradParams&);
}  // namespace seqfuse::gpu::ssd
