// The two ways in which the eight warps of a chunked kernel share a matrix of 64 rows.
//
// Matrices that are key_dim wide lie in strips, so that a lane has a pair of channels at eight
// tokens. The square ones lie in patches. In shared memory a matrix is four tiles, one below the
// other.
#pragma once

#include "kernels/funcs/reduce.cuh"
#include "kernels/funcs/tiles.cuh"
#include "kernels/fusion/gpu/mamba3/launch.h"

namespace seqfuse::gpu::mamba3 {

inline constexpr int kWarps = 8, kThreads = 32 * kWarps;
inline constexpr int kBlocks = 4;  // of 16 rows
static_assert(kChunk == 16 * kBlocks && kSlice == 16 * kBlocks);

// The bytes of a matrix of 64 rows.
template <int kColumns>
inline constexpr int kMatrixBytes = kBlocks * Tile<kColumns>::kBytes;

// A strip in 16 bits, or its transpose, which is a right operand with the rows as its inner
// dimension.
struct StripWords {
  uint32_t words[8];

  template <bool kTransposed, int kColumns>
  __device__ static StripWords Load(Tile<kColumns> tiles, int piece) {
    const uint4 low = LoadMatrices<kTransposed>(tiles.Piece(LaneIndex(), piece));
    const uint4 high = LoadMatrices<kTransposed>(tiles.Piece(LaneIndex() + 32, piece));
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  template <int kColumns>
  __device__ void Store(Tile<kColumns> tiles, int piece) const {
    StoreMatrices<false>(tiles.Piece(LaneIndex(), piece), {words[0], words[1], words[2], words[3]});
    StoreMatrices<false>(tiles.Piece(LaneIndex() + 32, piece),
                         {words[4], words[5], words[6], words[7]});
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
};

// A warp's strips of 8 columns in float32. They lie 64 columns apart, so that all warps have their
// share of the channels that turn, which come first.
template <int kDim>
struct Strips {
  static constexpr int kCount = kDim / 64;

  float values[kCount][kBlocks][4] = {};

  __device__ static int Piece(int strip) { return WarpIndex() + kWarps * strip; }
  __device__ static int PairIndex(int strip) { return 4 * Piece(strip) + LaneIndex() % 4; }
  __device__ static int Row(int i) { return 8 * i + LaneIndex() / 4; }

  __device__ Pair<float> At(int strip, int i) const {
    return {values[strip][i / 2][i % 2 * 2], values[strip][i / 2][i % 2 * 2 + 1]};
  }

  __device__ void Set(int strip, int i, const Pair<float>& pair) {
    values[strip][i / 2][i % 2 * 2] = pair.a, values[strip][i / 2][i % 2 * 2 + 1] = pair.b;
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
  __device__ void Store(Tile<kDim> tiles) const {
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      StripWords rounded;
#pragma unroll
      for (int i = 0; i < 8; ++i) rounded.Set<T>(i, At(strip, i));
      rounded.Store(tiles, Piece(strip));
    }
  }

  // Adds `left` times `right`, with `left` transposed if kTransposed. If kLower, `left` has only
  // zeros above its diagonal. Any `weights` multiply the rows of `right`.
  template <typename T, bool kTransposed, bool kLower, bool kWeighted = false>
  __device__ __forceinline__ void AddProduct(Tile<64> left, Tile<kDim> right,
                                             const float* weights = nullptr) {
    StripWords operands[kCount];
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip)
      operands[strip] = StripWords::Load<true>(right, Piece(strip));
#pragma unroll
    for (int i = 0; kWeighted && i < 8; ++i) {
      const float2 by = *reinterpret_cast<const float2*>(weights + 8 * i + LaneIndex() % 4 * 2);
#pragma unroll
      for (StripWords& operand : operands) {
        operand.Set<T>(i, {by.x * operand.At<T>(i).a, by.y * operand.At<T>(i).b});
      }
    }
#pragma unroll
    for (int inner = 0; inner < kBlocks; ++inner) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (kLower && (kTransposed ? inner < block : inner > block)) continue;
        const Left a = kTransposed ? (left + inner).AsLeftT(block) : (left + block).AsLeft(inner);
#pragma unroll
        for (int strip = 0; strip < kCount; ++strip) {
          Mma<T>(values[strip][block], a.words,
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

// A warp's 16 rows and 32 columns in float32. The two warps of a scheduler have a high and a low
// patch, which evens out their work on a triangle.
struct Patch {
  Square squares[2];

  __device__ static int Half() { return WarpIndex() / kBlocks; }
  __device__ static int Block() { return Half() ? kWarps - 1 - WarpIndex() : WarpIndex(); }
  __device__ static int Index(int square) { return 2 * Half() + square; }
  __device__ static bool IsAboveDiagonal() { return Index(0) > Block(); }

  // Of the lane's value number i, of 16.
  __device__ static int Row(int i) { return 16 * Block() + Square::Row(i % 8); }
  __device__ static int Column(int i) { return 32 * Half() + i / 8 * 16 + Square::Column(i % 8); }

  __device__ float& operator[](int i) { return squares[i / 8][i % 8]; }
  __device__ float operator[](int i) const { return squares[i / 8][i % 8]; }

  template <typename T>
  __device__ static Patch Load(Tile<64> tiles) {
    return {{Square::Widen<T>((tiles + Block()).AsLeft(Index(0))),
             Square::Widen<T>((tiles + Block()).AsLeft(Index(1)))}};
  }

  template <typename T>
  __device__ void Store(Tile<64> tiles) const {
#pragma unroll
    for (int square = 0; square < 2; ++square)
      (tiles + Block()).Store(squares[square].Round<T>(), Index(square));
  }

  // `left` times the transpose of `right`.
  template <typename T, int kColumns>
  __device__ __forceinline__ static Patch Product(Tile<kColumns> left, Tile<kColumns> right) {
    Patch product;
#pragma unroll
    for (int inner = 0; inner < kColumns / 16; ++inner) {
      const Left a = (left + Block()).AsLeft(inner);
#pragma unroll
      for (int square = 0; square < 2; ++square) {
        product.squares[square].AddProduct<T>(a, (right + Index(square)).AsRight(inner));
      }
    }
    return product;
  }

  // Adds `lower` times `right`, with `lower` transposed if kTransposed. It has only zeros above its
  // diagonal, and is not read there.
  template <typename T, bool kTransposed>
  __device__ __forceinline__ void AddProduct(Tile<64> lower, Tile<64> right) {
#pragma unroll
    for (int inner = 0; inner < kBlocks; ++inner) {
      if (kTransposed ? inner < Block() : inner > Block()) continue;
      const Left a =
          kTransposed ? (lower + inner).AsLeftT(Block()) : (lower + Block()).AsLeft(inner);
#pragma unroll
      for (int square = 0; square < 2; ++square) {
        squares[square].AddProduct<T>(a, (right + inner).AsRightT(Index(square)));
      }
    }
  }

  __device__ void ScaleRows(const float* factors) {
    const float by[] = {factors[Row(0)], factors[Row(2)]};
#pragma unroll
    for (int i = 0; i < 16; ++i) (*this)[i] *= by[i / 2 % 2];
  }

  // The products of the lane's two rows with those of `other`, in all four lanes of a row.
  __device__ float2 RowDots(const Patch& other) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i / 2 % 2] += (*this)[i] * other[i];
    return {GroupSum(sums[0], 4), GroupSum(sums[1], 4)};
  }

  __device__ static void StoreRows(const float2& values, float* to) {
    if (LaneIndex() % 4 == 0) to[Row(0)] = values.x, to[Row(2)] = values.y;
  }
};

}  // namespace seqfuse::gpu::mamba3
