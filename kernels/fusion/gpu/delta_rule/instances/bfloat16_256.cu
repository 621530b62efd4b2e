#include "kernels/fusion/gpu/delta_rule/chunked.cuh"

namespace seqfuse::gpu::rwkv7 {
template bool RunChunked<BFloat16, 256, false>(Context&, const Problem&, const Spans&);
}  // namespace seqfuse::gpu::rwkv7
