#include "kernels/fusion/gpu/gated_delta/chunked.cuh"

namespace seqfuse::gpu::gated_delta {
template bool RunPadded<BFloat16, 64>(Context&, const Problem&, const Spans&);
}  // namespace seqfuse::gpu::gated_delta
