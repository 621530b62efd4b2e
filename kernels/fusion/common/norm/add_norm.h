// A residual addition and the norm that follows it. The norm is that of the rounded sum t:
//
//   c = t - mean(t), or with `rms` c = t        rstd = 1 / sqrt(mean(c^2) + eps)
//   out = c rstd weight + bias                  dn = dout weight
//   dx = dresidual = dtotal + rstd (dn - mean(dn) - c rstd^2 mean(dn c))
//
// With `rms` the term mean(dn) drops out.
#pragma once

#include "generated/ops.h"
#include "kernels/funcs/sequence/strided_rows.h"

namespace seqfuse::add_norm {

// The forward pass reads x and the residual, and the backward pass the three in their places.
enum Input { kX, kResidual, kOutGrad = kX, kTotal = kResidual, kTotalGrad };

struct Problem : StridedRows {
  bool backward, rms;
  double eps;
  TokenView weight, bias;
  FloatPointer out, total;  // dense; in the backward pass the gradients of x and the residual
  FloatPointer weight_grad, bias_grad;
};

inline Problem Describe(const Context&, const FusedAddNormArgs& args,
                        const FusedAddNormOuts& outs) {
  return {{args.x, args.x, args.residual, Tensor{}},
          /*backward=*/false,
          args.rms,
          args.eps,
          StridedRows::ChannelsOf(args.weight),
          StridedRows::ChannelsOf(args.bias),
          FloatPointer::To(outs.out),
          FloatPointer::To(outs.total),
          {},
          {}};
}

inline Problem Describe(const Context&, const FusedAddNormGradArgs& args,
                        const FusedAddNormGradOuts& outs) {
  return {{args.total, args.out_grad, args.total, args.total_grad},
          /*backward=*/true,
          args.rms,
          args.eps,
          StridedRows::ChannelsOf(args.weight),
          {},
          FloatPointer::To(outs.x_grad),
          FloatPointer::To(outs.residual_grad),
          FloatPointer::To(outs.weight_grad),
          FloatPointer::To(outs.bias_grad)};
}

}  // namespace seqfuse::add_norm
