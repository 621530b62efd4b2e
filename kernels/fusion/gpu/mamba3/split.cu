// The split of Mamba-3's projection on the GPU. A warp takes a token, and starts all its loads
// before it uses any. The scalars are transposed in shared memory, so that the eight tokens of a
// block fill a sector for each head.
//
// A block has 128 channels of one group's k and q, 32 heads and 32 angles, as far as they exist.
// These stay the same from token to token, so the parameters' gradients add up in registers.
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/core/row_vector.cuh"
#include "kernels/funcs/sequence/raw_float.cuh"
#include "kernels/fusion/common/mamba3/split.h"

namespace seqfuse::gpu {
namespace {

using mamba3::SplitProblem;

constexpr int kTokens = 8, kThreads = kTokens * kWarpSize;
constexpr int kForwardBlocksPerSm = 5, kBackwardBlocksPerSm = 3;
constexpr int kWidth = 4, kBlockChannels = kWarpSize * kWidth;

// The grid is [rows * parts], and a row of blocks covers a token's channels.
struct Plan {
  unsigned rows, parts, parts_per_group;
  float* weight_grads;   // [rows, groups, 2, key_dim]
  float* dt_bias_grads;  // [rows, heads]
};

// A lane's neighbouring channels of k or q, at a coord whose head is the group.
template <typename T, bool kVectors, bool kBackward>
struct Channels {
  using Vector = RowVector<T, kWidth>;

  Vector x{}, grad{};

  __device__ __forceinline__ void Load(const SplitProblem& p, int which, const Coord& coord,
                                       int first) {
    const auto load = [&](const TokenView& view, int64_t start) {
      const int64_t stride = kVectors ? 1 : view.channel_stride;
      return Vector::template Load<kVectors>(view.At<T>(coord) + start * stride, stride, first,
                                             p.key_dim);
    };
    x = load(p.x, p.NormStart(which, coord.head));
    if (kBackward && p.normed[which]) grad = load(p.normed[which], 0);
  }

  __device__ __forceinline__ static void LoadWeights(const SplitProblem& p, int which, int first,
                                                     float (&weights)[kWidth]) {
    if (kVectors && first < p.key_dim) p.weights[which].LoadSome<kWidth>({}, first, weights);
#pragma unroll
    for (int i = 0; i < kWidth && !kVectors; ++i) {
      if (first + i < p.key_dim) weights[i] = p.weights[which].Load<float>({}, first + i);
    }
  }

  __device__ __forceinline__ void AddTerms(const float (&weights)[kWidth], float& squares,
                                           float& along) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      squares = fmaf(x.values[i], x.values[i], squares);
      if (kBackward) along = fmaf(grad.values[i] * weights[i], x.values[i], along);
    }
  }

  // The whole warp calls it. The norm's sums also take the channels of other blocks.
  __device__ __forceinline__ void Map(const SplitProblem& p, int which, const Coord& coord,
                                      int first, float* weight_grads) const {
    const int size = p.key_dim;
    float weights[kWidth] = {}, squares = 0, along = 0;
    LoadWeights(p, which, first, weights);
    if (size <= kBlockChannels) AddTerms(weights, squares, along);
#pragma unroll 1
    for (int at = first % kBlockChannels; size > kBlockChannels && at < size;
         at += kBlockChannels) {
      Channels other;
      float other_weights[kWidth] = {};
      other.Load(p, which, coord, at);
      if (kBackward) LoadWeights(p, which, at, other_weights);
      other.AddTerms(other_weights, squares, along);
    }
    const float share = Reciprocal(size), rstd = rsqrtf(GroupSum(squares) * share + float(p.eps));
    if (kBackward) along = GroupSum(along) * share * rstd;
    Vector out;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float normed = x.values[i] * rstd, own = grad.values[i];
      out.values[i] =
          T(kBackward ? rstd * (own * weights[i] - normed * along) : normed * weights[i]);
      weight_grads[i] = fmaf(own, normed, weight_grads[i]);
    }
    T* to = kBackward ? p.x_grad.At<T>(coord) + p.NormStart(which, coord.head)
                      : p.normed[which].At<T>(coord);
    out.template Store<kVectors>(to, first, size);
  }
};

// The sum of a value over the warps, for each lane and each of its `values`, goes to `store`.
template <int kCount, typename Store>
__device__ __forceinline__ void SumOverWarps(const float* values, const Store& store) {
  __shared__ float parts[kTokens][kCount * kWarpSize];
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    parts[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize * kCount + i] = values[i];
  __syncthreads();
  if (threadIdx.x >= kCount * kWarpSize) return;
  float sum = 0;
  for (const auto& part : parts) sum += part[threadIdx.x];
  store(threadIdx.x / kCount, threadIdx.x % kCount, sum);
}

