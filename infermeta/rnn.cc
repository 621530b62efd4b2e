// Shape and dtype rules of LSTM and GRU. A backward op shares its forward op's checks.
#include "generated/ops.h"
#include "infermeta/check.h"
#include "kernels/fusion/common/rnn/packing.h"
#include "kernels/fusion/common/rnn/problem.h"

namespace seqfuse {
namespace {

struct LayerDims {
  bool time_major;
  Dim batch_size{"batch_size"}, seq_len{"seq_len"}, hidden{"hidden_size"}, output{"hidden_size"};
  Dim packed{"batch_size"};  // the sequences that x's one row holds, if it is packed

  Dim& sequences() { return packed.known() ? packed : batch_size; }
  Dim& outer() { return time_major ? seq_len : batch_size; }
  Dim& inner() { return time_major ? batch_size : seq_len; }

  void ExpectSequence(const Tensor& tensor, Dim& width, const Tensor& x) {
    ExpectDTypeOf(tensor, x);
    ExpectShape(tensor, {outer(), inner(), width});
  }

  void SetSequence(Tensor& tensor, int64_t width, DType dtype) {
    SetMeta(tensor, {outer().size, inner().size, width}, dtype);
  }

  Dim saved() const {
    return {"5 * hidden_size", hidden.known() ? rnn::kSaved * hidden.size : kUnknown};
  }
};

template <typename Args>
Dim CheckPacking(const Args& args) {
  if (args.sequence_length) throw ValueError("sequence_length must be None with packing");
  const std::vector<rnn::Stretch> stretches = rnn::StretchesOf(args.packing);
  LayerDims packed{args.time_major, {"1", 1}, {"tokens", stretches.back().EndRow(), "packing"}};
  Dim input_size{"input_size"};
  ExpectShape(args.x, {packed.outer(), packed.inner(), input_size});
  return {"batch_size", stretches.front().batch_size, "packing"};
}

template <typename Args>
LayerDims CheckLayer(const Args& args, rnn::Cell cell, const Tensor& weight_ho,
                     const Tensor& initial_c) {
  rnn::PrecisionOf(args.x.dtype, args.precision);
  ExpectFloating(args.x);
  for (const Tensor* tensor : {&args.weight_ih, &args.weight_hh, &args.bias_ih, &args.bias_hh,
                               &weight_ho, &args.initial_h, &initial_c}) {
    ExpectDTypeOrFloat32(*tensor, args.x);
  }
  LayerDims dims{args.time_major};
  const int gates = rnn::GatesOf(cell);
  Dim input_size{"input_size"}, gate_width{gates == 4 ? "4 * hidden_size" : "3 * hidden_size"};
  ExpectShape(args.x, {dims.outer(), dims.inner(), input_size});
  ExpectShape(args.weight_ih, {gate_width, input_size});
  if (gate_width.known()) {
    if (gate_width.size == 0 || gate_width.size % gates != 0) {
      throw ValueError("weight_ih must have ", gate_width.name,
                       " rows, with hidden_size > 0, but has ", gate_width.size);
    }
    dims.hidden = {"hidden_size", gate_width.size / gates, "weight_ih"};
  }
  dims.output = weight_ho ? Dim{"proj_size"} : dims.hidden;
  ExpectShape(weight_ho, {dims.output, dims.hidden});
  ExpectShape(args.weight_hh, {gate_width, dims.output});
  ExpectShape(args.bias_ih, {gate_width});
  ExpectShape(args.bias_hh, {gate_width});
  if (!args.packing.empty()) dims.packed = CheckPacking(args);
  Dim& sequences = dims.sequences();
  ExpectShape(args.initial_h, {sequences, dims.output});
  ExpectShape(initial_c, {sequences, dims.hidden});
  ExpectIndices(args.sequence_length);
  ExpectShape(args.sequence_length, {sequences});
  return dims;
}

// float64 is never narrowed.
DType FinalDType(const Tensor& x, bool float32) { return float32 ? StateDType(x) : x.dtype; }

template <typename Args, typename Outs>
void SetOutputs(const Args& args, LayerDims& dims, Outs& outs) {
  dims.SetSequence(outs.y, dims.output.size, args.x.dtype);
  if (args.save) dims.SetSequence(outs.saved, dims.saved().size, args.x.dtype);
  SetMeta(outs.h, {dims.sequences().size, dims.output.size}, FinalDType(args.x, args.float32_h));
}

template <typename Args>
void CheckBackwardInputs(const Args& args, LayerDims& dims) {
  Dim saved = dims.saved();
  dims.ExpectSequence(args.saved, saved, args.x);
  dims.ExpectSequence(args.y, dims.output, args.x);
  dims.ExpectSequence(args.y_grad, dims.output, args.x);
  ExpectDTypeOrFloat32(args.h_grad, args.x);
  ExpectShape(args.h_grad, {dims.sequences(), dims.output});
}

}  // namespace

void FusedGruInferMeta(const FusedGruArgs& args, FusedGruOuts& outs) {
  LayerDims dims = CheckLayer(args, rnn::Cell::kGru, {}, {});
  SetOutputs(args, dims, outs);
}

void FusedGruGradInferMeta(const FusedGruGradArgs& args, FusedGruGradOuts&) {
  LayerDims dims = CheckLayer(args, rnn::Cell::kGru, {}, {});
  CheckBackwardInputs(args, dims);
}

void FusedLstmInferMeta(const FusedLstmArgs& args, FusedLstmOuts& outs) {
  LayerDims dims = CheckLayer(args, rnn::Cell::kLstm, args.weight_ho, args.initial_c);
  SetOutputs(args, dims, outs);
  SetMeta(outs.c, {dims.sequences().size, dims.hidden.size}, FinalDType(args.x, args.float32_c));
  if (args.return_cells) dims.SetSequence(outs.cells, dims.hidden.size, args.x.dtype);
}

void FusedLstmGradInferMeta(const FusedLstmGradArgs& args, FusedLstmGradOuts&) {
  LayerDims dims = CheckLayer(args, rnn::Cell::kLstm, args.weight_ho, args.initial_c);
  CheckBackwardInputs(args, dims);
  ExpectDTypeOrFloat32(args.c_grad, args.x);
  ExpectShape(args.c_grad, {dims.sequences(), dims.hidden});
  dims.ExpectSequence(args.cells_grad, dims.hidden, args.x);
}

}  // namespace seqfuse
