#include "kernels/fusion/common/ssd/problem.h"

namespace seqfuse::ssd {
namespace {

// A step's tensors may lack the axis of seq_len.
Problem OfValues(Form form, const Tensor& v, const Tensor& k, const Tensor& y) {
  Problem problem{};
  problem.form = form;
  problem.dtype = v.dtype;
  problem.batch_size = v.dim(0);
  problem.seq_len = v.rank == 4 ? v.dim(1) : 1;
  problem.heads = v.dim(-2);
  problem.groups = k.dim(-2);
  problem.angle_heads = 1;
  problem.key_dim = k.dim(-1);
  problem.value_dim = v.dim(-1);
  problem.y = TokenView::Of(y);
  return problem;
}

template <typename Args>
Problem WithSequences(const Context& context, Problem problem, const Args& args) {
  problem.packed = PackedSequences::From(context, args.cu_seqlens, problem.seq_len);
  problem.mask = Mask::Of(args.mask);
  return problem;
}

Problem WithSaved(Problem problem, const Tensor& saved) {
  if (saved.IsDense(/*alignment=*/16)) problem.saved = FloatPointer::To(saved);
  return problem;
}

Problem WithSummary(Problem problem, const SummaryArgs& args, const Tensor* transition) {
  if (!args.wanted) return problem;
  problem.summarises = true;
  problem.transition = StateView::Of(*transition);
  if (!args.y_grad) return problem;
  problem.backward = true;
  problem.y = TokenView::Of(args.y_grad);
  problem.last_grad.s = StateView::Of(args.state_grad);
  std::swap(problem.initial_grad, problem.last);
  return problem;
}

Problem AsStep(const Context& context, Problem problem, const ServingArgs& args, const Tensor& s) {
  problem.is_step = true;
  problem.serving = Serving::From(context, args, s);
  return problem;
}

// Mamba-2's inputs, or their gradients.
Inputs Mamba2Views(const Tensor& x, const Tensor& dt, const Tensor& a, const Tensor& b,
                   const Tensor& c, const Tensor& d, const Tensor& z, const Tensor& dt_bias) {
  Inputs views{};
  views.q = {TokenView::Of(c)};
  views.k = {TokenView::Of(b)};
  views.v = TokenView::Of(x);
  views.z = TokenView::Of(z);
  views.dt = {FloatPointer::To(dt), dt.stride(0), dt.rank == 3 ? dt.stride(1) : 0, dt.stride(-1)};
  views.d = TokenView::OfParameters(d);
  views.a = TokenView::OfParameters(a);
  views.dt_bias = TokenView::OfParameters(dt_bias);
  return views;
}

template <typename Args>
Problem Mamba2Forward(const Args& args, const Tensor& y, const Tensor& initial,
                      const Tensor& last) {
  Problem problem = OfValues(Form::kMamba2, args.x, args.B, y);
  problem.d_width = args.D && args.D.rank == 2 ? problem.value_dim : 1;
  problem.dt_softplus = args.dt_softplus;
  problem.least_dt = args.dt_limit[0];
  problem.most_dt = args.dt_limit[1];
  problem.in = Mamba2Views(args.x, args.dt, args.A, args.B, args.C, args.D, args.z, args.dt_bias);
  problem.initial.s = StateView::Of(initial);
  problem.last.s = StateView::Of(last);
  return problem;
}

template <typename Args, typename Outs>
Problem Mamba2Backward(const Args& args, const Outs& outs, const Tensor& initial,
                       const Tensor& last_grad, const Tensor& initial_grad) {
  Problem problem = Mamba2Forward(args, args.y_grad, initial, {});
  problem.backward = true;
  problem.grads = Mamba2Views(outs.x_grad, outs.dt_grad, outs.A_grad, outs.B_grad, outs.C_grad,
                              outs.D_grad, outs.z_grad, outs.dt_bias_grad);
  problem.last_grad.s = StateView::Of(last_grad);
  problem.initial_grad.s = StateView::Of(initial_grad);
  return problem;
}

// [batch_size, seq_len, ranks, groups, key_dim]. Only the multi-input form has the ranks.
RankedView KeysOf(Form form, const Tensor& tensor) {
  if (form != Form::kMimo) return {TokenView::Of(tensor)};
  return {{FloatPointer::To(tensor), tensor.stride(0), tensor.rank == 5 ? tensor.stride(1) : 0,
           tensor.stride(-2), tensor.stride(-1)},
          tensor.stride(-3) * SizeOf(tensor.dtype)};
}

// Mamba-3's inputs, or their gradients.
struct Mamba3Tensors {
  const Tensor &q, &k, &v, &adt, &dt, &trap, &q_bias, &k_bias, &angles, &d, &z;

