// Shape and dtype rules of Mamba-3's trapezoid weights.
#include "generated/ops.h"
#include "infermeta/check.h"

namespace seqfuse {
namespace {

void CheckTrapezoid(std::initializer_list<const Tensor*> tensors, const Tensor& cu_seqlens) {
  Dim batch_size{"batch_size"}, heads{"num_heads"}, seq_len{"seq_len"};
  for (const Tensor* tensor : tensors) {
    ExpectFloating(*tensor);
    ExpectShape(*tensor, {batch_size, heads, seq_len});
  }
  ExpectSequences(cu_seqlens, batch_size);
}

}  // namespace

void FusedTrapezoidWeightsInferMeta(const FusedTrapezoidWeightsArgs& args,
                                    FusedTrapezoidWeightsOuts& outs) {
  CheckTrapezoid({&args.trap, &args.dt}, args.cu_seqlens);
  SetLike(outs.factor, args.dt);
  SetLike(outs.gamma, args.dt);
}

void FusedTrapezoidWeightsGradInferMeta(const FusedTrapezoidWeightsGradArgs& args,
                                        FusedTrapezoidWeightsGradOuts&) {
  CheckTrapezoid({&args.trap, &args.dt, &args.factor_grad, &args.gamma_grad}, args.cu_seqlens);
}

void BwdDtrapDdtInferMeta(const BwdDtrapDdtArgs& args, BwdDtrapDdtOuts& outs) {
  CheckTrapezoid({&args.trap, &args.dt, &args.dfactor, &args.dgamma_diag}, args.cu_seqlens);
  SetLike(outs.ddt, args.dt);
  SetLike(outs.dtrap, args.trap);
}

}  // namespace seqfuse
