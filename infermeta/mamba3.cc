// Shape and dtype rules of Mamba-3's scans and steps. A backward op shares its forward op's checks.
#include <array>

#include "generated/ops.h"
#include "infermeta/check.h"
#include "infermeta/serving.h"
#include "infermeta/ssd.h"
#include "infermeta/summary.h"

namespace seqfuse {
namespace {

template <bool kMimo>
class Mamba3Dims : public SsdDims {
 public:
  template <typename Args>
  Mamba3Dims(const Args& args, bool is_step) : SsdDims(args.v, is_step) {
    for (const Tensor* tensor : {&args.v, &args.trap, &args.q_bias, &args.k_bias, &args.d})
      ExpectFloating(*tensor);
    for (const Tensor* tensor : {&args.q, &args.k, &args.z}) ExpectDTypeOf(*tensor, args.v);
    for (const Tensor* tensor : {&args.adt, &args.dt, &args.angles})
      ExpectStateDType(*tensor, args.v);

    for (const Tensor* tensor : {&args.q, &args.k}) ExpectKeys(*tensor);
    for (const Tensor* tensor : {&args.v, &args.z}) ExpectTokens(*tensor, heads, value_dim);
    for (const Tensor* tensor : {&args.adt, &args.dt, &args.trap}) ExpectScalars(*tensor);
    for (const Tensor* tensor : {&args.q_bias, &args.k_bias}) ExpectWeights(*tensor, key_dim);
    ExpectTokens(args.angles, OrOne(heads), angles);
    ExpectShape(args.d, {heads});
    if constexpr (kMimo) CheckMimo(args);

    CheckSizes("q");
    if (key_dim.known() && 2 * angles.size > key_dim.size) {
      throw ValueError("angles must have num_angles <= key_dim / 2 = ", key_dim.size / 2,
                       ", but has ", angles.size);
    }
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
    SetS(outs.new_s, rows);
    if (kMimo) SetMeta(outs.new_k_prev, {rows.size, ranks.size, heads.size, key_dim.size}, dtype);
    if (!kMimo) SetMeta(outs.new_k_prev, {rows.size, heads.size, key_dim.size}, dtype);
    SetMeta(outs.new_v_prev, {rows.size, heads.size, value_dim.size}, dtype);
  }

  template <typename Args>
  void ExpectBackwardInputs(const Args& args, Dim& rows) {
    ExpectInitialState(args, rows);
    ExpectYGrad(args.y_grad);
    const Tensor absent;
    ExpectState({&args.new_theta, &args.new_s, &args.new_k_prev, &absent}, rows);
    ExpectState(
        {&args.new_theta_grad, &args.new_s_grad, &args.new_k_prev_grad, &args.new_v_prev_grad},
        rows);
  }

  Dim angles{"num_angles"}, ranks{"rank"};

 private:
  template <typename Args>
  void CheckMimo(const Args& args) {
    ExpectEpsilon("norm_eps", args.norm_eps);
    for (const Tensor* tensor : {&args.mimo_v, &args.mimo_z, &args.mimo_out}) {
      ExpectFloating(*tensor);
      ExpectWeights(*tensor, value_dim);
    }
    ExpectFloating(args.norm_weight);
    ExpectShape(args.norm_weight, {heads, value_dim});
    if (args.z && !args.mimo_z) throw TypeError("z needs mimo_z, but that is None");
    if (ranks.known() && (ranks.size == 0 || ranks.size > ssd::kMostRanks)) {
      throw ValueError(ranks.source, " must have a rank from 1 to ", ssd::kMostRanks, ", but has ",
                       ranks.size);
    }
  }

  void ExpectState(const std::array<const Tensor*, 4>& parts, Dim& rows) {
    for (const Tensor* part : parts) ExpectStateDType(*part, v_);
    ExpectShape(*parts[0], {rows, heads, angles});
    ExpectS(*parts[1], rows);
    if (kMimo) ExpectShape(*parts[2], {rows, ranks, heads, key_dim});
    if (!kMimo) ExpectShape(*parts[2], {rows, heads, key_dim});
    ExpectShape(*parts[3], {rows, heads, value_dim});
  }

  void ExpectKeys(const Tensor& tensor) {
    if (!kMimo) return ExpectTokens(tensor, groups, key_dim);
    if (!is_step_) return ExpectShape(tensor, {batch_size, seq_len, ranks, groups, key_dim});
    ExpectAnyShape(tensor, {{batch_size, ranks, groups, key_dim},
                            {batch_size, seq_len, ranks, groups, key_dim}});
  }

