// The forward pass of a short causal filter over a dense batch, which has nothing to set up. A
// thread takes 16 bytes of each token in a run. It loads them all, with the tokens before the run,
// and then slides the filter over them.
//
// A filter has the types `Element` and `Problem`, which is a conv::WindowProblem, the constants
// kHistory, kSteps and kSeveral, and:
//
//   Filter(p, channel, output)                     loads the parameters
//   Apply(p, window, y)                            on kHistory + 1 widened tokens, oldest first
//   Output(p, output)                              a dense view
//   LoadInitial(p, row, channel, history)          before a sequence; `history` starts as zeros
//   StoreFinal(p, batch, channel, history)         after it
//
// With kSeveral there are several outputs. Memory takes one stream of writes faster than several.
// So the outputs, `blockIdx.y`, take turns on each stretch of x, `blockIdx.z`, which stays in L2
// because their stores are marked to leave it first.
#pragma once

#include <algorithm>

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/fast_divisor.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/fusion/common/conv/window.h"

namespace seqfuse::gpu {

inline constexpr int kSlideThreads = 128;

template <typename T>
using WidestVector = AlignedVector<T, kVectorWidth<T>>;

// Whether states are absent, or of type T and made of aligned vectors. They may be dense, or have
// their channels last.
template <typename T>
bool HasStateVectors(const TokenView& states, int history) {
  const bool dense = states.step_stride == 1 && states.channel_stride == history &&
                     states.batch_stride % kVectorWidth<T> == 0 &&
                     WidestVector<T>::IsAligned(states.values.data);
  return !states ||
         (states.values.dtype == DTypeOf<T>() && (dense || states.HasVectors(kWidestAccess)));
}

template <typename Filter>
__global__ void __launch_bounds__(kSlideThreads)
    SlideWindow(const __grid_constant__ typename Filter::Problem p, FastDivisor columns,
                FastDivisor runs, uint32_t count) {
  using T = typename Filter::Element;
  using Vector = WidestVector<T>;
  constexpr int kWidth = kVectorWidth<T>, kHistory = Filter::kHistory, kSteps = Filter::kSteps;
  static_assert(kSteps >= kHistory, "only a sequence's first run reaches into the state");
  const int output = Filter::kSeveral ? blockIdx.y : 0;
  const uint32_t at = (blockIdx.z * gridDim.x + blockIdx.x) * kSlideThreads + threadIdx.x;
  if (!p.rows.sources) JoinDependentLaunches();
  if (at >= count) return;
  const auto [run, column] = columns.Divide(at);
  const auto [batch, index] = runs.Divide(run);
  const int step = index * kSteps, steps_left = int(p.seq_len) - step;
  const int64_t channel = int64_t{column} * kWidth;

  const auto load_initial = [&, batch = batch](Vector* history) {
    if (p.rows.sources) GridDependencySync();
    const int64_t source = p.SourceOf(batch);
    if (source >= 0) Filter::LoadInitial(p, source, channel, history);
  };

  const T* from = p.x.template At<T>({batch, step, 0}) + channel;
  Vector tokens[kHistory + kSteps] = {};
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    if (i == 0 || i < steps_left)
      tokens[kHistory + i] = Vector::LoadInput(from + i * p.x.step_stride);
  }
  if (step > 0) {
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
      tokens[i] = Vector::LoadInput(from - (kHistory - i) * p.x.step_stride);
  } else {
    load_initial(tokens);
  }
  const Filter filter(p, channel, output);

  T* to = Filter::Output(p, output).template At<T>({}) + channel +
          Filter::Output(p, 0).Offset({batch, step, 0});
#pragma unroll
  for (int i = 0; i < kSteps; ++i, to += p.channels) {
    float window[kHistory + 1][kWidth], y[kWidth];
#pragma unroll
    for (int tap = 0; tap <= kHistory; ++tap) tokens[i + tap].Widen(window[tap]);
    filter.Apply(p, window, y);
    const Vector rounded = Vector::Round(y);
    if constexpr (Filter::kSeveral) {
      __stcs(reinterpret_cast<uint4*>(to), BitCast<uint4>(rounded));
    } else {
      StoreGlobal(to, BitCast<uint4>(rounded));
    }
    if (i + 1 >= steps_left) break;
  }
  if (steps_left > kSteps || output > 0 || !p.final) return;

  // The last tokens are read again, since picking them out would move all to local memory.
  Vector history[kHistory] = {};
  if (p.seq_len < kHistory) load_initial(history);
#pragma unroll
  for (int back = kHistory; back > 0; --back) {
    if (back > p.seq_len) continue;
#pragma unroll
    for (int i = 1; i < kHistory; ++i) history[i - 1] = history[i];
    history[kHistory - 1] = Vector::LoadInput(from + (steps_left - back) * p.x.step_stride);
  }
  Filter::StoreFinal(p, batch, channel, history);
}

// It returns false unless the batch is dense and has tokens, the states have vectors, and x is made
// of aligned vectors that 32 bits can count. It overlaps the kernel that finds the states' rows.
template <typename Filter>
bool LaunchSlideWindow(const Context& context, const typename Filter::Problem& p, int outputs = 1) {
  using T = typename Filter::Element;
  constexpr int kWidth = kVectorWidth<T>;
  if (p.packed || p.mask.data || !HasStateVectors<T>(p.initial, p.history) ||
      !HasStateVectors<T>(p.final, p.history))
    return false;
  const int64_t columns = p.channels / kWidth, vectors = p.batch_size * p.seq_len * columns;
  if (p.channels % kWidth || !p.x.HasVectors(kWidestAccess) || vectors == 0 || vectors > (1 << 30))
    return false;
  const int64_t runs = CeilDiv(p.seq_len, Filter::kSteps), threads = p.batch_size * runs * columns;
  const int64_t blocks = CeilDiv(threads, kSlideThreads);
  int64_t stretches = 1;
  if constexpr (Filter::kSeveral) {
    // A stretch takes a twelfth of L2. The floor keeps their number within a grid's z axis.
    const int bytes = DeviceAttribute(cudaDevAttrL2CacheSize, context.device.index) / 12;
    const int block_bytes = kSlideThreads * Filter::kSteps * kWidestAccess;
    stretches = CeilDiv(blocks, std::max(bytes / block_bytes, 256));
  }
  const LaunchShape shape{dim3(CeilDiv(blocks, stretches), outputs, stretches),
                          dim3(kSlideThreads)};
  const FastDivisor across(columns), along(runs);
  LaunchDependent(context, SlideWindow<Filter>, shape, p, across, along, uint32_t(threads));
  return true;
}

}  // namespace seqfuse::gpu
