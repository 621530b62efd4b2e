// Runs the maps of common/rwkv7/head_maps.h on the GPU.
//
// A group of lanes stays with one head, so that it keeps its parameters and the sums of their
// gradients, and takes every `rows`-th token.
#include "kernels/funcs/aligned_vector.h"
#include "kernels/funcs/reduce.cuh"
#include "kernels/fusion/common/rwkv7/head_maps.h"

namespace seqfuse::gpu {
namespace {

using rwkv7::HeadProblem;

constexpr int kThreads = 128;

struct Layout {
  int lanes;  // of a group
  int64_t rows;
  float* partials;  // [rows, kGrads, heads, head_dim]
};

// A thread's place, and its way through the tokens. All threads take the same number of turns.
struct Walker {
  int lane;
  int64_t row, turns;
  Site site;
  int64_t batch_size, seq_len, batch_jump, step_jump;

  template <typename Problem>
  __device__ Walker(const Problem& p, const Layout& layout) : seq_len(p.seq_len) {
    const int64_t group = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / layout.lanes;
    lane = threadIdx.x % layout.lanes, row = group / p.heads;
    turns = CeilDiv(p.batch_size * seq_len, layout.rows);
    site = {row / seq_len, row % seq_len, group % p.heads};
    batch_size = row < layout.rows ? p.batch_size : 0;
    batch_jump = layout.rows / seq_len, step_jump = layout.rows % seq_len;
  }

  __device__ bool Exists() const { return site.batch < batch_size; }

  __device__ void Next() {
    site.batch += batch_jump, site.step += step_jump;
    if (site.step >= seq_len) ++site.batch, site.step -= seq_len;
  }
};

// `for_channels(action)` calls `action(x, p)` for each of the lane's channels.
template <typename Map, typename ForChannels>
__device__ __forceinline__ void FindSums(const Map& map, int lanes, const ForChannels& for_channels,
                                         float (&sums)[Map::kSums]) {
#pragma unroll
  for (int round = 0; round < 2; ++round) {
    const int begin = round ? int{Map::kEarlySums} : 0;
    const int end = round ? int{Map::kSums} : int{Map::kEarlySums};
    if (begin == end) break;
    float found[Map::kSums] = {};
    for_channels([&](const float* x, const float* p) {
      float terms[Map::kSums] = {};
      map.Add(round, x, p, sums, terms);
#pragma unroll
      for (int i = begin; i < end; ++i) found[i] += terms[i];
    });
#pragma unroll
    for (int i = begin; i < end; ++i) sums[i] = GroupSum(found[i], lanes);
  }
}

// Each lane has one 16-byte vector of a head, and loads a token ahead.
template <typename T, template <typename> class MapOf>
__global__ void __launch_bounds__(kThreads)
    MapVectors(const __grid_constant__ HeadProblem<MapOf> p, const Layout layout) {
  using Map = MapOf<float>;
  constexpr int kWidth = kWidestAccess / sizeof(T);
  using Vector = AlignedVector<T, kWidth>;
  const Map map = p.template MapIn<float>();
  Walker walker(p, layout);
  const int channel = walker.lane * kWidth;
  const bool has_channels = channel < p.head_dim;

  Vector next[Map::kInputs];
  const auto fetch = [&] {
#pragma unroll
    for (int i = 0; i < Map::kInputs; ++i) {
      const TokenView& view = p.inputs[i];
      const bool wanted = has_channels && walker.Exists() && view;
      next[i] = wanted ? Vector::LoadInput(view.At<T>(walker.site) + channel) : Vector::Zero();
    }
  };
  fetch();
  float parameters[kWidth][Map::kParameters], grads[kWidth][Map::kParameters] = {};
#pragma unroll
  for (int i = 0; i < Map::kParameters; ++i) {
    float loaded[kWidth] = {};
    if (has_channels)
      p.parameters[i].template LoadSome<kWidth>({0, 0, walker.site.head}, channel, loaded);
#pragma unroll
    for (int c = 0; c < kWidth; ++c) parameters[c][i] = loaded[c];
  }

  for (int64_t turn = 0; turn < walker.turns; ++turn) {
    float x[kWidth][Map::kInputs], widened[kWidth], sums[Map::kSums];
#pragma unroll
    for (int i = 0; i < Map::kInputs; ++i) {
      next[i].Widen(widened);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) x[c][i] = widened[c];
    }
    const bool live = has_channels && walker.Exists();
    const int64_t at = p.outputs[0].Offset(walker.site) + channel;
    walker.Next(), fetch();
    FindSums(
        map, layout.lanes,
        [&](const auto& action) {
          if (!has_channels) return;
#pragma unroll
          for (int c = 0; c < kWidth; ++c) action(x[c], parameters[c]);
        },
        sums);
    if (!live) continue;
    float y[kWidth][Map::kOutputs];
#pragma unroll
    for (int c = 0; c < kWidth; ++c) map.Finish(x[c], parameters[c], sums, y[c], grads[c]);
#pragma unroll
    for (int i = 0; i < Map::kOutputs; ++i) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) widened[c] = y[c][i];
      Vector::Round(widened).Store(static_cast<T*>(p.outputs[i].values.data) + at);
    }
  }

  if (!has_channels || walker.row >= layout.rows) return;
