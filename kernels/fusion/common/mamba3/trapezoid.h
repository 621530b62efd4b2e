// Mamba-3's trapezoid weights, with lam = sigmoid(trap):
//
//   gamma = lam dt,  factor = gamma + (1 - lam) dt of the next token
//   g = dfactor + dgamma,  p = dfactor of the token before
//   ddt = lam g + (1 - lam) p,  dtrap = dt lam (1 - lam) (g - p)
//
// A neighbour in another sequence counts as 0. Every element of every output is overwritten, in
// the padding with 0.
#pragma once

#include "generated/ops.h"
#include "kernels/funcs/core/activations.h"
#include "kernels/funcs/sequence/packed_sequences.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::mamba3 {

// How a token's dt is shared between itself and the token before.
template <typename Acc>
struct Trapezoid {
  Acc dt, lam, rest;  // 1 - lam would lose a small rest

  SEQFUSE_HOST_DEVICE Trapezoid(Acc trap, Acc dt)
      : dt(dt), lam(Sigmoid(trap)), rest(Sigmoid(-trap)) {}

  // Mamba-2's rule, in which the token keeps all.
  SEQFUSE_HOST_DEVICE explicit Trapezoid(Acc dt) : dt(dt), lam(1), rest(0) {}

  SEQFUSE_HOST_DEVICE Acc Gamma() const { return lam * dt; }
  SEQFUSE_HOST_DEVICE Acc ForEarlier() const { return rest * dt; }
  SEQFUSE_HOST_DEVICE Acc DtGrad(Acc g, Acc p) const { return lam * g + rest * p; }
  SEQFUSE_HOST_DEVICE Acc TrapGrad(Acc g, Acc p) const { return dt * lam * rest * (g - p); }
};

struct TrapezoidProblem {
  bool backward;
  int64_t batch_size, heads, seq_len;
  TokenView trap, dt, dfactor, dgamma;
  TokenView outputs[2];  // factor and gamma, or ddt and dtrap
  PackedSequences packed;
};

template <typename Args>
TrapezoidProblem DescribeTrapezoid(const Context& context, const Args& args, bool backward,
                                   const Tensor& dfactor, const Tensor& dgamma, const Tensor& first,
                                   const Tensor& second) {
  const auto view = TokenView::OfScalars;
  return {backward,
          args.dt.dim(0),
          args.dt.dim(1),
          args.dt.dim(2),
          view(args.trap),
          view(args.dt),
          view(dfactor),
          view(dgamma),
          {view(first), view(second)},
          PackedSequences::From(context, args.cu_seqlens, args.dt.dim(2))};
}

inline TrapezoidProblem Describe(const Context& context, const FusedTrapezoidWeightsArgs& args,
                                 const FusedTrapezoidWeightsOuts& outs) {
  return DescribeTrapezoid(context, args, false, {}, {}, outs.factor, outs.gamma);
}

inline TrapezoidProblem Describe(const Context& context, const FusedTrapezoidWeightsGradArgs& args,
                                 const FusedTrapezoidWeightsGradOuts& outs) {
  return DescribeTrapezoid(context, args, true, args.factor_grad, args.gamma_grad, outs.dt_grad,
                           outs.trap_grad);
}

inline TrapezoidProblem Describe(const Context& context, const BwdDtrapDdtArgs& args,
                                 const BwdDtrapDdtOuts& outs) {
  return DescribeTrapezoid(context, args, true, args.dfactor, args.dgamma_diag, outs.ddt,
                           outs.dtrap);
}

}  // namespace seqfuse::mamba3
