// The gradients of the key inputs in a chunk that levels.cuh has prepared. The channels are the
// rows here, and the tokens the columns.
//
// The gradient of log d at a token is the sum over the paths that cross it. It is made of those
// paths alone, since beside a small d it would be lost in the difference of two larger sums.
#pragma once

#include "kernels/funcs/core/reduce.cuh"
#include "kernels/fusion/gpu/delta_rule/levels.cuh"

namespace seqfuse::gpu::rwkv7 {

// The gradients of the scaled tiles through the state, for a tile's channels.
struct ScaledGrads {
  Accumulator of[kScaledTiles];
  Accumulator crossing;  // G^T S, whose diagonal holds the paths through the whole chunk
};

// One matrix's entries below the diagonal, and another one's above it.
__device__ __forceinline__ FragmentA Joined(const FragmentA& lower, const FragmentA& upper) {
  return {
      {lower.words.x | upper.words.x, lower.words.y, upper.words.z, lower.words.w | upper.words.w}};
}

__device__ __forceinline__ Accumulator Joined(const Accumulator& lower, const Accumulator& upper) {
  return Accumulator::From([&](int i) { return lower[i] + upper[i]; });
}

// Zeroes the entries of the other levels.
__device__ __forceinline__ FragmentA AtLevel(int level, const FragmentA& matrix) {
  const auto mask = [&](int i) {
    return (IsAtLevel(level, i) ? 0xffff : 0) | (IsAtLevel(level, i + 1) ? 0xffff0000 : 0);
  };
  const uint4& words = matrix.words;
  return {{words.x & mask(0), words.y & mask(2), words.z & mask(4), words.w & mask(6)}};
}

__device__ __forceinline__ Accumulator AtLevel(int level, const Accumulator& matrix) {
  return Accumulator::From([&](int i) { return IsAtLevel(level, i) ? matrix[i] : 0; });
}

// `paths` has the sum of the paths that end at each token, or where it is not `later` of those that
// start there. They cross the tokens between it and one end of its group of 2^level.
template <typename IsLater>
__device__ __forceinline__ void AddCrossings(int level, const Accumulator& paths,
                                             const IsLater& later, Accumulator& sums) {
  float groups[4];  // the sums of ever larger groups, for each pair of the lane's values
#pragma unroll
  for (int bit = 0; bit < level; ++bit) {
    float others[4];
#pragma unroll
    for (int j = 0; j < 4 && bit > 0; ++j)
      others[j] = bit == 3 ? groups[j ^ 2] : __shfl_xor_sync(~0u, groups[j], bit);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool is_second = Accumulator::Column(i) >> bit & 1;
      if (later(i) != is_second) sums[i] += bit == 0 ? paths[i ^ 1] : others[i / 2];
    }
#pragma unroll
    for (int j = 0; j < 4; ++j)
      groups[j] = bit == 0 ? paths[2 * j] + paths[2 * j + 1] : groups[j] + others[j];
  }
}