template <typename T, bool kVectors, bool kBackward>
__global__ void __launch_bounds__(kThreads, kBackward ? kBackwardBlocksPerSm : kForwardBlocksPerSm)
    Split(const __grid_constant__ SplitProblem p, const Plan plan) {
  const unsigned row = blockIdx.x / plan.parts, part = blockIdx.x % plan.parts;
  const unsigned warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int group = part / plan.parts_per_group;
  const int first = part % plan.parts_per_group * kBlockChannels + lane * kWidth;
  const int64_t index = int64_t{part} * kWarpSize + lane;  // of a head and of an angle
  // A thread's place when it takes the transposed scalars.
  const unsigned transposed_token = threadIdx.x % kTokens, transposed_lane = threadIdx.x / kTokens;
  if (row == 0 && warp < 2 && first < p.key_dim) PrefetchParameter(p.weights[warp], 0, first);
  if (row == 0 && warp == 2 && index < p.heads) PrefetchParameter(p.dt_bias, index, 0);
  JoinDependentLaunches();

  __shared__ mamba3::Scalars<T> scalars[kTokens][kWarpSize + 4];
  const auto coord_of = [&](int64_t token, int64_t head) {
    const int64_t batch = token / p.seq_len;
    return Coord{batch, token - batch * p.seq_len, head};
  };
  const int64_t tokens = p.batch_size * p.seq_len;
  float weight_grads[2 * kWidth] = {}, bias_grad = 0;
#pragma unroll 1
  for (int64_t tile = int64_t{row} * kTokens; tile < tokens; tile += plan.rows * kTokens) {
    const Coord token = coord_of(tile + warp, 0);
    const Coord of_group{token.batch, token.step, group}, of_head{token.batch, token.step, index};
    const Coord transposed = coord_of(tile + transposed_token, index - lane + transposed_lane);
    const bool exists = tile + warp < tokens, has_norms = exists && group < p.groups;
    const bool has_head = exists && index < p.heads, has_angle = exists && index < p.angle_count;
    const bool has_transposed = tile + transposed_token < tokens && transposed.head < p.heads;

    Channels<T, kVectors, kBackward> channels[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (has_norms) channels[which].Load(p, which, of_group, first);
    }
    const auto raw = has_head ? p.LoadRaw<T>(of_head) : mamba3::RawScalars<T>{};
    const float angle = has_angle ? p.LoadAngle<T>(kBackward, token, index) : 0;
    if (kBackward && has_transposed)
      scalars[transposed_token][transposed_lane] = p.LoadGrads<T>(transposed);

    if (kBackward) __syncthreads();
    if (has_head) bias_grad += p.MapScalars(kBackward, of_head, raw, scalars[warp][lane]);
    __syncthreads();
    if (!kBackward && has_transposed)
      p.StoreOutputs(transposed, scalars[transposed_token][transposed_lane]);
    if (has_angle) p.StoreAngle<T>(kBackward, token, index, angle);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (has_norms) channels[which].Map(p, which, of_group, first, weight_grads + which * kWidth);
    }
    if (!kBackward) return;  // it has a row for each tile
  }

  SumOverWarps<2 * kWidth>(weight_grads, [&](int of_lane, int i, float sum) {
    const int channel = first + (of_lane - int(lane)) * kWidth + i % kWidth;
    if (group >= p.groups || channel >= p.key_dim) return;
    plan.weight_grads[((row * p.groups + group) * 2 + i / kWidth) * p.key_dim + channel] = sum;
  });
  SumOverWarps<1>(&bias_grad, [&](int, int, float sum) {
    if (index < p.heads) plan.dt_bias_grads[row * p.heads + index] = sum;
  });
}

void RunSplit(Context& context, const SplitProblem& p) {
  RejectFloat64(p.dtype, "x");
  const int64_t parts_per_group = std::max<int64_t>(CeilDiv(p.key_dim, kBlockChannels), 1);
  const int64_t parts =
      std::max(p.groups * parts_per_group, CeilDiv(std::max(p.heads, p.angle_count), kWarpSize));
  const int64_t tiles = CeilDiv(p.batch_size * p.seq_len, kTokens);
  const int resident =
      kBackwardBlocksPerSm * DeviceAttribute(cudaDevAttrMultiProcessorCount, context.device.index);
  const int64_t rows = p.backward ? std::min(tiles, std::max<int64_t>(resident / parts, 1)) : tiles;
  const LaunchShape shape{GridOf(rows * parts), dim3(kThreads)};
  Plan plan{unsigned(rows), unsigned(parts), unsigned(parts_per_group)};
  if (p.backward) {
    plan.weight_grads = context.Workspace<float>(rows * p.groups * 2 * p.key_dim);
    plan.dt_bias_grads = context.Workspace<float>(rows * p.heads);
  }
  bool has_vectors = p.key_dim % kWidth == 0;
  for (const TokenView& view : {p.x, p.x_grad, p.normed[0], p.normed[1]})
    has_vectors &= view.HasVectors(kWidth * SizeOf(p.dtype));
  DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
    using T = decltype(type);
    const auto forward = has_vectors ? Split<T, true, false> : Split<T, false, false>;
    const auto backward = has_vectors ? Split<T, true, true> : Split<T, false, true>;
    if (rows > 0) LaunchDependent(context, p.backward ? backward : forward, shape, p, plan);
  });
  if (!p.backward) return;
  const SumTargets<2> weights{{p.weight_grads[0], p.weight_grads[1]}};
  if (p.key_dim > 0) SumPartials(context, plan.weight_grads, rows * p.groups, p.key_dim, weights);
  if (p.heads > 0)
    SumPartials(context, plan.dt_bias_grads, rows, p.heads, SumTargets<1>{p.dt_bias_grad});
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedMamba3Split, RunSplit, mamba3::Describe)

}  // namespace seqfuse::gpu
