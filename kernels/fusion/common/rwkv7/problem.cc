#include "kernels/fusion/common/rwkv7/problem.h"

namespace seqfuse::rwkv7 {
namespace {

template <typename Args>
Problem DescribeInputs(const Args& args, const Tensor& y, const Tensor& initial,
                       const Tensor& last) {
  const auto view = [&](const Tensor& tensor) { return TokenView::Of(tensor, args.head_first); };
  const bool has_steps = args.r.rank == 4, head_first = has_steps && args.head_first;
  Problem problem{};
  problem.dtype = args.r.dtype;
  problem.decay = DecayFormOf(args.decay);
  problem.scale = args.scale;
  problem.batch_size = args.r.dim(0);
  problem.seq_len = has_steps ? args.r.dim(head_first ? 2 : 1) : 1;
  problem.heads = args.r.dim(head_first ? 1 : -2);
  problem.key_dim = args.r.dim(-1);
  problem.value_dim = args.v.dim(-1);
  const Tensor* inputs[] = {&args.r, &args.w, &args.k, &args.a, &args.b, &args.v};
  for (int i = 0; i < kInputs; ++i) problem.inputs[i] = view(*inputs[i]);
  problem.y = view(y);
  problem.initial = StateView::Of(initial);
  problem.last = StateView::Of(last);
  return problem;
}

template <typename Args>
void AddScan(const Context& context, const Args& args, const Tensor& saved, Problem& problem) {
  problem.mask = Mask::Of(args.mask);
  problem.packed = PackedSequences::From(context, args.cu_seqlens, problem.seq_len);
  if (saved.IsDense(/*alignment=*/16)) problem.saved = FloatPointer::To(saved);
}

template <typename Args, typename Outs>
void AddGrads(const Args& args, const Outs& outs, const Tensor& initial_grad, Problem& problem) {
  const Tensor* grads[] = {&outs.r_grad, &outs.w_grad, &outs.k_grad,
                           &outs.a_grad, &outs.b_grad, &outs.v_grad};
  for (int i = 0; i < kInputs; ++i) problem.grads[i] = TokenView::Of(*grads[i], args.head_first);
  problem.backward = true;
  problem.initial_grad = StateView::Of(initial_grad);
  problem.broadcasts = initial_grad && initial_grad.dim(0) != problem.Sequences();
}

}  // namespace

DecayForm DecayFormOf(const std::string& name) {
  if (name == "double_exp") return DecayForm::kDoubleExp;
  if (name == "log") return DecayForm::kLog;
  if (name == "logit") return DecayForm::kLogit;
  throw ValueError("decay must be 'double_exp', 'log' or 'logit', but is '", name, "'");
}

void Problem::UseRows(const StateRows& found) {
  rows = found;
  rows.Apply(initial, last, snapshots);
}

Problem Problem::WithoutValues() const {
  Problem problem = *this;
  problem.inputs[kV] = {};
  return problem;
}

TokenOutputs Problem::Snapshots() const {
  return {TokenOutput::OfSnapshots(snapshots, rows, heads * value_dim, key_dim)};
}

TokenOutputs Problem::Outputs() const {
  if (backward) {
    TokenOutputs outputs;
    for (int i = 0; i < kInputs; ++i) outputs.push_back({grads[i], heads, WidthOf(i)});
    return outputs;
  }
  return {{y, heads, value_dim}};
}

Problem Describe(const Context& context, const GeneralizedDeltaRuleArgs& args,
                 const GeneralizedDeltaRuleOuts& outs) {
  Problem problem = DescribeInputs(args, outs.y, args.initial_state, outs.final_state);
  AddScan(context, args, outs.saved, problem);
  problem.serving = Serving::From(context, args.serving, args.initial_state);
  if (args.serving.snapshot_every) problem.snapshots = StateView::Of(*outs.snapshots);
  if (const SummaryArgs& summary = args.summary; summary.wanted) {
    AddSummary(TokenView::Of(summary.y_grad, args.head_first), StateView::Of(summary.state_grad),
               *outs.transition, problem);
  }
  return problem;
}

Problem Describe(const Context& context, const GeneralizedDeltaRuleGradArgs& args,
                 const GeneralizedDeltaRuleGradOuts& outs) {
  Problem problem = DescribeInputs(args, args.y_grad, args.initial_state, args.final_state_grad);
  AddScan(context, args, args.saved, problem);
  AddGrads(args, outs, outs.initial_state_grad, problem);
  return problem;
}

Problem Describe(const Context& context, const GeneralizedDeltaRuleStepArgs& args,
                 const GeneralizedDeltaRuleStepOuts& outs) {
  Problem problem = DescribeInputs(args, outs.y, args.state, outs.new_state);
  problem.is_step = true;
  problem.serving = Serving::From(context, args.serving, args.state);
  return problem;
}

Problem Describe(const Context&, const GeneralizedDeltaRuleStepGradArgs& args,
                 const GeneralizedDeltaRuleStepGradOuts& outs) {
  Problem problem = DescribeInputs(args, args.y_grad, args.state, args.new_state_grad);
  AddGrads(args, outs, outs.state_grad, problem);
  return problem;
}

}  // namespace seqfuse::rwkv7
