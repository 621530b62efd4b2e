// The GPU paths of Mamba-3's scan. Each is compiled apart.
#pragma once

#include "kernels/fusion/common/mamba3/work.h"

namespace seqfuse::gpu::mamba3 {

using namespace seqfuse::mamba3;

// One token with an aligned state. It returns false if it declines.
bool RunStep(const Context& context, const Problem& problem);

// Half inputs on the tensor cores. It returns false if the call does not fit them.
template <typename T>
bool RunChunked(Context& context, const Problem& problem, const Spans& spans);

// Everything else.
void RunRecurrent(Context& context, const Problem& problem, const Spans& spans);

}  // namespace seqfuse::gpu::mamba3
