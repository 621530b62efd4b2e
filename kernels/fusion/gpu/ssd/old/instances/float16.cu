#include "kernels/fusion/gpu/ssd/old/chunked.cuh"

namespace seqfuse::gpu::ssd::old {
template bool RunChunked<Float16>(Context&, Problem, const Spans&);
}  // namespace seqfuse::gpu::ssd::old
