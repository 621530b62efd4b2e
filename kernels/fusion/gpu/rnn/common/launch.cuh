// What a persistent kernel's launch is given. Each precision's kernels are compiled apart.
#pragma once

#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/common/rnn/recurrence.h"
#include "kernels/fusion/gpu/rnn/common/pack.cuh"

namespace seqfuse::gpu::persistent {

template <typename T, typename O, Precision kPrecision>
struct Pass {
  Context& context;
  const rnn::Recurrence<T, O>& r;
  rnn::View weight;
  const uint32_t* largest;  // see scales.cuh
  bool backward;

  uint4* Zeros(int64_t count) const {
    uint4* zeros = context.Workspace<uint4>(count);
    context.Fill(zeros, 0, count * sizeof(uint4));
    return zeros;
  }

  // Runs `kernel(slice, packed, largest, arguments...)`, whose threads each write one value.
  template <typename Value, typename... Arguments>
  const Value* Pack(void (*kernel)(WeightSlice<T>, Value*, const uint32_t*, Arguments...),
                    dim3 grid, int threads, int units, Arguments... arguments) const {
    const WeightSlice<T> slice{weight, int(r.hidden), rnn::GatesOf(r.cell), units, backward};
    Value* packed = context.Workspace<Value>(grid.x * grid.y * grid.z * threads);
    Launch(context, kernel, {grid, dim3(threads)}, slice, packed, largest, arguments...);
    return packed;
  }
};

}  // namespace seqfuse::gpu::persistent

// Compiles a kernel's LaunchKernel.
#define SEQFUSE_INSTANTIATE_RNN(kernel, T, O, precision)                            \
  namespace seqfuse::gpu::persistent::kernel {                                      \
  template void LaunchKernel(const Pass<T, O, Precision::precision>&, const Plan&); \
  }

#define SEQFUSE_INSTANTIATE_RNN_BUT_FLOAT32(kernel)              \
  SEQFUSE_INSTANTIATE_RNN(kernel, BFloat16, BFloat16, kBFloat16) \
  SEQFUSE_INSTANTIATE_RNN(kernel, Float16, Float16, kFloat16)    \
  SEQFUSE_INSTANTIATE_RNN(kernel, float, BFloat16, kBFloat16)    \
  SEQFUSE_INSTANTIATE_RNN(kernel, float, float, kTf32)
