// TF32 has float16's mantissa. So TF32 mode keeps operands as float16 where it can, each scaled by
// a power of two that puts the largest value near the top of the range:
//
//   the weights     one scale for all
//   h               one for each row of the batch: no h exceeds both 1 and the row's initial ones
//   the gradients   have no such bound. A kernel scales small pieces of them, or keeps TF32
//
// `largest` holds the bits of the largest finite weight, and then of each row's bound.
#pragma once

#include "kernels/funcs/core/half.h"
#include "kernels/fusion/gpu/rnn/common/plan.h"

namespace seqfuse::gpu::persistent {

template <Precision kPrecision>
using OperandOf = std::conditional_t<kPrecision == Precision::kBFloat16, BFloat16, Float16>;

// The power of two that brings a value with these bits just below 2^15.
__device__ __forceinline__ float ScaleFor(uint32_t bits) {
  return __uint_as_float((2 * 127 + 14 - max(bits >> 23, 30u)) << 23);  // 127 is the bias
}

__device__ __forceinline__ float Inverse(float power_of_two) {
  return __uint_as_float((2 * 127 << 23) - __float_as_uint(power_of_two));
}

__device__ __forceinline__ float WeightScale(const uint32_t* largest) {
  return largest ? ScaleFor(largest[0]) : 1;
}

__device__ __forceinline__ float RowScale(const uint32_t* largest, int batch) {
  return ScaleFor(largest[1 + batch]);
}

}  // namespace seqfuse::gpu::persistent
