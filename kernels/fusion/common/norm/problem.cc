#include "kernels/fusion/common/norm/problem.h"

namespace seqfuse::norm {
namespace {

TokenView ChannelsOf(const Tensor& tensor) {
  return {FloatPointer::To(tensor), 0, 0, 0, tensor.stride(-1)};
}

void AddAxis(Problem& problem, const RowAxis& axis) {
  problem.rows *= axis.size;
  if (axis.size == 1) return;
  if (problem.rank > 0) {
    RowAxis& inner = problem.axes[problem.rank - 1];
    bool merges = true;
    for (int i = 0; i < kInputs; ++i) merges &= axis.strides[i] == inner.size * inner.strides[i];
    if (merges) return void(inner.size *= axis.size);
  }
  problem.axes[problem.rank++] = axis;
}

template <typename Args>
Problem DescribeNorm(const Args& args, const Tensor& out_grad, const Tensor& out) {
  Problem problem{};
  problem.dtype = args.x.dtype;
  problem.silu = args.activation == "silu";
  problem.norm_before_gate = args.norm_before_gate;
  problem.eps = args.eps;
  problem.rows = 1;
  problem.channels = args.x.dim(-1);
  problem.group_size = args.group_size ? args.group_size : problem.channels;
  for (int axis = args.x.rank - 2; axis >= 0; --axis) {
    AddAxis(problem, {args.x.dim(axis),
                      {args.x.stride(axis), args.gate.stride(axis), out_grad.stride(axis)}});
  }
  problem.inputs[kX] = ChannelsOf(args.x);
  problem.inputs[kGate] = ChannelsOf(args.gate);
  problem.inputs[kOutGrad] = ChannelsOf(out_grad);
  problem.weight = ChannelsOf(args.weight);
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
