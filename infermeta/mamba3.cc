// Shape and dtype rules of Mamba-3's scan and step. A backward op shares its forward op's checks.
#include <array>

#include "generated/ops.h"
#include "infermeta/check.h"
#include "kernels/fusion/common/mamba3/problem.h"

namespace seqfuse {
namespace {

class ScanDims {
 public:
  // A step's tensors may lack the axis of seq_len.
  template <typename Args>
  ScanDims(const Args& args, bool is_step) : v_(args.v), is_step_(is_step) {
    if (is_step) seq_len = {"1", 1};
    for (const Tensor* tensor : {&args.v, &args.trap, &args.q_bias, &args.k_bias, &args.d})
      ExpectFloating(*tensor);
    for (const Tensor* tensor : {&args.q, &args.k, &args.z}) ExpectDTypeOf(*tensor, args.v);
    for (const Tensor* tensor : {&args.adt, &args.dt, &args.angles})
      ExpectStateDType(*tensor, args.v);

    for (const Tensor* tensor : {&args.q, &args.k}) ExpectTokens(*tensor, groups, key_dim);
    for (const Tensor* tensor : {&args.v, &args.z}) ExpectTokens(*tensor, heads, value_dim);
    for (const Tensor* tensor : {&args.adt, &args.dt, &args.trap}) ExpectScalars(*tensor);
    for (const Tensor* tensor : {&args.q_bias, &args.k_bias})
      ExpectShape(*tensor, {heads, key_dim});
    ExpectTokens(args.angles, OrOne(heads), angles);
    ExpectShape(args.d, {heads});

    for (const Dim& dim : {groups, heads, key_dim, value_dim}) {
      if (dim.size == 0) throw ValueError(dim.source, " must have ", dim.name, " > 0");
    }
    if (groups.known() && heads.known() && heads.size % groups.size != 0) {
      throw ValueError("q must have a num_groups that divides num_heads = ", heads.size,
                       ", but has ", groups.size);
    }
    if (key_dim.known() && 2 * angles.size > key_dim.size) {
      throw ValueError("angles must have num_angles <= key_dim / 2 = ", key_dim.size / 2,
                       ", but has ", angles.size);
    }
  }

  void ExpectState(const std::array<const Tensor*, 4>& parts, Dim& rows) {
    for (const Tensor* part : parts) ExpectStateDType(*part, v_);
    ExpectShape(*parts[0], {rows, heads, angles});
    ExpectShape(*parts[1], {rows, heads, value_dim, key_dim});
    ExpectShape(*parts[2], {rows, heads, key_dim});
    ExpectShape(*parts[3], {rows, heads, value_dim});
  }

  template <typename Args>
  void ExpectInitialState(const Args& args, Dim& rows) {
    for (const Tensor* part : {&args.theta, &args.k_prev, &args.v_prev}) {
      if (bool(*part) != bool(args.s)) throw TypeError(part->name, " and s must be given together");
    }
    ExpectState({&args.theta, &args.s, &args.k_prev, &args.v_prev}, rows);
  }

  template <typename Outs>
  void SetResults(Outs& outs, const Dim& rows, bool with_state) const {
    SetLike(outs.y, v_);
    if (!with_state) return;
    const DType dtype = StateDType(v_);
    SetMeta(outs.new_theta, {rows.size, heads.size, angles.size}, dtype);
    SetMeta(outs.new_s, {rows.size, heads.size, value_dim.size, key_dim.size}, dtype);
    SetMeta(outs.new_k_prev, {rows.size, heads.size, key_dim.size}, dtype);
    SetMeta(outs.new_v_prev, {rows.size, heads.size, value_dim.size}, dtype);
  }

  template <typename Args>
  void ExpectBackwardInputs(const Args& args, Dim& rows) {
    ExpectInitialState(args, rows);
    ExpectDTypeOf(args.y_grad, v_);
    ExpectTokens(args.y_grad, heads, value_dim);
    const Tensor absent;
    ExpectState({&args.new_theta, &args.new_s, &args.new_k_prev, &absent}, rows);
    ExpectState(
        {&args.new_theta_grad, &args.new_s_grad, &args.new_k_prev_grad, &args.new_v_prev_grad},
        rows);
  }

  Dim SavedWidth() const {
    const bool known = key_dim.known() && value_dim.known();
    return {"checkpoint", known ? mamba3::SavedWidth(key_dim.size, value_dim.size) : kUnknown};
  }

  Dim batch_size{"batch_size"}, seq_len{"seq_len"}, groups{"num_groups"}, heads{"num_heads"};
  Dim key_dim{"key_dim"}, value_dim{"value_dim"}, angles{"num_angles"};

 private:
  void ExpectTokens(const Tensor& tensor, Axis count, Dim& width) {
    if (!is_step_) return ExpectShape(tensor, {batch_size, seq_len, count, width});
    ExpectAnyShape(tensor, {{batch_size, count, width}, {batch_size, seq_len, count, width}});
  }

  void ExpectScalars(const Tensor& tensor) {
    if (!is_step_) return ExpectShape(tensor, {batch_size, heads, seq_len});
    ExpectAnyShape(tensor, {{batch_size, heads}, {batch_size, heads, seq_len}});
  }

  const Tensor& v_;
  const bool is_step_;
};

}  // namespace

void FusedMamba3ScanInferMeta(const FusedMamba3ScanArgs& args, FusedMamba3ScanOuts& outs) {
  ScanDims dims(args, /*is_step=*/false);
  Dim sequences = ExpectSequences(args.cu_seqlens, dims.batch_size);
  dims.ExpectInitialState(args, sequences);
  dims.SetResults(outs, sequences, args.output_final_state);
  if (args.save) {
    SetMeta(outs.saved,
            {dims.batch_size.size, dims.heads.size, dims.seq_len.size, dims.SavedWidth().size},
            DType::kFloat32);
  }
}

void FusedMamba3ScanGradInferMeta(const FusedMamba3ScanGradArgs& args, FusedMamba3ScanGradOuts&) {
  ScanDims dims(args, /*is_step=*/false);
  Dim sequences = ExpectSequences(args.cu_seqlens, dims.batch_size), width = dims.SavedWidth();
  ExpectOneOf(args.saved, {DType::kFloat32}, "float32");
  ExpectShape(args.saved, {dims.batch_size, dims.heads, dims.seq_len, width});
  dims.ExpectBackwardInputs(args, sequences);
}

void FusedMamba3StepInferMeta(const FusedMamba3StepArgs& args, FusedMamba3StepOuts& outs) {
  ScanDims dims(args, /*is_step=*/true);
  Dim rows = ExpectStateRows(args.state_indices, dims.batch_size);
  dims.ExpectInitialState(args, rows);
  dims.SetResults(outs, rows, /*with_state=*/true);
}

void FusedMamba3StepGradInferMeta(const FusedMamba3StepGradArgs& args, FusedMamba3StepGradOuts&) {
  ScanDims dims(args, /*is_step=*/true);
  dims.ExpectBackwardInputs(args, dims.batch_size);
}

}  // namespace seqfuse
