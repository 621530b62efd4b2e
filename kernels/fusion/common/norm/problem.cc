#include "kernels/fusion/common/norm/problem.h"

namespace seqfuse::norm {
namespace {

template <typename Args>
Problem DescribeNorm(const Args& args, const Tensor& out_grad, const Tensor& out) {
  Problem problem{{args.x, args.x, args.gate, out_grad}};
  problem.dtype = args.x.dtype;
  problem.silu = args.activation == "silu";
  problem.norm_before_gate = args.norm_before_gate;
  problem.eps = args.eps;
  problem.group_size = args.group_size ? args.group_size : problem.channels;
  problem.weight = StridedRows::ChannelsOf(args.weight);
  problem.out = FloatPointer::To(out);
  return problem;
}

}  // namespace

Problem Describe(const Context&, const FusedGatedRmsNormArgs& args,
                 const FusedGatedRmsNormOuts& outs) {
  return DescribeNorm(args, Tensor{}, outs.out);
}

Problem Describe(const Context&, const FusedGatedRmsNormGradArgs& args,
                 const FusedGatedRmsNormGradOuts& outs) {
  Problem problem = DescribeNorm(args, args.out_grad, outs.x_grad);
  problem.backward = true;
  problem.gate_grad = FloatPointer::To(outs.gate_grad);
  problem.weight_grad = FloatPointer::To(outs.weight_grad);
  return problem;
}

}  // namespace seqfuse::norm
