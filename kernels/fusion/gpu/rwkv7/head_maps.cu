// Runs the maps of common/rwkv7/head_maps.h on the GPU.
//
// A group of lanes takes a head of a token. In the backward pass it stays with that head, so that
// it keeps the sums of its parameters' gradients, and takes every `rows`-th token.
#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/fast_divisor.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/sequence/raw_float.cuh"
#include "kernels/fusion/common/rwkv7/head_maps.h"

namespace seqfuse::gpu {
namespace {

using rwkv7::HeadProblem;

constexpr int kThreads = 128;
constexpr int kMostAcross = 64;  // threads of a persistent block that share a token

struct Layout {
  int lanes;  // of a group
  int64_t rows;
  int band;         // the rows that share a block, a power of two
  unsigned strips;  // blocks across a token
  float* partials;  // [bands, kGrads, heads, head_dim], or for MapElements [rows, ...]
};

// A thread's place, and its path through the tokens. All threads make the same number of
// iterations.
struct TokenIterator {
  int lane;
  bool has_head;
  int64_t row, iterations;
  Coord coord;
  int64_t batch_size, seq_len, batch_jump, step_jump;

  template <typename Problem>
  __device__ TokenIterator(const Problem& p, const Layout& layout) : seq_len(p.seq_len) {
    const int across = kThreads / layout.band;
    const int64_t head =
        (int64_t{blockIdx.x % layout.strips} * across + threadIdx.x % across) / layout.lanes;
    lane = threadIdx.x % layout.lanes;
    row = int64_t{blockIdx.x / layout.strips} * layout.band + threadIdx.x / across;
    iterations = CeilDiv(p.batch_size * seq_len, layout.rows);
    coord = {row / seq_len, row % seq_len, head < p.heads ? head : 0};
    has_head = head < p.heads;
    batch_size = has_head && row < layout.rows ? p.batch_size : 0;
    batch_jump = layout.rows / seq_len;
    step_jump = layout.rows % seq_len;
  }

  __device__ bool Exists() const { return coord.batch < batch_size; }

  __device__ void Next() {
    coord.batch += batch_jump;
    coord.step += step_jump;
    if (coord.step >= seq_len) {
      ++coord.batch;
      coord.step -= seq_len;
    }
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

// A lane with one 16-byte vector of a head.
template <typename T, template <typename> class MapOf>
struct VectorLane {
  using Map = MapOf<float>;
  static constexpr int kWidth = kWidestAccess / sizeof(T);
  using Vector = AlignedVector<T, kWidth>;
  struct Token {
    Vector inputs[Map::kInputs];
  };

  const HeadProblem<MapOf>& p;
  int lanes, channel;
  float parameters[kWidth][Map::kParameters] = {}, grads[kWidth][Map::kParameters] = {};
  float x[kWidth][Map::kInputs];

  __device__ bool HasChannels() const { return channel < p.head_dim; }

  __device__ Token Load(const Coord& coord, bool exists) const {
    Token token;
#pragma unroll
    for (int i = 0; i < Map::kInputs; ++i) {
      const TokenView& view = p.inputs[i];
      const bool wanted = HasChannels() && exists && view;
      token.inputs[i] = wanted ? Vector::LoadInput(view.At<T>(coord) + channel) : Vector::Zero();
    }
    return token;
  }

  __device__ void LoadParameters(int64_t head) {
    if (!HasChannels()) return;
#pragma unroll
    for (int i = 0; i < Map::kParameters; ++i) {
      float loaded[kWidth];
      p.parameters[i].template LoadSome<kWidth>({0, 0, head}, channel, loaded);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) parameters[c][i] = loaded[c];
    }
  }

  __device__ void Widen(const Token& token) {
#pragma unroll
    for (int i = 0; i < Map::kInputs; ++i) {
      float widened[kWidth];
      token.inputs[i].Widen(widened);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) x[c][i] = widened[c];
    }
  }

  // `offset` is the head's in the outputs. The whole warp must call this.
  __device__ void Run(const Map& map, int64_t offset, bool exists) {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) map.Activate(x[c]);
    float sums[Map::kSums];
    FindSums(
        map, lanes,
        [&](const auto& action) {
          if (!HasChannels()) return;
#pragma unroll
          for (int c = 0; c < kWidth; ++c) action(x[c], parameters[c]);
        },
        sums);
    if (!HasChannels() || !exists) return;
    float y[kWidth][Map::kOutputs], column[kWidth];
#pragma unroll
    for (int c = 0; c < kWidth; ++c) map.Finish(x[c], parameters[c], sums, y[c], grads[c]);
#pragma unroll
    for (int i = 0; i < Map::kOutputs; ++i) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) column[c] = y[c][i];
      Vector::Round(column).Store(static_cast<T*>(p.outputs[i].values.data) + offset + channel);
    }
  }
};

