#include "kernels/fusion/common/rnn/problem.h"

#include "kernels/fusion/common/rnn/packing.h"

namespace seqfuse::rnn {
namespace {

View ViewOf(const Tensor& tensor) {
  return {FloatPointer::To(tensor), tensor.stride(-2), 0, tensor.stride(-1)};
}

template <typename Args>
View SequenceOf(const Tensor& tensor, const Args& args) {
  const int time_axis = !args.time_major,
            batch_axis = args.packing.empty() ? 1 - time_axis : time_axis;
  return {FloatPointer::To(tensor), tensor.stride(batch_axis), tensor.stride(time_axis),
          tensor.stride(2)};
}

void CheckLengths(const Context& context, const Tensor& lengths, int64_t seq_len) {
  if (!lengths || !context.ChecksIndices()) return;
  for (int64_t length : context.ReadIndices(lengths)) {
    if (length >= 0 && length <= seq_len) continue;
    throw ValueError(lengths.name, " must be from 0 to seq_len = ", seq_len, ", but has ", length);
  }
}

}  // namespace

Precision PrecisionOf(DType dtype, const std::string& name) {
  if (name != "tf32" && name != "fp32" && name != "bf16") {
    throw ValueError("precision must be 'tf32', 'fp32' or 'bf16', but is '", name, "'");
  }
  if (dtype == DType::kFloat16) return Precision::kFloat16;
  if (dtype == DType::kBFloat16 || name == "bf16") return Precision::kBFloat16;
  return name == "tf32" ? Precision::kTf32 : Precision::kFloat32;
}

template <typename Args, typename Outs>
Problem Describe(const Context& context, const Args& args, const Outs& outs) {
  constexpr bool kLstm =
      std::is_same_v<Args, FusedLstmArgs> || std::is_same_v<Args, FusedLstmGradArgs>;
  constexpr bool kBackward =
      std::is_same_v<Args, FusedGruGradArgs> || std::is_same_v<Args, FusedLstmGradArgs>;
  const Cell cell = kLstm ? Cell::kLstm : Cell::kGru;
  Problem problem{};
  problem.sizes = {cell,
                   args.reverse,
                   args.time_major,
                   args.x.dim(args.time_major),
                   args.x.dim(!args.time_major),
                   args.weight_hh.dim(0) / GatesOf(cell),
                   args.weight_hh.dim(1)};
  problem.packing = &args.packing;
  if (!args.packing.empty()) {
    const std::vector<Stretch> stretches = StretchesOf(args.packing);
    problem.sizes.batch_size = stretches.front().batch_size;
    problem.sizes.seq_len = stretches.back().EndStep();
    problem.sizes.packed_rows = stretches.back().EndRow();
  }
  problem.input_size = args.x.dim(2);
  problem.dtype = args.x.dtype;
  problem.precision = PrecisionOf(args.x.dtype, args.precision);
  problem.x = SequenceOf(args.x, args);
  problem.weight_ih = ViewOf(args.weight_ih);
  problem.weight_hh = ViewOf(args.weight_hh);
  problem.bias_ih = ViewOf(args.bias_ih);
  problem.bias_hh = ViewOf(args.bias_hh);
  problem.initial_h = ViewOf(args.initial_h);
  CheckLengths(context, args.sequence_length, problem.sizes.seq_len);
  problem.lengths = IndexPointer::To(args.sequence_length);
  problem.lengths_stride = args.sequence_length.stride(0);
  if constexpr (kLstm) {
    problem.projects = static_cast<bool>(args.weight_ho);
    problem.weight_ho = ViewOf(args.weight_ho);
    problem.initial_c = ViewOf(args.initial_c);
  }
  if constexpr (kBackward) {
    problem.backward = true;
    problem.y = SequenceOf(args.y, args);
    problem.saved = SequenceOf(args.saved, args);
    problem.y_grad = SequenceOf(args.y_grad, args);
    problem.final_h_grad = ViewOf(args.h_grad);
    problem.x_grad = FloatPointer::To(outs.x_grad);
    problem.weight_ih_grad = FloatPointer::To(outs.weight_ih_grad);
    problem.weight_hh_grad = FloatPointer::To(outs.weight_hh_grad);
    problem.bias_ih_grad = FloatPointer::To(outs.bias_ih_grad);
    problem.bias_hh_grad = FloatPointer::To(outs.bias_hh_grad);
    problem.initial_h_grad = FloatPointer::To(outs.initial_h_grad);
    if constexpr (kLstm) {
      problem.final_c_grad = ViewOf(args.c_grad);
      problem.cells_grad = SequenceOf(args.cells_grad, args);
      problem.weight_ho_grad = FloatPointer::To(outs.weight_ho_grad);
      problem.initial_c_grad = FloatPointer::To(outs.initial_c_grad);
    }
  } else {
    problem.y = SequenceOf(outs.y, args);
    problem.saved = SequenceOf(outs.saved, args);
    problem.final_h = FloatPointer::To(outs.h);
    if constexpr (kLstm) {
      problem.final_c = FloatPointer::To(outs.c);
      problem.cells = FloatPointer::To(outs.cells);
    }
  }
  return problem;
}

template Problem Describe(const Context&, const FusedGruArgs&, const FusedGruOuts&);
template Problem Describe(const Context&, const FusedGruGradArgs&, const FusedGruGradOuts&);
template Problem Describe(const Context&, const FusedLstmArgs&, const FusedLstmOuts&);
template Problem Describe(const Context&, const FusedLstmGradArgs&, const FusedLstmGradOuts&);

}  // namespace seqfuse::rnn
