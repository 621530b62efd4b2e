// The GPU paths of the generalized delta rule. Each is compiled apart.
#pragma once

#include "kernels/funcs/spans.h"
#include "kernels/fusion/common/rwkv7/problem.h"

namespace seqfuse::gpu::rwkv7 {

using namespace seqfuse::rwkv7;

inline constexpr int kLargestKeyDim = 2048;

// One token with aligned heads. It returns false if it declines.
bool RunStep(const Context& context, const Problem& problem);

// Half inputs on the tensor cores. It returns false if the device lacks the shared memory.
template <typename T, int kKeys>
bool RunChunked(Context& context, const Problem& problem, const Spans& spans);

// Points the key inputs' gradients to a workspace with a head for each slice, and afterwards adds
// those up.
void SplitKeyGrads(Context& context, Problem& problem, int slices);
void SumKeyGrads(const Context& context, const Problem& split, const Problem& whole, int slices);

// Everything else.
void RunRecurrent(Context& context, const Problem& problem, const Spans& spans);

}  // namespace seqfuse::gpu::rwkv7