// Replaces the key inputs at a tile's channels by their gradients. `gram_grads` are the tiles of
// dAab, dAak, dArb and dArk, and `from_states()` gives the ScaledGrads.
template <typename S, typename FromStates>
__device__ __forceinline__ void FinishByLevels(const Block<S>& block, Tiles<S> tiles,
                                               int tile_index, typename S::GramTile gram_grads,
                                               const FromStates& from_states) {
  using T = typename S::T;
  const float scale = block.p.scale;
  const LogDecays logs = LogDecays::Of<false>(block, tiles, tile_index);
  LevelOperands<S, false> in(tiles, tile_index, logs.values, scale);
  Accumulator da, dr, db, dk, dlog;  // dr is that of r d at first

  // The paths within the chunk. A token's gradient takes the gradient of one Gram matrix from its
  // earlier partners, and the transpose of another one's from its later partners.
  const auto partners = [&](int earlier, int later) {
    return Joined((gram_grads + earlier).LoadA(), (gram_grads + later).LoadTransposedA());
  };
  const OperandOf<T> xx = partners(kAb, kAb), xz = partners(kAk, kRb);
  const OperandOf<T> zx = partners(kRb, kAk), zz = partners(kRk, kRk);
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    const auto is_later = [&](int i) { return in.levels.IsLater(level, i); };
    const Accumulator factors = in.levels.Next(level);
    const Accumulator x = in.X(level, factors), z = in.Z(level, factors);
    const OperandOf<T> rounded_x = x.Round<T>(), rounded_z = z.Round<T>();
    Accumulator dx, dz;
    dx.Mma<T>(rounded_x, AsB(AtLevel(level, xx)));
    dz.Mma<T>(rounded_x, AsB(AtLevel(level, zx)));
    dx.Mma<T>(rounded_z, AsB(AtLevel(level, xz)));
    dz.Mma<T>(rounded_z, AsB(AtLevel(level, zz)));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float later = is_later(i) ? factors[i] : 0, earlier = factors[i] - later;
      da[i] += later * dx[i];
      dr[i] += later * dz[i];
      db[i] += earlier * dx[i];
      dk[i] += earlier * dz[i];
    }
    const auto paths = Accumulator::From([&](int i) { return x[i] * dx[i] + z[i] * dz[i]; });
    AddCrossings(level, paths, is_later, dlog);
  }

  // The paths from the chunk's start, to its end, and through all of it.
  constexpr float kScale = Range<T>::kScale;
  const ScaledGrads grads = from_states();
  const Accumulator a = in.Read(kA), b = in.Read(kB), k = in.Read(kK);
  const Accumulator plain_r = in.Read(kR), r = Product(plain_r, in.of_r);
  const Accumulator &from_start = in.levels.FromStart(), &to_end = in.levels.ToEnd();
  Accumulator ending, starting;
  float through[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float of_a = grads.of[kScaledA][i] * kScale * from_start[i];
    const float of_r = grads.of[kScaledR][i] * kScale * from_start[i];
    const float of_b = grads.of[kScaledB][i] * (1 / kScale) * to_end[i];
    const float of_k = grads.of[kScaledK][i] * (1 / kScale) * to_end[i];
    ending[i] = a[i] * of_a + r[i] * of_r;
    starting[i] = b[i] * of_b + k[i] * of_k;
    da[i] += of_a;
    dr[i] += of_r;
    db[i] += of_b;
    dk[i] += of_k;
    if (Accumulator::Row(i) == Accumulator::Column(i))
      through[i / 2 % 2] += grads.crossing[i] * in.levels.Total(i);
  }
  AddCrossings(kLevels, ending, [](int) { return true; }, dlog);
  AddCrossings(kLevels, starting, [](int) { return false; }, dlog);
#pragma unroll
  for (int row = 0; row < 2; ++row) through[row] = GroupSum(through[row], 4);

  // A token's r meets its own b and k with no decay between them.
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    dlog[i] += through[i / 2 % 2] + r[i] * dr[i];
    dlog[i] = dlog[i] == 0 ? 0 : dlog[i] * logs.slopes[i];  // where d is 0 a slope may be infinite
    const int t = Accumulator::Column(i);
    const float drb = scale * (gram_grads + kRb).template At<T>(t, t);
    const float drk = scale * (gram_grads + kRk).template At<T>(t, t);
    dr[i] = dr[i] * in.of_r[i] + drb * b[i] + drk * k[i];
    db[i] += drb * plain_r[i];
    dk[i] += drk * plain_r[i];
  }
  __syncwarp();
  StoreDecayGrads(dlog, block, tiles, tile_index);
  tiles.Key(kA).StoreTransposed(da.Round<T>(), tile_index);
  tiles.Key(kR).StoreTransposed(dr.Round<T>(), tile_index);
  tiles.Key(kB).StoreTransposed(db.Round<T>(), tile_index);
  tiles.Key(kK).StoreTransposed(dk.Round<T>(), tile_index);
}

}  // namespace seqfuse::gpu::rwkv7