  void ExpectWeights(const Tensor& tensor, Dim& width) {
    kMimo ? ExpectShape(tensor, {heads, ranks, width}) : ExpectShape(tensor, {heads, width});
  }

  void ExpectScalars(const Tensor& tensor) {
    if (!is_step_) return ExpectShape(tensor, {batch_size, heads, seq_len});
    ExpectAnyShape(tensor, {{batch_size, heads}, {batch_size, heads, seq_len}});
  }
};

template <bool kMimo, typename Args, typename Outs>
Mamba3Dims<kMimo> InferScan(const Args& args, Outs& outs) {
  Mamba3Dims<kMimo> dims(args, /*is_step=*/false);
  Dim sequences = ExpectSequences(args.cu_seqlens, dims.batch_size);
  Dim rows = ExpectStateRows(args.serving, sequences, dims.batch_size, dims.seq_len);
  dims.ExpectInitialState(args, rows);
  dims.ExpectMask(args.mask);
  dims.SetResults(outs, rows, args.output_final_state);
  SetSnapshots(args.serving, outs.snapshots,
               {&outs.new_theta, &outs.new_s, &outs.new_k_prev, &outs.new_v_prev}, dims.batch_size,
               dims.seq_len);
  SetSummary(args.summary, args.cu_seqlens, outs.y, outs.new_s,
             {&outs.new_theta, &outs.new_k_prev, &outs.new_v_prev}, outs.transition,
             {kMambaTransitionSize});
  return dims;
}

template <bool kMimo, typename Args>
Mamba3Dims<kMimo> CheckScanGrad(const Args& args) {
  Mamba3Dims<kMimo> dims(args, /*is_step=*/false);
  Dim sequences = ExpectSequences(args.cu_seqlens, dims.batch_size);
  dims.ExpectBackwardInputs(args, sequences);
  dims.ExpectMask(args.mask);
  return dims;
}

template <bool kMimo, typename Args, typename Outs>
void InferStep(const Args& args, Outs& outs) {
  Mamba3Dims<kMimo> dims(args, TakesOneToken(args.serving));
  Dim rows = ExpectStateRows(args.serving, dims.batch_size, dims.batch_size, dims.seq_len);
  dims.ExpectInitialState(args, rows);
  dims.SetResults(outs, rows, /*with_state=*/true);
}

template <bool kMimo, typename Args>
void CheckStepGrad(const Args& args) {
  Mamba3Dims<kMimo> dims(args, /*is_step=*/true);
  dims.ExpectBackwardInputs(args, dims.batch_size);
}

}  // namespace

void FusedMamba3ScanInferMeta(const FusedMamba3ScanArgs& args, FusedMamba3ScanOuts& outs) {
  const auto dims = InferScan</*kMimo=*/false>(args, outs);
  if (args.save) dims.SetSaved(outs.saved);
}

void FusedMamba3ScanGradInferMeta(const FusedMamba3ScanGradArgs& args, FusedMamba3ScanGradOuts&) {
  CheckScanGrad</*kMimo=*/false>(args).ExpectSaved(args.saved);
}

void FusedMamba3StepInferMeta(const FusedMamba3StepArgs& args, FusedMamba3StepOuts& outs) {
  InferStep</*kMimo=*/false>(args, outs);
}

void FusedMamba3StepGradInferMeta(const FusedMamba3StepGradArgs& args, FusedMamba3StepGradOuts&) {
  CheckStepGrad</*kMimo=*/false>(args);
}

void FusedMamba3MimoScanInferMeta(const FusedMamba3MimoScanArgs& args,
                                  FusedMamba3MimoScanOuts& outs) {
  InferScan</*kMimo=*/true>(args, outs);
}

void FusedMamba3MimoScanGradInferMeta(const FusedMamba3MimoScanGradArgs& args,
                                      FusedMamba3MimoScanGradOuts&) {
  CheckScanGrad</*kMimo=*/true>(args);
}

void FusedMamba3MimoStepInferMeta(const FusedMamba3MimoStepArgs& args,
                                  FusedMamba3MimoStepOuts& outs) {
  InferStep</*kMimo=*/true>(args, outs);
}

void FusedMamba3MimoStepGradInferMeta(const FusedMamba3MimoStepGradArgs& args,
                                      FusedMamba3MimoStepGradOuts&) {
  CheckStepGrad</*kMimo=*/true>(args);
}

}  // namespace seqfuse
