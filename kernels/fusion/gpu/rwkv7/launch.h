// The GPU paths of the generalized delta rule. Each is compiled apart.
#pragma once

#include "kernels/funcs/sequence/spans.h"
#include "kernels/fusion/common/rwkv7/problem.h"

namespace seqfuse::gpu::rwkv7 {

using namespace seqfuse::rwkv7;

inline constexpr int kLargestKeyDim = 2048;

// One token, or a few with `save_indices`, with aligned heads. It returns false if it declines.
bool RunStep(Context& context, Problem& problem, const Spans& spans);

// On the tensor cores. It returns false if the call does not fit them. kCompact takes less shared
// memory.
template <typename T, int kKeys, bool kCompact>
bool RunChunked(Context& context, const Problem& problem, const Spans& spans);

// Each slice of a head's state gives partial gradients of the key inputs. The first slice
// writes to the gradients themselves, and the others to these, which have a head for each.
struct PartialGrads {
  TokenView of[kKeyInputs];
};

PartialGrads NewPartialGrads(Context& context, const Problem& problem, int others);
void AddPartialGrads(const Context& context, const Problem& problem, const PartialGrads& partials,
                     int others);

// Everything else.
void RunRecurrent(Context& context, const Problem& problem, const Spans& spans);

}  // namespace seqfuse::gpu::rwkv7
