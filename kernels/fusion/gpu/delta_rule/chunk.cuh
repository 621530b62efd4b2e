// The part of a chunk's work that does not depend on the state. Both passes do it alike.
//
// With c the running sum of log d in the chunk, and one token in each row,
//
//   A = a exp(c before the token),  R = r exp(c),  B = b exp(-c),  K = k exp(-c)
//   Aab, Aak = A B^T, A K^T below the diagonal      Arb, Ark = R B^T, R K^T from the diagonal down
//   U = (I - Aab)^-1 (A S^T + Aak V),  Y = R S^T + Arb U + Ark V,  S' = (S + U^T B + V^T K) exp(c)
//
// A and R are also multiplied by kScale, and B, K and S divided by it, which centres the factors
// in the operands' range. From the first chunk in which they still leave it, and always in float32,
// a block goes on in a second mainloop, in which levels.cuh prepares the chunks. There an operand
// that is not finite would spread to earlier tokens, so recurrent_chunk.cuh runs such a chunk.
#pragma once

#include "kernels/funcs/ptx/math.cuh"
#include "kernels/funcs/ptx/predicated.cuh"
#include "kernels/fusion/gpu/delta_rule/block.cuh"

namespace seqfuse::gpu::rwkv7 {

// kLargestExponent is the largest -c, in bits. RWKV-7's own decays stay within 14.001, and log
// decays of at least -5 within 115.5.
template <typename T>
struct Range {
  static constexpr bool kWide = std::is_same_v<T, BFloat16>;
  static constexpr int kScaleBits = sizeof(T) == 4 ? 0 : kWide ? 58 : 6;
  static constexpr float kScale = uint64_t{1} << kScaleBits;
  static constexpr float kLargestExponent = kWide ? 116 : 14.1f;
};

enum { kScaledA, kScaledR, kScaledB, kScaledK, kScaledTiles };
enum { kAb, kAk, kRb, kRk, kGrams };  // kAb's tile holds the transpose of (I - Aab)^-1

// In 16 bits the four scaled tiles make a panel of wgmma.cuh for each 64 channels.
struct ScaledTile {
  static_assert(kScaledTiles * kChunk == 64);

  Tile<64> first;

  __device__ FragmentA LoadA(unsigned index) const { return Around(index).LoadA(index % 4); }
  __device__ FragmentA LoadTransposedA(unsigned index) const {
    return Around(index).LoadTransposedA(index % 4);
  }
  __device__ FragmentB LoadB(unsigned index) const { return Around(index).LoadB(index % 4); }
  __device__ FragmentB LoadTransposedB(unsigned index) const {
    return Around(index).LoadTransposedB(index % 4);
  }
  __device__ void Store(const FragmentA& a, unsigned index) const {
    Around(index).Store(a, index % 4);
  }
  __device__ void StoreTransposed(const FragmentA& a, unsigned index) const {
    Around(index).StoreTransposed(a, index % 4);
  }

 private:
  __device__ Tile<64> Around(unsigned index) const { return first + index / 4 * kScaledTiles; }
};

template <typename S>
struct ChunkMemory {
  char scaled[kScaledTiles * S::KeyTile::kBytes];
  char grams[kGrams * S::GramTile::kBytes];
  float aab[kChunk][8 + 4];                   // the two blocks on its diagonal
  float decays[S::kFloat ? 2 : 1][S::kKeys];  // of the whole chunk, in float32 as a Decay's parts
  Iterators iterators;

  __device__ auto Scaled(int index) {
    if constexpr (S::kFloat || S::kKeys == 64) {
      return typename S::KeyTile{scaled} + index;
    } else {
      return ScaledTile{Tile<64>{scaled} + index};
    }
  }

  __device__ typename S::GramTile Gram(int index) { return typename S::GramTile{grams} + index; }

  // Multiplies a tile of the state, or of its gradient, by the chunk's decays.
  __device__ void ApplyDecays(Accumulator& tile, int index) const {
    if constexpr (S::kFloat) {
      Accumulator rest = tile;
      rest.ScaleColumns(decays[1] + 16 * index);
      tile.ScaleColumns(decays[0] + 16 * index);
      tile = Accumulator::From([&](int i) { return tile[i] + rest[i]; });
    } else {
      tile.ScaleColumns(decays[0] + 16 * index);
    }
  }

  __device__ void ApplyDecays(typename S::State& state) const {
#pragma unroll
    for (int i = 0; i < S::kKeyTiles; ++i) ApplyDecays(state.tiles[i], i);
  }
};

// log d at a tile's 16 channels and 16 tokens, and its derivative by w.
struct LogDecays {
  Accumulator values, slopes;

