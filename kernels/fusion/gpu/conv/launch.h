// The causal convolution's GPU kernels. None takes float64 tokens.
#pragma once

#include "kernels/fusion/common/conv/problem.h"

namespace seqfuse::gpu {

// Any forward or backward pass, between OpenWindows and CloseWindows.
void LaunchTiledConv(Context& context, const conv::Problem& problem);

// The forward pass of a step.
void RunConvStep(Context& context, conv::Problem problem);

// Calls `function` with a value of the tokens' type.
template <typename Function>
void DispatchTokens(const conv::Problem& problem, const Function& function) {
  RejectFloat64(problem.dtype, "x");
  DispatchFloating</*kWithDouble=*/false>(problem.dtype, [&](auto type) {
    if (problem.channels > 0) {
      function(type);
    }
  });
}

}  // namespace seqfuse::gpu
