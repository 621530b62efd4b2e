// Picks and launches the rotary kernel that suits a problem.
#include <algorithm>
#include <optional>

#include "kernels/fusion/common/rope/problem.h"
#include "kernels/fusion/gpu/rope/general.cuh"
#include "kernels/fusion/gpu/rope/tiled.cuh"

namespace seqfuse::gpu {
namespace {

using rope::kNormedParts;
using rope::Params;
using rope_tiled::Norm;
using rope_tiled::Tiling;

struct FrequencyChunk {
  double values[rope::kInlineFrequencies];
};

__global__ void StoreFrequencies(double* to, const __grid_constant__ FrequencyChunk chunk) {
  to[threadIdx.x] = chunk.values[threadIdx.x];
}

// They travel as kernel parameters, which a CUDA graph keeps; a copy's source would be gone.
FloatPointer Upload(Context& context, const std::vector<double>& frequencies) {
  double* uploaded = context.Workspace<double>(frequencies.size());
  for (size_t begin = 0; begin < frequencies.size(); begin += rope::kInlineFrequencies) {
    const int count = std::min<size_t>(rope::kInlineFrequencies, frequencies.size() - begin);
    FrequencyChunk chunk;
    std::copy_n(&frequencies[begin], count, chunk.values);
    Launch(context, StoreFrequencies, {dim3(1), dim3(count)}, uploaded + begin, chunk);
  }
  return {uploaded, DType::kFloat64};
}

template <typename Acc>
void SumWeightGrads(const Context& context, const Params& params, const Acc* partials,
                    int64_t rows) {
  const SumTargets<kNormedParts> targets{{params.weight_grads[0], params.weight_grads[1]}};
  SumPartials(context, partials, rows, params.head_dim, targets);
}

// Returns nothing if the heads do not split into aligned vectors for one warp.
template <typename T>
std::optional<Tiling> PlanTiles(const Params& params) {
  using Lane = rope_tiled::Lane<T, Norm::kNone>;
  constexpr int kWidth = Lane::kWidth;
  if (params.pairs % kWidth || params.head_dim % kWidth) return {};
  if (params.head_dim > kWarpSize * Lane::kValues) return {};
  for (const rope::Part& part : params.parts) {
    for (const rope::HeadsView& view : {part.source, part.destination, part.input}) {
      if (!view.data || part.heads == 0) continue;
      if (view.channel_stride != 1 || !Lane::Vector::IsAligned(view.data)) return {};
      if ((view.batch_stride | view.step_stride | view.head_stride) % kWidth) return {};
    }
  }
  Tiling tiling{FastDivisor(params.Heads()), FastDivisor(params.seq_len),
                FastDivisor(std::max<int64_t>(params.pairs, 1)), params.Tokens() * params.Heads()};
  tiling.lanes_log2 = __builtin_ctz(NextPowerOfTwo(CeilDiv(params.head_dim, Lane::kValues)));
  tiling.turned_lanes = params.pairs / kWidth;
  tiling.tile_tokens = CeilDiv(tiling.TileRows() - 1, params.Heads()) + 1;
  if (CeilDiv(tiling.rows, tiling.TileRows()) > kMaxGridX) return {};
  return tiling;
}

template <typename T, Norm kNorm>
void LaunchTiled(Context& context, const Params& params, const Tiling& tiling) {
  const auto kernel = rope_tiled::Kernel<T, kNorm>;
  LaunchShape shape{dim3(CeilDiv(tiling.rows, tiling.TileRows())), dim3(rope_tiled::kThreads),
                    rope_tiled::Lane<T, kNorm>::SharedBytes(tiling)};
  float* partials = nullptr;
  if (kNorm == Norm::kBackward) {
    shape.grid.x = std::min<int64_t>(shape.grid.x, ResidentBlocks(context, kernel, shape));
    partials = context.Workspace<float>(shape.grid.x * kNormedParts * params.head_dim);
  }
  Launch(context, kernel, shape, tiling, partials, params);
  if (partials) SumWeightGrads(context, params, partials, shape.grid.x);
}

template <typename T>
void LaunchGeneral(Context& context, const Params& params) {
  using Acc = AccumulatorOf<T>;
  using rope_general::kWarps;
  const auto kernel = rope_general::Kernel<T>;
  LaunchShape shape{dim3(1), dim3(kWarpSize, kWarps)};
  shape.grid.x = std::clamp<int64_t>(CeilDiv(params.Tokens() * params.Heads(), kWarps), 1,
                                     ResidentBlocks(context, kernel, shape));
  Acc* partials = nullptr;
  if (params.HasWeightGrads()) {
    const int64_t count = shape.grid.x * kWarps * kNormedParts * params.head_dim;
    partials = context.Workspace<Acc>(count);
    context.Fill(partials, 0, count * sizeof(Acc));
  }
  Launch(context, kernel, shape, partials, params);
  if (partials) SumWeightGrads(context, params, partials, shape.grid.x * kWarps);
}

template <typename T>
void Rotate(Context& context, const Params& params) {
  if constexpr (!std::is_same_v<T, double>) {
    if (const std::optional<Tiling> tiling = PlanTiles<T>(params)) {
      if (params.HasWeightGrads()) return LaunchTiled<T, Norm::kBackward>(context, params, *tiling);
      if (params.HasNorm()) return LaunchTiled<T, Norm::kForward>(context, params, *tiling);
      return LaunchTiled<T, Norm::kNone>(context, params, *tiling);
    }
  }
  LaunchGeneral<T>(context, params);
}

void RunRope(Context& context, rope::Problem problem) {
  Params& params = problem.params;
  if (params.Tokens() * params.Heads() * params.head_dim == 0) {
    for (const FloatPointer& grad : params.weight_grads) {
      if (grad) context.Fill(grad.data, 0, params.head_dim * SizeOf(grad.dtype));
    }
    return;
  }
  if (!problem.many_frequencies.empty()) {
    params.inv_freq = Upload(context, problem.many_frequencies);
    params.inv_freq_stride = 1;
  }
  DispatchFloating(params.dtype, [&](auto type) { Rotate<decltype(type)>(context, params); });
}

}  // namespace

SEQFUSE_DEFINE_ROPE_KERNELS(RunRope)

}  // namespace seqfuse::gpu
