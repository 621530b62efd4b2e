// Shape and dtype rules of the split of Mamba-3's projection.
#include "generated/ops.h"
#include "infermeta/check.h"

namespace seqfuse {
namespace {

struct SplitDims {
  Dim batch_size{"batch_size"}, seq_len{"seq_len"}, heads{"num_heads"}, key_dim{"key_dim"};
  Dim groups, angles{"num_angles"}, one{"1", 1};

  template <typename Args>
  explicit SplitDims(const Args& args) : groups{"num_groups", args.num_groups} {
    ExpectEpsilon("eps", args.eps);
    ExpectFinite("A_floor", args.A_floor);
    if (args.A_activation != "softplus" && args.A_activation != "heavy_tail") {
      throw ValueError("A_activation must be 'softplus' or 'heavy_tail', but is '",
                       args.A_activation, "'");
    }
    if (groups.size <= 0 || groups.size > INT32_MAX)
      throw ValueError("num_groups must be from 1 to 2^31 - 1, but is ", args.num_groups);
    Dim channels{"channels"};
    for (const Tensor* tensor : {&args.x, &args.dt_bias, &args.k_weight, &args.q_weight})
      ExpectFloating(*tensor);
    ExpectShape(args.x, {batch_size, seq_len, channels});
    ExpectShape(args.dt_bias, {heads});
    for (const Tensor* weight : {&args.k_weight, &args.q_weight}) ExpectShape(*weight, {key_dim});
    ExpectMaskDType(args.is_heavy_tail);
    ExpectShape(args.is_heavy_tail, {one});
    if (!channels.known() || !heads.known() || !key_dim.known()) return;
    const int64_t least = 2 * groups.size * key_dim.size + 3 * heads.size;
    if (channels.size < least) {
      throw ValueError("x must have at least 2 * num_groups * key_dim + 3 * num_heads = ", least,
                       " channels, but has ", channels.size);
    }
    angles.size = channels.size - least;
  }
};

}  // namespace

void FusedMamba3SplitInferMeta(const FusedMamba3SplitArgs& args, FusedMamba3SplitOuts& outs) {
  const SplitDims dims(args);
  const int64_t batch_size = dims.batch_size.size, seq_len = dims.seq_len.size;
  const DType wide = StateDType(args.x);
  for (Tensor* normed : {&outs.q, &outs.k})
    SetMeta(*normed, {batch_size, seq_len, dims.groups.size, dims.key_dim.size}, args.x.dtype);
  for (Tensor* scalars : {&outs.adt, &outs.dt})
    SetMeta(*scalars, {batch_size, dims.heads.size, seq_len}, wide);
  SetMeta(outs.trap, {batch_size, dims.heads.size, seq_len}, args.x.dtype);
  SetMeta(outs.angles, {batch_size, seq_len, 1, dims.angles.size}, wide);
}

void FusedMamba3SplitGradInferMeta(const FusedMamba3SplitGradArgs& args,
                                   FusedMamba3SplitGradOuts&) {
  SplitDims dims(args);
  for (const Tensor* grad : {&args.q_grad, &args.k_grad, &args.trap_grad})
    ExpectDTypeOf(*grad, args.x);
  for (const Tensor* grad : {&args.adt_grad, &args.dt_grad, &args.angles_grad})
    ExpectStateDType(*grad, args.x);
  for (const Tensor* grad : {&args.q_grad, &args.k_grad})
    ExpectShape(*grad, {dims.batch_size, dims.seq_len, dims.groups, dims.key_dim});
  for (const Tensor* grad : {&args.adt_grad, &args.dt_grad, &args.trap_grad})
    ExpectShape(*grad, {dims.batch_size, dims.heads, dims.seq_len});
  ExpectShape(args.angles_grad, {dims.batch_size, dims.seq_len, dims.one, dims.angles});
}

}  // namespace seqfuse
