#include "kernels/fusion/common/rope/problem.h"

#include <algorithm>
#include <array>
#include <utility>

namespace seqfuse::rope {
namespace {

HeadsView ViewOf(const Tensor& heads) {
  return {heads.data, heads.stride(0), heads.stride(1), heads.stride(2), heads.stride(3)};
}

Tensor BatchFirst(Tensor tensor, bool time_major) {
  if (time_major) {
    std::swap(tensor.dims[0], tensor.dims[1]);
    std::swap(tensor.strides[0], tensor.strides[1]);
  }
  return tensor;
}

// The q, k and v inside a packed tensor, as [batch_size, seq_len, heads, head_dim].
template <typename Args>
std::array<Tensor, kParts> Unpack(const Tensor& packed, const Args& args) {
  if (!packed) return {};
  const int64_t head_dim = packed.dim(2) / (args.num_heads + 2 * args.num_kv_heads);
  std::array<Tensor, kParts> parts = {packed, packed, packed};
  int64_t first_head = 0;
  for (int index = 0; index < kParts; ++index) {
    Tensor& part = parts[index];
    part.rank = 4;
    part.dims[2] = index == 0 ? args.num_heads : args.num_kv_heads;
    part.dims[3] = head_dim;
    part.strides[2] = head_dim * packed.stride(2);
    part.strides[3] = packed.stride(2);
    part.data =
        static_cast<char*>(packed.data) + first_head * part.strides[2] * SizeOf(packed.dtype);
    first_head += part.dims[2];
  }
  return parts;
}

void SetPart(Params& params, int index, const Tensor& source, const Tensor& destination,
             bool rotated = true) {
  if (!destination) return;
  params.dtype = destination.dtype;
  params.batch_size = destination.dim(0);
  params.seq_len = destination.dim(1);
  params.head_dim = destination.dim(3);
  Part& part = params.parts[index];
  part.heads = destination.dim(2);
  part.source = ViewOf(source);
  part.destination = ViewOf(destination);
  part.rotated = rotated && source;
}

void SetNorm(Params& params, int index, const Tensor& weight) {
  Part& part = params.parts[index];
  if (!part.source.data) return;  // zeros stay zeros, whatever the input holds
  part.weight = FloatPointer::To(weight);
  part.weight_stride = weight.stride(0);
}

template <typename Outs>
void SetNormGrads(Params& params, const Tensor& q, const Tensor& k, const Outs& outs) {
  params.parts[0].input = ViewOf(q);
  params.parts[1].input = ViewOf(k);
  params.weight_grads[0] = FloatPointer::To(outs.q_norm_grad);
  params.weight_grads[1] = FloatPointer::To(outs.k_norm_grad);
}

// Where the host's frequencies go.
double* FrequencySlots(Problem& problem) {
  if (problem.params.pairs <= kInlineFrequencies) return problem.params.frequencies;
  problem.many_frequencies.resize(problem.params.pairs);
  problem.params.inv_freq = {problem.many_frequencies.data(), DType::kFloat64};
  problem.params.inv_freq_stride = 1;
  return problem.many_frequencies.data();
}

void SetGeometricFrequencies(Problem& problem, double base) {
  // A running product costs one pow, not one for each pair; long double keeps it exact in double.
  const int64_t pairs = problem.params.pairs;
  thread_local std::pair<double, int64_t> known;  // cached: that pow takes 5% of a small call
  thread_local long double known_ratio;
  if (known != std::pair(base, pairs))
    known_ratio = std::pow(static_cast<long double>(base), -1.0L / pairs);
  known = {base, pairs};
  const long double ratio = known_ratio;
  problem.params.ratio = ratio;
  long double frequency = 1;
  double* slots = FrequencySlots(problem);
  for (int64_t pair = 0; pair < pairs; ++pair, frequency *= ratio) slots[pair] = frequency;
}

void SetIds(Positions& positions, const Tensor& ids) {
  positions.ids = IndexPointer::To(ids);
  positions.axis_stride = ids.stride(-3);
  positions.batch_stride = ids.stride(-2);
  positions.step_stride = ids.stride(-1);
}

Table TableOf(const Tensor& table) {
  return {FloatPointer::To(table), table.stride(-4), table.stride(table.rank == 4 ? 1 : 0),
          table.stride(-1)};
}

void CheckRows(const Context& context, const Tensor& position_ids, int64_t table_len) {
  if (!position_ids || !context.ChecksIndices()) return;
  for (int64_t row : context.ReadIndices(position_ids)) {
    if (row >= 0 && row < table_len) continue;
    throw ValueError("position_ids must be at least 0 and below table_len = ", table_len,
                     ", but has ", row);
  }
}

using Parts = std::array<const Tensor*, kParts>;

template <typename Args>
Problem DescribeTables(const Context& context, const Args& args, const Parts& sources,
                       const Parts& destinations, bool backward) {
  Problem problem;
  Params& params = problem.params;
  params.backward = backward;
  params.interleaved = args.use_neox_rotary_style;
  for (int index = 0; index < kParts; ++index) {
    SetPart(params, index, BatchFirst(*sources[index], args.time_major),
            BatchFirst(*destinations[index], args.time_major));
  }
  SetIds(params.positions, args.position_ids);
  params.has_tables = args.sin && args.cos;
  if (params.has_tables) {
    params.pairs = args.sin.dim(-1) / 2;
    params.sin = TableOf(args.sin);
    params.cos = TableOf(args.cos);
    params.table_len = args.sin.dim(args.sin.rank == 4 ? 1 : 0);
    CheckRows(context, args.position_ids, params.table_len);
  } else {
    params.pairs = params.head_dim / 2;
    SetGeometricFrequencies(problem, args.rotary_emb_base);
  }
  return problem;
}

template <typename Args>
void SetFrequencies(const Context& context, Problem& problem, const Args& args) {
  Params& params = problem.params;
  params.scale = args.scale;
  if (args.inv_freq && args.inv_freq.device == context.device) {
    params.pairs = args.inv_freq.dim(0);
    params.inv_freq = FloatPointer::To(args.inv_freq);
    params.inv_freq_stride = args.inv_freq.stride(0);
  } else if (args.inv_freq) {
    params.pairs = args.inv_freq.dim(0);
    const FloatPointer on_host = FloatPointer::To(args.inv_freq);
    double* slots = FrequencySlots(problem);
    for (int64_t pair = 0; pair < params.pairs; ++pair) {
      slots[pair] = on_host.Load<double>(pair * args.inv_freq.stride(0));
    }
  } else if (!args.frequencies.empty()) {
    params.pairs = args.frequencies.size();
    std::copy(args.frequencies.begin(), args.frequencies.end(), FrequencySlots(problem));
  } else {
    params.pairs = (args.rotary_dim >= 0 ? args.rotary_dim : params.head_dim) / 2;
    SetGeometricFrequencies(problem, args.base);
  }
}

template <typename Args>
void SetPositions(const Context& context, Params& params, const Args& args) {
  Positions& positions = params.positions;
  SetIds(positions, args.position_ids);
  const std::vector<int64_t>& sections = args.mrope_sections;
  if (args.mrope_interleaved) positions.interleaved_axes = sections.size();
  int64_t begin = 0;
  for (size_t axis = 1; axis < sections.size(); ++axis) {
    begin += sections[axis - 1];
    positions.axis_bounds[axis - 1] =
        args.mrope_interleaved ? sections[axis] * positions.interleaved_axes : begin;
  }
  positions.sequences = PackedSequences::From(context, args.cu_seqlens, params.seq_len);
  positions.offset = args.offset;
  if (!args.offsets) return;
  if (args.offsets.device == context.device) {
    positions.offsets = IndexPointer::To(args.offsets);
    positions.offsets_stride = args.offsets.stride(0);
  } else if (args.offsets.numel() == 1) {  // a static graph keeps sizes on the CPU
    positions.offset += IndexPointer::To(args.offsets)[0];
  } else {
    throw ValueError("offsets must be on ", context.device, " or hold one value, but has ",
                     args.offsets.numel(), " on ", args.offsets.device);
  }
}

// For fused_rope and fused_qkv_rope, in which v is only copied.
template <typename Args>
Problem DescribeHeads(const Context& context, const Args& args, const Parts& sources,
                      const Parts& destinations, bool backward) {
  Problem problem;
  Params& params = problem.params;
  for (int index = 0; index < kParts && sources[index]; ++index) {
    SetPart(params, index, *sources[index], *destinations[index], /*rotated=*/index < 2);
  }
  params.backward = backward;
  params.interleaved = args.style == "interleaved";
  params.norm_eps = args.norm_eps;
  SetNorm(params, 0, args.q_norm);
  SetNorm(params, 1, args.k_norm);
  SetFrequencies(context, problem, args);
  SetPositions(context, params, args);
  return problem;
}

}  // namespace

Problem Describe(const Context& context, const FusedQkvRopeArgs& args,
                 const FusedQkvRopeOuts& outs) {
  const auto [q, k, v] = Unpack(args.qkv, args);
  return DescribeHeads(context, args, {&q, &k, &v}, {&outs.out_q, &outs.out_k, &outs.out_v},
                       /*backward=*/false);
}

Problem Describe(const Context& context, const FusedQkvRopeGradArgs& args,
                 const FusedQkvRopeGradOuts& outs) {
  const auto [q_grad, k_grad, v_grad] = Unpack(outs.qkv_grad, args);
  Problem problem =
      DescribeHeads(context, args, {&args.out_q_grad, &args.out_k_grad, &args.out_v_grad},
                    {&q_grad, &k_grad, &v_grad}, /*backward=*/true);
  const auto inputs = Unpack(args.qkv, args);
  SetNormGrads(problem.params, inputs[0], inputs[1], outs);
  return problem;
}

Problem Describe(const Context& context, const FusedRopeArgs& args, const FusedRopeOuts& outs) {
  return DescribeHeads(context, args, {&args.q, &args.k}, {&outs.out_q, &outs.out_k},
                       /*backward=*/false);
}

Problem Describe(const Context& context, const FusedRopeGradArgs& args,
                 const FusedRopeGradOuts& outs) {
  Problem problem = DescribeHeads(context, args, {&args.out_q_grad, &args.out_k_grad},
                                  {&outs.q_grad, &outs.k_grad}, /*backward=*/true);
  SetNormGrads(problem.params, args.q, args.k, outs);
  return problem;
}

Problem Describe(const Context& context, const FusedRotaryPositionEmbeddingArgs& args,
                 const FusedRotaryPositionEmbeddingOuts& outs) {
  return DescribeTables(context, args, {&args.q, &args.k, &args.v},
                        {&outs.out_q, &outs.out_k, &outs.out_v}, /*backward=*/false);
}

Problem Describe(const Context& context, const FusedRotaryPositionEmbeddingGradArgs& args,
                 const FusedRotaryPositionEmbeddingGradOuts& outs) {
  return DescribeTables(context, args, {&args.out_q_grad, &args.out_k_grad, &args.out_v_grad},
                        {&outs.q_grad, &outs.k_grad, &outs.v_grad}, /*backward=*/true);
}

}  // namespace seqfuse::rope
