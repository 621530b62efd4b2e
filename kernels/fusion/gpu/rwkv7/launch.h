// The GPU paths of the generalized delta rule. Each is compiled apart.
#pragma once

#include "kernels/funcs/sequence/spans.h"
#include "kernels/fusion/common/rwkv7/problem.h"

namespace seqfuse::gpu::rwkv7 {

using namespace seqfuse::rwkv7;

inline constexpr int kLargestKeyDim = 2048;

// One token with aligned heads. It returns false if it declines.
bool RunStep(const Context& context, const Problem& problem);

// Half inputs on the tensor cores. It returns false if the device lacks the shared memory.
template <typename T, int kKeys>
bool RunChunked(Context& context, const Problem& problem, const Spans& spans);

// Each slice of a head's state gives its own share of the key inputs' gradients. The first slice
// writes to the gradients themselves, and the others to these, which have a head for each.
struct KeyShares {
  TokenView of[kKeyInputs];
};

KeyShares NewKeyShares(Context& context, const Problem& problem, int others);
void AddKeyShares(const Context& context, const Problem& problem, const KeyShares& shares,
                  int others);

// Everything else.
void RunRecurrent(Context& context, const Problem& problem, const Spans& spans);

}  // namespace seqfuse::gpu::rwkv7
