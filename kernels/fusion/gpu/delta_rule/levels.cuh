// Prepares a chunk whatever its decays are, with factors that never exceed 1.
//
// The keys take the decay up to the chunk's end, B = b exp(c[last] - c) and K likewise, so that
// S' = S exp(c[last]) + U^T B + V^T K. The Gram matrices come level by level, as in
// scan/decay_levels.cuh. At a level a token is either the later or the earlier one of all its
// pairs, so two operands hold all four inputs:
//
//   X = a or b,  Z = r d or k,  each times the token's factor
//
// At the level's entries, X X^T is Aab below the diagonal and Z Z^T is Ark^T above it. X Z^T is Aak
// below it and Arb^T above it. So two matrices hold all four.
#pragma once

#include "kernels/funcs/ptx/predicated.cuh"
#include "kernels/fusion/gpu/delta_rule/chunk.cuh"
#include "kernels/fusion/gpu/scan/decay_levels.cuh"

namespace seqfuse::gpu::rwkv7 {

// Keeps a state's first kTiles in local memory. Else the compiler would make room for the levels by
// spilling values that the first mainloop needs too, and reload them there.
template <int kTiles>
class Spilled {
 public:
  template <typename State>
  __device__ __forceinline__ explicit Spilled(const State& state) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles_[i] = state.tiles[i];
  }

  template <typename State>
  __device__ __forceinline__ void Restore(State& state) const {
    if constexpr (kTiles > 0) {
      const Accumulator* at = tiles_;
      FenceOperand(at);  // or the tiles would stay in registers
      at = static_cast<const Accumulator*>(__builtin_assume_aligned(at, 16));
      __builtin_assume(__isLocal(at));
#pragma unroll
      for (int i = 0; i < kTiles; ++i) state.tiles[i] = at[i];
    }
  }

 private:
  alignas(16) Accumulator tiles_[kTiles ? kTiles : 1];
};

// The inputs at a tile's 16 channels, and the operands that they make at each level.
template <typename S, bool kTokensAreRows>
class LevelOperands {
 public:
  using T = typename S::T;
  using Levels = DecayLevels<kTokensAreRows, /*kWithOwnDecay=*/false>;

  __device__ __forceinline__ LevelOperands(Tiles<S> tiles, int tile_index, const Accumulator& logs,
                                           float scale)
      : of_r(Accumulator::From([&](int i) { return Exp2(float(M_LOG2E) * logs[i]); })),
        levels(of_r),
        tiles_(tiles),
        tile_index_(tile_index) {
    of_r = Accumulator::From([&](int i) { return scale * of_r[i]; });
  }

  __device__ OperandOf<T> Load(int input) const { return Load(tiles_.Key(input)); }
  __device__ Accumulator Read(int input) const { return Accumulator::Widen<T>(Load(input)); }

  __device__ Accumulator X(int level, const Accumulator& factors) const {
    return Product(Either(level, kA, kB), factors);
  }

  __device__ Accumulator Z(int level, const Accumulator& factors) const {
    Accumulator z = Product(Either(level, kR, kK), factors);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (Levels::IsLater(level, i)) z[i] *= of_r[i];
    }
    return z;
  }

  Accumulator of_r;  // d times the op's scale
  Levels levels;

 private:
  __device__ OperandOf<T> Load(typename S::KeyTile tile) const {
    return kTokensAreRows ? tile.LoadA(tile_index_) : tile.LoadTransposedA(tile_index_);
  }

  // One input at a level's later tokens, and another one at its earlier tokens.
  __device__ Accumulator Either(int level, int later, int earlier) const {
    if constexpr (S::kFloat) {
      const Accumulator x = Read(later), y = Read(earlier);
      return Accumulator::From([&](int i) { return Levels::IsLater(level, i) ? x[i] : y[i]; });
    } else {  // each lane gives ldmatrix the address of one token
      const int token = kTokensAreRows ? LaneIndex() % 16 : LaneIndex() % 8 + LaneIndex() / 16 * 8;
      return Accumulator::Widen<T>(
          Load(token >> level & 1 ? tiles_.Key(later) : tiles_.Key(earlier)));
    }
  }

  const Tiles<S> tiles_;
  const int tile_index_;
};

// A warp's terms of the Gram matrices.
struct alignas(16) GramParts {
  Accumulator same;   // Aab and Ark^T
  Accumulator mixed;  // Aak and Arb^T
};

