// Shape and dtype rules of the gated delta rule. A backward op shares its forward op's checks.
#include "generated/ops.h"
#include "infermeta/check.h"
#include "infermeta/serving.h"
#include "infermeta/summary.h"
#include "kernels/fusion/common/gated_delta/problem.h"

namespace seqfuse {
namespace {

template <typename Args>
void CheckOptions(const Args& args) {
  using gated_delta::Gate;
  ExpectFinite("scale", args.scale);
  const Gate gate = gated_delta::GateOf(args.gate);
  if (gate == Gate::kBounded && !(args.lower_bound < 0 && std::isfinite(args.lower_bound))) {
    throw ValueError("lower_bound must be negative and finite, but is ", args.lower_bound);
  }
  if (gate == Gate::kNone && (args.A_log || args.dt_bias)) {
    throw ValueError("A_log and dt_bias need a gate, but gate is 'none'");
  }
  if (args.allow_neg_eigval && !args.use_beta_sigmoid_in_kernel) {
    throw ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel, but that is off");
  }
}

class GatedDims {
 public:
  // A step's tensors may lack the axis of seq_len, all of them or none.
  template <typename Args>
  GatedDims(const Args& args, bool is_step)
      : q_(args.q), v_first_(args.state_v_first), g_rank_(args.g.rank) {
    CheckOptions(args);
    ExpectFloating(args.q);
    for (const Tensor* tensor : {&args.k, &args.v}) ExpectDTypeOf(*tensor, args.q);
    for (const Tensor* tensor : {&args.g, &args.beta}) ExpectDTypeOrFloat32(*tensor, args.q);
    for (const Tensor* tensor : {&args.A_log, &args.dt_bias}) ExpectFloating(*tensor);

    if (is_step) {
      seq_len = {"1", 1};
      ExpectAnyShape(args.q,
                     {{batch_size, key_heads, key_dim}, {batch_size, seq_len, key_heads, key_dim}});
    }
    rank_ = is_step ? args.q.rank : 4;
    for (const Tensor* tensor : {&args.q, &args.k}) ExpectTokens(*tensor, key_heads, key_dim);
    ExpectTokens(args.v, heads, value_dim);
    if (rank_ == 3) {
      ExpectAnyShape(args.g, {{batch_size, heads}, {batch_size, heads, key_dim}});
      ExpectShape(args.beta, {batch_size, heads});
    } else if (rank_ == 4) {
      ExpectAnyShape(args.g, {{batch_size, seq_len, heads}, {batch_size, seq_len, heads, key_dim}});
      ExpectShape(args.beta, {batch_size, seq_len, heads});
    }
    ExpectShape(args.A_log, {heads});
    if (rank_ != kUnknown && args.g.rank != kUnknown)
      ExpectBias(args.dt_bias, args.g.rank == rank_);

    for (const Dim& dim : {key_heads, key_dim, value_dim}) {
      if (dim.size == 0) throw ValueError(dim.source, " must have ", dim.name, " > 0");
    }
    if (heads.known() && key_heads.known() && (heads.size == 0 || heads.size % key_heads.size)) {
      throw ValueError(heads.source,
                       " must have a positive multiple of num_key_heads = ", key_heads.size,
                       " as num_heads, but has ", heads.size);
    }
  }

  void ExpectOutputGrads(const Tensor& y_grad, const Tensor& state_grad, Dim& rows) {
    ExpectDTypeOf(y_grad, q_);
    ExpectTokens(y_grad, heads, value_dim);
    ExpectState(state_grad, rows);
  }

  void ExpectState(const Tensor& state, Dim& rows) {
    ExpectStateDType(state, q_);
    ExpectShape(state, {rows, heads, Outer(), Inner()});
  }

  void SetState(Tensor& state, const Dim& rows) {
    SetMeta(state, {rows.size, heads.size, Outer().size, Inner().size}, StateDType(q_));
  }

  void ExpectSaved(const Tensor& saved) {
    Dim width = SavedWidth();
    ExpectOneOf(saved, {DType::kFloat32}, "float32");
    ExpectShape(saved, {batch_size, heads, seq_len, width});
  }

  void SetSaved(Tensor& saved) const {
    SetMeta(saved, {batch_size.size, heads.size, seq_len.size, SavedWidth().size}, DType::kFloat32);
  }

