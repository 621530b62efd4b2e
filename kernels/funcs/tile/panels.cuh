// Matrices of 64 rows, which two warpgroups share. In shared memory they lie in panels of 64
// columns.
//
// In registers a warp has either strips of all rows, so that a lane has a pair of channels at eight
// tokens, or 16 rows of half a panel, as wgmma leaves them.
#pragma once

#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/core/rotation.h"
#include "kernels/funcs/tile/tiles.cuh"

namespace seqfuse::gpu {

struct alignas(1024) Panel {
  static constexpr int kBlocks = 4;  // of 16 rows
  static constexpr int kWarps = 8, kVectors = 64 * 64 / 8;

  uint4 vectors[kVectors];

  __device__ Tile<64> Rows(int block = 0) {
    return Tile<64>{reinterpret_cast<char*>(vectors)} + block;
  }
};

// A strip in 16 bits, or its transpose, which is a right operand with the rows as its inner
// dimension.
struct StripFragment {
  uint32_t words[8];

  // The warp's strip of the panel.
  template <bool kTransposed>
  __device__ static StripFragment Load(Panel& panel) {
    const uint4 low = Ldmatrix<kTransposed>(Own(panel, 0)),
                high = Ldmatrix<kTransposed>(Own(panel, 2));
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ void Store(Panel& panel) const {
    Stmatrix<false>(Own(panel, 0), {words[0], words[1], words[2], words[3]});
    Stmatrix<false>(Own(panel, 2), {words[4], words[5], words[6], words[7]});
  }

  template <typename T>
  __device__ Pair<float> At(int i) const {
    Pair<float> pair;
    UnpackPair<T>(words[i], pair.a, pair.b);
    return pair;
  }

  template <typename T>
  __device__ void Set(int i, const Pair<float>& pair) {
    words[i] = PackPair<T>(pair.a, pair.b);
  }

 private:
  __device__ static char* Own(Panel& panel, int block) {
    return panel.Rows(block).Vector(LaneIndex(), WarpIndex());
  }
};

// A warp's strips of 8 columns in float32. They lie 64 columns apart, one in each panel.
template <int kDim>
struct StripAccumulator {
  static constexpr int kBlocks = Panel::kBlocks, kCount = kDim / 64, kValues = 16 * kCount;
  static_assert(kDim % 64 == 0);

  float values[kCount][kBlocks][4] = {};

  __device__ static int Vector(int strip) { return WarpIndex() + Panel::kWarps * strip; }
  __device__ static int PairIndex(int strip) { return 4 * Vector(strip) + LaneIndex() % 4; }
  __device__ static int Row(int i) { return 8 * i + LaneIndex() / 4; }

  // The row and the column of the lane's value number i.
  __device__ static int2 Position(int i) { return {Row(i / 2 % 8), 2 * PairIndex(i / 16) + i % 2}; }

  __device__ float& operator[](int i) { return values[i / 16][i / 4 % 4][i % 4]; }
  __device__ float operator[](int i) const { return values[i / 16][i / 4 % 4][i % 4]; }

  __device__ Pair<float> At(int strip, int i) const {
    return {values[strip][i / 2][i % 2 * 2], values[strip][i / 2][i % 2 * 2 + 1]};
  }

  __device__ void Set(int strip, int i, const Pair<float>& pair) {
    values[strip][i / 2][i % 2 * 2] = pair.a;
    values[strip][i / 2][i % 2 * 2 + 1] = pair.b;
  }

  // Multiplies the lane's row number i by `factor(i)`.
  template <typename Factor>
  __device__ void Scale(const Factor& factor) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float by = factor(i);
#pragma unroll
      for (int strip = 0; strip < kCount; ++strip)
        Set(strip, i, {by * At(strip, i).a, by * At(strip, i).b});
    }
  }

  template <typename T>
  __device__ void Store(Panel* panels) const {
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      StripFragment rounded;
#pragma unroll
      for (int i = 0; i < 8; ++i) rounded.Set<T>(i, At(strip, i));
      rounded.Store(panels[strip]);
    }
  }

  // Adds `left` times `right`, with `left` transposed if kTransposed. If kLower, `left` has only
  // zeros above its diagonal. Any `weights` multiply the rows of `right`.
  template <typename T, bool kTransposed, bool kLower, bool kWeighted = false>
  __device__ __forceinline__ void Mma(Panel& left, Panel* right, const float* weights = nullptr) {
    StripFragment operands[kCount];
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip)
      operands[strip] = StripFragment::Load<true>(right[strip]);
#pragma unroll
    for (int i = 0; kWeighted && i < 8; ++i) {
      const float2 by = *reinterpret_cast<const float2*>(weights + 8 * i + LaneIndex() % 4 * 2);
#pragma unroll
      for (StripFragment& operand : operands) {
        operand.Set<T>(i, {by.x * operand.At<T>(i).a, by.y * operand.At<T>(i).b});
      }
    }
#pragma unroll
    for (int inner = 0; inner < kBlocks; ++inner) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (kLower && (kTransposed ? inner < block : inner > block)) continue;
        const FragmentA a =
            kTransposed ? left.Rows(inner).LoadTransposedA(block) : left.Rows(block).LoadA(inner);