// Sets the decays of a tile's channels, from the logarithms with the tokens as rows. A product of
// the tokens' decays would add up their errors.
template <typename S>
__device__ __forceinline__ void StoreDecays(const Accumulator& logs, int tile_index,
                                            ChunkMemory<S>& memory) {
  float sums[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) sums[j] = logs[j / 2 * 4 + j % 2] + logs[j / 2 * 4 + j % 2 + 2];
  SumOverRows(sums);
  if (LaneIndex() / 4 % 2) return;
  const int j = LaneIndex() / 8, channel = 16 * tile_index + Accumulator::Column(j / 2 * 4 + j % 2);
  const float decay = Exp2(float(M_LOG2E) * sums[0]);
  if constexpr (S::kFloat) {
    const auto parts = Decay<float>::Of(sums[0], decay);
    memory.decays[0][channel] = parts.whole;
    memory.decays[1][channel] = parts.rest;
  } else {
    memory.decays[0][channel] = decay;
  }
}

// Adds a tile's channels to the parts, and sets their scaled tiles and decays. Returns whether an
// operand is not finite.
template <typename S>
__device__ __forceinline__ bool AddLevels(const Block<S>& block, Tiles<S> tiles, int tile_index,
                                          ChunkMemory<S>& memory, GramParts& parts) {
  using T = typename S::T;
  const float scale = block.p.scale;
  const Accumulator logs = LogDecays::Of<true>(block, tiles, tile_index).values;
  StoreDecays(logs, tile_index, memory);
  LevelOperands<S, true> in(tiles, tile_index, logs, scale);
  const auto product = [](const OperandOf<T>& left, const OperandOf<T>& right) {
    Accumulator result;
    result.Mma<T>(left, AsB(right));
    return result;
  };

  const OperandOf<T> r = in.Load(kR);
  const Accumulator rk = product(r, in.Load(kK)), rb = product(r, in.Load(kB));
#pragma unroll
  for (int i : {0, 1, 6, 7}) {
    if (Accumulator::Row(i) != Accumulator::Column(i)) continue;
    parts.same[i] += scale * rk[i];
    parts.mixed[i] += scale * rb[i];
  }
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    const Accumulator factors = in.levels.Next(level);
    const OperandOf<T> x = in.X(level, factors).template Round<T>();
    const OperandOf<T> z = in.Z(level, factors).template Round<T>();
    const Accumulator xx = product(x, x), zz = product(z, z), xz = product(x, z);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!IsAtLevel(level, i)) continue;
      parts.same[i] += in.levels.IsLater(level, i) ? xx[i] : zz[i];
      parts.mixed[i] += xz[i];
    }
  }

  bool overflows = false;
  const auto write = [&](int tile, int input, const Accumulator& factors) {
    const OperandOf<T> scaled = Product(in.Read(input), factors).template Round<T>();
    overflows |= HasNonFinite<T>(scaled);
    memory.Scaled(tile).Store(scaled, tile_index);
  };
  constexpr float kScale = Range<T>::kScale;
  const auto of_a = Accumulator::From([&](int i) { return in.levels.FromStart()[i] * kScale; });
  write(kScaledA, kA, of_a);
  write(kScaledR, kR, Product(of_a, in.of_r));
  const auto of_keys = Accumulator::From([&](int i) { return in.levels.ToEnd()[i] / kScale; });
  write(kScaledB, kB, of_keys);
  write(kScaledK, kK, of_keys);
  return overflows;
}

template <typename S>
inline constexpr int kGramPartsBytes = S::kThreads * sizeof(GramParts);

// Sets the scaled tiles and the decays, and leaves the warps' GramParts in `scratch`, which may be
// the input tiles. Returns whether the thread found an operand that is not finite. The whole block
// calls it, and its next barrier shows what it has set.
template <typename S>
__device__ __forceinline__ bool ScaleByLevels(const Block<S>& block, Tiles<S> tiles,
                                              ChunkMemory<S>& memory, float4* scratch) {
  GramParts parts;
  bool overflows = false;
#pragma unroll 1
  for (int part = 0; part < S::kTilesPerWarp; ++part)
    overflows |= AddLevels(block, tiles, part * S::kWarps + WarpIndex(), memory, parts);
  if (!block.pass.backward) __syncthreads();  // the forward pass lends the input tiles
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* four = (i < 2 ? parts.same : parts.mixed).halves[i % 2];
    scratch[i * S::kThreads + threadIdx.x] = {four[0], four[1], four[2], four[3]};
  }
  return overflows;
}

// The sum of the warps' parts of one Gram matrix.
template <typename S>
__device__ __forceinline__ Accumulator GramOfParts(int role, const float4* scratch) {
  const bool is_mixed = role == kAk || role == kRb;
  const float4* own = scratch + (is_mixed ? 2 * S::kThreads : 0) + LaneIndex();
  Accumulator gram;
#pragma unroll
  for (int i = 0; i < 2 * S::kWarps; ++i) {
    const float4 four = own[i % 2 * S::kThreads + i / 2 * 32];
    float* sums = gram.halves[i % 2];
    sums[0] += four.x;
    sums[1] += four.y;
    sums[2] += four.z;
    sums[3] += four.w;
  }
  return role < kRb ? gram : gram.Transposed();
}

}  // namespace seqfuse::gpu::rwkv7
