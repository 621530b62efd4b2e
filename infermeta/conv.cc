// Shape and dtype rules of the causal convolution. A backward op shares its forward op's checks.
#include "generated/ops.h"
#include "infermeta/check.h"
#include "infermeta/serving.h"
#include "kernels/fusion/common/conv/problem.h"

namespace seqfuse {
namespace {

class ConvDims {
 public:
  // A step's x may lack the axis of seq_len.
  template <typename Args>
  ConvDims(const Args& args, bool is_step) : x_(args.x), is_step_(is_step) {
    if (args.activation != "none" && args.activation != "silu") {
      throw ValueError("activation must be None or 'silu', but is '", args.activation, "'");
    }
    for (const Tensor* tensor : {&args.x, &args.weight, &args.bias}) ExpectFloating(*tensor);
    if (is_step) seq_len = {"1", 1};
    ExpectTokens(args.x);
    Dim width{"width"};
    ExpectShape(args.weight, {channels_, width});
    ExpectShape(args.bias, {channels_});
    if (!width.known()) return;
    if (width.size < 1 || width.size > conv::kMostTaps) {
      throw ValueError("weight must have a width of 1 to ", conv::kMostTaps, ", but has ",
                       width.size);
    }
    history_ = {history_.name, width.size - 1, args.weight.name};
  }

  void ExpectTokens(const Tensor& tensor) {
    ExpectDTypeOf(tensor, x_);
    if (!is_step_) return ExpectShape(tensor, {batch_size, seq_len, channels_});
    ExpectAnyShape(tensor, {{batch_size, channels_}, {batch_size, seq_len, channels_}});
  }

  void ExpectState(const Tensor& state, Dim& rows) {
    state.is_pool ? ExpectStateDType(state, x_) : ExpectDTypeOf(state, x_);
    ExpectShape(state, {rows, channels_, history_});
  }

  void SetState(Tensor& state, const Dim& rows) const {
    SetMeta(state, {rows.size, channels_.size, history_.size}, x_.dtype);
  }

  Dim batch_size{"batch_size"}, seq_len{"seq_len"};

 private:
  const Tensor& x_;
  const bool is_step_;
  Dim channels_{"channels"}, history_{"width - 1"};
};

// Returns the number of sequences.
template <typename Args>
Dim CheckSequences(const Args& args, ConvDims& dims) {
  Dim sequences = ExpectSequences(args.cu_seqlens, dims.batch_size);
  ExpectShape(args.mask, {dims.batch_size, dims.seq_len});
  ExpectMaskDType(args.mask);
  return sequences;
}

}  // namespace

void CausalConv1dInferMeta(const CausalConv1dArgs& args, CausalConv1dOuts& outs) {
  ConvDims dims(args, /*is_step=*/false);
  Dim sequences = CheckSequences(args, dims);
  Dim rows = ExpectStateRows(args.serving, sequences, dims.batch_size, dims.seq_len);
  dims.ExpectState(args.initial_state, rows);
  SetLike(outs.y, args.x);
  if (args.output_final_state) dims.SetState(outs.final_state, rows);
  SetSnapshots(args.serving, outs.snapshots, {&outs.final_state}, dims.batch_size, dims.seq_len);
}

void CausalConv1dGradInferMeta(const CausalConv1dGradArgs& args, CausalConv1dGradOuts&) {
  ConvDims dims(args, /*is_step=*/false);
  Dim sequences = CheckSequences(args, dims);
  dims.ExpectState(args.initial_state, sequences);
  dims.ExpectTokens(args.y_grad);
  dims.ExpectState(args.final_state_grad, sequences);
}

void CausalConv1dStepInferMeta(const CausalConv1dStepArgs& args, CausalConv1dStepOuts& outs) {
  ConvDims dims(args, TakesOneToken(args.serving));
  Dim rows = ExpectStateRows(args.serving, dims.batch_size, dims.batch_size, dims.seq_len);
  dims.ExpectState(args.state, rows);
  SetLike(outs.y, args.x);
  dims.SetState(outs.new_state, rows);
}

void CausalConv1dStepGradInferMeta(const CausalConv1dStepGradArgs& args,
                                   CausalConv1dStepGradOuts&) {
  ConvDims dims(args, /*is_step=*/true);
  dims.ExpectState(args.state, dims.batch_size);
  dims.ExpectTokens(args.y_grad);
  dims.ExpectState(args.new_state_grad, dims.batch_size);
}

}  // namespace seqfuse
