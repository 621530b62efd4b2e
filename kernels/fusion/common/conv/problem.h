// The causal convolution and its step, as the kernels see them. With h = width - 1, over the tokens
// that the mask keeps:
//
//   z[t] = bias + sum over i of weight[i] x[t - h + i]      y = activation(z)
//   dx[t] = sum over i of weight[i] dz[t + h - i]           dz = dy activation'(z)
//   dweight[i] = sum over t of dz[t] x[t - h + i]
//
// The initial state is x before a sequence, and the final state its last h values.
#pragma once

#include "generated/ops.h"
#include "kernels/funcs/core/activations.h"
#include "kernels/fusion/common/conv/window.h"

namespace seqfuse::conv {

// The steps of `weight` are its taps.
struct Problem : WindowProblem {
  bool silu;
  int width;
  TokenView weight, bias;
  TokenView y;  // or in the backward pass its gradient
  TokenView x_grad, initial_grad;
  FloatPointer weight_grad, bias_grad;

  TokenOutputs Outputs() const { return {{backward ? x_grad : y, 1, channels}}; }
};

Problem Describe(const Context&, const CausalConv1dArgs&, const CausalConv1dOuts&);
Problem Describe(const Context&, const CausalConv1dGradArgs&, const CausalConv1dGradOuts&);
Problem Describe(const Context&, const CausalConv1dStepArgs&, const CausalConv1dStepOuts&);
Problem Describe(const Context&, const CausalConv1dStepGradArgs&, const CausalConv1dStepGradOuts&);

template <typename Acc>
SEQFUSE_HOST_DEVICE Acc Silu(Acc z) {
  return z * Sigmoid(z);
}

template <typename Acc>
SEQFUSE_HOST_DEVICE Acc SiluSlope(Acc z) {
  const Acc sigmoid = Sigmoid(z);
  return sigmoid * (1 + z * (1 - sigmoid));
}

}  // namespace seqfuse::conv
