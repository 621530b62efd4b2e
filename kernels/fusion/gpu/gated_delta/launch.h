// The GPU paths of the gated delta rule. Each is compiled apart.
#pragma once

#include "kernels/funcs/sequence/spans.h"
#include "kernels/fusion/common/gated_delta/problem.h"

namespace seqfuse::gpu::gated_delta {

using namespace seqfuse::gated_delta;

inline constexpr int kLargestKeyDim = 2048;

// One token, or a few with `save_indices`, with aligned heads. It returns false if it declines.
bool RunStep(Context& context, Problem& problem, const Spans& spans);

// On the tensor cores. It returns false if the call does not fit them.
bool RunChunked(Context& context, const Problem& problem, const Spans& spans);

// Everything else.
void RunRecurrent(Context& context, const Problem& problem, const Spans& spans);

}  // namespace seqfuse::gpu::gated_delta
