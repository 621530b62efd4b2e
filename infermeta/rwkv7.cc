// Shape and dtype rules of the ops around RWKV-7's recurrence.
#include <array>

#include "generated/ops.h"
#include "infermeta/check.h"
#include "infermeta/serving.h"

namespace seqfuse {
namespace {

using Tensors = std::initializer_list<const Tensor*>;

// Token tensors that are all alike, and parameters for each head and channel.
void CheckHeads(Tensors tokens, Tensors parameters) {
  Dim batch_size{"batch_size"}, seq_len{"seq_len"}, heads{"num_heads"}, head_dim{"head_dim"};
  const Tensor& first = **tokens.begin();
  ExpectFloating(first);
  for (const Tensor* tensor : tokens) {
    ExpectDTypeOf(*tensor, first);
    ExpectShape(*tensor, {batch_size, seq_len, heads, head_dim});
  }
  for (const Tensor* parameter : parameters) {
    ExpectFloating(*parameter);
    ExpectShape(*parameter, {heads, head_dim});
  }
}

struct ShiftDims {
  Dim batch_size{"batch_size"}, seq_len{"seq_len"}, channels{"channels"}, sequences{""};

  template <typename Args>
  explicit ShiftDims(const Args& args) {
    ExpectFloating(args.x);
    ExpectShape(args.x, {batch_size, seq_len, channels});
    sequences = ExpectSequences(args.cu_seqlens, batch_size);
    ExpectShape(args.mask, {batch_size, seq_len});
    ExpectMaskDType(args.mask);
    Dim one{"1", 1};
    for (const Tensor* mu : {&args.mu0, &args.mu1, &args.mu2, &args.mu3, &args.mu4, &args.mu5}) {
      ExpectFloating(*mu);
      ExpectAnyShape(*mu, {{channels}, {one, one, channels}});
    }
    args.previous.is_pool ? ExpectStateDType(args.previous, args.x) : ExpectFloating(args.previous);
  }
};

void CheckSaves(const FusedTokenShiftArgs& args) {
  if (!args.serving.save_indices) return;
  for (const Tensor* other : {&args.cu_seqlens, &args.mask}) {
    if (*other) throw ValueError("save_indices cannot be combined with ", other->name);
  }
  if (args.serving.snapshot_every)
    throw ValueError("save_indices cannot be combined with snapshot_every");
}

}  // namespace

void FusedRwkv7GatesInferMeta(const FusedRwkv7GatesArgs& args, FusedRwkv7GatesOuts& outs) {
  Dim batch_size{"batch_size"}, seq_len{"seq_len"}, channels{"channels"}, one{"1", 1};
  ExpectFloating(args.x_w);
  for (const Tensor* part : {&args.v, &args.v_first, &args.v0, &args.v1, &args.v2}) {
    if (bool(*part) != bool(args.x_v))
      throw TypeError(part->name, " and x_v must be given together");
  }
  for (const Tensor* x : {&args.x_w, &args.x_a, &args.x_g, &args.x_v, &args.v, &args.v_first}) {
    ExpectDTypeOf(*x, args.x_w);
    ExpectShape(*x, {batch_size, seq_len, channels});
  }
  for (const Tensor* offset : {&args.w0, &args.a0, &args.v0}) {
    ExpectFloating(*offset);
    ExpectAnyShape(*offset, {{channels}, {one, one, channels}});
  }
  for (const auto& [down, up] : {std::pair{&args.w1, &args.w2},
                                 {&args.a1, &args.a2},
                                 {&args.g1, &args.g2},
                                 {&args.v1, &args.v2}}) {
    Dim rank{"rank"};
    ExpectDTypeOf(*down, args.x_w);
    ExpectDTypeOf(*up, args.x_w);
    ExpectShape(*down, {channels, rank});
    ExpectShape(*up, {rank, channels});
  }
  for (Tensor* output : {&outs.w, &outs.rate, &outs.g}) SetLike(*output, args.x_w);
  SetLike(outs.out_v, args.v);
}

void FusedRwkv7KeyInferMeta(const FusedRwkv7KeyArgs& args, FusedRwkv7KeyOuts& outs) {
  CheckHeads({&args.k, &args.rate}, {&args.k_k, &args.k_a});
  for (Tensor* output : {&outs.out_k, &outs.a, &outs.b}) SetLike(*output, args.k);
}

void FusedRwkv7KeyGradInferMeta(const FusedRwkv7KeyGradArgs& args, FusedRwkv7KeyGradOuts&) {
  CheckHeads({&args.k, &args.rate, &args.out_k_grad, &args.a_grad, &args.b_grad},
             {&args.k_k, &args.k_a});
}

void FusedRwkv7ValueInferMeta(const FusedRwkv7ValueArgs& args, FusedRwkv7ValueOuts& outs) {
  CheckHeads({&args.v, &args.v_first, &args.logit}, {&args.v0});
  SetLike(outs.out, args.v);
}

void FusedRwkv7ValueGradInferMeta(const FusedRwkv7ValueGradArgs& args, FusedRwkv7ValueGradOuts&) {
  CheckHeads({&args.v, &args.v_first, &args.logit, &args.out_grad}, {&args.v0});
}

void FusedRwkv7OutputInferMeta(const FusedRwkv7OutputArgs& args, FusedRwkv7OutputOuts& outs) {
  ExpectEpsilon("eps", args.eps);
  CheckHeads({&args.y, &args.r, &args.k, &args.v, &args.g}, {&args.r_k, &args.weight, &args.bias});
  SetLike(outs.out, args.y);
}

void FusedRwkv7OutputGradInferMeta(const FusedRwkv7OutputGradArgs& args,
                                   FusedRwkv7OutputGradOuts&) {
  CheckHeads({&args.y, &args.r, &args.k, &args.v, &args.g, &args.out_grad},
             {&args.r_k, &args.weight, &args.bias});
}

void FusedTokenShiftInferMeta(const FusedTokenShiftArgs& args, FusedTokenShiftOuts& outs) {
  CheckSaves(args);
  ShiftDims dims(args);
  Dim rows = ExpectStateRows(args.serving, dims.sequences, dims.batch_size, dims.seq_len);
  ExpectShape(args.previous, {rows, dims.channels});
  SetMeta(outs.last, {rows.size, dims.channels.size}, args.x.dtype);
  SetSnapshots(args.serving, outs.snapshots, {&outs.last}, dims.batch_size, dims.seq_len);
  const std::array mus{&args.mu0, &args.mu1, &args.mu2, &args.mu3, &args.mu4, &args.mu5};
  const std::array mixed{&outs.out0, &outs.out1, &outs.out2, &outs.out3, &outs.out4, &outs.out5};
  for (size_t i = 0; i < mus.size(); ++i) {
    if (*mus[i]) SetLike(*mixed[i], args.x);
  }
}

void FusedTokenShiftGradInferMeta(const FusedTokenShiftGradArgs& args, FusedTokenShiftGradOuts&) {
  ShiftDims dims(args);
  ExpectShape(args.previous, {dims.sequences, dims.channels});
  for (const Tensor* grad : {&args.out0_grad, &args.out1_grad, &args.out2_grad, &args.out3_grad,
                             &args.out4_grad, &args.out5_grad}) {
    ExpectDTypeOf(*grad, args.x);
    ExpectShape(*grad, {dims.batch_size, dims.seq_len, dims.channels});
  }
  ExpectDTypeOf(args.last_grad, args.x);
  ExpectShape(args.last_grad, {dims.sequences, dims.channels});
}

}  // namespace seqfuse
