// Shape and dtype rules of the ops on rows with any axes: the norms, and the squared ReLU.
#include "generated/ops.h"
#include "infermeta/check.h"

namespace seqfuse {
namespace {

void ExpectShapeOf(const Tensor& tensor, const Tensor& x) {
  if (!tensor || tensor.rank == kUnknown || x.rank == kUnknown) return;
  bool alike = tensor.rank == x.rank;
  for (int axis = 0; alike && axis < x.rank; ++axis) {
    const int64_t size = tensor.dims[axis], wanted = x.dims[axis];
    alike = size == wanted || !IsKnown(size) || !IsKnown(wanted);
  }
  if (alike) return;
  throw ValueError(tensor.name, " must be ", x.ShapeString(), " like ", x.name,
                   ", but its shape is ", tensor.ShapeString());
}

void ExpectLike(const Tensor& tensor, const Tensor& x) {
  ExpectDTypeOf(tensor, x);
  ExpectShapeOf(tensor, x);
}

Dim ExpectRows(const Tensor& x) {
  ExpectFloating(x);
  if (x.rank == 0) throw ValueError(x.name, " must be [..., channels], but its shape is []");
  return {"channels", x.dim(-1), x.name};
}

template <typename Args>
void CheckAddNorm(const Args& args, const Tensor& x, const Tensor& residual) {
  ExpectEpsilon("eps", args.eps);
  Dim channels = ExpectRows(x);
  ExpectDTypeOrFloat32(residual, x);
  ExpectShapeOf(residual, x);
  for (const Tensor* parameter : {&args.weight, &args.bias}) {
    ExpectFloating(*parameter);
    ExpectShape(*parameter, {channels});
  }
}

template <typename Args>
void CheckNorm(const Args& args) {
  ExpectEpsilon("eps", args.eps);
  if (args.activation != "silu" && args.activation != "sigmoid") {
    throw ValueError("activation must be 'silu' or 'sigmoid', but is '", args.activation, "'");
  }
  Dim channels = ExpectRows(args.x);
  ExpectFloating(args.weight);
  ExpectLike(args.gate, args.x);
  ExpectShape(args.weight, {channels});
  if (args.group_size < 0) {
    throw ValueError("group_size must not be negative, but is ", args.group_size);
  }
  if (args.group_size > 0 && channels.known() && channels.size % args.group_size) {
    throw ValueError("group_size must divide channels = ", channels.size, ", but is ",
                     args.group_size);
  }
}

}  // namespace

void FusedGatedRmsNormInferMeta(const FusedGatedRmsNormArgs& args, FusedGatedRmsNormOuts& outs) {
  CheckNorm(args);
  SetLike(outs.out, args.x);
}

void FusedGatedRmsNormGradInferMeta(const FusedGatedRmsNormGradArgs& args,
                                    FusedGatedRmsNormGradOuts&) {
  CheckNorm(args);
  ExpectLike(args.out_grad, args.x);
}

void FusedAddNormInferMeta(const FusedAddNormArgs& args, FusedAddNormOuts& outs) {
  CheckAddNorm(args, args.x, args.residual);
  SetLike(outs.out, args.x);
  SetLike(outs.total, args.residual);
}

void FusedAddNormGradInferMeta(const FusedAddNormGradArgs& args, FusedAddNormGradOuts& outs) {
  CheckAddNorm(args, args.out, args.total);
  ExpectLike(args.out_grad, args.out);
  ExpectLike(args.total_grad, args.total);
  SetLike(outs.x_grad, args.out);
  SetLike(outs.residual_grad, args.total);
}

void FusedSquaredReluInferMeta(const FusedSquaredReluArgs& args, FusedSquaredReluOuts& outs) {
  ExpectRows(args.x);
  SetLike(outs.out, args.x);
}

void FusedSquaredReluGradInferMeta(const FusedSquaredReluGradArgs& args,
                                   FusedSquaredReluGradOuts&) {
  ExpectRows(args.x);
  ExpectLike(args.out_grad, args.x);
}

}  // namespace seqfuse
