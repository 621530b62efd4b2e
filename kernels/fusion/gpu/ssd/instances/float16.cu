#include "kernels/fusion/gpu/ssd/grads.cuh"
#include "kernels/fusion/gpu/ssd/state.cuh"

namespace seqfuse::gpu::ssd {
template void RunStates<Float16>(Context&, const Spans&, bool, const StateParams&);
template void RunGrads<Float16>(const Context&, const GradParams&);
}  // namespace seqfuse::gpu::ssd
