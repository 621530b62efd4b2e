// The part of a chunk's work that does not depend on the state. Both passes do it alike.
//
// With c the running sum of log d in the chunk, and one token in each row,
//
//   A = a exp(c before the token),  R = r exp(c),  B = b exp(-c),  K = k exp(-c)
//   Aab, Aak = A B^T, A K^T below the diagonal      Arb, Ark = R B^T, R K^T from the diagonal down
//   U = (I - Aab)^-1 (A S^T + Aak V),  Y = R S^T + Arb U + Ark V,  S' = (S + U^T B + V^T K) exp(c)
//
// A and R are also multiplied by kScale, and B, K and S divided by it, which centres the factors
// in the operands' range. A chunk is out of range if they still leave it, or if an input is not
// finite, which the products would spread to earlier tokens. recurrent_chunk.cuh runs those.
#pragma once

#include "kernels/funcs/ptx/math.cuh"
#include "kernels/fusion/gpu/delta_rule/block.cuh"

namespace seqfuse::gpu::rwkv7 {

// kLargestExponent is the largest -c, in bits. RWKV-7's own decays stay within 14.001.
template <typename T>
struct Range {
  static constexpr bool kWide = std::is_same_v<T, BFloat16>;
  static constexpr float kScaleBits = kWide ? 56 : 6, kScale = kWide ? 0x1p56f : 0x1p6f;
  static constexpr float kLargestExponent = kWide ? 110 : 14.1f;
};

enum { kScaledA, kScaledR, kScaledB, kScaledK, kScaledTiles };
enum { kAb, kAk, kRb, kRk, kGrams };  // kAb's tile holds the transpose of (I - Aab)^-1

// The four scaled tiles make a panel of wgmma.cuh for each 64 channels.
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
  __device__ void StoreTransposed(const FragmentA& a, unsigned index) const {
    Around(index).StoreTransposed(a, index % 4);
  }

 private:
  __device__ Tile<64> Around(unsigned index) const { return first + index / 4 * kScaledTiles; }
};

template <int kKeys>
struct ChunkMemory {
  char scaled[kScaledTiles * Tile<kKeys>::kBytes];
  char grams[kGrams * Tile<16>::kBytes];
  float aab[kChunk][8 + 4];  // the two blocks on its diagonal
  float decays[kKeys];       // of the whole chunk
  Iterators iterators;

  __device__ auto Scaled(int index) {
    return std::conditional_t<kKeys == 64, Tile<64>, ScaledTile>{Tile<64>{scaled} + index};
  }
  __device__ Tile<16> Gram(int index) { return Tile<16>{grams} + index; }
};

// The factors of a tile's 16 channels, which are the rows; the tokens are the columns.
struct Factors {
  Accumulator of_a, of_r, of_keys;
  Accumulator slopes;  // of log d by w
};

// It also sets the channels' decays. Returns whether it finds the chunk out of range.
template <typename T, int kKeys>
__device__ __forceinline__ bool FindFactors(const Block<T, kKeys>& block, Tiles<kKeys> tiles,
                                            int tile_index, ChunkMemory<kKeys>& memory,
                                            Factors& factors) {
  constexpr float kBits = M_LOG2E;
  Accumulator logs =
      !block.HasWideW()
          ? Accumulator::Widen<T>(tiles.Key(kW).LoadTransposedA(tile_index))
          : Accumulator::From([&](int i) {
              return tiles.WideW(Accumulator::Column(i), 16 * tile_index + Accumulator::Row(i));
            });
  bool out_of_range = false;
  if (block.p.decay == DecayForm::kDoubleExp) {
    logs = factors.slopes = Accumulator::From([&](int i) { return -Exp2(kBits * logs[i]); });
  } else if (block.p.decay == DecayForm::kLogit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float sigmoid = Reciprocal(1 + Exp2(-kBits * logs[i]));
      logs[i] = float(-kLogitReach) * sigmoid;
      factors.slopes[i] = logs[i] - logs[i] * sigmoid;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      out_of_range |= logs[i] > 0;
      factors.slopes[i] = 1;
    }
  }

  const RowScan scan(logs);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float bits =
        fmaf(i % 2 ? scan.before[i] + logs[i] : scan.before[i + 1], kBits, Range<T>::kScaleBits);
    factors.of_r[i] = Exp2(bits);
    factors.of_keys[i] = Exp2(-bits);
    factors.of_a[i] =
        i % 2 ? factors.of_r[i - 1] : Exp2(fmaf(scan.before[i], kBits, Range<T>::kScaleBits));
  }
  const float total = kBits * (LaneIndex() % 2 ? scan.totals[1] : scan.totals[0]);
  out_of_range |= !(total >= -Range<T>::kLargestExponent);
  if (LaneIndex() % 4 < 2)
    memory.decays[16 * tile_index + LaneIndex() / 4 + LaneIndex() % 2 * 8] = Exp2(total);
  if (const float scale = block.p.scale; scale != 1) {
    factors.of_r = Accumulator::From([&](int i) { return scale * factors.of_r[i]; });
  }

  return out_of_range;
}

