#include "kernels/fusion/common/conv/problem.h"

namespace seqfuse::conv {
namespace {

TokenView TokensOf(const Tensor& x) {
  return {FloatPointer::To(x), x.stride(0), x.rank == 3 ? x.stride(1) : 0, 0, x.stride(-1)};
}

TokenView StateOf(const Tensor& state) {
  return {FloatPointer::To(state), state.stride(0), state.stride(2), 0, state.stride(1)};
}

TokenView ParametersOf(const Tensor& tensor) {
  return {FloatPointer::To(tensor), 0, tensor.stride(1), 0, tensor.stride(0)};
}

template <typename Args>
Problem DescribeTensors(const Args& args, const Tensor& initial, const Tensor& y,
                        const Tensor& final) {
  Problem problem{};
  problem.dtype = args.x.dtype;
  problem.silu = args.activation == "silu";
  problem.batch_size = args.x.dim(0);
  problem.seq_len = args.x.rank == 3 ? args.x.dim(1) : 1;
  problem.channels = args.x.dim(-1);
  problem.width = args.weight.dim(1);
  problem.history = problem.width - 1;
  problem.x = TokensOf(args.x);
  problem.weight = ParametersOf(args.weight);
  problem.bias = ParametersOf(args.bias);
  problem.initial = StateOf(initial);
  problem.y = TokensOf(y);
  if (!initial.is_pool) problem.final = StateOf(final);
  return problem;
}

template <typename Args>
Problem DescribeSequences(const Context& context, const Args& args, const Tensor& y,
                          const Tensor& final) {
  Problem problem = DescribeTensors(args, args.initial_state, y, final);
  problem.packed = PackedSequences::From(context, args.cu_seqlens, problem.seq_len);
  problem.mask = Mask::Of(args.mask);
  return problem;
}

template <typename Outs>
Problem WithGrads(Problem problem, const Outs& outs, const Tensor& initial_grad) {
  problem.backward = true;
  problem.x_grad = TokensOf(outs.x_grad);
  problem.initial_grad = StateOf(initial_grad);
  problem.weight_grad = FloatPointer::To(outs.weight_grad);
  problem.bias_grad = FloatPointer::To(outs.bias_grad);
  return problem;
}

}  // namespace

Problem Describe(const Context& context, const CausalConv1dArgs& args,
                 const CausalConv1dOuts& outs) {
  Problem problem = DescribeSequences(context, args, outs.y, outs.final_state);
  problem.serving = Serving::From(context, args.serving, args.initial_state);
  if (args.serving.snapshot_every) problem.snapshots = StateOf(*outs.snapshots);
  return problem;
}

Problem Describe(const Context& context, const CausalConv1dGradArgs& args,
                 const CausalConv1dGradOuts& outs) {
  return WithGrads(DescribeSequences(context, args, args.y_grad, args.final_state_grad), outs,
                   outs.initial_state_grad);
}

Problem Describe(const Context& context, const CausalConv1dStepArgs& args,
                 const CausalConv1dStepOuts& outs) {
  Problem problem = DescribeTensors(args, args.state, outs.y, outs.new_state);
  problem.serving = Serving::From(context, args.serving, args.state);
  return problem;
}

Problem Describe(const Context&, const CausalConv1dStepGradArgs& args,
                 const CausalConv1dStepGradOuts& outs) {
  return WithGrads(DescribeTensors(args, args.state, args.y_grad, args.new_state_grad), outs,
                   outs.state_grad);
}

}  // namespace seqfuse::conv