#pragma unroll
        for (int strip = 0; strip < kCount; ++strip) {
          gpu::Mma<T>(values[strip][block], a.words,
                      {operands[strip].words[2 * inner], operands[strip].words[2 * inner + 1]});
        }
      }
    }
  }
};

// Sums over the rows, of a value that a lane has at each of its rows of a strip.
struct StripScan {
  float through[8];  // up to and with each row
  float total = 0;

  __device__ explicit StripScan(const float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float sum = values[i];
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(~0u, sum, distance);
        if (LaneIndex() >= distance) sum += earlier;
      }
      through[i] = total + sum;
      total += __shfl_sync(~0u, sum, LaneIndex() | 28);
    }
  }
};

// The sum over the eight lanes that share a column.
__device__ __forceinline__ float ColumnSum(float value) {
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// A warp's 16 rows and 32 columns in float32. Each half of the columns is a warpgroup's.
//
// A product may still be in flight when its call returns. It comes between `WarpgroupArrive`
// and `WarpgroupCommitBatch`, and its result is there after `WarpgroupWait`.
struct PanelAccumulator : WarpAccumulator<2> {
  static constexpr int kBlocks = Panel::kBlocks;

  __device__ static int Half() { return WarpIndex() / kBlocks; }
  __device__ static int Block() { return WarpIndex() % kBlocks; }
  __device__ static int Index(int tile) { return 2 * Half() + tile; }
  __device__ static bool IsAboveDiagonal() { return Index(0) > Block(); }

  // Of the lane's value number i, of 16.
  static int2 Position(int i) = delete;
  __device__ static int Row(int i) { return 16 * Block() + Accumulator::Row(i % 8); }
  __device__ static int Column(int i) {
    return 32 * Half() + i / 8 * 16 + Accumulator::Column(i % 8);
  }

  template <typename T>
  __device__ static PanelAccumulator Load(Panel& panel) {
    PanelAccumulator loaded;
#pragma unroll
    for (int tile = 0; tile < 2; ++tile)
      loaded.tiles[tile] = Accumulator::Widen<T>(panel.Rows(Block()).LoadA(Index(tile)));
    return loaded;
  }

  template <typename T>
  __device__ void Store(Panel& panel) const {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile)
      panel.Rows(Block()).Store(tiles[tile].Round<T>(), Index(tile));
  }

  // Sets it to `left` times the transpose of `right`, which are kPanels wide.
  template <typename T, int kPanels>
  __device__ __forceinline__ void SetToProduct(Panel* left, Panel* right) {
    if constexpr (kHasWgmma) {
      const SmemDescriptor a = SmemDescriptor::Of(left), b = SmemDescriptor::Of(right, 32 * Half());
#pragma unroll
      for (int i = 0; i < kPanels * kBlocks; ++i) {
        const int row = i / kBlocks * 64, column = i % kBlocks * 16;
        Wgmma<T, false, false>(*this, a.At(row, column), b.At(row, column), i > 0);
      }
    } else {
      *this = {};
#pragma unroll
      for (int i = 0; i < kPanels * kBlocks; ++i) {
        const int panel = i / kBlocks, inner = i % kBlocks;
        const FragmentA a = left[panel].Rows(Block()).LoadA(inner);
#pragma unroll
        for (int tile = 0; tile < 2; ++tile)
          tiles[tile].Mma<T>(a, right[panel].Rows(Index(tile)).LoadB(inner));
      }
    }
  }

  // Adds `lower` times `right`, with `lower` transposed if kTransposed. It has only zeros above its
  // diagonal.
  template <typename T, bool kTransposed>
  __device__ __forceinline__ void Mma(Panel& lower, Panel& right) {
    if constexpr (kHasWgmma) {
      const SmemDescriptor a = SmemDescriptor::Of(&lower),
                           b = SmemDescriptor::Of(&right, 0, 32 * Half());
#pragma unroll
      for (int inner = 0; inner < 64; inner += 16) {
        Wgmma<T, kTransposed, true>(*this, kTransposed ? a.At(inner, 0) : a.At(0, inner),
                                    b.At(inner, 0), true);
      }
    } else {
#pragma unroll
      for (int inner = 0; inner < kBlocks; ++inner) {
        if (kTransposed ? inner < Block() : inner > Block()) continue;
        const FragmentA a = kTransposed ? lower.Rows(inner).LoadTransposedA(Block())
                                        : lower.Rows(Block()).LoadA(inner);
#pragma unroll
        for (int tile = 0; tile < 2; ++tile)
          tiles[tile].Mma<T>(a, right.Rows(inner).LoadTransposedB(Index(tile)));
      }
    }
  }

  __device__ void ScaleRows(const float* factors) {
    const float by[] = {factors[Row(0)], factors[Row(2)]};
#pragma unroll
    for (int i = 0; i < 16; ++i) (*this)[i] *= by[i / 2 % 2];
  }

  // The products of the lane's two rows with those of `other`, in all four lanes of a row.
  __device__ float2 RowDots(const PanelAccumulator& other) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i / 2 % 2] += (*this)[i] * other[i];
    return {GroupSum(sums[0], 4), GroupSum(sums[1], 4)};
  }

  __device__ static void StoreRows(const float2& values, float* to) {
    if (LaneIndex() % 4 == 0) {
      to[Row(0)] = values.x;
      to[Row(2)] = values.y;
    }
  }
};

}  // namespace seqfuse::gpu
