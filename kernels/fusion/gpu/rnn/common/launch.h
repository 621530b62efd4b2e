// What the launcher hands to the persistent kernels, which are compiled apart for each precision.
#pragma once

#include <vector_types.h>

#include "kernels/fusion/common/rnn/recurrence.h"
#include "kernels/fusion/gpu/rnn/bulk/plan.h"
#include "kernels/fusion/gpu/rnn/cluster/plan.h"
#include "kernels/fusion/gpu/rnn/grid/plan.h"
#include "kernels/fusion/gpu/rnn/slim/plan.h"
#include "kernels/fusion/gpu/rnn/wide/plan.h"

namespace seqfuse::gpu::persistent::grid {

struct Buffers {
  const uint2* weights;
  const uint32_t* largest;  // see scales.cuh
  uint4* vectors;
  int parts;            // of each vector
  uint32_t* mailboxes;  // for the backward pass
};

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Context& context, const rnn::Recurrence<T, O>& r, const Plan& plan,
                  const Buffers& buffers, bool backward);

}  // namespace seqfuse::gpu::persistent::grid

namespace seqfuse::gpu::persistent::cluster {

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Context& context, const rnn::Recurrence<T, O>& r, const Plan& plan,
                  const uint4* weights, const uint32_t* largest, bool backward);

}  // namespace seqfuse::gpu::persistent::cluster

namespace seqfuse::gpu::persistent::slim {

// slim/memory.cuh has the layouts. The vectors and the mailboxes start as zeros.
struct Buffers {
  const uint4* weights;
  const uint32_t* largest;
  char* vectors;
  uint32_t* mailboxes;
  unsigned strip_bytes, group_bytes, slot_bytes;  // of the vectors
};

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Context& context, const rnn::Recurrence<T, O>& r, const Plan& plan,
                  const Buffers& buffers);

}  // namespace seqfuse::gpu::persistent::slim

namespace seqfuse::gpu::persistent::bulk {

// bulk/memory.cuh has the layouts. All but the first two start as zeros.
struct Buffers {
  const uint4* weights;
  const uint32_t* largest;
  char* vectors;
  uint32_t* mailboxes;
  uint32_t* counters;
};

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Context& context, const rnn::Recurrence<T, O>& r, const Plan& plan,
                  const Buffers& buffers);

}  // namespace seqfuse::gpu::persistent::bulk

namespace seqfuse::gpu::persistent::wide {

void LaunchKernel(Context& context, const rnn::Recurrence<float, float>& r, const rnn::View& weight,
                  Plan plan, bool backward);

}  // namespace seqfuse::gpu::persistent::wide

// Compiles a namespace's LaunchKernel. The last arguments are its parameters after the plan.
#define SEQFUSE_INSTANTIATE_RNN(space, T, O, precision, ...)                           \
  namespace seqfuse::gpu::persistent::space {                                          \
  template void LaunchKernel<T, O, Precision::precision>(const Context&,               \
                                                         const rnn::Recurrence<T, O>&, \
                                                         const Plan&, __VA_ARGS__);    \
  }

#define SEQFUSE_INSTANTIATE_RNN_BUT_FLOAT32(space, ...)                      \
  SEQFUSE_INSTANTIATE_RNN(space, BFloat16, BFloat16, kBFloat16, __VA_ARGS__) \
  SEQFUSE_INSTANTIATE_RNN(space, Float16, Float16, kFloat16, __VA_ARGS__)    \
  SEQFUSE_INSTANTIATE_RNN(space, float, BFloat16, kBFloat16, __VA_ARGS__)    \
  SEQFUSE_INSTANTIATE_RNN(space, float, float, kTf32, __VA_ARGS__)