  template <bool kTokensAreRows, typename S>
  __device__ __forceinline__ static LogDecays Of(const Block<S>& block, Tiles<S> tiles,
                                                 int tile_index) {
    constexpr float kBits = M_LOG2E;
    const auto tile = tiles.Key(kW);
    LogDecays logs;
    if (!block.HasWideW()) {
      logs.values = Accumulator::Widen<typename S::T>(
          kTokensAreRows ? tile.LoadA(tile_index) : tile.LoadTransposedA(tile_index));
    } else {
      logs.values = Accumulator::From([&](int i) {
        const int row = Accumulator::Row(i), column = Accumulator::Column(i);
        return kTokensAreRows ? tiles.WideW(row, 16 * tile_index + column)
                              : tiles.WideW(column, 16 * tile_index + row);
      });
    }
    if (block.p.decay == DecayForm::kDoubleExp) {
      logs.values = logs.slopes =
          Accumulator::From([&](int i) { return -Exp2(kBits * logs.values[i]); });
    } else if (block.p.decay == DecayForm::kLogit) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sigmoid = Reciprocal(1 + Exp2(-kBits * logs.values[i]));
        logs.values[i] = float(-kLogitReach) * sigmoid;
        logs.slopes[i] = logs.values[i] - logs.values[i] * sigmoid;
      }
    } else {
      logs.slopes = Accumulator::From([](int) { return 1; });
    }
    return logs;
  }
};

// Stores w's gradient, which has the channels as its rows, in w's place.
template <typename S>
__device__ __forceinline__ void StoreDecayGrads(const Accumulator& grads, const Block<S>& block,
                                                Tiles<S> tiles, int tile_index) {
  if (!block.HasWideW())
    return tiles.Key(kW).StoreTransposed(grads.Round<typename S::T>(), tile_index);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    tiles.WideW(Accumulator::Column(i), 16 * tile_index + Accumulator::Row(i)) = grads[i];
}

// The factors of a tile's 16 channels, which are the rows; the tokens are the columns.
struct Factors {
  Accumulator of_a, of_r, of_keys;
  Accumulator slopes;  // of log d by w
};

// It also sets the channels' decays. Returns whether a factor leaves the range.
template <typename S>
__device__ __forceinline__ bool FindFactors(const Block<S>& block, Tiles<S> tiles, int tile_index,
                                            ChunkMemory<S>& memory, Factors& factors) {
  using T = typename S::T;
  constexpr float kBits = M_LOG2E, kScaleBits = Range<T>::kScaleBits;
  const auto [logs, slopes] = LogDecays::Of<false>(block, tiles, tile_index);
  factors.slopes = slopes;
  bool out_of_range = false;
  if (block.p.decay == DecayForm::kLog) {
#pragma unroll
    for (int i = 0; i < 8; ++i) out_of_range |= logs[i] > 0;
  }

  const RowScan scan(logs);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float bits =
        fmaf(i % 2 ? scan.before[i] + logs[i] : scan.before[i + 1], kBits, kScaleBits);
    factors.of_r[i] = Exp2(bits);
    factors.of_keys[i] = Exp2(-bits);
    factors.of_a[i] = i % 2 ? factors.of_r[i - 1] : Exp2(fmaf(scan.before[i], kBits, kScaleBits));
  }
  const float total = kBits * (LaneIndex() % 2 ? scan.totals[1] : scan.totals[0]);
  out_of_range |= !(total >= -Range<T>::kLargestExponent);
  if (LaneIndex() % 4 < 2)
    memory.decays[0][16 * tile_index + LaneIndex() / 4 + LaneIndex() % 2 * 8] = Exp2(total);
  if (const float scale = block.p.scale; scale != 1) {
    factors.of_r = Accumulator::From([&](int i) { return scale * factors.of_r[i]; });
  }

  return out_of_range;
}

// Sets the scaled tiles' columns of the warp's channels, and keeps the factors of the last part.
// Returns whether a factor leaves the range.
template <typename S>
__device__ __forceinline__ bool ScaleChunk(const Block<S>& block, Tiles<S> tiles,
                                           ChunkMemory<S>& memory, Factors& factors) {
  using T = typename S::T;
  bool out_of_range = false;
#pragma unroll 2
  for (int part = 0; part < S::kTilesPerWarp; ++part) {
    const int tile_index = part * S::kWarps + WarpIndex();
    out_of_range |= FindFactors(block, tiles, tile_index, memory, factors);
    const auto read = [&](int input) {
      return Accumulator::Widen<T>(tiles.Key(input).LoadTransposedA(tile_index));
    };
    const Accumulator a = read(kA), r = read(kR), b = read(kB), k = read(kK);
    const auto write = [&](int tile, const Accumulator& values, const Accumulator& by) {
      memory.Scaled(tile).StoreTransposed(Product(values, by).Round<T>(), tile_index);
    };
    write(kScaledA, a, factors.of_a);
    write(kScaledR, r, factors.of_r);
    write(kScaledB, b, factors.of_keys);
    write(kScaledK, k, factors.of_keys);
  }
  return out_of_range;
}