  Dim batch_size{"batch_size"}, seq_len{"seq_len"};
  Dim key_heads{"num_key_heads"}, heads{"num_heads"}, key_dim{"key_dim"}, value_dim{"value_dim"};

 private:
  Dim& Outer() { return v_first_ ? value_dim : key_dim; }
  Dim& Inner() { return v_first_ ? key_dim : value_dim; }

  Dim SavedWidth() const {
    if (!key_dim.known() || !value_dim.known() || q_.dtype == DType::kUnknown ||
        g_rank_ == kUnknown)
      return {"checkpoint"};
    const auto saved =
        gated_delta::Saved::For(q_.dtype, 1, 1, key_dim.size, value_dim.size, g_rank_ == 4);
    return {"checkpoint", saved.TokenBytes() / SizeOf(DType::kFloat32)};
  }

  void ExpectTokens(const Tensor& tensor, Dim& count, Dim& width) {
    if (rank_ == 3) ExpectShape(tensor, {batch_size, count, width});
    if (rank_ == 4) ExpectShape(tensor, {batch_size, seq_len, count, width});
  }

  void ExpectBias(const Tensor& bias, bool per_channel) {
    if (!per_channel) return ExpectShape(bias, {heads});
    Dim flat{"num_heads * key_dim"};
    if (heads.known() && key_dim.known()) flat = {flat.name, heads.size * key_dim.size, "g"};
    ExpectAnyShape(bias, {{flat}, {heads, key_dim}});
  }

  const Tensor& q_;
  const bool v_first_;
  const int g_rank_;
  int rank_;  // of q, k and v
};

// Returns the number of sequences.
template <typename Args>
Dim CheckScan(const Args& args, GatedDims& dims) {
  Dim sequences = ExpectSequences(args.cu_seqlens, dims.batch_size);
  ExpectShape(args.mask, {dims.batch_size, dims.seq_len});
  ExpectMaskDType(args.mask);
  return sequences;
}

}  // namespace

void GatedDeltaRuleInferMeta(const GatedDeltaRuleArgs& args, GatedDeltaRuleOuts& outs) {
  GatedDims dims(args, /*is_step=*/false);
  Dim sequences = CheckScan(args, dims);
  Dim rows = ExpectStateRows(args.serving, sequences, dims.batch_size, dims.seq_len);
  dims.ExpectState(args.initial_state, rows);
  SetLike(outs.y, args.v);
  if (args.output_final_state) dims.SetState(outs.final_state, rows);
  SetSnapshots(args.serving, outs.snapshots, {&outs.final_state}, dims.batch_size, dims.seq_len);
  SetSummary(args.summary, args.cu_seqlens, outs.y, outs.final_state, {}, outs.transition,
             {dims.key_dim.size, dims.key_dim.size});
  if (args.save) dims.SetSaved(outs.saved);
}

void GatedDeltaRuleGradInferMeta(const GatedDeltaRuleGradArgs& args, GatedDeltaRuleGradOuts&) {
  GatedDims dims(args, /*is_step=*/false);
  Dim sequences = CheckScan(args, dims);
  dims.ExpectState(args.initial_state, sequences);
  dims.ExpectOutputGrads(args.y_grad, args.final_state_grad, sequences);
  dims.ExpectSaved(args.saved);
}

// `per_channel` only tells sharding where g has its heads. The kernels go by g's rank.
void GatedDeltaRuleStepInferMeta(const GatedDeltaRuleStepArgs& args, GatedDeltaRuleStepOuts& outs) {
  GatedDims dims(args, TakesOneToken(args.serving));
  Dim rows = ExpectStateRows(args.serving, dims.batch_size, dims.batch_size, dims.seq_len);
  dims.ExpectState(args.state, rows);
  SetLike(outs.y, args.v);
  dims.SetState(outs.new_state, rows);
}

void GatedDeltaRuleStepGradInferMeta(const GatedDeltaRuleStepGradArgs& args,
                                     GatedDeltaRuleStepGradOuts&) {
  GatedDims dims(args, /*is_step=*/true);
  dims.ExpectState(args.state, dims.batch_size);
  dims.ExpectOutputGrads(args.y_grad, args.new_state_grad, dims.batch_size);
}

}  // namespace seqfuse
