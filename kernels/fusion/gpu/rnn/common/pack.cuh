// Lays the recurrent weights out as the persistent blocks hold them, in 8-byte pieces:
// [blocks][warp_tiles][pieces][kMmaThreads].
//
// A block multiplies a vector by a [hidden, units, 4] slice, which gives four sums for each unit:
//
//   forward    the unit's four gates, from h
//   backward   from the gradients of one gate, partials of h's gradient for the units of each block
//              in the team. Block b takes gate b % gates
//
// A GRU's fourth sum is 0. `largest` is null but in TF32 mode, which scales.cuh explains.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/fusion/gpu/rnn/common/launch.h"
#include "kernels/fusion/gpu/rnn/common/scales.cuh"

namespace seqfuse::gpu::persistent {

__device__ inline uint32_t PackWeightPair(Precision precision, float low, float high) {
  return precision == Precision::kBFloat16 ? PackPair<BFloat16>(low, high)
                                           : PackPair<Float16>(low, high);
}

// The view holds floats or T. With no branch on that, a thread's loads overlap.
template <typename T>
__device__ float LoadIf(bool present, const rnn::View& view, int64_t row, int column) {
  const int64_t at = row * view.row_stride + column * view.column_stride;
  const bool floats = std::is_same_v<T, float> || view.values.dtype == DType::kFloat32;
  const float wide = present & floats ? static_cast<const float*>(view.values.data)[at] : 0;
  const T narrow = present & !floats ? static_cast<const T*>(view.values.data)[at] : T{};
  return floats ? wide : float(narrow);
}

template <typename T>
struct WeightSlice {
  rnn::View weight;
  int hidden, gates, units;
  bool backward;

  // Zero outside the weights.
  __device__ float Weight(int gate, int unit, int column, bool wanted = true) const {
    return LoadIf<T>(wanted & (gate < gates) & (unit < hidden) & (column < hidden), weight,
                     gate * hidden + unit, column);
  }

  // Column n of the tensor cores' tile number `pair` is sum 2 (pair % 2) + n % 2 of the unit at a
  // place. A cell thread's two units are 8 places apart, which avoids bank conflicts.
  __device__ float At(int inner, int pair, int column) const {
    const int sum = pair % 2 * 2 + column % 2, place = pair / 2 * 4 + column / 2;
    const int local = units > 8 ? place % 8 * 2 + place / 8 : place;
    const int block = blockIdx.x, gate = backward ? block % gates : sum;
    const int unit = (backward ? block - gate + sum : block) * units + local;
    return Weight(gate, backward ? inner : unit, backward ? unit : inner, sum < gates);
  }
};

// Fills `largest`, whose first word must start as 0. A warp takes a row: first those of the
// weights, then those of h.
static __global__ void FindLargest(rnn::Sizes sizes, rnn::View weight, rnn::View h,
                                   uint32_t* largest) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y,
                batch = row - sizes.GateWidth();
  if (batch >= sizes.batch_size) return;
  const rnn::View view = batch < 0 ? weight : h;
  float found = batch < 0 ? 0 : 1;
  constexpr int kAtOnce = 8;
  for (int first = threadIdx.x; view && first < sizes.hidden; first += kAtOnce * 32) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + i * 32;
      const float size =
          fabsf(LoadIf<float>(column < sizes.hidden, view, batch < 0 ? row : batch, column));
      found = fmaxf(found, isfinite(size) ? size : 0);
    }
  }
  const uint32_t bits = __reduce_max_sync(~0u, __float_as_uint(found));
  if (threadIdx.x > 0) return;
  if (batch >= 0) largest[1 + batch] = bits;
  if (batch < 0) atomicMax(largest, bits);
}

}  // namespace seqfuse::gpu::persistent

