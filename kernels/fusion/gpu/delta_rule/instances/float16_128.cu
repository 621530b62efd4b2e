#include "kernels/fusion/gpu/delta_rule/chunked.cuh"

namespace seqfuse::gpu::rwkv7 {
template bool RunChunked<Float16, 128, false>(Context&, const Problem&, const Spans&);
}  // namespace seqfuse::gpu::rwkv7