// The forward pass. It is not persistent, so the blocks in flight read neighbouring memory.
template <typename T, template <typename> class MapOf>
__global__ void __launch_bounds__(kThreads)
    MapOnce(const __grid_constant__ HeadProblem<MapOf> p, const MapOf<float> map, int lanes_log2,
            FastDivisor heads, FastDivisor steps) {
  using Lane = VectorLane<T, MapOf>;
  const int lanes = 1 << lanes_log2;
  const uint32_t group = blockIdx.x * (kThreads >> lanes_log2) + (threadIdx.x >> lanes_log2);
  const auto [token, head] = heads.Divide(group);
  const auto [batch, step] = steps.Divide(token);
  const bool exists = batch < p.batch_size;
  Lane lane{p, lanes, int(threadIdx.x & (lanes - 1)) * Lane::kWidth};
  for (int i = 0; i < MapOf<float>::kParameters && token == 0 && lane.HasChannels(); ++i)
    PrefetchParameter(p.parameters[i], head, lane.channel);
  JoinDependentLaunches();
  const auto loaded = lane.Load({batch, step, head}, exists);
  lane.LoadParameters(head);
  lane.Widen(loaded);
  lane.Run(map, int64_t{group} * int(p.head_dim), exists);
}

// The backward pass, which loads a token ahead.
template <typename T, template <typename> class MapOf>
__global__ void __launch_bounds__(kThreads)
    MapAndSum(const __grid_constant__ HeadProblem<MapOf> p, const Layout layout) {
  using Lane = VectorLane<T, MapOf>;
  constexpr int kWidth = Lane::kWidth, kGrads = Lane::Map::kGrads;
  const auto map = p.template MapIn<float>();
  TokenIterator tokens(p, layout);
  Lane lane{p, layout.lanes, tokens.lane * kWidth};
  auto next = lane.Load(tokens.coord, tokens.Exists());
  lane.LoadParameters(tokens.coord.head);
  for (int64_t iteration = 0; iteration < tokens.iterations; ++iteration) {
    lane.Widen(next);
    const bool exists = tokens.Exists();
    const int64_t offset = p.outputs[0].Offset(tokens.coord);
    tokens.Next();
    next = lane.Load(tokens.coord, tokens.Exists());
    lane.Run(map, offset, exists);
  }

  __shared__ float sums[kGrads * kWidth][kThreads];
#pragma unroll
  for (int i = 0; i < kGrads * kWidth; ++i)
    sums[i][threadIdx.x] = lane.grads[i % kWidth][i / kWidth];
  __syncthreads();
  if (!lane.HasChannels() || !tokens.has_head) return;
  const int across = kThreads / layout.band;
  for (int i = threadIdx.x / across; i < kGrads * kWidth; i += layout.band) {
    float sum = 0;
    for (int from = threadIdx.x % across; from < kThreads; from += across) sum += sums[i][from];
    const int64_t row =
        (int64_t{blockIdx.x / layout.strips} * kGrads + i / kWidth) * p.heads + tokens.coord.head;
    layout.partials[row * p.head_dim + lane.channel + i % kWidth] = sum;
  }
}

// For any layout and head size: the lanes loop over the channels, and read them again in each
// round. The partial sums start as zeros.
template <template <typename> class MapOf>
__global__ void __launch_bounds__(kThreads)
    MapElements(const __grid_constant__ HeadProblem<MapOf> p, const Layout layout) {
  using Map = MapOf<float>;
  const Map map = p.template MapIn<float>();
  TokenIterator tokens(p, layout);
  for (int64_t iteration = 0; iteration < tokens.iterations; ++iteration, tokens.Next()) {
    int64_t channel;
    const auto for_channels = [&](const auto& action) {
      for (channel = tokens.lane; channel < p.head_dim && tokens.Exists();
           channel += layout.lanes) {
        float x[Map::kInputs], parameters[Map::kParameters];
#pragma unroll
        for (int i = 0; i < Map::kInputs; ++i)
          x[i] = p.inputs[i].template Load<float>(tokens.coord, channel);
#pragma unroll
        for (int i = 0; i < Map::kParameters; ++i) {
          parameters[i] = p.parameters[i].template Load<float>(tokens.coord, channel);
        }
        map.Activate(x);
        action(x, parameters);
      }
    };
    float sums[Map::kSums];
    FindSums(map, layout.lanes, for_channels, sums);
    for_channels([&](const float* x, const float* parameters) {
      float y[Map::kOutputs], grads[Map::kParameters] = {};
      map.Finish(x, parameters, sums, y, grads);
#pragma unroll
      for (int i = 0; i < Map::kOutputs; ++i) p.outputs[i].Store(tokens.coord, channel, y[i]);
#pragma unroll
      for (int i = 0; i < Map::kGrads; ++i) {
        const int64_t row = (tokens.row * Map::kGrads + i) * p.heads + tokens.coord.head;
        layout.partials[row * p.head_dim + channel] += grads[i];
      }
    });
  }
}

