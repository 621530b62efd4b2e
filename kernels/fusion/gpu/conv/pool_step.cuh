// A few tokens of each sequence through a filter of sliding_window.cuh, on a pool of type S. A warp
// owns a strip of channels in its sequence's rows, so it may update them in place. The warps of a
// block take the same strip of several sequences, and share the parameters in L1.
#pragma once

#include "kernels/funcs/core/reduce.cuh"
#include "kernels/fusion/gpu/conv/sliding_window.cuh"

namespace seqfuse::gpu {

inline constexpr int kStepWarps = 4, kStepThreads = kStepWarps * kWarpSize;

// A thread's sequence, and the first of its `width` channels.
struct StepPlace {
  int64_t batch, channel;

  __device__ StepPlace(const FastDivisor& strips, int width) {
    const auto [band, strip] = strips.Divide(blockIdx.x);
    batch = int64_t{band} * kStepWarps + threadIdx.x / kWarpSize;
    channel = (int64_t{strip} * kWarpSize + threadIdx.x % kWarpSize) * width;
  }
};

struct StepGrid {
  FastDivisor strips;
  LaunchShape shape;

  StepGrid(const conv::WindowProblem& p, int width) {
    const int64_t across = CeilDiv(p.channels, kWarpSize * width);
    shape = {GridOf(CeilDiv(p.batch_size, kStepWarps) * across), dim3(kStepThreads)};
    strips = FastDivisor(across);
  }
};

__device__ inline float OutputWithoutState(int64_t row) {
  return row == PoolIndices::kSkipped ? 0 : NAN;
}

// Moves a thread's kWidth channels of a state between the pool and kHistory widened tokens.
template <typename S, int kHistory, int kWidth>
class PoolPart {
 public:
  __device__ PoolPart(const conv::WindowProblem& p, int64_t channel) : p_(p), channel_(channel) {}

  __device__ void Load(int64_t row, float (*history)[kWidth]) const {
    const S* from = Start(row);
    if (HasChannelsLast()) {
#pragma unroll
      for (int i = 0; i < kValues; i += kPart)
        Vector::Load(from + i / kWidth * p_.initial.step_stride + i % kWidth)
            .Widen(&history[i / kWidth][i % kWidth]);
      return;
    }
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; i += kPart) Vector::Load(from + i).Widen(values + i);
#pragma unroll
    for (int i = 0; i < kValues; ++i) history[i % kHistory][i / kHistory] = values[i];
  }

  // The whole warp calls this, with the same row.
  __device__ void Store(int64_t row, const float (*history)[kWidth]) const {
    S* to = Start(row);
    if (HasChannelsLast()) {
      if (channel_ >= p_.channels) return;
#pragma unroll
      for (int i = 0; i < kValues; i += kPart) {
        StoreGlobal(to + i / kWidth * p_.initial.step_stride + i % kWidth,
                    BitCast<uint4>(Vector::Round(&history[i / kWidth][i % kWidth])));
      }
      return;
    }
    // A thread's vectors are neighbours. Shared memory regroups them, so that stores fill sectors.
    __shared__ uint4 staged[kStepWarps][kWarpSize * kParts];
    uint4* strip = staged[threadIdx.x / kWarpSize];
    const int lane = threadIdx.x % kWarpSize;
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = history[i % kHistory][i / kHistory];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kParts; ++i)
      strip[lane * kParts + i] = BitCast<uint4>(Vector::Round(values + i * kPart));
    __syncwarp();
    const int64_t vectors_left = ((p_.channels - channel_) / kWidth + lane) * kParts;
    to -= lane * kValues;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const int at = i * kWarpSize + lane;
      if (at < vectors_left) StoreGlobal(to + at * kPart, strip[at]);
    }
  }

 private:
  using Vector = WidestVector<S>;
  static constexpr int kPart = kVectorWidth<S>, kValues = kHistory * kWidth,
                       kParts = kValues / kPart;
  static_assert(kWidth % kPart == 0, "the pool's type is at least as wide as the tokens'");

  __device__ bool HasChannelsLast() const {
    return kHistory == 1 || p_.initial.channel_stride == 1;
  }

  __device__ S* Start(int64_t row) const {
    return p_.initial.At<S>({row, 0, 0}) + channel_ * p_.initial.channel_stride;
  }

  const conv::WindowProblem& p_;
  const int64_t channel_;
};