#pragma unroll
  for (int i = 0; i < Map::kGrads * kWidth; ++i) {
    const int64_t row = (walker.row * Map::kGrads + i / kWidth) * p.heads + walker.site.head;
    layout.partials[row * p.head_dim + channel + i % kWidth] = grads[i % kWidth][i / kWidth];
  }
}

// For any layout and head size: the lanes loop over the channels, and read them again in each
// round. The partial sums start as zeros.
template <template <typename> class MapOf>
__global__ void __launch_bounds__(kThreads)
    MapElements(const __grid_constant__ HeadProblem<MapOf> p, const Layout layout) {
  using Map = MapOf<float>;
  const Map map = p.template MapIn<float>();
  Walker walker(p, layout);
  for (int64_t turn = 0; turn < walker.turns; ++turn, walker.Next()) {
    int64_t channel;
    const auto for_channels = [&](const auto& action) {
      for (channel = walker.lane; channel < p.head_dim && walker.Exists();
           channel += layout.lanes) {
        float x[Map::kInputs], parameters[Map::kParameters];
#pragma unroll
        for (int i = 0; i < Map::kInputs; ++i)
          x[i] = p.inputs[i].template Load<float>(walker.site, channel);
#pragma unroll
        for (int i = 0; i < Map::kParameters; ++i) {
          parameters[i] = p.parameters[i].template Load<float>(walker.site, channel);
        }
        action(x, parameters);
      }
    };
    float sums[Map::kSums];
    FindSums(map, layout.lanes, for_channels, sums);
    for_channels([&](const float* x, const float* parameters) {
      float y[Map::kOutputs], grads[Map::kParameters] = {};
      map.Finish(x, parameters, sums, y, grads);
#pragma unroll
      for (int i = 0; i < Map::kOutputs; ++i) p.outputs[i].Store(walker.site, channel, y[i]);
#pragma unroll
      for (int i = 0; i < Map::kGrads; ++i) {
        const int64_t row = (walker.row * Map::kGrads + i) * p.heads + walker.site.head;
        layout.partials[row * p.head_dim + channel] += grads[i];
      }
    });
  }
}

template <template <typename> class MapOf>
void RunMap(Context& context, const HeadProblem<MapOf>& p) {
  constexpr int kGrads = MapOf<float>::kGrads;
  if (p.dtype == DType::kFloat64) {
    throw TypeError("the inputs must be float32, float16 or bfloat16 on the GPU, but are float64");
  }
  const int64_t width = p.heads * p.head_dim, tokens = p.batch_size * p.seq_len;
  if (width == 0) return;
  const int vector = kWidestAccess / SizeOf(p.dtype);
  bool vectorised = p.head_dim % vector == 0 && p.head_dim <= kWarpSize * vector;
  for (const TokenView& input : p.inputs) vectorised &= input.HasVectors(kWidestAccess);
  auto kernel = MapElements<MapOf>;
  if (vectorised) {
    kernel = p.dtype == DType::kFloat32   ? MapVectors<float, MapOf>
             : p.dtype == DType::kFloat16 ? MapVectors<Float16, MapOf>
                                          : MapVectors<BFloat16, MapOf>;
  }

  Layout layout{
      NextPowerOfTwo(std::min<int64_t>(p.head_dim / (vectorised ? vector : 1), kWarpSize))};
  LaunchShape shape{dim3(1), dim3(kThreads)};
  const int64_t resident = int64_t{ResidentBlocks(context, kernel, shape)} * kThreads;
  layout.rows = std::min(std::max<int64_t>(resident / (p.heads * layout.lanes), 1), tokens);
  // Writes are faster from short-lived blocks, which stay close together in memory.
  if (kGrads == 0 && MapOf<float>::kOutputs > 1) layout.rows = std::max(layout.rows, tokens / 4);
  if constexpr (kGrads > 0) {
    layout.partials = context.Workspace<float>(layout.rows * kGrads * width);
    if (!vectorised) context.Fill(layout.partials, 0, layout.rows * kGrads * width * sizeof(float));
  }
  shape.grid = GridOf(CeilDiv(layout.rows * p.heads * layout.lanes, kThreads));
  if (tokens > 0) Launch(context, kernel, shape, p, layout);
  if constexpr (kGrads > 0) {
    SumTargets<kGrads> targets;
    std::copy_n(p.grads, kGrads, targets.vectors);
    SumPartials(context, layout.partials, layout.rows, width, targets);
  }
}

}  // namespace

SEQFUSE_DEFINE_HEAD_MAP_KERNELS(RunMap)

}  // namespace seqfuse::gpu