// For a kernel whose groups loop over the tokens.
template <template <typename> class MapOf>
void LaunchPersistent(Context& context, void (*kernel)(HeadProblem<MapOf>, Layout),
                      const HeadProblem<MapOf>& p, int lanes, bool vectorised) {
  constexpr int kGrads = MapOf<float>::kGrads;
  const int64_t width = p.heads * p.head_dim, tokens = p.batch_size * p.seq_len;
  LaunchShape shape{dim3(1), dim3(kThreads)};
  const int64_t resident = ResidentBlocks(context, kernel, shape);
  const int across = NextPowerOfTwo(std::min<int64_t>(p.heads * lanes, kMostAcross));
  Layout layout{lanes, 0, kThreads / across, unsigned(CeilDiv(p.heads * lanes, across))};
  const int64_t bands =
      std::min(std::max<int64_t>(resident / layout.strips, 1), CeilDiv(tokens, layout.band));
  layout.rows = std::min(bands * layout.band, tokens);
  const int64_t sums = vectorised ? bands : layout.rows;
  if constexpr (kGrads > 0) {
    layout.partials = context.Workspace<float>(sums * kGrads * width);
    if (!vectorised) context.Fill(layout.partials, 0, sums * kGrads * width * sizeof(float));
  }
  shape.grid = GridOf(bands * layout.strips);
  if (tokens > 0) Launch(context, kernel, shape, p, layout);
  if constexpr (kGrads > 0) {
    SumTargets<kGrads> targets;
    std::copy_n(p.grads, kGrads, targets.vectors);
    SumPartials(context, layout.partials, sums, width, targets);
  }
}

template <typename T, template <typename> class MapOf>
void LaunchFor(Context& context, HeadProblem<MapOf> p) {
  constexpr int kWidth = VectorLane<T, MapOf>::kWidth;
  bool vectorised = p.head_dim % kWidth == 0 && p.head_dim <= kWarpSize * kWidth;
  // The kernels sum in different orders, so the strides must not choose between them.
  if (vectorised && MapOf<float>::kGrads == 0 && Options::Get().batch_invariant) {
    for (TokenView& input : p.inputs)
      input = WithVectors(context, input, p.batch_size, p.seq_len, p.heads, p.head_dim);
  }
  for (const TokenView& input : p.inputs) vectorised &= input.HasVectors(kWidestAccess);
  if (vectorised) {
    const int lanes = NextPowerOfTwo(p.head_dim / kWidth);
    const int64_t groups = p.batch_size * p.seq_len * p.heads;
    if constexpr (MapOf<float>::kGrads > 0) {
      return LaunchPersistent(context, MapAndSum<T, MapOf>, p, lanes, vectorised);
    } else if (groups > 0 && groups <= (1 << 30)) {  // its indices have 32 bits
      return LaunchDependent(context, MapOnce<T, MapOf>,
                             {GridOf(CeilDiv(groups * lanes, kThreads)), dim3(kThreads)}, p,
                             p.template MapIn<float>(), __builtin_ctz(lanes), FastDivisor(p.heads),
                             FastDivisor(p.seq_len));
    }
  }
  LaunchPersistent(context, MapElements<MapOf>, p,
                   NextPowerOfTwo(std::min<int64_t>(p.head_dim, kWarpSize)), /*vectorised=*/false);
}

template <template <typename> class MapOf>
void RunMap(Context& context, const HeadProblem<MapOf>& p) {
  RejectFloat64(p.dtype, "the inputs", "are");
  if (p.heads * p.head_dim == 0) return;
  DispatchFloating</*kWithDouble=*/false>(
      p.dtype, [&](auto type) { LaunchFor<decltype(type)>(context, p); });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedRwkv7Key, RunMap, rwkv7::Describe)
SEQFUSE_DEFINE_KERNELS(FusedRwkv7Value, RunMap, rwkv7::Describe)
SEQFUSE_DEFINE_KERNELS(FusedRwkv7Output, RunMap, rwkv7::Describe)

}  // namespace seqfuse::gpu
