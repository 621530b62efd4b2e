// The gated RMS norm as the kernels see it: rows of channels, which split into groups.
#pragma once

#include "generated/ops.h"
#include "kernels/funcs/sequence/strided_rows.h"

namespace seqfuse::norm {

enum Input { kX, kGate, kOutGrad, kInputs };

struct Problem : StridedRows {
  DType dtype = DType::kUnknown;
  bool backward = false, silu = false, norm_before_gate = false;
  double eps = 0;
  int64_t group_size = 0;
  TokenView weight{};
  FloatPointer out{}, gate_grad{};  // dense; in the backward pass `out` is x's gradient
  FloatPointer weight_grad{};
};

Problem Describe(const Context&, const FusedGatedRmsNormArgs&, const FusedGatedRmsNormOuts&);
Problem Describe(const Context&, const FusedGatedRmsNormGradArgs&,
                 const FusedGatedRmsNormGradOuts&);

}  // namespace seqfuse::norm