namespace seqfuse::gpu::persistent::grid {

// The grid is [blocks, warp_tiles, pieces], with kMmaThreads threads.
template <typename T>
__global__ void PackWeights(WeightSlice<T> slice, Shape shape, const uint32_t* largest,
                            uint2* packed) {
  const int lane = threadIdx.x % 32, tile = blockIdx.y * kWarps + threadIdx.x / 32,
            piece = blockIdx.z;
  const int inner = (4 * tile + lane % 4) * shape.TileUnits() / 4;
  const bool doubled = shape.precision == Precision::kTf32;  // a piece holds two pairs
  const float scale = WeightScale(largest);
  float four[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int step = shape.IsHalf() ? i : i % 2, pair = doubled ? 2 * piece + i / 2 : piece;
    four[i] = slice.At(inner + step, pair, lane / 4) * scale;
  }
  uint2 words{__float_as_uint(four[0]), __float_as_uint(four[1])};
  if (shape.precision != Precision::kFloat32) {
    words = {PackWeightPair(shape.precision, four[0], four[1]),
             PackWeightPair(shape.precision, four[2], four[3])};
  }
  packed[((blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + piece) * kMmaThreads + threadIdx.x] =
      words;
}

}  // namespace seqfuse::gpu::persistent::grid

namespace seqfuse::gpu::persistent::cluster {

// The same for cluster/mainloop.cuh. The grid is [blocks, kWeightVectors], with kMmaThreads
// threads.
template <typename T>
__global__ void PackWeights(WeightSlice<T> slice, Precision precision, const uint32_t* largest,
                            uint4* packed) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, input = blockIdx.y / 8,
            output = blockIdx.y / 2 % 4;
  const float scale = WeightScale(largest);
  const auto at = [&](int word, int i) -> float {
    const int outer = lane / 4 * 2 + word % 2,
              inner = lane % 4 * 8 + blockIdx.y % 2 * 4 + word / 2 * 2 + i;
    const int gate = slice.backward ? input : output;
    const int unit = blockIdx.x * kUnits + (slice.backward ? inner : warp % 2 * 16 + outer);
    const int column = slice.backward ? (warp + output * kWarps) * 16 + outer
                                      : (warp / 2 + input * kQuarters) * kUnits + inner;
    return scale * slice.Weight(gate, unit, column);
  };
  const auto word = [&](int index) {
    return PackWeightPair(precision, at(index, 0), at(index, 1));
  };
  packed[(blockIdx.x * kWeightVectors + blockIdx.y) * kMmaThreads + threadIdx.x] = {
      word(0), word(1), word(2), word(3)};
}

}  // namespace seqfuse::gpu::persistent::cluster

namespace seqfuse::gpu::persistent::slim {

// The same for slim/mainloop.cuh. The grid is [blocks, warp_tiles, kTileVectors], with
// kMmaThreads threads.
template <typename T>
__global__ void PackWeights(WeightSlice<T> slice, Precision precision, const uint32_t* largest,
                            uint4* packed) {
  const int lane = threadIdx.x % 32, tile = blockIdx.y * kWarps + threadIdx.x / 32,
            output = blockIdx.z % 4, block = blockIdx.x, tiles = gridDim.x / 2;
  const float scale = WeightScale(largest);
  const auto at = [&](int word, int i) -> float {
    const int outer = lane / 4 + word % 2 * 8,
              inner = 32 * tile + lane % 4 * 8 + blockIdx.z / 4 * 4 + word / 2 * 2 + i;
    int gate = output, unit = block * kUnits + outer, column = inner;
    if (slice.backward) {
      gate = inner % 4 < 2 ? inner % 4 : 5 - inner % 4;
      unit = block % kTeam * tiles * 8 + inner / 4;
      column = (block - block % kTeam + output) * kUnits + outer;
    }
    return scale * slice.Weight(gate, unit, column, tile < tiles);
  };
  const auto word = [&](int index) {
    return PackWeightPair(precision, at(index, 0), at(index, 1));
  };
  packed[((block * gridDim.y + blockIdx.y) * kTileVectors + blockIdx.z) * kMmaThreads +
         threadIdx.x] = {word(0), word(1), word(2), word(3)};
}

}  // namespace seqfuse::gpu::persistent::slim

namespace seqfuse::gpu::persistent::bulk {

// The same for bulk/mainloop.cuh, which explains the order. The grid is [blocks, stages,
// kWeightPanels], with a thread for every 16 bytes of a panel.
template <typename T>
__global__ void PackWeights(WeightSlice<T> slice, Plan plan, Precision precision,
                            const uint32_t* largest, uint4* packed) {
  const int count = plan.ThreadUnits(), halves = count / 2, block = blockIdx.x;
  const int row = threadIdx.x / 8, piece = threadIdx.x % 8;
  const int panel = blockIdx.y * plan.Panels() + blockIdx.z / halves;
  const int output = (row / 16 * 8 + row % 8) * count + blockIdx.z % halves * 2 + row / 8 % 2;
  const float scale = WeightScale(largest);
  const auto at = [&](int i) -> float {
    int gate = output % 4, unit = block * plan.units + output / 4 % 8 * count + output / 32;
    int column = panel * 64 + piece * 8 + i;
    bool sent = true;
    if (slice.backward) {
      const int sender = panel / halves, value = panel % halves * 8 + i;
      sent = sender < plan.blocks / kTeam;
      gate = value / count;
      unit = (block % kTeam * plan.blocks / kTeam + sender) * plan.units + piece * count +
             value % count;
      column = (block - block % kTeam) * plan.units + output;
    }
    return scale * slice.Weight(gate, unit, column, sent);
  };
  const auto word = [&](int i) { return PackWeightPair(precision, at(i), at(i + 1)); };
  const int weight_panel = (block * gridDim.y + blockIdx.y) * kWeightPanels + blockIdx.z;
  packed[weight_panel * blockDim.x + row * 8 + (piece ^ row % 8)] = {word(0), word(2), word(4),
                                                                     word(6)};
}

}  // namespace seqfuse::gpu::persistent::bulk
