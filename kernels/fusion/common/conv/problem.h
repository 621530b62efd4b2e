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
#include "kernels/funcs/sequence/mask.h"
#include "kernels/funcs/sequence/packed_sequences.h"
#include "kernels/funcs/sequence/pool_indices.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::conv {

inline constexpr int kMostTaps = 8;

// The views have one head. The steps of a state are its slots, and those of `weight` its taps.
struct Problem {
  DType dtype;
  bool backward, silu;
  int64_t batch_size, seq_len, channels;
  int width;
  PackedSequences packed;
  Mask mask;
  PoolIndices pool;
  TokenView x, weight, bias, initial;
  TokenView y, final;  // or in the backward pass their gradients
  TokenView x_grad, initial_grad;
  FloatPointer weight_grad, bias_grad;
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
