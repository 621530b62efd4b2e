// relu(x)^2, and its gradient.
#pragma once

#include "generated/ops.h"
#include "kernels/funcs/sequence/strided_rows.h"

namespace seqfuse::squared_relu {

enum Input { kX, kOutGrad };

struct Problem : StridedRows {
  bool backward;
  FloatPointer out;  // dense; in the backward pass x's gradient

  template <typename Acc>
  SEQFUSE_HOST_DEVICE Acc Apply(Acc x, Acc out_grad) const {
    const Acc product = x * (backward ? 2 * out_grad : x);
    return x <= 0 ? 0 : product;
  }
};

inline Problem Describe(const Context&, const FusedSquaredReluArgs& args,
                        const FusedSquaredReluOuts& outs) {
  return {{args.x, args.x, Tensor{}, Tensor{}}, /*backward=*/false, FloatPointer::To(outs.out)};
}

inline Problem Describe(const Context&, const FusedSquaredReluGradArgs& args,
                        const FusedSquaredReluGradOuts& outs) {
  return {
      {args.x, args.x, args.out_grad, Tensor{}}, /*backward=*/true, FloatPointer::To(outs.x_grad)};
}

}  // namespace seqfuse::squared_relu
