// Shape and dtype rules of Mamba-2's scan and step. A backward op shares its forward op's checks.
#include "generated/ops.h"
#include "infermeta/check.h"
#include "infermeta/serving.h"
#include "infermeta/ssd.h"
#include "infermeta/summary.h"

namespace seqfuse {
namespace {

void CheckLimit(const std::vector<double>& limit) {
  if (limit.size() != 2) {
    throw ValueError("dt_limit must be (least, greatest), but has ", limit.size(), " items");
  }
  if (!(limit[0] <= limit[1])) {
    throw ValueError("dt_limit must have least <= greatest, but is (", limit[0], ", ", limit[1],
                     ")");
  }
}

class Mamba2Dims : public SsdDims {
 public:
  template <typename Args>
  Mamba2Dims(const Args& args, bool is_step) : SsdDims(args.x, is_step) {
    CheckLimit(args.dt_limit);
    for (const Tensor* tensor : {&args.x, &args.dt, &args.A, &args.D, &args.dt_bias})
      ExpectFloating(*tensor);
    for (const Tensor* tensor : {&args.B, &args.C, &args.z}) ExpectDTypeOf(*tensor, args.x);

    for (const Tensor* tensor : {&args.x, &args.z}) ExpectTokens(*tensor, heads, value_dim);
    for (const Tensor* tensor : {&args.B, &args.C}) ExpectTokens(*tensor, groups, key_dim);
    if (is_step) ExpectAnyShape(args.dt, {{batch_size, heads}, {batch_size, seq_len, heads}});
    if (!is_step) ExpectShape(args.dt, {batch_size, seq_len, heads});
    for (const Tensor* tensor : {&args.A, &args.dt_bias}) ExpectShape(*tensor, {heads});
    ExpectAnyShape(args.D, {{heads}, {heads, value_dim}});
    CheckSizes("B");
  }
};

// Returns the number of sequences.
template <typename Args>
Dim CheckScan(const Args& args, Mamba2Dims& dims) {
  Dim sequences = ExpectSequences(args.cu_seqlens, dims.batch_size);
  dims.ExpectMask(args.mask);
  return sequences;
}

}  // namespace

void FusedMamba2ScanInferMeta(const FusedMamba2ScanArgs& args, FusedMamba2ScanOuts& outs) {
  Mamba2Dims dims(args, /*is_step=*/false);
  Dim sequences = CheckScan(args, dims);
  Dim rows = ExpectStateRows(args.serving, sequences, dims.batch_size, dims.seq_len);
  dims.ExpectS(args.initial_states, rows);
  SetLike(outs.y, args.x);
  if (args.return_final_states) dims.SetS(outs.final_states, rows);
  SetSnapshots(args.serving, outs.snapshots, {&outs.final_states}, dims.batch_size, dims.seq_len);
  SetSummary(args.summary, args.cu_seqlens, outs.y, outs.final_states, {}, outs.transition,
             {kMambaTransitionSize});
  if (args.save) dims.SetSaved(outs.saved);
}

void FusedMamba2ScanGradInferMeta(const FusedMamba2ScanGradArgs& args, FusedMamba2ScanGradOuts&) {
  Mamba2Dims dims(args, /*is_step=*/false);
  Dim sequences = CheckScan(args, dims);
  dims.ExpectS(args.initial_states, sequences);
  dims.ExpectSaved(args.saved);
  dims.ExpectYGrad(args.y_grad);
  dims.ExpectS(args.final_states_grad, sequences);
}

void FusedMamba2StepInferMeta(const FusedMamba2StepArgs& args, FusedMamba2StepOuts& outs) {
  Mamba2Dims dims(args, TakesOneToken(args.serving));
  Dim rows = ExpectStateRows(args.serving, dims.batch_size, dims.batch_size, dims.seq_len);
  dims.ExpectS(args.state, rows);
  SetLike(outs.y, args.x);
  dims.SetS(outs.new_state, rows);
}

void FusedMamba2StepGradInferMeta(const FusedMamba2StepGradArgs& args, FusedMamba2StepGradOuts&) {
  Mamba2Dims dims(args, /*is_step=*/true);
  dims.ExpectYGrad(args.y_grad);
  for (const Tensor* state : {&args.state, &args.new_state_grad})
    dims.ExpectS(*state, dims.batch_size);
}

}  // namespace seqfuse
