// A whole one-token call in one launch.
#pragma once

#include "kernels/fusion/common/rnn/problem.h"

namespace seqfuse::gpu::token {

// Returns false if it declines, and leaves the products to cuBLAS.
bool Run(const Context& context, const rnn::Problem& problem);

}  // namespace seqfuse::gpu::token
