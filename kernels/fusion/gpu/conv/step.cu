// The causal convolution's step, in the grid of pool_step.cuh. The kernels here take one token, and
// can check a pool's indices by themselves.
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/fusion/gpu/conv/launch.h"
#include "kernels/fusion/gpu/conv/pool_step.cuh"
#include "kernels/fusion/gpu/conv/vector_filter.cuh"

namespace seqfuse::gpu {
namespace {

using conv::Problem;

// Every warp reads all indices, so those of a larger batch are checked once, by another kernel.
constexpr int kMostCheckedByWarps = 256;

// `row`, which is that of `batch`, or kBad if another token has it too. The whole warp calls this.
__device__ int64_t IfUnique(const Problem& p, int64_t row, int64_t batch) {
  const PoolIndices& pool = p.serving.pool;
  if (p.rows.targets) {
    GridDependencySync();
    return p.rows.targets[batch];
  }
  if (!pool || row < 0) return row;
  bool repeated = false;
#pragma unroll 4
  for (int64_t other = threadIdx.x % kWarpSize; other < p.batch_size; other += kWarpSize) {
    repeated |= (pool.indices[other * pool.stride] == row) & (other != batch);
  }
  return __any_sync(~0u, repeated) ? PoolIndices::kBad : row;
}

template <typename T, int kTaps>
__global__ void __launch_bounds__(kStepThreads)
    StepVectors(const __grid_constant__ Problem p, FastDivisor strips) {
  using Filter = VectorFilter<T, kTaps>;
  using Vector = typename Filter::Vector;
  const auto [batch, channel] = StepPlace(strips, Filter::kWidth);
  if (!p.rows.targets) JoinDependentLaunches();
  if (batch >= p.batch_size) return;
  int64_t row = p.serving.pool.At(batch);  // a state from a bad row goes unused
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
__global__ void __launch_bounds__(kStepThreads)
    StepElements(const __grid_constant__ Problem p, FastDivisor strips) {
  const auto [batch, channel] = StepPlace(strips, 1);
  GridDependencySync();
  if (batch >= p.batch_size) return;
  const int64_t row = IfUnique(p, p.serving.pool.At(batch), batch);
  if (channel >= p.channels) return;
  if (row < 0) return p.y.Store({batch, 0, 0}, channel, OutputWithoutState(row));
  float z = p.bias.Load<float>({}, channel);
  for (int tap = 0; tap < p.width; ++tap) {
    const float x = tap + 1 < p.width ? p.initial.Load<float>({row, tap, 0}, channel)
                                      : p.x.Load<float>({batch, 0, 0}, channel);
    z = fmaf(p.weight.Load<float>({0, tap, 0}, channel), x, z);
    if (tap > 0) p.final.Store({row, tap - 1, 0}, channel, x);
  }
  p.y.Store({batch, 0, 0}, channel, p.silu ? conv::Silu(z) : z);
}

void LaunchStep(const Context& context, void (*kernel)(Problem, FastDivisor), const Problem& p,
                int width) {
  const StepGrid grid(p, width);
  LaunchDependent(context, kernel, grid.shape, p, grid.strips);
}

template <typename T, int kTaps>
bool LaunchVectors(Context& context, const Problem& p) {
  using Filter = VectorFilter<T, kTaps>;
  if (!Filter::Fits(p)) return false;
  if (p.serving.saves || p.initial.values.dtype != p.dtype)
    return LaunchStepPool<Filter>(context, p);
  if (!HasStateVectors<T>(p.initial, p.history) || !HasStateVectors<T>(p.final, p.history))
    return false;
  LaunchStep(context, StepVectors<T, kTaps>, p, kVectorWidth<T>);
  return true;
}

}  // namespace

void RunConvStep(Context& context, Problem p) {
  if (p.batch_size == 0 || p.seq_len == 0) return RejectFloat64(p.dtype, "x");
  DispatchTokens(p, [&](auto type) {
    using T = decltype(type);
    if (p.serving.saves || p.initial.values.dtype != p.dtype || p.batch_size > kMostCheckedByWarps)
      OpenWindows(context, p);
    if (p.serving.pool && !p.serving.saves) p.final = p.initial;
    if (LaunchVectors<T, 4>(context, p) || LaunchVectors<T, 3>(context, p) ||
        LaunchVectors<T, 2>(context, p))
      return;
    if (!p.serving.saves) return LaunchStep(context, StepElements, p, 1);
    LaunchTiledConv(context, p);
    CloseWindows(context, p, p.Outputs());
  });
}

}  // namespace seqfuse::gpu
