// Shape and dtype rules of the rotary ops. A backward op shares its forward op's checks, with the
// output gradients in the inputs' place.
#include <cmath>

#include "generated/ops.h"
#include "infermeta/check.h"
#include "kernels/fusion/common/rope/params.h"

namespace seqfuse {
namespace {

struct HeadDims {
  Dim batch_size{"batch_size"};
  Dim seq_len{"seq_len"};
  Dim heads[3] = {{"num_heads"}, {"num_kv_heads"}, {"num_v_heads"}};
  Dim head_dim{"head_dim"};
  const Tensor* first = nullptr;  // sets the dtype

  void ExpectFloatingLikeTheOthers(const Tensor& tensor) {
    if (!tensor) return;
    if (!first) first = &tensor;
    ExpectFloating(tensor);
    ExpectDTypeOf(tensor, *first);
  }

  // `part` is 0 for q, 1 for k and 2 for v.
  void Expect(const Tensor& tensor, int part, bool time_major = false) {
    ExpectFloatingLikeTheOthers(tensor);
    ExpectShape(tensor, {time_major ? seq_len : batch_size, time_major ? batch_size : seq_len,
                         heads[part], head_dim});
  }
};

void ExpectPositive(const char* name, double value) {
  if (value > 0 && std::isfinite(value)) return;
  throw ValueError(name, " must be positive and finite, but is ", value);
}

void ExpectRotaryDim(const Dim& rotary_dim, const Dim& head_dim) {
  if (!rotary_dim.known()) return;
  if (rotary_dim.size % 2 != 0) {
    throw ValueError(rotary_dim.name, " (from ", rotary_dim.source, ") must be even, but is ",
                     rotary_dim.size);
  }
  if (head_dim.known() && rotary_dim.size > head_dim.size) {
    throw ValueError(rotary_dim.name, " (from ", rotary_dim.source,
                     ") must be at most head_dim = ", head_dim.size, ", but is ", rotary_dim.size);
  }
}

template <typename Args>
void CheckTables(const Args& args, const Tensor& q, const Tensor& k, const Tensor& v) {
  HeadDims dims;
  dims.heads[1].name = "num_k_heads";
  dims.Expect(q, 0, args.time_major);
  dims.Expect(k, 1, args.time_major);
  dims.Expect(v, 2, args.time_major);
  ExpectIndices(args.position_ids);
  ExpectShape(args.position_ids, {OrOne(dims.batch_size), dims.seq_len});

  if (!args.sin || !args.cos) {
    ExpectPositive("rotary_emb_base", args.rotary_emb_base);
    return ExpectRotaryDim(dims.head_dim, dims.head_dim);
  }
  Dim one{"1", 1}, table_len{"table_len"}, rotary_dim{"rotary_dim"};
  for (const Tensor* table : {&args.sin, &args.cos}) {
    ExpectFloating(*table);
    ExpectAnyShape(*table,
                   {{table_len, rotary_dim}, {OrOne(dims.batch_size), table_len, one, rotary_dim}});
  }
  ExpectRotaryDim(rotary_dim, dims.head_dim);
  if (!args.position_ids && table_len.known() && table_len.size < dims.seq_len.size) {
    throw ValueError("sin and cos must have at least seq_len = ", dims.seq_len.size,
                     " rows, but have ", table_len.size);
  }
}

// Returns the number of pairs that rotate.
template <typename Args>
int64_t CheckFrequencies(const Args& args, const Dim& head_dim) {
  ExpectPositive("base", args.base);
  ExpectFinite("scale", args.scale);
  for (double frequency : args.frequencies) {
    if (!std::isfinite(frequency)) throw ValueError("inv_freq must be finite, but has ", frequency);
  }
  if (args.rotary_dim < -1) {
    throw ValueError("rotary_dim must be None or at least 0, but is ", args.rotary_dim);
  }
  Dim pairs{"rotary_dim / 2"};
  if (!args.frequencies.empty()) pairs = {pairs.name, int64_t(args.frequencies.size()), "inv_freq"};
  if (args.inv_freq.dtype == DType::kFloat16 || args.inv_freq.dtype == DType::kBFloat16) {
    throw TypeError("inv_freq must be float32 or float64, but is ", args.inv_freq.dtype,
                    ", whose rounding gives wrong angles at far positions. Casting a model rounds "
                    "its buffers too: pass the NumPy array from rope_frequencies instead");
  }
  ExpectOneOf(args.inv_freq, {DType::kFloat32, DType::kFloat64}, "float32 or float64");
  ExpectShape(args.inv_freq, {pairs});

  Dim rotary_dim = head_dim;
  if (args.rotary_dim >= 0) {
    rotary_dim = {"rotary_dim", args.rotary_dim, "the argument"};
  } else if (args.inv_freq || pairs.known()) {
    rotary_dim = {"rotary_dim", pairs.known() ? 2 * pairs.size : kUnknown, "inv_freq"};
  }
  ExpectRotaryDim(rotary_dim, head_dim);
  if (pairs.known() && 2 * pairs.size != rotary_dim.size) {
    throw ValueError("inv_freq must have rotary_dim / 2 = ", rotary_dim.size / 2,
                     " values, but has ", pairs.size);
  }
  return rotary_dim.known() ? rotary_dim.size / 2 : kUnknown;
}

template <typename Args>
void CheckPositions(const Args& args, HeadDims& dims, int64_t pairs) {
  Dim sequences = ExpectSequences(args.cu_seqlens, dims.batch_size);
  ExpectIndices(args.offsets);
  ExpectAnyShape(args.offsets, {{}, {OrOne(sequences)}});
  ExpectIndices(args.position_ids);

  const std::vector<int64_t>& sections = args.mrope_sections;
  if (sections.empty()) {
    if (args.mrope_interleaved) throw ValueError("mrope_interleaved needs mrope_sections");
    return ExpectShape(args.position_ids, {OrOne(dims.batch_size), dims.seq_len});
  }
  if (!args.position_ids) {
    throw ValueError("position_ids must be given with mrope_sections, but is None");
  }
  if (sections.size() > rope::kMaxAxes) {
    throw ValueError("mrope_sections must have at most ", rope::kMaxAxes, " entries, but has ",
                     sections.size());
  }
  int64_t total = 0;
  for (int64_t section : sections) {
    if (section < 0 || __builtin_add_overflow(total, section, &total)) {
      throw ValueError("mrope_sections must hold counts of pairs, but has ", section);
    }
  }
  if (IsKnown(pairs) && total != pairs) {
    throw ValueError("mrope_sections must add up to rotary_dim / 2 = ", pairs, ", but add up to ",
                     total);
  }
  Dim axes{"num_axes", int64_t(sections.size()), "mrope_sections"};
  ExpectShape(args.position_ids, {axes, OrOne(dims.batch_size), dims.seq_len});
}

// The arguments that fused_rope and fused_qkv_rope share.
template <typename Args>
void CheckOptions(const Args& args, HeadDims& dims) {
  if (args.style != "half" && args.style != "interleaved") {
    throw ValueError("style must be 'half' or 'interleaved', but is '", args.style, "'");
  }
  ExpectEpsilon("norm_eps", args.norm_eps);
  for (const Tensor* weight : {&args.q_norm, &args.k_norm}) {
    ExpectFloating(*weight);
    ExpectShape(*weight, {dims.head_dim});
  }
  CheckPositions(args, dims, CheckFrequencies(args, dims.head_dim));
}

void ExpectInputOfNorm(const Tensor& input, const Tensor& weight) {
  if (weight && !input) throw ValueError(input.name, " must be given with ", weight.name);
}

// Checks the head counts and, if it is given, qkv. Returns the number of heads in qkv.
template <typename Args>
int64_t CheckPacked(const Args& args, HeadDims& dims) {
  const int64_t counts[] = {args.num_heads, args.num_kv_heads};
  for (int part : {0, 1}) {
    Dim& heads = dims.heads[part];
    const int64_t least = part == 0 ? 1 : 0;
    if (counts[part] < least || counts[part] > INT32_MAX) {
      throw ValueError(heads.name, " must be from ", least, " to 2^31 - 1, but is ", counts[part]);
    }
    heads = {heads.name, counts[part], "the argument"};
  }
  const int64_t total = args.num_heads + 2 * args.num_kv_heads;
  Dim width{"(num_heads + 2 * num_kv_heads) * head_dim"};
  dims.ExpectFloatingLikeTheOthers(args.qkv);
  ExpectShape(args.qkv, {dims.batch_size, dims.seq_len, width});
  if (width.known()) {
    if (width.size % total != 0) {
      throw ValueError("qkv's last dimension must be a multiple of num_heads + 2 * num_kv_heads = ",
                       total, ", but is ", width.size);
    }
    dims.head_dim = {"head_dim", width.size / total, "qkv"};
  }
  return total;
}

}  // namespace

void FusedQkvRopeInferMeta(const FusedQkvRopeArgs& args, FusedQkvRopeOuts& outs) {
  HeadDims dims;
  CheckPacked(args, dims);
  CheckOptions(args, dims);
  const auto set = [&](Tensor& output, int64_t heads) {
    SetMeta(output, {dims.batch_size.size, dims.seq_len.size, heads, dims.head_dim.size},
            args.qkv.dtype);
  };
  set(outs.out_q, args.num_heads);
  set(outs.out_k, args.num_kv_heads);
  set(outs.out_v, args.num_kv_heads);
}

void FusedQkvRopeGradInferMeta(const FusedQkvRopeGradArgs& args, FusedQkvRopeGradOuts& outs) {
  HeadDims dims;
  const int64_t heads = CheckPacked(args, dims);
  dims.Expect(args.out_q_grad, 0);
  dims.Expect(args.out_k_grad, 1);
  dims.Expect(args.out_v_grad, 1);
  ExpectInputOfNorm(args.qkv, args.q_norm);
  ExpectInputOfNorm(args.qkv, args.k_norm);
  CheckOptions(args, dims);
  const int64_t width = dims.head_dim.known() ? heads * dims.head_dim.size : kUnknown;
  SetMeta(outs.qkv_grad, {dims.batch_size.size, dims.seq_len.size, width}, dims.first->dtype);
}

void FusedRopeInferMeta(const FusedRopeArgs& args, FusedRopeOuts& outs) {
  HeadDims dims;
  dims.Expect(args.q, 0);
  dims.Expect(args.k, 1);
  ExpectInputOfNorm(args.k, args.k_norm);
  CheckOptions(args, dims);
  SetLike(outs.out_q, args.q);
  SetLike(outs.out_k, args.k);
}

void FusedRopeGradInferMeta(const FusedRopeGradArgs& args, FusedRopeGradOuts& outs) {
  HeadDims dims;
  dims.Expect(args.q, 0);
  dims.Expect(args.k, 1);
  dims.Expect(args.out_q_grad, 0);
  dims.Expect(args.out_k_grad, 1);
  ExpectInputOfNorm(args.q, args.q_norm);
  ExpectInputOfNorm(args.k, args.k_norm);
  CheckOptions(args, dims);
  SetLike(outs.q_grad, args.out_q_grad);
  SetLike(outs.k_grad, args.out_k_grad);
}

void FusedRotaryPositionEmbeddingInferMeta(const FusedRotaryPositionEmbeddingArgs& args,
                                           FusedRotaryPositionEmbeddingOuts& outs) {
  CheckTables(args, args.q, args.k, args.v);
  SetLike(outs.out_q, args.q);
  SetLike(outs.out_k, args.k);
  SetLike(outs.out_v, args.v);
}

void FusedRotaryPositionEmbeddingGradInferMeta(const FusedRotaryPositionEmbeddingGradArgs& args,
                                               FusedRotaryPositionEmbeddingGradOuts& outs) {
  CheckTables(args, args.out_q_grad, args.out_k_grad, args.out_v_grad);
  SetLike(outs.q_grad, args.out_q_grad);
  SetLike(outs.k_grad, args.out_k_grad);
  SetLike(outs.v_grad, args.out_v_grad);
}

}  // namespace seqfuse
