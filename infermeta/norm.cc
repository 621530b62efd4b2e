// Shape and dtype rules of the gated RMS norm.
#include "generated/ops.h"
#include "infermeta/check.h"

namespace seqfuse {
namespace {

void ExpectLike(const Tensor& tensor, const Tensor& x) {
  ExpectDTypeOf(tensor, x);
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

template <typename Args>
void CheckNorm(const Args& args) {
  ExpectEpsilon("eps", args.eps);
  if (args.activation != "silu" && args.activation != "sigmoid") {
    throw ValueError("activation must be 'silu' or 'sigmoid', but is '", args.activation, "'");
  }
  ExpectFloating(args.x);
  ExpectFloating(args.weight);
  if (args.x.rank == 0) throw ValueError("x must be [..., channels], but its shape is []");
  ExpectLike(args.gate, args.x);
  Dim channels{"channels", args.x.dim(-1), args.x.name};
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

}  // namespace seqfuse