// The other warps wait for this. With D the inverse for the two blocks on the diagonal, of which a
// lane finds one column in float32, and C the block below them, (I - Aab)^-1 = D + D C D.
template <typename S>
__device__ __forceinline__ void Invert(const Accumulator& aab, ChunkMemory<S>& memory) {
  using T = typename S::T;
  int lane = LaneIndex();
  FenceOperand(lane);  // or the identity's entries would be kept from chunk to chunk
#pragma unroll
  for (int i : {0, 6})
    *reinterpret_cast<float2*>(&memory.aab[Accumulator::Row(i)][Accumulator::Column(0)]) = {
        aab[i], aab[i + 1]};
  __syncwarp();
  const int half = lane / 8 % 2;
  float column[8];
#pragma unroll
  for (int t = 0; t < 8; ++t) {
    column[t] = t == lane % 8 && lane < kChunk;  // the other lanes fill in zeros
#pragma unroll
    for (int s = 0; s < t; s += 4) {
      const float4 four = *reinterpret_cast<const float4*>(&memory.aab[8 * half + t][s]);
      const float row[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4 && s + i < t; ++i) column[t] = fmaf(row[i], column[s + i], column[t]);
    }
  }
  const auto tile = memory.Gram(kAb);
  constexpr int kWidth = kWidestAccess / sizeof(T), kVectors = 8 / kWidth;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    char* vector = tile.Vector(lane % kChunk, (half ^ lane / kChunk) * kVectors + i);
    AlignedVector<T, kWidth>::Round(column + i * kWidth).Store(reinterpret_cast<T*>(vector));
  }
  __syncwarp();
  const auto inverse = tile.LoadTransposedB();
  const Accumulator below = Accumulator::From([&](int i) { return i / 2 == 1 ? aab[i] : 0; });
  Accumulator inner, corner;
  inner.Mma<T>(tile.LoadA(), AsB(below.Round<T>()));
  corner.Mma<T>(inner.Round<T>(), inverse);
  __syncwarp();
  AlignedVector<T, 2>::Round(corner.halves[1])
      .Store(&tile.template At<T>(lane / 4, 8 + lane % 4 * 2));
}

// Four warps each make one Gram matrix. Their roles rotate, since the inverse is the most work.
template <typename S>
__device__ __forceinline__ int GramRole(int chunk) {
  static_assert(S::kWarps >= kGrams);
  return unsigned(WarpIndex() + chunk) % S::kWarps;
}

// Returns whether an entry is not finite. The entries above the diagonal count for nothing else.
template <typename S>
__device__ __forceinline__ bool StoreGram(int role, const Accumulator& gram,
                                          ChunkMemory<S>& memory) {
  float zero = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) zero = fmaf(gram[i], 0, zero);
  if (role == kAb) {
    Invert(gram, memory);
  } else {
    memory.Gram(role).Store(gram.Lower(role == kAk).Round<typename S::T>());
  }
  return zero != 0;
}

template <typename S>
__device__ __forceinline__ Accumulator GramOfScaled(int role, ChunkMemory<S>& memory) {
  const auto left = memory.Scaled(kScaledA + role / 2), right = memory.Scaled(kScaledB + role % 2);
  Accumulator gram;
#pragma unroll
  for (int i = 0; i < S::kKeyTiles; ++i) gram.Mma<typename S::T>(left.LoadA(i), right.LoadB(i));
  return gram;
}

// Whether U might overflow as an operand, from `x` = S A^T. That takes a large state in float16.
template <typename T>
__device__ __forceinline__ bool MayOverflow(const Accumulator& x) {
  constexpr float kLargest = 4096;
  bool found = false;
#pragma unroll
  for (int i = 0; std::is_same_v<T, Float16> && i < 8; ++i) found |= !(fabsf(x[i]) <= kLargest);
  return found;
}

// U^T for the warp's rows, from `x` = S A^T and `values` = V^T.
template <typename S, typename T = typename S::T>
__device__ __forceinline__ OperandOf<T> Solve(Accumulator x, const OperandOf<typename S::T>& values,
                                              ChunkMemory<S>& memory) {
  x.Mma<T>(values, memory.Gram(kAk).LoadB());
  Accumulator u;
  u.Mma<T>(x.Round<T>(), memory.Gram(kAb).LoadTransposedB());
  return u.Round<T>();
}

}  // namespace seqfuse::gpu::rwkv7