template <typename Filter, typename S>
__global__ void __launch_bounds__(kStepThreads, 4)
    StepPool(const __grid_constant__ typename Filter::Problem p, FastDivisor strips, int outputs) {
  using T = typename Filter::Element;
  using Vector = WidestVector<T>;
  constexpr int kWidth = kVectorWidth<T>, kHistory = Filter::kHistory;
  const StepPlace place(strips, kWidth);
  if (place.batch >= p.batch_size) return;
  const bool has_channels = place.channel < p.channels;
  const int steps = p.seq_len, lane = threadIdx.x % kWarpSize;
  const PoolPart<S, kHistory, kWidth> pool(p, place.channel);

  // Load everything while the indices are being checked. A state from a bad row goes unused.
  Vector tokens[kMostStepTokens] = {};
  float window[kHistory + 1][kWidth] = {};
  if (has_channels) {
    const int64_t unchecked = p.serving.pool.At(place.batch);
    const T* from = p.x.template At<T>({place.batch, 0, 0}) + place.channel;
#pragma unroll
    for (int i = 0; i < kMostStepTokens; ++i) {
      if (i < steps) tokens[i] = Vector::LoadInput(from + i * p.x.step_stride);
    }
    if (unchecked >= 0) pool.Load(unchecked, window);
  }
  const Filter first(p, has_channels ? place.channel : 0, 0);

  // Lane t finds the row for the state after token t.
  GridDependencySync();
  const int64_t source = p.rows.sources[place.batch];
  int64_t target = PoolIndices::kSkipped;
  if (p.rows.saves && lane < steps) target = p.rows.saves[place.batch * steps + lane];
  if (!p.rows.saves && lane == steps - 1) target = p.rows.targets[place.batch];
  const bool has_state = source >= 0 || source == StateRows::kFresh;
  if (source < 0) {
#pragma unroll
    for (int i = 0; i < kHistory * kWidth; ++i) window[i / kWidth][i % kWidth] = 0;
  }

  // Mainloop: a token's outputs, and then the state after it.
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    tokens[0].Widen(window[kHistory]);
    const int64_t offset = Filter::Output(p, 0).Offset({place.batch, step, 0}) + place.channel;
    const auto emit = [&](const Filter& filter, int output) {
      float y[kWidth];
      filter.Apply(p, window, y);
      for (float& value : y) value = has_state ? value : OutputWithoutState(source);
      StoreGlobal(Filter::Output(p, output).template At<T>({}) + offset,
                  BitCast<uint4>(Vector::Round(y)));
    };
    if (has_channels) emit(first, 0);
    for (int output = 1; Filter::kSeveral && has_channels && output < outputs; ++output)
      emit(Filter(p, place.channel, output), output);
#pragma unroll
    for (int i = 0; i < kHistory * kWidth; ++i)
      window[i / kWidth][i % kWidth] = window[i / kWidth + 1][i % kWidth];
#pragma unroll
    for (int i = 1; i < kMostStepTokens; ++i) tokens[i - 1] = tokens[i];
    const int64_t row = __shfl_sync(~0u, target, step);
    if (row >= 0) pool.Store(row, window);
  }
}

// It follows OpenWindows at once, and leaves nothing for CloseWindows. It returns false unless a
// dense batch of a few tokens in aligned vectors runs on a pool of their type or of float32.
template <typename Filter>
bool LaunchStepPool(const Context& context, const typename Filter::Problem& p, int outputs = 1) {
  using T = typename Filter::Element;
  if (!p.rows.targets || p.packed || p.mask.data || p.seq_len == 0 || p.seq_len > kMostStepTokens ||
      p.channels % kVectorWidth<T> || !p.x.HasVectors(kWidestAccess))
    return false;
  const bool is_alike = HasStateVectors<T>(p.initial, p.history);
  if (!is_alike && !HasStateVectors<float>(p.initial, p.history)) return false;
  const StepGrid grid(p, kVectorWidth<T>);
  LaunchDependent(context, is_alike ? StepPool<Filter, T> : StepPool<Filter, float>, grid.shape, p,
                  grid.strips, outputs);
  return true;
}

}  // namespace seqfuse::gpu
