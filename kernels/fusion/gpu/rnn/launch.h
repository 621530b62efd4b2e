// What the launcher hands to the persistent kernels, which are compiled apart for each precision.
#pragma once

#include <vector_types.h>

#include "kernels/fusion/common/rnn/recurrence.h"
#include "kernels/fusion/gpu/rnn/cluster_plan.h"

namespace seqfuse::gpu::persistent {

// The power of two that brings the largest weight just below 2^15.
SEQFUSE_HOST_DEVICE float WeightScale(uint32_t largest) {
  const uint32_t exponent = largest >> 23 < 30 ? 30 : largest >> 23;  // both with the bias, 127
  return BitCast<float>((2 * 127 + 14 - exponent) << 23);
}

struct Buffers {
  const uint2* weights;
  const uint32_t* largest;  // the bits of the largest weight, for TF32
  uint4* vectors;
  int parts;            // of each vector
  uint32_t* mailboxes;  // for the backward pass
};

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Context& context, const rnn::Recurrence<T, O>& r, const Plan& plan,
                  const Buffers& buffers, bool backward);

}  // namespace seqfuse::gpu::persistent

namespace seqfuse::gpu::cluster {

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Context& context, const rnn::Recurrence<T, O>& r, const Plan& plan,
                  const uint4* weights, const uint32_t* largest, bool backward);

}  // namespace seqfuse::gpu::cluster

namespace seqfuse::gpu::wide {

void LaunchKernel(Context& context, const rnn::Recurrence<float, float>& r, const rnn::View& weight,
                  Plan plan, bool backward);

}  // namespace seqfuse::gpu::wide
