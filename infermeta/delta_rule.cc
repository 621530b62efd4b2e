// Shape and dtype rules of the generalized delta rule. A backward op shares its forward op's
// checks.
#include "generated/ops.h"
#include "infermeta/check.h"
#include "infermeta/serving.h"
#include "infermeta/summary.h"
#include "kernels/fusion/common/rwkv7/problem.h"

namespace seqfuse {
namespace {

class RuleDims {
 public:
  // A step's tensors may lack the axis of seq_len.
  template <typename Args>
  RuleDims(const Args& args, bool is_step)
      : r_(args.r), head_first_(args.head_first), is_step_(is_step) {
    rwkv7::DecayFormOf(args.decay);
    ExpectFinite("scale", args.scale);
    if (is_step) seq_len = {"1", 1};
    ExpectFloating(args.r);
    ExpectDTypeOrFloat32(args.w, args.r);
    for (const Tensor* tensor : {&args.k, &args.v, &args.a, &args.b})
      ExpectDTypeOf(*tensor, args.r);
    for (const Tensor* tensor : {&args.r, &args.w, &args.k, &args.a, &args.b}) {
      ExpectTokens(*tensor, key_dim);
    }
    ExpectTokens(args.v, value_dim);
    for (const Dim& dim : {key_dim, value_dim}) {
      if (dim.size == 0) throw ValueError(dim.source, " must have ", dim.name, " > 0");
    }
  }

  void ExpectOutputGrads(const Tensor& y_grad, const Tensor& state_grad, Dim& rows) {
    ExpectDTypeOf(y_grad, r_);
    ExpectTokens(y_grad, value_dim);
    ExpectState(state_grad, rows);
  }

  void ExpectState(const Tensor& state, Axis rows) {
    ExpectStateDType(state, r_);
    ExpectShape(state, {rows, heads, value_dim, key_dim});
  }

  void SetState(Tensor& state, const Dim& rows) const {
    SetMeta(state, {rows.size, heads.size, value_dim.size, key_dim.size}, StateDType(r_));
  }

  Dim SavedWidth() const {
    const bool known = key_dim.known() && value_dim.known();
    return {"checkpoint", known ? rwkv7::SavedWidth(key_dim.size, value_dim.size) : kUnknown};
  }

  Dim batch_size{"batch_size"}, seq_len{"seq_len"}, heads{"num_heads"};
  Dim key_dim{"key_dim"}, value_dim{"value_dim"};

 private:
  void ExpectTokens(const Tensor& tensor, Dim& width) {
    Dim &second = head_first_ ? heads : seq_len, &third = head_first_ ? seq_len : heads;
    if (!is_step_) return ExpectShape(tensor, {batch_size, second, third, width});
    ExpectAnyShape(tensor, {{batch_size, heads, width}, {batch_size, second, third, width}});
  }

  const Tensor& r_;
  const bool head_first_, is_step_;
};

// Returns the number of sequences.
template <typename Args>
Dim CheckScan(const Args& args, RuleDims& dims) {
  Dim sequences = ExpectSequences(args.cu_seqlens, dims.batch_size), one{"1", 1};
  ExpectAnyShape(args.mask,
                 {{dims.batch_size, dims.seq_len}, {dims.batch_size, dims.seq_len, one, one}});
  ExpectMaskDType(args.mask);
  return sequences;
}

}  // namespace

void GeneralizedDeltaRuleInferMeta(const GeneralizedDeltaRuleArgs& args,
                                   GeneralizedDeltaRuleOuts& outs) {
  RuleDims dims(args, /*is_step=*/false);
  Dim sequences = CheckScan(args, dims);
  Dim rows = ExpectStateRows(args.serving, sequences, dims.batch_size, dims.seq_len);
  dims.ExpectState(args.initial_state, {rows, /*or_one=*/!args.serving.state_indices});
  SetLike(outs.y, args.v);
  if (args.output_final_state) dims.SetState(outs.final_state, rows);
  SetSnapshots(args.serving, outs.snapshots, {&outs.final_state}, dims.batch_size, dims.seq_len);
  SetSummary(args.summary, args.cu_seqlens, outs.y, outs.final_state, {}, outs.transition,
             {dims.key_dim.size, dims.key_dim.size});
  if (args.save) {
    SetMeta(outs.saved,
            {dims.batch_size.size, dims.heads.size, dims.seq_len.size, dims.SavedWidth().size},
            args.r.dtype);
  }
}

void GeneralizedDeltaRuleGradInferMeta(const GeneralizedDeltaRuleGradArgs& args,
                                       GeneralizedDeltaRuleGradOuts&) {
  RuleDims dims(args, /*is_step=*/false);
  Dim sequences = CheckScan(args, dims), width = dims.SavedWidth();
  dims.ExpectState(args.initial_state, OrOne(sequences));
  dims.ExpectOutputGrads(args.y_grad, args.final_state_grad, sequences);
  ExpectDTypeOf(args.saved, args.r);
  ExpectShape(args.saved, {dims.batch_size, dims.heads, dims.seq_len, width});
}

void GeneralizedDeltaRuleStepInferMeta(const GeneralizedDeltaRuleStepArgs& args,
                                       GeneralizedDeltaRuleStepOuts& outs) {
  RuleDims dims(args, TakesOneToken(args.serving));
  Dim rows = ExpectStateRows(args.serving, dims.batch_size, dims.batch_size, dims.seq_len);
  dims.ExpectState(args.state, {rows, /*or_one=*/!args.serving.state_indices});
  SetLike(outs.y, args.v);
  dims.SetState(outs.new_state, rows);
}

void GeneralizedDeltaRuleStepGradInferMeta(const GeneralizedDeltaRuleStepGradArgs& args,
                                           GeneralizedDeltaRuleStepGradOuts&) {
  RuleDims dims(args, /*is_step=*/true);
  dims.ExpectState(args.state, OrOne(dims.batch_size));
  dims.ExpectOutputGrads(args.y_grad, args.new_state_grad, dims.batch_size);
}

}  // namespace seqfuse