// Sets the scaled tiles' columns of the warp's channels, and keeps the factors of the last part.
// Returns whether it finds the chunk out of range.
template <typename T, int kKeys>
__device__ __forceinline__ bool ScaleChunk(const Block<T, kKeys>& block, Tiles<kKeys> tiles,
                                           ChunkMemory<kKeys>& memory, Factors& factors) {
  bool out_of_range = false;
#pragma unroll 2
  for (int part = 0; part < block.kParts; ++part) {
    const int tile_index = part * block.kWarps + WarpIndex();
    out_of_range |= FindFactors(block, tiles, tile_index, memory, factors);
    const auto read = [&](int input) {
      return Accumulator::Widen<T>(tiles.Key(input).LoadTransposedA(tile_index));
    };
    const Accumulator a = read(kA), r = read(kR), b = read(kB), k = read(kK);
    const auto write = [&](int tile, const Accumulator& values, const Accumulator& by) {
      const Accumulator scaled = Accumulator::From([&](int i) { return values[i] * by[i]; });
      memory.Scaled(tile).StoreTransposed(scaled.Round<T>(), tile_index);
    };
    write(kScaledA, a, factors.of_a);
    write(kScaledR, r, factors.of_r);
    write(kScaledB, b, factors.of_keys);
    write(kScaledK, k, factors.of_keys);
  }
  return out_of_range | HasNonFinite<T>(*Block<T, kKeys>::Copy::Own(tiles.Value(kV)));
}

// The other warps wait for this. With D the inverse for the two blocks on the diagonal, of which a
// lane finds one column in float32, and C the block below them, (I - Aab)^-1 = D + D C D.
template <typename T, int kKeys>
__device__ __forceinline__ void Invert(const Accumulator& aab, ChunkMemory<kKeys>& memory) {
  int lane = LaneIndex();
  asm volatile("" : "+r"(lane));  // or the identity's entries would be kept from chunk to chunk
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
  const Tile<16> tile = memory.Gram(kAb);
  AlignedVector<T, 8>::Round(column).Store(
      reinterpret_cast<T*>(tile.Vector(lane % kChunk, half ^ lane / kChunk)));
  __syncwarp();
  const FragmentB inverse = tile.LoadTransposedB();
  Accumulator inner, corner;
  inner.Mma<T>(tile.LoadA(), {{0, 0, PackPair<T>(aab[2], aab[3]), 0}});
  corner.Mma<T>(inner.Round<T>(), inverse);
  __syncwarp();
  reinterpret_cast<uint32_t*>(tile.Vector(lane / 4, 1))[lane % 4] =
      PackPair<T>(corner[4], corner[5]);
}

// Four warps each make one Gram matrix. Their roles rotate, since the inverse is the most work.
// Returns whether it finds the chunk out of range.
template <typename T, int kKeys>
__device__ __forceinline__ bool FindGrams(int chunk, ChunkMemory<kKeys>& memory) {
  static_assert(Shape<kKeys>::kWarps >= kGrams);
  const int role = unsigned(WarpIndex() + chunk) % Shape<kKeys>::kWarps;
  if (role >= kGrams) return false;
  const auto left = memory.Scaled(kScaledA + role / 2), right = memory.Scaled(kScaledB + role % 2);
  Accumulator gram;
#pragma unroll
  for (int i = 0; i < kKeys / 16; ++i) gram.Mma<T>(left.LoadA(i), right.LoadB(i));
  float zero = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) zero = fmaf(gram[i], 0, zero);
  if (role == kAb) {
    Invert<T>(gram, memory);
  } else {
    memory.Gram(role).Store(gram.Lower(role == kAk).Round<T>());
  }
  return zero != 0;
}

// U^T for the warp's rows, from `x` = S A^T and `values` = V^T.
template <typename T, int kKeys>
__device__ __forceinline__ FragmentA Solve(Accumulator x, const FragmentA& values,
                                           ChunkMemory<kKeys>& memory) {
  x.Mma<T>(values, memory.Gram(kAk).LoadB());
  Accumulator u;
  u.Mma<T>(x.Round<T>(), memory.Gram(kAb).LoadTransposedB());
  return u.Round<T>();
}

}  // namespace seqfuse::gpu::rwkv7
