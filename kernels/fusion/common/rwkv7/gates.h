// RWKV-7's low-rank branches for a few tokens. Each is
//
//   hidden = Inner(x down)        out = Outer(offset + hidden up)
#pragma once

#include "generated/ops.h"
#include "kernels/funcs/core/activations.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::rwkv7 {

enum Branch { kDecayBranch, kRateBranch, kGateBranch, kValueBranch, kBranches };

struct GatesProblem {
  // A matrix's rows are a view's heads.
  struct Weights {
    int64_t rank;
    TokenView x, offset, down, up;
    FloatPointer out;
  };

  DType dtype;
  int64_t tokens, seq_len, channels, largest_rank;
  int count;  // of branches
  Weights branches[kBranches];
  TokenView v, v_first;

  template <typename Index>
  SEQFUSE_HOST_DEVICE Coord CoordOf(Index token) const {
    const Index batch = seq_len == 1 ? token : token / Index(seq_len);
    return {batch, token - batch * seq_len, 0};
  }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE static Acc Inner(int branch, Acc sum) {
    return branch == kDecayBranch ? Tanh(sum) : branch == kGateBranch ? Sigmoid(sum) : sum;
  }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE static Acc Outer(int branch, Acc sum, Acc v, Acc v_first) {
    return branch == kValueBranch ? v + (v_first - v) * Sigmoid(sum) : sum;
  }
};

inline GatesProblem Describe(const Context&, const FusedRwkv7GatesArgs& args,
                             const FusedRwkv7GatesOuts& outs) {
  const auto tokens = [](const Tensor& x) {
    return TokenView{FloatPointer::To(x), x.stride(0), x.stride(1), 0, x.stride(-1)};
  };
  const auto branch = [&](const Tensor& x, const Tensor& offset, const Tensor& down,
                          const Tensor& up, const Tensor& out) {
    return GatesProblem::Weights{down.dim(1),
                                 tokens(x),
                                 tokens(offset),
                                 TokenView::OfParameters(down),
                                 TokenView::OfParameters(up),
                                 FloatPointer::To(out)};
  };
  return {args.x_w.dtype,
          args.x_w.dim(0) * args.x_w.dim(1),
          args.x_w.dim(1),
          args.x_w.dim(2),
          std::max({args.w1.dim(1), args.a1.dim(1), args.g1.dim(1), args.v1.dim(1)}),
          args.x_v ? kBranches : kValueBranch,
          {branch(args.x_w, args.w0, args.w1, args.w2, outs.w),
           branch(args.x_a, args.a0, args.a1, args.a2, outs.rate),
           branch(args.x_g, Tensor{}, args.g1, args.g2, outs.g),
           branch(args.x_v, args.v0, args.v1, args.v2, outs.out_v)},
          tokens(args.v),
          tokens(args.v_first)};
}

}  // namespace seqfuse::rwkv7
