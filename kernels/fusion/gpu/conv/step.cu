// The causal convolution's step. A thread owns its channels of a state, so it may update them in
// place. The warps of a block take the same channels of several tokens, and share the weights in
// L1.
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/fusion/gpu/conv/launch.h"
#include "kernels/fusion/gpu/conv/vector_filter.cuh"

namespace seqfuse::gpu {
namespace {

using conv::Problem;

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

// Every warp reads all indices, so those of a larger batch are checked once, by another kernel.
constexpr int kMostCheckedByWarps = 256;

struct Place {
  int64_t batch, channel;

  __device__ Place(const FastDivisor& strips, int width) {
    const auto [band, strip] = strips.Divide(blockIdx.x);
    batch = int64_t{band} * kWarps + threadIdx.x / kWarpSize;
    channel = (int64_t{strip} * kWarpSize + threadIdx.x % kWarpSize) * width;
  }
};

// `row`, which is that of `batch`, or kBad if another token has it too. The whole warp calls this.
__device__ int64_t IfUnique(const Problem& p, int64_t row, int64_t batch) {
  if (!p.pool.indices || row < 0 || p.batch_size > kMostCheckedByWarps) return row;
  bool repeated = false;
#pragma unroll 4
  for (int64_t other = threadIdx.x % kWarpSize; other < p.batch_size; other += kWarpSize) {
    repeated |= (p.pool.indices[other * p.pool.stride] == row) & (other != batch);
  }
  return __any_sync(~0u, repeated) ? PoolIndices::kBad : row;
}

__device__ float OutputWithoutState(int64_t row) { return row == PoolIndices::kSkipped ? 0 : NAN; }

template <typename T, int kTaps>
__global__ void __launch_bounds__(kThreads)
    StepVectors(const __grid_constant__ Problem p, FastDivisor strips) {
  using Filter = VectorFilter<T, kTaps>;
  using Vector = typename Filter::Vector;
  const auto [batch, channel] = Place(strips, Filter::kWidth);
  if (batch >= p.batch_size) return;
  int64_t row = p.pool.At(batch);
  Vector tokens[kTaps] = {};
  if (channel < p.channels) {
    tokens[kTaps - 1] = Vector::LoadInput(p.x.At<T>({batch, 0, 0}) + channel);
    if (row >= 0) Filter::LoadInitial(p, row, channel, tokens);
  }
  row = IfUnique(p, row, batch);
  if (channel >= p.channels) return;

  float window[kTaps][Filter::kWidth], y[Filter::kWidth];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) tokens[tap].Widen(window[tap]);
  Filter(p, channel).Apply(p, window, y);
  if (row >= 0) {
    Filter::StoreFinal(p, row, channel, tokens + 1);
  } else {
    for (float& value : y) value = OutputWithoutState(row);
  }
  StoreGlobal(p.y.At<T>({batch, 0, 0}) + channel, BitCast<uint4>(Vector::Round(y)));
}

// For any width, dtype and layout.
__global__ void __launch_bounds__(kThreads)
    StepElements(const __grid_constant__ Problem p, FastDivisor strips) {
  const auto [batch, channel] = Place(strips, 1);
  if (batch >= p.batch_size) return;
  const int64_t row = IfUnique(p, p.pool.At(batch), batch);
  if (channel >= p.channels) return;
  if (row < 0) return p.y.Store({batch, 0, 0}, channel, OutputWithoutState(row));
  float z = p.bias.Load<float>({}, channel);
  for (int tap = 0; tap < p.width; ++tap) {
    const float x = tap + 1 < p.width ? p.initial.Load<float>({row, tap, 0}, channel)
                                      : p.x.Load<float>({batch, 0, 0}, channel);
    z += p.weight.Load<float>({0, tap, 0}, channel) * x;
    if (tap > 0) p.final.Store({row, tap - 1, 0}, channel, x);
  }
  p.y.Store({batch, 0, 0}, channel, p.silu ? conv::Silu(z) : z);
}

void LaunchStep(const Context& context, void (*kernel)(Problem, FastDivisor), const Problem& p,
                int width) {
  const int64_t strips = CeilDiv(p.channels, kWarpSize * width);
  const dim3 grid = GridOf(CeilDiv(p.batch_size, kWarps) * strips);
  Launch(context, kernel, {grid, dim3(kThreads)}, p, FastDivisor(strips));
}

template <typename T, int kTaps>
bool LaunchVectors(const Context& context, const Problem& p) {
  if (!VectorFilter<T, kTaps>::Fits(p)) return false;
  LaunchStep(context, StepVectors<T, kTaps>, p, kVectorWidth<T>);
  return true;
}

}  // namespace

void RunConvStep(Context& context, Problem p) {
  DispatchTokens(p, [&](auto type) {
    using T = decltype(type);
    if (p.batch_size == 0 || LaunchVectors<T, 4>(context, p) || LaunchVectors<T, 3>(context, p) ||
        LaunchVectors<T, 2>(context, p))
      return;
    LaunchStep(context, StepElements, p, 1);
  });
}

}  // namespace seqfuse::gpu
