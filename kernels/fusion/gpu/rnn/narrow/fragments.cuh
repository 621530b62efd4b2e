// The narrow kernel's operands. The weights are A fragments, which stay in registers. The vector is
// the B fragments, which the warps hand each other through shared memory.
//
// Lane 4 g + q of warp w has units 16 w + 2 g and the next, of the block's row q. These are rows g
// and g + 8 of its accumulators, and both columns 2 q and 2 q + 1 belong to that row. So a lane
// gets the whole sums of its own cells.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/ptx/mma.cuh"
#include "kernels/fusion/common/rnn/problem.h"
#include "kernels/fusion/gpu/rnn/common/scales.cuh"
#include "kernels/fusion/gpu/rnn/narrow/plan.h"

namespace seqfuse::gpu::persistent::narrow {

__device__ __forceinline__ int WarpOf() { return threadIdx.x / 32; }
__device__ __forceinline__ int PairOf() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int RowOf() { return threadIdx.x % kRows; }
__device__ __forceinline__ int FirstUnit() { return threadIdx.x / kRows * 2; }

// The largest of a value over the lanes that share a row.
__device__ __forceinline__ float LargestInRow(float value) {
#pragma unroll
  for (int lanes = kRows; lanes < 32; lanes *= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, lanes));
  return value;
}

__device__ __forceinline__ float FiniteSize(float value) {
  return isfinite(value) ? fabsf(value) : 0;
}

// A warp's weights: each gate's rows for its units, or backward the columns. TF32 mode has a scale
// for each warp.
template <Precision kPrecision, int kTiles>
class Weights {
 public:
  uint4 of[4][kTiles] = {};
  float unscale = 1;

  // They are floats or T, dense, and aligned in pairs.
  template <typename T, bool kBackward>
  __device__ __forceinline__ void Load(const FloatPointer& weight, const rnn::Sizes& sizes) {
    if (std::is_same_v<T, float> || weight.dtype == DType::kFloat32)
      return LoadFrom<kBackward>(static_cast<const float*>(weight.data), sizes);
    LoadFrom<kBackward>(static_cast<const T*>(weight.data), sizes);
  }

 private:
  // A lane's part of half a tile: two neighbouring columns of two neighbouring rows.
  template <typename Element>
  using Square = AlignedVector<Element, 2>[2];

  template <bool kBackward, typename Element>
  __device__ __forceinline__ void LoadFrom(const Element* weight, const rnn::Sizes& sizes) {
    const int hidden = sizes.hidden, gates = rnn::GatesOf(sizes.cell), first = 2 * RowOf();
    // What the layer lacks is read from its edge. The compiler would not overlap predicated loads.
    const int outer = min(FirstUnit(), hidden - 2);
    Square<Element> squares[2 * kTiles];
    const auto load = [&](int gate) {
      const Element* rows = weight + min(gate, gates - 1) * hidden * hidden;
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const int inner = min(i / 2 * 8 + first, hidden - 2);
        const int row = (kBackward ? inner : outer) + i % 2, column = kBackward ? outer : inner;
        squares[i / 2][i % 2] = AlignedVector<Element, 2>::LoadInput(rows + row * hidden + column);
      }
    };

    float scale = 1;
    if constexpr (kPrecision == Precision::kTf32) {
      float largest = 0;
#pragma unroll 1
      for (int gate = 0; gate < gates; ++gate) {
        load(gate);
#pragma unroll
        for (int i = 0; i < 4 * kTiles; ++i) {
          float pair[2];
          squares[i / 2][i % 2].Widen(pair);
          largest = fmaxf(largest, fmaxf(FiniteSize(pair[0]), FiniteSize(pair[1])));
        }
      }
      scale = ScaleFor(__reduce_max_sync(~0u, __float_as_uint(largest)));
      unscale = Inverse(scale);
    }

    // The gates move up through the registers, so that the loop can stay rolled.
#pragma unroll 1
    for (int gate = 0; gate < 4; ++gate) {
      load(gate);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto packed = [&](int word) {
          float values[2][2];
          for (int i = 0; i < 2; ++i) squares[2 * tile + word / 2][i].Widen(values[i]);
          const auto at = [&](int i) {
            return kBackward ? values[i][word % 2] : values[word % 2][i];
          };
          const bool exists = (FirstUnit() < hidden) & (16 * tile + word / 2 * 8 + first < hidden);
          return PackPair<OperandOf<kPrecision>>(scale * at(0), scale * at(1)) & -uint32_t{exists};
        };
#pragma unroll
        for (int i = 0; i < 3; ++i) of[i][tile] = of[i + 1][tile];
        of[3][tile] = {packed(0), packed(1), packed(2), packed(3)};
      }
    }
  }
};

// Two B fragments, of which a lane loads both at once. The swizzle halves the stores' conflicts.
struct FragmentPair {
  uint4 columns[2 * kRows][4];

  __device__ uint4 Load() const { return columns[Swizzled(PairOf())][RowOf()]; }

  // Stores the lane's two units into one of its row's two columns.
  __device__ void Store(int fragment, int column, uint32_t word) {
    uint4& vector = columns[Swizzled(2 * RowOf() + column)][PairOf() % 4];
    reinterpret_cast<uint32_t*>(&vector)[2 * fragment + PairOf() / 4] = word;
  }

 private:
  __device__ static int Swizzled(int column) { return column ^ column / 2 % 2; }
};

// The whole block calls it. What no warp stores must be zeros.
template <typename Storage>
__device__ __forceinline__ void Clear(Storage& storage) {
  for (int i = threadIdx.x; i < sizeof(Storage) / sizeof(uint4); i += blockDim.x)
    reinterpret_cast<uint4*>(&storage)[i] = {};
  __syncthreads();
}

}  // namespace seqfuse::gpu::persistent::narrow
