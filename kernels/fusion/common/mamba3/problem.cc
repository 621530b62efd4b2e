#include "kernels/fusion/common/mamba3/problem.h"

namespace seqfuse::mamba3 {
namespace {

State StateOf(const Tensor& theta, const Tensor& s, const Tensor& k, const Tensor& v) {
  return {StateView::Of(theta), StateView::Of(s), StateView::Of(k), StateView::Of(v)};
}

// The tensors come in the order of `Inputs`.
Inputs ViewsOf(std::initializer_list<const Tensor*> tensors) {
  const auto tokens = [&](int i) { return TokenView::Of(*tensors.begin()[i]); };
  const auto scalars = [&](int i) { return TokenView::OfScalars(*tensors.begin()[i]); };
  const auto parameters = [&](int i) { return TokenView::OfParameters(*tensors.begin()[i]); };
  return {tokens(0),     tokens(1),     tokens(2), scalars(3),    scalars(4), scalars(5),
          parameters(6), parameters(7), tokens(8), parameters(9), tokens(10)};
}

template <typename Args>
Problem DescribeInputs(const Args& args, const Tensor& y) {
  Problem problem{};
  problem.dtype = args.v.dtype;
  problem.batch_size = args.v.dim(0);
  problem.seq_len = args.v.rank == 4 ? args.v.dim(1) : 1;
  problem.heads = args.v.dim(-2);
  problem.groups = args.q.dim(-2);
  problem.angle_heads = args.angles.dim(-2);
  problem.key_dim = args.q.dim(-1);
  problem.value_dim = args.v.dim(-1);
  problem.angles = args.angles.dim(-1);
  problem.in = ViewsOf({&args.q, &args.k, &args.v, &args.adt, &args.dt, &args.trap, &args.q_bias,
                        &args.k_bias, &args.angles, &args.d, &args.z});
  problem.y = TokenView::Of(y);
  problem.initial = StateOf(args.theta, args.s, args.k_prev, args.v_prev);
  return problem;
}

template <typename Args, typename Outs>
Problem DescribeForward(const Args& args, const Outs& outs) {
  Problem problem = DescribeInputs(args, outs.y);
  problem.last = StateOf(outs.new_theta, outs.new_s, outs.new_k_prev, outs.new_v_prev);
  return problem;
}

template <typename Args, typename Outs>
Problem DescribeBackward(const Args& args, const Outs& outs) {
  Problem problem = DescribeInputs(args, args.y_grad);
  problem.backward = true;
  problem.grads = ViewsOf({&outs.q_grad, &outs.k_grad, &outs.v_grad, &outs.adt_grad, &outs.dt_grad,
                           &outs.trap_grad, &outs.q_bias_grad, &outs.k_bias_grad, &outs.angles_grad,
                           &outs.d_grad, &outs.z_grad});
  problem.last = StateOf(args.new_theta, args.new_s, args.new_k_prev, {});
  problem.last_grad =
      StateOf(args.new_theta_grad, args.new_s_grad, args.new_k_prev_grad, args.new_v_prev_grad);
  problem.initial_grad = StateOf(outs.theta_grad, outs.s_grad, outs.k_prev_grad, outs.v_prev_grad);
  return problem;
}

Problem WithScan(const Context& context, Problem problem, const Tensor& cu_seqlens,
                 const Tensor& saved) {
  problem.packed = PackedSequences::From(context, cu_seqlens, problem.seq_len);
  if (saved.IsDense(/*alignment=*/16)) problem.saved = FloatPointer::To(saved);
  return problem;
}

}  // namespace

Problem Describe(const Context& context, const FusedMamba3ScanArgs& args,
                 const FusedMamba3ScanOuts& outs) {
  return WithScan(context, DescribeForward(args, outs), args.cu_seqlens, outs.saved);
}

Problem Describe(const Context& context, const FusedMamba3ScanGradArgs& args,
                 const FusedMamba3ScanGradOuts& outs) {
  return WithScan(context, DescribeBackward(args, outs), args.cu_seqlens, args.saved);
}

Problem Describe(const Context& context, const FusedMamba3StepArgs& args,
                 const FusedMamba3StepOuts& outs) {
  Problem problem = DescribeForward(args, outs);
  problem.pool = PoolIndices::From(context, args.state_indices, args.s.dim(0));
  return problem;
}

Problem Describe(const Context&, const FusedMamba3StepGradArgs& args,
                 const FusedMamba3StepGradOuts& outs) {
  return DescribeBackward(args, outs);
}

}  // namespace seqfuse::mamba3
