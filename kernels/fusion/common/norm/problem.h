// The gated RMS norm as the kernels see it: rows of channels, which split into groups.
#pragma once

#include "generated/ops.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::norm {

enum Input { kX, kGate, kOutGrad, kInputs };

// An axis before the channels. Neighbours that every input steps through evenly are merged.
struct RowAxis {
  int64_t size, strides[kInputs];
};

struct Problem {
  DType dtype;
  bool backward, silu, norm_before_gate;
  double eps;
  int64_t rows, channels, group_size;
  int rank;
  RowAxis axes[Tensor::kMaxRank];     // the innermost first
  TokenView inputs[kInputs], weight;  // of row 0
  FloatPointer out, gate_grad;        // dense; in the backward pass `out` is x's gradient
  FloatPointer weight_grad;

  // The view of an input's row, at the coord {}.
  SEQFUSE_HOST_DEVICE TokenView Row(Input input, int64_t row) const {
    TokenView view = inputs[input];
    int64_t offset = 0;
    for (int axis = 0; axis < rank; row /= axes[axis++].size) {
      offset += row % axes[axis].size * axes[axis].strides[input];
    }
    const int bytes = dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
    if (view) view.values.data = static_cast<char*>(view.values.data) + offset * bytes;
    return view;
  }
};

Problem Describe(const Context&, const FusedGatedRmsNormArgs&, const FusedGatedRmsNormOuts&);
Problem Describe(const Context&, const FusedGatedRmsNormGradArgs&,
                 const FusedGatedRmsNormGradOuts&);

}  // namespace seqfuse::norm
