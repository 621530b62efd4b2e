#include "kernels/fusion/common/rwkv7/token_shift.h"

#include <array>

namespace seqfuse::rwkv7 {
namespace {

using Mixes = std::array<const Tensor*, kMostMixes>;

TokenView ViewOf(const Tensor& tensor, int64_t batch_stride, int64_t step_stride) {
  return {FloatPointer::To(tensor), batch_stride, step_stride, 0, tensor.stride(-1)};
}

TokenView TokensOf(const Tensor& x) { return ViewOf(x, x.stride(0), x.stride(1)); }
TokenView StateOf(const Tensor& state) { return ViewOf(state, state.stride(0), 0); }

template <typename Args>
ShiftProblem DescribeShift(const Context& context, const Args& args, const Mixes& mixed,
                           const Tensor& last) {
  ShiftProblem problem{};
  problem.dtype = args.x.dtype;
  problem.batch_size = args.x.dim(0);
  problem.seq_len = args.x.dim(1);
  problem.channels = args.x.dim(2);
  problem.packed = PackedSequences::From(context, args.cu_seqlens, problem.seq_len);
  problem.history = 1;
  problem.mask = Mask::Of(args.mask);
  problem.x = TokensOf(args.x);
  problem.initial = StateOf(args.previous);
  if (!args.previous.is_pool) problem.final = StateOf(last);
  const Mixes mus{&args.mu0, &args.mu1, &args.mu2, &args.mu3, &args.mu4, &args.mu5};
  for (int mix = 0; mix < kMostMixes; ++mix) {
    if (!*mus[mix]) continue;
    problem.mixes = mix + 1;
    problem.mus[mix] = ViewOf(*mus[mix], 0, 0);
    problem.mixed[mix] = TokensOf(*mixed[mix]);
  }
  return problem;
}

}  // namespace

TokenOutputs ShiftProblem::Outputs() const {
  if (backward) return {{x_grad, 1, channels}};
  TokenOutputs outputs(mixes);
  for (int mix = 0; mix < mixes; ++mix) outputs[mix] = {mixed[mix], 1, channels};
  return outputs;
}

ShiftProblem Describe(const Context& context, const FusedTokenShiftArgs& args,
                      const FusedTokenShiftOuts& outs) {
  ShiftProblem problem = DescribeShift(
      context, args, {&outs.out0, &outs.out1, &outs.out2, &outs.out3, &outs.out4, &outs.out5},
      outs.last);
  problem.serving = Serving::From(context, args.serving, args.previous);
  if (args.serving.snapshot_every) problem.snapshots = StateOf(*outs.snapshots);
  return problem;
}

ShiftProblem Describe(const Context& context, const FusedTokenShiftGradArgs& args,
                      const FusedTokenShiftGradOuts& outs) {
  ShiftProblem problem = DescribeShift(context, args,
                                       {&args.out0_grad, &args.out1_grad, &args.out2_grad,
                                        &args.out3_grad, &args.out4_grad, &args.out5_grad},
                                       args.last_grad);
  problem.backward = true;
  problem.x_grad = TokensOf(outs.x_grad);
  problem.initial_grad = StateOf(outs.previous_grad);
  const Mixes grads{&outs.mu0_grad, &outs.mu1_grad, &outs.mu2_grad,
                    &outs.mu3_grad, &outs.mu4_grad, &outs.mu5_grad};
  for (int mix = 0; mix < kMostMixes; ++mix) problem.mu_grads[mix] = FloatPointer::To(*grads[mix]);
  return problem;
}

}  // namespace seqfuse::rwkv7
