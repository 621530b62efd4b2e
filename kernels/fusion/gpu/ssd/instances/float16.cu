#include "kernels/fusion/gpu/ssd/chunked.cuh"

namespace seqfuse::gpu::mamba3 {
template bool RunChunked<Float16>(Context&, const Problem&, const Spans&);
}  // namespace seqfuse::gpu::mamba3
