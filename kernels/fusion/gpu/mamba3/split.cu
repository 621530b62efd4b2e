// The split of Mamba-3's projection on the GPU. A block takes tiles of eight tokens, in the role
// that the grid's y axis gives it, so that a lone token's parts wait for memory side by side.
//
// For a norm, a warp takes a token. For the scalars, neighbouring threads take neighbouring tokens,
// which fills the sectors of the transposed outputs. Each thread adds to its own partial sums,
// with atomics only so that it need not wait for them.
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/core/row_vector.cuh"
#include "kernels/funcs/sequence/raw_float.cuh"
#include "kernels/fusion/common/mamba3/split.h"

namespace seqfuse::gpu {
namespace {

using mamba3::SplitProblem;

constexpr int kTokens = 8, kThreads = kTokens * kWarpSize;
constexpr int kWidth = 4;

enum Role { kNormOfK, kNormOfQ, kScalars, kRoles };

struct Partials {
  float* weights;  // [gridDim.x * kTokens, 2, key_dim]
  float* dt_bias;  // [gridDim.x * kTokens, heads]
};

// A lane's neighbouring channels of k or q.
template <typename T, bool kVectors>
struct Channels {
  using Vector = RowVector<T, kWidth>;

  Vector x, grad{};
  float weight[kWidth] = {};

  __device__ __forceinline__ Channels(const SplitProblem& p, int which, const Coord& coord,
                                      int first) {
    const auto load = [&](const TokenView& view, int64_t start) {
      const int64_t stride = kVectors ? 1 : view.channel_stride;
      return Vector::template Load<kVectors>(view.At<T>(coord) + start * stride, stride, first,
                                             p.key_dim);
    };
    x = load(p.x, p.NormStart(which, coord.head));
    if (p.backward && p.normed[which]) grad = load(p.normed[which], 0);
    if (kVectors && first < p.key_dim) p.weights[which].LoadSome<kWidth>({}, first, weight);
#pragma unroll
    for (int i = 0; i < kWidth && !kVectors; ++i) {
      if (first + i < p.key_dim) weight[i] = p.weights[which].Load<float>({}, first + i);
    }
  }
};

// Of k or q, at a coord whose head is the group. The whole warp calls it.
template <typename T, bool kVectors>
__device__ __forceinline__ void MapNorm(const SplitProblem& p, int which, const Coord& coord,
                                        float* weight_grad) {
  using Own = Channels<T, kVectors>;
  const int start = threadIdx.x % kWarpSize * kWidth, size = p.key_dim;
  const Own held(p, which, coord, start);
  const auto for_channels = [&](const auto& action) {
    if (start < size) action(start, held);
#pragma unroll 1
    for (int first = start + kWarpSize * kWidth; first < size; first += kWarpSize * kWidth)
      action(first, Own(p, which, coord, first));
  };
  float squares = 0, along = 0;
  for_channels([&](int, const Own& own) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      squares = fmaf(own.x.values[i], own.x.values[i], squares);
      along = fmaf(own.grad.values[i] * own.weight[i], own.x.values[i], along);
    }
  });
  const float share = Reciprocal(size), rstd = rsqrtf(GroupSum(squares) * share + float(p.eps));
  if (p.backward) along = GroupSum(along) * share * rstd;
  T* to = p.backward ? p.x_grad.At<T>(coord) + p.NormStart(which, coord.head)
                     : p.normed[which].At<T>(coord);
  for_channels([&](int first, const Own& own) {
    typename Own::Vector out;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float normed = own.x.values[i] * rstd, grad = own.grad.values[i];
      out.values[i] =
          T(p.backward ? rstd * (grad * own.weight[i] - normed * along) : normed * own.weight[i]);
      if (p.backward && first + i < size) atomicAdd(weight_grad + first + i, grad * normed);
    }
    out.template Store<kVectors>(to, first, size);
  });
}

// The partial sums start as zeros.
template <typename T, bool kVectors>
__global__ void __launch_bounds__(kThreads)
    Split(const __grid_constant__ SplitProblem p, const Partials partials) {
  const int role = kRoles - 1 - blockIdx.y;  // the slowest first
  const int slot = role == kScalars ? threadIdx.x % kTokens : threadIdx.x / kWarpSize;
  const int64_t row = int64_t{blockIdx.x} * kTokens + slot;
  if (blockIdx.x == 0 && threadIdx.x < (role == kScalars ? p.heads : p.key_dim)) {
    role == kScalars ? PrefetchParameter(p.dt_bias, threadIdx.x, 0)
                     : PrefetchParameter(p.weights[role], 0, threadIdx.x);
  }
  JoinDependentLaunches();
#pragma unroll 1
  for (int64_t token = row; token < p.batch_size * p.seq_len;
       token += int64_t{gridDim.x} * kTokens) {
    const int64_t batch = token / p.seq_len, step = token - batch * p.seq_len;
    if (role != kScalars) {
#pragma unroll 1
      for (int group = 0; group < p.groups; ++group)
        MapNorm<T, kVectors>(p, role, {batch, step, group},
                             partials.weights + (row * 2 + role) * p.key_dim);
      continue;
    }
#pragma unroll 1
    for (int64_t i = threadIdx.x / kTokens; i < max(p.heads, p.angle_count);
         i += kThreads / kTokens) {
      if (i < p.angle_count) p.MapAngle<T>({batch, step, 0}, i);
      if (i >= p.heads) continue;
      const float grad = p.MapScalars<T>({batch, step, i});
      if (p.backward) atomicAdd(partials.dt_bias + row * p.heads + i, grad);
    }
  }
}

void RunSplit(Context& context, const SplitProblem& p) {
  constexpr int64_t kMostBackwardBlocks = 256;  // for each role
  RejectFloat64(p.dtype, "x");
  const int64_t tiles = CeilDiv(p.batch_size * p.seq_len, kTokens);
  const int64_t blocks = p.backward ? std::min(tiles, kMostBackwardBlocks) : tiles;
  const int64_t rows = blocks * kTokens, sums = rows * (2 * p.key_dim + p.heads);
  Partials partials{};
  if (p.backward) {
    partials.weights = context.Workspace<float>(sums);
    partials.dt_bias = partials.weights + rows * 2 * p.key_dim;
    context.Fill(partials.weights, 0, sums * sizeof(float));
  }
  bool has_vectors = p.key_dim % kWidth == 0;
  for (const TokenView& view : {p.x, p.x_grad, p.normed[0], p.normed[1]})
    has_vectors &= view.HasVectors(kWidth * SizeOf(p.dtype));
  DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
    using T = decltype(type);
    const LaunchShape shape{GridOf(blocks, kRoles), dim3(kThreads)};
    if (blocks > 0)
      LaunchDependent(context, has_vectors ? Split<T, true> : Split<T, false>, shape, p, partials);
  });
  if (!p.backward) return;
  const SumTargets<2> weights{{p.weight_grads[0], p.weight_grads[1]}};
  if (p.key_dim > 0) SumPartials(context, partials.weights, rows, p.key_dim, weights);
  if (p.heads > 0)
    SumPartials(context, partials.dt_bias, rows, p.heads, SumTargets<1>{p.dt_bias_grad});
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedMamba3Split, RunSplit, mamba3::Describe)

}  // namespace seqfuse::gpu
