// RWKV-7's low-rank branches on the GPU, where a few tokens' time is that of waiting for the
// weights. One launch takes all the products down, and one all those up.
//
// A block takes 16 tokens and 16 columns of one matrix. Its warps share the rows, so that all loads
// are in flight at once, and so that the code is short: it too comes from memory.
// Lane 4 g + q loads columns 2 g and 2 g + 1, and of each 16 rows those from 4 q to 4 q + 3.
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/core/row_vector.cuh"
#include "kernels/funcs/ptx/mma.cuh"
#include "kernels/funcs/sequence/raw_float.cuh"
#include "kernels/fusion/common/rwkv7/gates.h"

namespace seqfuse::gpu {
namespace {

using rwkv7::GatesProblem;

constexpr int kTile = 16;

template <bool kIsUp>
constexpr int kWarpsOf = kIsUp ? 8 : 16;

// Adds 16 rows' terms. `sums[c]` is the accumulator of the columns 2 g + c.
template <typename T>
__device__ __forceinline__ void AddRows(float (&sums)[2][4], const RowVector<T, 4> (&x)[2],
                                        const RowVector<T, 2> (&weights)[4]) {
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    const RowVector<T, 4> column{
        {weights[0].values[c], weights[1].values[c], weights[2].values[c], weights[3].values[c]}};
    if constexpr (sizeof(T) == 2) {
      const uint2 upper = BitCast<uint2>(x[0]), lower = BitCast<uint2>(x[1]);
      Mma<T>(sums[c], {upper.x, lower.x, upper.y, lower.y}, BitCast<uint2>(column));
    } else {
      const uint4 upper = BitCast<uint4>(x[0]), lower = BitCast<uint4>(x[1]),
                  b = BitCast<uint4>(column);
      const uint2 halves[] = {{b.x, b.y}, {b.z, b.w}};
      MmaFloat32(sums + c, {upper.x, lower.x, upper.y, lower.y}, halves);
      MmaFloat32(sums + c, {upper.z, lower.z, upper.w, lower.w}, halves + 1);
    }
  }
}

// `hidden` is [branches, tokens, largest_rank]. The grid is [tiles of tokens, strips, branches].
template <typename T, bool kVectors, bool kIsUp>
__global__ void __launch_bounds__(kWarpsOf<kIsUp>* kWarpSize)
    MultiplyBranches(const __grid_constant__ GatesProblem p, T* hidden) {
  constexpr int kWarps = kWarpsOf<kIsUp>;
  constexpr int kAtOnce = !kVectors ? 1 : kIsUp ? 2 : 4;  // tiles of rows
  const int index = blockIdx.z, warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize, g = lane / 4, q = lane % 4;
  const auto& branch = p.branches[index];
  const TokenView& matrix = kIsUp ? branch.up : branch.down;
  const int rows = kIsUp ? branch.rank : p.channels, columns = kIsUp ? p.channels : branch.rank;
  const int first_column = blockIdx.y * kTile;
  if (first_column >= columns) return;
  const int64_t pitch = matrix.head_stride;
  const T* strip = matrix.At<T>({}) + first_column * matrix.channel_stride;
#pragma unroll 1
  for (int row = threadIdx.x; row < rows && blockIdx.x == 0; row += blockDim.x)
    PrefetchToL2(strip + row * pitch);

  // The first eight warps each finish one of the values that a lane accumulates.
  const int first_token = blockIdx.x * kTile + g, token = first_token + warp / 4 * 8;
  const int column = first_column + 4 * q + warp % 4;
  const bool finishes = warp < 8 && token < p.tokens && column < columns;
  if (kIsUp && finishes) PrefetchParameter(branch.offset, 0, column);
  hidden += index * p.tokens * p.largest_rank;
  const T* x[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = min(first_token + 8 * half, int(p.tokens) - 1);
    x[half] = kIsUp ? hidden + own * p.largest_rank : branch.x.At<T>(p.CoordOf(own));
  }
  JoinDependentLaunches();

  T v{}, v_first{};
  if (kIsUp && finishes && index == rwkv7::kValueBranch) {
    const Coord coord = p.CoordOf(token);
    v = p.v.At<T>(coord)[column * p.v.channel_stride];
    v_first = p.v_first.At<T>(coord)[column * p.v_first.channel_stride];
  }
  const float offset = kIsUp && finishes ? branch.offset.Load<float>({}, column) : 0;
  float sums[2][4] = {};
#pragma unroll 1
  for (int first = warp * kTile; first < rows; first += kAtOnce * kWarps * kTile) {
    RowVector<T, 4> inputs[kAtOnce][2];
    RowVector<T, 2> weights[kAtOnce][4];
#pragma unroll
    for (int tile = 0; tile < kAtOnce; ++tile) {
      const int row = first + tile * kWarps * kTile + 4 * q;
      const int64_t stride = kIsUp ? 1 : branch.x.channel_stride;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        inputs[tile][half] = RowVector<T, 4>::template Load<kVectors>(x[half], stride, row, rows);
      const T* from = strip + row * pitch;
#pragma unroll
      for (int i = 0; i < 4; ++i, from += pitch) {
        const int end = (kVectors ? row : row + i) < rows ? columns - first_column : 0;
        weights[tile][i] =
            RowVector<T, 2>::template Load<kVectors>(from, matrix.channel_stride, 2 * g, end);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kAtOnce; ++tile) AddRows(sums, inputs[tile], weights[tile]);
  }

  __shared__ float parts[kWarps][8][kWarpSize];
#pragma unroll
  for (int i = 0; i < 8; ++i) parts[warp][i][lane] = sums[i % 2][i / 2];
  __syncthreads();
  if (!finishes) return;
  float sum = offset;
  for (const auto& part : parts) sum += part[warp][lane];
  if constexpr (kIsUp) {
    static_cast<T*>(branch.out.data)[token * p.channels + column] =
        T(p.Outer<float>(index, sum, v, v_first));
  } else {
    hidden[token * p.largest_rank + column] = T(p.Inner(index, sum));
  }
}

template <typename T, bool kVectors>
void LaunchProducts(Context& context, const GatesProblem& p) {
  T* hidden = context.Workspace<T>(p.count * p.tokens * p.largest_rank);
  const auto shape = [&](int64_t strips, int warps) {
    return LaunchShape{dim3(GridOf(CeilDiv(p.tokens, kTile)).x, strips, p.count),
                       dim3(warps * kWarpSize)};
  };
  if (p.largest_rank > 0) {
    LaunchDependent(context, MultiplyBranches<T, kVectors, false>,
                    shape(CeilDiv(p.largest_rank, kTile), kWarpsOf<false>), p, hidden);
  }
  LaunchDependent(context, MultiplyBranches<T, kVectors, true>,
                  shape(CeilDiv(p.channels, kTile), kWarpsOf<true>), p, hidden);
}

void RunGates(Context& context, const GatesProblem& p) {
  constexpr int64_t kLargestSide = 1 << 19;  // whose strips a grid's y axis still counts
  RejectFloat64(p.dtype, "x_w");
  if (const int64_t side = std::max(p.channels, p.largest_rank); side > kLargestSide)
    throw ValueError("channels and ranks must be at most ", kLargestSide,
                     " on the GPU, but one is ", side);
  if (p.tokens > 1 << 30)
    throw ValueError("x_w must have at most 2^30 tokens on the GPU, but has ", p.tokens);
  if (p.tokens * p.channels == 0) return;
  const int bytes = 4 * SizeOf(p.dtype);
  bool has_vectors = true;
  for (int index = 0; index < p.count; ++index) {
    const auto& branch = p.branches[index];
    has_vectors &= (branch.rank | p.channels) % 4 == 0 && branch.x.HasVectors(bytes) &&
                   branch.down.HasVectors(bytes) && branch.up.HasVectors(bytes);
  }
  DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
    using T = decltype(type);
    (has_vectors ? LaunchProducts<T, true> : LaunchProducts<T, false>)(context, p);
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNEL(FusedRwkv7Gates, RunGates, rwkv7::Describe)

}  // namespace seqfuse::gpu
