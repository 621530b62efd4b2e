#include "kernels/fusion/gpu/gated_delta/chunked.cuh"

namespace seqfuse::gpu::gated_delta {
template bool RunPadded<Float16, 256>(Context&, const Problem&, const Spans&);
}  // namespace seqfuse::gpu::gated_delta
