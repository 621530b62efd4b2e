#include "kernels/fusion/gpu/ssd/chunked.cuh"

namespace seqfuse::gpu::ssd {
template bool RunChunked<Float16>(Context&, Problem, const Spans&);
}  // namespace seqfuse::gpu::ssd
