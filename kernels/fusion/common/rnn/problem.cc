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

// A stack op has an array of tensors where the others have one.
const Tensor& Item(const Tensor& tensor, int) { return tensor; }
const Tensor& Item(const Tensor* array, int index) { return array[index]; }

// It also has one more axis in its states.
View StateOf(const Tensor& states, int index) { return ViewOf(states) + index * states.stride(0); }

template <typename Args>
constexpr bool kIsStack =
    std::is_same_v<Args, FusedRnnStackArgs> || std::is_same_v<Args, FusedRnnStackGradArgs>;

template <typename Args>
constexpr bool kIsGru =
    std::is_same_v<Args, FusedGruArgs> || std::is_same_v<Args, FusedGruGradArgs>;

template <typename Args>
constexpr bool kIsBackward =
    std::is_same_v<Args, FusedGruGradArgs> || std::is_same_v<Args, FusedLstmGradArgs> ||
    std::is_same_v<Args, FusedRnnStackGradArgs>;

template <typename Args>
Sizes SizesOf(const Args& args) {
  Sizes sizes{};
  sizes.cell = kIsGru<Args> ? Cell::kGru : Cell::kLstm;
  sizes.time_major = args.time_major;
  sizes.batch_size = args.x.dim(args.time_major);
  sizes.seq_len = args.x.dim(!args.time_major);
  if constexpr (kIsStack<Args>) {
    sizes.cell = CellNamed(args.cell);
  } else {
    sizes.reverse = args.reverse;
  }
  sizes.hidden = Item(args.weight_hh, 0).dim(0) / GatesOf(sizes.cell);
  sizes.output = Item(args.weight_hh, 0).dim(1);
  if (args.packing.empty()) return sizes;
  const std::vector<Stretch> stretches = StretchesOf(args.packing);
  sizes.batch_size = stretches.front().batch_size;
  sizes.seq_len = stretches.back().EndStep();
  sizes.packed_rows = stretches.back().EndRow();
  return sizes;
}

template <typename Args, typename Outs>
Problem ProblemOf(const Args& args, const Outs& outs, const Sizes& sizes, int index) {
  const auto state = [&](const Tensor& states) { return StateOf(states, index); };
  const auto output = [&](const auto& tensors) { return FloatPointer::To(Item(tensors, index)); };
  Problem problem{};
  problem.sizes = sizes;
  problem.input_size = Item(args.weight_ih, index).dim(1);
  problem.dtype = args.x.dtype;
  problem.precision = PrecisionOf(args.x.dtype, args.precision);
  problem.packing = &args.packing;
  problem.x = SequenceOf(args.x, args);
  problem.weight_ih = ViewOf(Item(args.weight_ih, index));
  problem.weight_hh = ViewOf(Item(args.weight_hh, index));
  problem.bias_ih = ViewOf(Item(args.bias_ih, index));
  problem.bias_hh = ViewOf(Item(args.bias_hh, index));
  problem.initial_h = state(args.initial_h);
  problem.lengths = IndexPointer::To(args.sequence_length);
  problem.lengths_stride = args.sequence_length.stride(0);
  if constexpr (!kIsGru<Args>) {
    problem.projects = static_cast<bool>(Item(args.weight_ho, index));
    problem.weight_ho = ViewOf(Item(args.weight_ho, index));
    problem.initial_c = state(args.initial_c);
  }
  if constexpr (kIsBackward<Args>) {
    problem.backward = true;
    problem.final_h_grad = state(args.h_grad);
    problem.weight_ih_grad = output(outs.weight_ih_grad);
    problem.weight_hh_grad = output(outs.weight_hh_grad);
    problem.bias_ih_grad = output(outs.bias_ih_grad);
    problem.bias_hh_grad = output(outs.bias_hh_grad);
    problem.initial_h_grad = state(outs.initial_h_grad).values;
    if constexpr (!kIsGru<Args>) {
      problem.final_c_grad = state(args.c_grad);
      problem.cells_grad = SequenceOf(args.cells_grad, args).From(index * sizes.hidden);
      problem.weight_ho_grad = output(outs.weight_ho_grad);
      problem.initial_c_grad = state(outs.initial_c_grad).values;
    }
  } else {
    problem.final_h = state(outs.h).values;
    if constexpr (!kIsGru<Args>) {
      problem.final_c = state(outs.c).values;
      problem.cells = SequenceOf(outs.cells, args).From(index * sizes.hidden);
    }
  }
  return problem;
}

}  // namespace

Cell CellNamed(const std::string& name) {
  if (name == "lstm" || name == "gru") return name == "lstm" ? Cell::kLstm : Cell::kGru;
  throw ValueError("cell must be 'lstm' or 'gru', but is '", name, "'");
}

int CountGiven(const Tensor* array) {
  int count = 0;
  while (count < kMostProblems && array[count]) ++count;
  return count;
}

Precision PrecisionOf(DType dtype, const std::string& name) {
  if (name != "tf32" && name != "fp32" && name != "bf16") {
    throw ValueError("precision must be 'tf32', 'fp32' or 'bf16', but is '", name, "'");
  }
  if (dtype == DType::kFloat16) return Precision::kFloat16;
  if (dtype == DType::kBFloat16 || name == "bf16") return Precision::kBFloat16;
  return name == "tf32" ? Precision::kTf32 : Precision::kFloat32;
}

template <typename Args, typename Outs>
Stack Describe(const Context& context, const Args& args, const Outs& outs) {
  Sizes sizes = SizesOf(args);
  CheckLengths(context, args.sequence_length, sizes.seq_len);
  Stack stack{};
  int count = 1;
  if constexpr (kIsStack<Args>) {
    count = CountGiven(args.weight_ih);
    stack.directions += args.bidirectional;
  }
  for (int index = 0; index < count; ++index) {
    if (stack.directions == 2) sizes.reverse = index % 2;
    stack.problems.push_back(ProblemOf(args, outs, sizes, index));
  }
  if constexpr (kIsBackward<Args>) {
    stack.y = SequenceOf(args.y, args);
    stack.saved = SequenceOf(args.saved, args);
    stack.y_grad = SequenceOf(args.y_grad, args);
    stack.x_grad = FloatPointer::To(outs.x_grad);
  } else {
    stack.y = SequenceOf(outs.y, args);
    stack.saved = SequenceOf(outs.saved, args);
  }
  return stack;
}

template Stack Describe(const Context&, const FusedGruArgs&, const FusedGruOuts&);
template Stack Describe(const Context&, const FusedGruGradArgs&, const FusedGruGradOuts&);
template Stack Describe(const Context&, const FusedLstmArgs&, const FusedLstmOuts&);
template Stack Describe(const Context&, const FusedLstmGradArgs&, const FusedLstmGradOuts&);
template Stack Describe(const Context&, const FusedRnnStackArgs&, const FusedRnnStackOuts&);
template Stack Describe(const Context&, const FusedRnnStackGradArgs&, const FusedRnnStackGradOuts&);

}  // namespace seqfuse::rnn
