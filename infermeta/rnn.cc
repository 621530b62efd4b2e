// Shape and dtype rules of LSTM and GRU. A backward op shares its forward op's checks.
#include "generated/ops.h"
#include "infermeta/check.h"
#include "kernels/fusion/common/rnn/packing.h"
#include "kernels/fusion/common/rnn/problem.h"

namespace seqfuse {
namespace {

struct LayerDims {
  bool time_major;
  Dim batch_size{"batch_size"}, seq_len{"seq_len"}, input_size{"input_size"};
  Dim gate_width{""}, hidden{"hidden_size"}, output{"proj_size"};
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
  ExpectShape(args.x, {packed.outer(), packed.inner(), packed.input_size});
  return {"batch_size", stretches.front().batch_size, "packing"};
}

struct Weights {
  const Tensor &ih, &hh, &bias_ih, &bias_hh, &ho;
};

// Sets the hidden and the output size, or checks against them.
void CheckWeights(const Weights& weights, rnn::Cell cell, const Tensor& x, Dim& input_size,
                  LayerDims& dims) {
  for (const Tensor* tensor :
       {&weights.ih, &weights.hh, &weights.bias_ih, &weights.bias_hh, &weights.ho})
    ExpectDTypeOrFloat32(*tensor, x);
  const int gates = rnn::GatesOf(cell);
  Dim& gate_width = dims.gate_width;
  gate_width.name = gates == 4 ? "4 * hidden_size" : "3 * hidden_size";
  ExpectShape(weights.ih, {gate_width, input_size});
  if (gate_width.known()) {
    if (gate_width.size == 0 || gate_width.size % gates != 0) {
      throw ValueError(weights.ih.name, " must have ", gate_width.name,
                       " rows, with hidden_size > 0, but has ", gate_width.size);
    }
    dims.hidden = {"hidden_size", gate_width.size / gates, gate_width.source};
  }
  if (!weights.ho) dims.output = dims.hidden;
  ExpectShape(weights.ho, {dims.output, dims.hidden});
  ExpectShape(weights.hh, {gate_width, dims.output});
  ExpectShape(weights.bias_ih, {gate_width});
  ExpectShape(weights.bias_hh, {gate_width});
}

// All but the weights, and the states' shapes.
template <typename Args>
LayerDims CheckSequences(const Args& args, const Tensor& initial_c) {
  rnn::PrecisionOf(args.x.dtype, args.precision);
  ExpectFloating(args.x);
  ExpectDTypeOrFloat32(args.initial_h, args.x);
  ExpectDTypeOrFloat32(initial_c, args.x);
  LayerDims dims{args.time_major};
  ExpectShape(args.x, {dims.outer(), dims.inner(), dims.input_size});
  if (!args.packing.empty()) dims.packed = CheckPacking(args);
  ExpectIndices(args.sequence_length);
  ExpectShape(args.sequence_length, {dims.sequences()});
  return dims;
}

template <typename Args>
LayerDims CheckLayer(const Args& args, rnn::Cell cell, const Tensor& weight_ho,
                     const Tensor& initial_c) {
  LayerDims dims = CheckSequences(args, initial_c);
  CheckWeights({args.weight_ih, args.weight_hh, args.bias_ih, args.bias_hh, weight_ho}, cell,
               args.x, dims.input_size, dims);
  ExpectShape(args.initial_h, {dims.sequences(), dims.output});
  ExpectShape(initial_c, {dims.sequences(), dims.hidden});
  return dims;
}

Dim Times(const char* name, int64_t factor, const Dim& dim) {
  return {name, dim.known() ? factor * dim.size : kUnknown, dim.source};
}

struct StackDims : LayerDims {
  bool is_lstm;
  Dim count{""}, joined{""}, cells{""}, saved{""};
};

template <typename Args>
StackDims CheckStack(const Args& args) {
  const rnn::Cell cell = rnn::CellNamed(args.cell);
  StackDims dims{CheckSequences(args, args.initial_c), cell == rnn::Cell::kLstm};
  const int count = rnn::CountGiven(args.weight_ih), directions = 1 + args.bidirectional;
  if (count == 0 || count % directions != 0) {
    throw ValueError("weights must have ", directions, " of its items for each layer, but has ",
                     count);
  }
  if (!dims.is_lstm && (args.initial_c || args.weight_ho[0] || args.return_cells))
    throw ValueError("a GRU has no initial_c, weight_ho or return_cells");
  for (int i = 0; i < count; ++i) {
    if (!args.weight_hh[i])
      throw TypeError(args.weight_hh[i].name, " must be a tensor, but is None");
    if (bool(args.weight_ho[i]) != bool(args.weight_ho[0]))
      throw ValueError("weight_ho must be given for all layers and directions, or for none");
    CheckWeights(
        {args.weight_ih[i], args.weight_hh[i], args.bias_ih[i], args.bias_hh[i], args.weight_ho[i]},
        cell, args.x, i < directions ? dims.input_size : dims.joined, dims);
    dims.joined = Times("directions * output_size", directions, dims.output);
  }
  dims.count = {"num_layers * directions", count, "the weights"};
  dims.cells = Times("num_layers * directions * hidden_size", count, dims.hidden);
  const bool known = dims.hidden.known() && dims.output.known();
  dims.saved = {
      "saved",
      known ? rnn::SavedWidth(count, directions, dims.hidden.size, dims.output.size) : kUnknown};
  ExpectShape(args.initial_h, {dims.count, dims.sequences(), dims.output});
  ExpectShape(args.initial_c, {dims.count, dims.sequences(), dims.hidden});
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

void FusedRnnStackInferMeta(const FusedRnnStackArgs& args, FusedRnnStackOuts& outs) {
  StackDims dims = CheckStack(args);
  const int64_t count = dims.count.size, sequences = dims.sequences().size;
  dims.SetSequence(outs.y, dims.joined.size, args.x.dtype);
  SetMeta(outs.h, {count, sequences, dims.output.size}, FinalDType(args.x, args.float32_h));
  if (dims.is_lstm)
    SetMeta(outs.c, {count, sequences, dims.hidden.size}, FinalDType(args.x, args.float32_c));
  if (args.return_cells) dims.SetSequence(outs.cells, dims.cells.size, args.x.dtype);
  if (args.save) dims.SetSequence(outs.saved, dims.saved.size, args.x.dtype);
}

void FusedRnnStackGradInferMeta(const FusedRnnStackGradArgs& args, FusedRnnStackGradOuts&) {
  StackDims dims = CheckStack(args);
  dims.ExpectSequence(args.saved, dims.saved, args.x);
  dims.ExpectSequence(args.y, dims.joined, args.x);
  dims.ExpectSequence(args.y_grad, dims.joined, args.x);
  dims.ExpectSequence(args.cells_grad, dims.cells, args.x);
  ExpectDTypeOrFloat32(args.h_grad, args.x);
  ExpectDTypeOrFloat32(args.c_grad, args.x);
  ExpectShape(args.h_grad, {dims.count, dims.sequences(), dims.output});
  ExpectShape(args.c_grad, {dims.count, dims.sequences(), dims.hidden});
}

}  // namespace seqfuse
