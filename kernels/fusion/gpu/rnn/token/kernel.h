// A call of a few tokens, with one launch for each token of each layer and direction.
#pragma once

#include "kernels/fusion/common/rnn/problem.h"

namespace seqfuse::gpu::token {

// Returns false if it declines, perhaps after some launches. They have changed no input.
bool Run(Context& context, const rnn::Stack& stack);

}  // namespace seqfuse::gpu::token
