#include "kernels/fusion/gpu/delta_rule/chunked.cuh"

namespace seqfuse::gpu::rwkv7 {
template bool RunChunked<float, 64, true>(Context&, const Problem&, const Spans&);
}  // namespace seqfuse::gpu::rwkv7