  Inputs Views(Form form) const {
    Inputs views{};
    views.q = KeysOf(form, q);
    views.k = KeysOf(form, k);
    views.v = TokenView::Of(v);
    views.z = TokenView::Of(z);
    views.adt = TokenView::OfScalars(adt);
    views.dt = TokenView::OfScalars(dt);
    views.trap = TokenView::OfScalars(trap);
    views.angles = TokenView::Of(angles);
    views.q_bias = WeightsOf(q_bias);
    views.k_bias = WeightsOf(k_bias);
    views.d = TokenView::OfParameters(d);
    return views;
  }
};

void AddMimoViews(const Tensor& v, const Tensor& z, const Tensor& out, const Tensor& norm_weight,
                  Inputs& views) {
  views.mimo_v = WeightsOf(v);
  views.mimo_z = WeightsOf(z);
  views.mimo_out = WeightsOf(out);
  views.norm_weight = TokenView::OfParameters(norm_weight);
}

State StateOf(const Tensor& theta, const Tensor& s, const Tensor& k, const Tensor& v) {
  StateView keys = StateView::Of(k);
  if (k.rank == 4) std::swap(keys.head_stride, keys.row_stride);
  return {StateView::Of(theta), StateView::Of(s), keys, StateView::Of(v)};
}

template <Form kForm, typename Args>
Problem Mamba3Inputs(const Args& args, const Tensor& y) {
  Problem problem = OfValues(kForm, args.v, args.k, y);
  problem.angle_heads = args.angles.dim(-2);
  problem.angles = args.angles.dim(-1);
  problem.in = Mamba3Tensors{args.q,      args.k,      args.v,      args.adt, args.dt, args.trap,
                             args.q_bias, args.k_bias, args.angles, args.d,   args.z}
                   .Views(kForm);
  problem.initial = StateOf(args.theta, args.s, args.k_prev, args.v_prev);
  if constexpr (kForm == Form::kMimo) {
    problem.ranks = args.k.dim(-3);
    problem.norm_eps = args.norm_eps;
    AddMimoViews(args.mimo_v, args.mimo_z, args.mimo_out, args.norm_weight, problem.in);
  }
  return problem;
}

template <Form kForm, typename Args, typename Outs>
Problem Mamba3Forward(const Args& args, const Outs& outs) {
  Problem problem = Mamba3Inputs<kForm>(args, outs.y);
  problem.last = StateOf(outs.new_theta, outs.new_s, outs.new_k_prev, outs.new_v_prev);
  return problem;
}

template <Form kForm, typename Args, typename Outs>
Problem Mamba3Scan(const Context& context, const Args& args, const Outs& outs) {
  Problem problem = Mamba3Forward<kForm>(args, outs);
  problem.serving = Serving::From(context, args.serving, args.s);
  if (const Tensor* parts = outs.snapshots; args.serving.snapshot_every)
    problem.snapshots = StateOf(parts[0], parts[1], parts[2], parts[3]);
  return WithSequences(context, WithSummary(problem, args.summary, outs.transition), args);
}

template <Form kForm, typename Args, typename Outs>
Problem Mamba3Backward(const Args& args, const Outs& outs) {
  Problem problem = Mamba3Inputs<kForm>(args, args.y_grad);
  problem.backward = true;
  problem.grads =
      Mamba3Tensors{outs.q_grad,      outs.k_grad,    outs.v_grad,      outs.adt_grad,
                    outs.dt_grad,     outs.trap_grad, outs.q_bias_grad, outs.k_bias_grad,
                    outs.angles_grad, outs.d_grad,    outs.z_grad}
          .Views(kForm);
  if constexpr (kForm == Form::kMimo) {
    AddMimoViews(outs.mimo_v_grad, outs.mimo_z_grad, outs.mimo_out_grad, outs.norm_weight_grad,
                 problem.grads);
  }
  problem.last = StateOf(args.new_theta, args.new_s, args.new_k_prev, {});
  problem.last_grad =
      StateOf(args.new_theta_grad, args.new_s_grad, args.new_k_prev_grad, args.new_v_prev_grad);
  problem.initial_grad = StateOf(outs.theta_grad, outs.s_grad, outs.k_prev_grad, outs.v_prev_grad);
  return problem;
}

}  // namespace

RankedView WeightsOf(const Tensor& tensor) {
  return {{FloatPointer::To(tensor), 0, 0, tensor.stride(0), tensor.stride(-1)},
          tensor.rank == 3 ? tensor.stride(1) * SizeOf(tensor.dtype) : 0};
}

void Problem::UseRows(const StateRows& found) {
  rows = found;
  for (const auto part : {&State::theta, &State::s, &State::k, &State::v})
    rows.Apply(initial.*part, last.*part, snapshots.*part);
}

TokenOutputs Problem::Outputs() const {
  if (!backward) {
    const int64_t width = SavedWidth(key_dim, value_dim);
    const int64_t slices = width > 1 ? CeilDiv(value_dim, kSlice) : 1;
    return {{y, heads, value_dim},
            TokenOutput::OfHeadsFirst(saved, heads * slices, seq_len, width / slices)};
  }
  const auto dense = [&](const TokenView& view, int64_t rows, int64_t columns) {
    return TokenOutput{TokenView::Dense(view.values, seq_len, rows, columns), rows, columns};
  };
  return {dense(grads.q, ranks * groups, key_dim),
          dense(grads.k, ranks * groups, key_dim),
          {grads.v, heads, value_dim},
          {grads.z, heads, value_dim},
          {grads.adt, heads, 1},
          {grads.dt, heads, 1},
          {grads.trap, heads, 1},
          {grads.angles, angle_heads, angles}};
}

TokenOutputs Problem::Snapshots() const {
  return {TokenOutput::OfSnapshots(snapshots.theta, rows, heads, angles),
          TokenOutput::OfSnapshots(snapshots.s, rows, heads * value_dim, key_dim),
          TokenOutput::OfSnapshots(snapshots.k, rows, ranks * heads, key_dim),
          TokenOutput::OfSnapshots(snapshots.v, rows, heads, value_dim)};
}

Problem Describe(const Context& context, const FusedMamba2ScanArgs& args,
                 const FusedMamba2ScanOuts& outs) {
  Problem problem = Mamba2Forward(args, outs.y, args.initial_states, outs.final_states);
  problem.serving = Serving::From(context, args.serving, args.initial_states);
  if (args.serving.snapshot_every) problem.snapshots.s = StateView::Of(*outs.snapshots);
  problem = WithSummary(problem, args.summary, outs.transition);
  return WithSaved(WithSequences(context, problem, args), outs.saved);
}

Problem Describe(const Context& context, const FusedMamba2ScanGradArgs& args,
                 const FusedMamba2ScanGradOuts& outs) {
  const Problem problem = Mamba2Backward(args, outs, args.initial_states, args.final_states_grad,
                                         outs.initial_states_grad);
  return WithSaved(WithSequences(context, problem, args), args.saved);
}

Problem Describe(const Context& context, const FusedMamba2StepArgs& args,
                 const FusedMamba2StepOuts& outs) {
  const Problem problem = Mamba2Forward(args, outs.y, args.state, outs.new_state);
  return AsStep(context, problem, args.serving, args.state);
}

Problem Describe(const Context&, const FusedMamba2StepGradArgs& args,
                 const FusedMamba2StepGradOuts& outs) {
  return Mamba2Backward(args, outs, args.state, args.new_state_grad, outs.state_grad);
}

Problem Describe(const Context& context, const FusedMamba3ScanArgs& args,
                 const FusedMamba3ScanOuts& outs) {
  return WithSaved(Mamba3Scan<Form::kMamba3>(context, args, outs), outs.saved);
}

Problem Describe(const Context& context, const FusedMamba3ScanGradArgs& args,
                 const FusedMamba3ScanGradOuts& outs) {
  const Problem problem = Mamba3Backward<Form::kMamba3>(args, outs);
  return WithSaved(WithSequences(context, problem, args), args.saved);
}

Problem Describe(const Context& context, const FusedMamba3StepArgs& args,
                 const FusedMamba3StepOuts& outs) {
  return AsStep(context, Mamba3Forward<Form::kMamba3>(args, outs), args.serving, args.s);
}

Problem Describe(const Context&, const FusedMamba3StepGradArgs& args,
                 const FusedMamba3StepGradOuts& outs) {
  return Mamba3Backward<Form::kMamba3>(args, outs);
}

Problem Describe(const Context& context, const FusedMamba3MimoScanArgs& args,
                 const FusedMamba3MimoScanOuts& outs) {
  return Mamba3Scan<Form::kMimo>(context, args, outs);
}

Problem Describe(const Context& context, const FusedMamba3MimoScanGradArgs& args,
                 const FusedMamba3MimoScanGradOuts& outs) {
  return WithSequences(context, Mamba3Backward<Form::kMimo>(args, outs), args);
}

Problem Describe(const Context& context, const FusedMamba3MimoStepArgs& args,
                 const FusedMamba3MimoStepOuts& outs) {
  return AsStep(context, Mamba3Forward<Form::kMimo>(args, outs), args.serving, args.s);
}

Problem Describe(const Context&, const FusedMamba3MimoStepGradArgs& args,
                 const FusedMamba3MimoStepGradOuts& outs) {
  return Mamba3Backward<Form::kMimo>(args, outs);
}

}  // namespace seqfuse::ssd
