// Lays the recurrent weights out as the persistent blocks hold them, in 8-byte pieces:
// [blocks][warp_tiles][pieces][kProductThreads].
//
// A block multiplies a vector by a [hidden, units, 4] slice, which gives four sums for each unit:
//
//   forward    the unit's four gates, from h
//   backward   from the gradients of one gate, shares of h's gradient for the units of each block
//              in the team. Block b takes gate b % gates
//
// A GRU's fourth sum is 0. TF32 has float16's mantissa, so its weights are kept as float16, scaled
// by a power of two that puts the largest near the top of the range.
#pragma once

#include "kernels/funcs/aligned_vector.h"
#include "kernels/fusion/gpu/rnn/launch.h"

namespace seqfuse::gpu::persistent {

struct WeightSlice {
  rnn::View weight;
  int hidden, gates, units;
  bool backward;

  // Column n of the tensor cores' tile number `pair` is sum 2 (pair % 2) + n % 2 of the unit at a
  // place. A cell thread's two units are 8 places apart, which avoids bank conflicts.
  __device__ float At(int inner, int pair, int column) const {
    const int sum = pair % 2 * 2 + column % 2, place = pair / 2 * 4 + column / 2;
    const int local = units > 8 ? place % 8 * 2 + place / 8 : place;
    const int block = blockIdx.x, gate = backward ? block % gates : sum;
    const int unit = (backward ? block - gate + sum : block) * units + local;
    if (sum >= gates || unit >= hidden || inner >= hidden) return 0;
    return backward ? weight.At<float>(gate * hidden + inner, unit)
                    : weight.At<float>(gate * hidden + unit, inner);
  }
};

// Raises `largest`, which starts as 0, to the bits of the largest finite weight. The grid is
// [rows].
static __global__ void FindLargest(rnn::View weight, int columns, uint32_t* largest) {
  float found = 0;
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    const float size = fabsf(weight.At<float>(blockIdx.x, column));
    if (isfinite(size)) found = fmaxf(found, size);
  }
  const uint32_t in_warp = __reduce_max_sync(~0u, __float_as_uint(found));
  if (threadIdx.x % 32 == 0 && in_warp > __ldcg(largest)) atomicMax(largest, in_warp);
}

// The grid is [blocks, warp_tiles, pieces], with kProductThreads threads.
static __global__ void PackWeights(WeightSlice slice, Shape shape, const uint32_t* largest,
                                   uint2* packed) {
  const int lane = threadIdx.x % 32, tile = blockIdx.y * kWarps + threadIdx.x / 32,
            piece = blockIdx.z;
  const int inner = (4 * tile + lane % 4) * shape.TileUnits() / 4;
  const bool scaled = shape.precision == Precision::kTf32;
  float four[4];
  for (int i = 0; i < 4; ++i) {
    const int step = shape.IsHalf() ? i : i % 2, pair = scaled ? 2 * piece + i / 2 : piece;
    four[i] = slice.At(inner + step, pair, lane / 4) * (scaled ? WeightScale(*largest) : 1);
  }
  uint2 words{__float_as_uint(four[0]), __float_as_uint(four[1])};
  if (shape.precision == Precision::kBFloat16) {
    words = {PackPair<BFloat16>(four[0], four[1]), PackPair<BFloat16>(four[2], four[3])};
  } else if (shape.precision != Precision::kFloat32) {
    words = {PackPair<Float16>(four[0], four[1]), PackPair<Float16>(four[2], four[3])};
  }
  packed[((blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + piece) * kProductThreads +
         threadIdx.x] = words;
}

}  // namespace seqfuse::gpu::persistent

namespace seqfuse::gpu::cluster {

// The same for cluster_product.cuh. The grid is [blocks, kWeightVectors], with kProductThreads
// threads.
static __global__ void PackWeights(persistent::WeightSlice slice, Precision precision,
                                   const uint32_t* largest, uint4* packed) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, input = blockIdx.y / 8,
            output = blockIdx.y / 2 % 4;
  const float scale = precision == Precision::kTf32 ? persistent::WeightScale(*largest) : 1;
  const auto at = [&](int word, int i) -> float {
    const int outer = lane / 4 * 2 + word % 2,
              inner = lane % 4 * 8 + blockIdx.y % 2 * 4 + word / 2 * 2 + i;
    const int gate = slice.backward ? input : output;
    const int unit = blockIdx.x * kUnits + (slice.backward ? inner : warp % 2 * 16 + outer);
    const int column = slice.backward ? (warp + output * kWarps) * 16 + outer
                                      : (warp / 2 + input * kQuarters) * kUnits + inner;
    if (gate >= slice.gates || unit >= slice.hidden || column >= slice.hidden) return 0;
    return scale * slice.weight.At<float>(gate * slice.hidden + unit, column);
  };
  const auto word = [&](int index) {
    const float low = at(index, 0), high = at(index, 1);
    return precision == Precision::kBFloat16 ? PackPair<BFloat16>(low, high)
                                             : PackPair<Float16>(low, high);
  };
  packed[(blockIdx.x * kWeightVectors + blockIdx.y) * kProductThreads + threadIdx.x] = {
      word(0), word(1), word(2), word(3)};
}

}  // namespace seqfuse::gpu::cluster
