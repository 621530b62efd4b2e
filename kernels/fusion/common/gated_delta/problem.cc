#include "kernels/fusion/common/gated_delta/problem.h"

namespace seqfuse::gated_delta {
namespace {

// The inputs or their gradients. A tensor may lack the axis of seq_len, and that of channels.
struct Tensors {
  const Tensor &q, &k, &v, &g, &beta, &a_log, &dt_bias;

  Inputs Views(const Problem& problem) const {
    const int head_axis = q.rank - 2;
    const auto view = [&](const Tensor& tensor) {
      return TokenView{FloatPointer::To(tensor), tensor.stride(0),
                       head_axis == 2 ? tensor.stride(1) : 0, tensor.stride(head_axis),
                       tensor.stride(head_axis + 1)};
    };
    TokenView bias = TokenView::OfParameters(dt_bias);
    if (problem.per_channel && dt_bias.rank == 1) {
      bias.channel_stride = bias.head_stride;
      bias.head_stride *= problem.key_dim;
    }
    return {view(q), view(k), view(v), view(g), view(beta), TokenView::OfParameters(a_log), bias};
  }
};

StateView ViewOf(const Tensor& state, bool v_first) {
  return v_first ? StateView::Of(state) : StateView::Of(state).Transposed();
}

template <typename Args>
Problem DescribeInputs(const Args& args, const Tensor& y, const Tensor& initial,
                       const Tensor& last) {
  Problem problem{};
  problem.dtype = args.q.dtype;
  problem.batch_size = args.q.dim(0);
  problem.seq_len = args.q.rank == 4 ? args.q.dim(1) : 1;
  problem.key_heads = args.q.dim(-2);
  problem.heads = args.v.dim(-2);
  problem.key_dim = args.q.dim(-1);
  problem.value_dim = args.v.dim(-1);
  problem.scale = args.default_scale ? 1 / std::sqrt(double(problem.key_dim)) : args.scale;
  problem.lower_bound = args.lower_bound;
  problem.gate = GateOf(args.gate);
  problem.beta_reach = args.use_beta_sigmoid_in_kernel ? 1 + args.allow_neg_eigval : 0;
  problem.normalises = args.use_qk_l2norm_in_kernel;
  problem.per_channel = args.g.rank == args.q.rank;
  problem.in =
      Tensors{args.q, args.k, args.v, args.g, args.beta, args.A_log, args.dt_bias}.Views(problem);
  problem.y = TokenView::Of(y);
  problem.saved = Saved::For(problem.dtype, problem.seq_len, problem.heads, problem.key_dim,
                             problem.value_dim, problem.per_channel);
  problem.initial = ViewOf(initial, args.state_v_first);
  problem.last = ViewOf(last, args.state_v_first);
  return problem;
}

template <typename Args>
void AddScan(const Context& context, const Args& args, const Tensor& saved, Problem& problem) {
  if (saved.IsDense(/*alignment=*/16)) problem.saved.data = static_cast<char*>(saved.data);
  problem.mask = Mask::Of(args.mask);
  problem.packed = PackedSequences::From(context, args.cu_seqlens, problem.seq_len);
}

template <typename Args, typename Outs>
void AddGrads(const Args& args, const Outs& outs, const Tensor& initial_grad, Problem& problem) {
  const Tensors grads{outs.q_grad,    outs.k_grad,     outs.v_grad,      outs.g_grad,
                      outs.beta_grad, outs.A_log_grad, outs.dt_bias_grad};
  problem.backward = true;
  problem.grads = grads.Views(problem);
  problem.initial_grad = ViewOf(initial_grad, args.state_v_first);
}

}  // namespace

Gate GateOf(const std::string& name) {
  if (name == "none") return Gate::kNone;
  if (name == "softplus") return Gate::kSoftplus;
  if (name == "bounded") return Gate::kBounded;
  throw ValueError("gate must be 'none', 'softplus' or 'bounded', but is '", name, "'");
}

void Problem::UseRows(const StateRows& found) {
  rows = found;
  rows.Apply(initial, last, snapshots);
}

Problem Problem::WithoutValues() const {
  Problem problem = *this;
  problem.in.v = {};
  return problem;
}

TokenOutputs Problem::Snapshots() const {
  return {TokenOutput::OfSnapshots(snapshots, rows, heads * value_dim, key_dim)};
}

TokenOutputs Problem::Outputs() const {
  if (backward) {
    return {{grads.q, key_heads, key_dim},
            {grads.k, key_heads, key_dim},
            {grads.v, heads, value_dim},
            {grads.g, heads, GateDim()},
            {grads.beta, heads, 1}};
  }
  TokenOutputs outputs{{y, heads, value_dim}};
  TokenView plane = saved.Values(DType::kFloat32);
  for (const int64_t bytes : {saved.value_bytes, saved.prepared_bytes, saved.checkpoint_bytes}) {
    plane.step_stride = bytes / sizeof(float);
    outputs.push_back({plane, heads, plane.step_stride});
    plane.values = plane.values + seq_len * plane.step_stride;
  }
  return outputs;
}

Problem Describe(const Context& context, const GatedDeltaRuleArgs& args,
                 const GatedDeltaRuleOuts& outs) {
  Problem problem = DescribeInputs(args, outs.y, args.initial_state, outs.final_state);
  AddScan(context, args, outs.saved, problem);
  problem.serving = Serving::From(context, args.serving, args.initial_state);
  if (args.serving.snapshot_every) problem.snapshots = ViewOf(*outs.snapshots, args.state_v_first);
  if (const SummaryArgs& summary = args.summary; summary.wanted) {
    AddSummary(TokenView::Of(summary.y_grad), ViewOf(summary.state_grad, args.state_v_first),
               *outs.transition, problem);
  }
  return problem;
}

Problem Describe(const Context& context, const GatedDeltaRuleGradArgs& args,
                 const GatedDeltaRuleGradOuts& outs) {
  Problem problem = DescribeInputs(args, args.y_grad, args.initial_state, args.final_state_grad);
  AddScan(context, args, args.saved, problem);
  AddGrads(args, outs, outs.initial_state_grad, problem);
  return problem;
}

Problem Describe(const Context& context, const GatedDeltaRuleStepArgs& args,
                 const GatedDeltaRuleStepOuts& outs) {
  Problem problem = DescribeInputs(args, outs.y, args.state, outs.new_state);
  problem.is_step = true;
  problem.serving = Serving::From(context, args.serving, args.state);
  return problem;
}

Problem Describe(const Context&, const GatedDeltaRuleStepGradArgs& args,
                 const GatedDeltaRuleStepGradOuts& outs) {
  Problem problem = DescribeInputs(args, args.y_grad, args.state, args.new_state_grad);
  AddGrads(args, outs, outs.state_grad, problem);
  return problem;
}

}  // namespace seqfuse::gated_delta
