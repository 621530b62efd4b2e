// The maths of Mamba's chunked kernels, and what they hand to each other through global memory.
//
// A chunk has 64 rows. A row is a token, or in the multi-input form one rank of a token. With c the
// running sum of adt in the chunk, Q and K biased and rotated, and problem.h's W and G,
//
//   L[r, s] = exp(c[r] - c[s]) factor[s] if s is of an earlier token, gamma[r] if of the same
//   M = L * (Q K^T),  from_start = exp(c),  to_end = exp(c[last] - c),  kept = to_end factor
//
//   forward    O = M V + d V + from_start Q W^T,       W' = exp(c[last]) W + (kept V)^T K
//   backward   dV = M^T dO + d dO + kept K G'^T,       G = exp(c[last]) G' + (from_start dO)^T Q
//              dS = L * (dO V^T),  dQ = dS K + from_start dO W,  dK = dS^T Q + kept V G'
//
// The first two lines have one shape, and state.cuh runs either. grads.cuh runs the third on all
// chunks at once, from checkpoints of W and G'. No exponent is positive unless adt is.
#pragma once

#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/math.cuh"
#include "kernels/funcs/ptx/named_barrier.cuh"
#include "kernels/funcs/tile/matrix.cuh"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd {

inline constexpr int kKeyBlock = 64, kBlockPairs = kKeyBlock / 2;  // channels of q and k
inline constexpr int kMostRankBits = 3;  // so that a lane's two rows have the same rank
static_assert(kChunk == 64 && kSlice == 64, "each fills the rows of a Matrix");
static_assert(kBlockPairs == kWarpSize, "a lane can take each angle of a key block");

// A warp's 16 rows of a matrix of 64 columns.
using Rows = WarpAccumulator<4>;

__device__ __forceinline__ int ThreadInGroup() { return threadIdx.x % kWarpgroupSize; }
__device__ __forceinline__ int WarpInGroup() { return WarpIndex() % 4; }

// The row of the lane's value number i, in any of its warp's accumulators.
__device__ __forceinline__ int RowOf(int i) { return 16 * WarpInGroup() + Accumulator::Row(i); }

// One head's. A row that is masked, or past its sequence's end, has no decay and no weights.
struct alignas(16) ChunkScalars {
  // c, to the base 2, is their sum. One float would lose a weak decay after strong ones.
  float high[kChunk], low[kChunk];
  float factor[kChunk], gamma[kChunk], dt[kChunk];
  uint64_t skipped, last;   // a bit for each such row, and for those of a sequence's last token
  float decay, decay_rest;  // of the whole chunk, and what rounding took from that
  bool has_bad_angle;       // one that is not finite

  // The decay after row s through row r.
  template <typename T>
  __device__ float Between(int s, int r) const {
    return Exp2(std::is_same_v<T, BFloat16> ? high[r] - high[s]
                                            : (high[r] - high[s]) + (low[r] - low[s]));
  }

  __device__ float FromStart(int r) const { return Exp2(high[r]); }
  __device__ float ToEnd(int s) const { return Between<float>(s, kChunk - 1); }
};

// Angles are fractions of a turn in fixed point, whose sums are exact and wrap by themselves. A
// table for 16-bit rows keeps the upper half.
template <typename T>
using Turns = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;

// The tables order a key block's pairs so that those of a lane's accumulators lie together.
SEQFUSE_HOST_DEVICE int PlaceOfPair(int pair) { return pair % 4 * 8 + pair / 4; }

// What all kernels know of a call. A token has 2^rank_bits rows, of which those past its ranks are
// zeros. In a row the two channels of a pair are neighbours.
struct Layout {
  DType dtype;  // of the rows
  int heads, heads_per_group, key_dim, value_dim, ranks, rank_bits;
  int slices, key_blocks, angle_blocks;  // the last are the key blocks that rotate
  bool masks, pairs_halves;              // the latter if the user's pairs are half a key apart

  ChunkScalars* scalars;   // [slots of chunks, heads]
  void* thetas;            // [slots, heads, angle_blocks, tokens, pairs], from the chunk's start
  uint32_t* first_thetas;  // [slots, heads, angle_blocks, pairs], at the chunk's start
  float* biases;           // [heads, key_blocks, rows of a token, q and k, channels], or null

  SEQFUSE_HOST_DEVICE int ChunkTokens() const { return kChunk >> rank_bits; }
  SEQFUSE_HOST_DEVICE int RankOf(int row) const { return row & ((1 << rank_bits) - 1); }

  // Where the user has a row's channel.
  SEQFUSE_HOST_DEVICE int UserChannel(int channel) const {
    return pairs_halves ? channel / 2 + channel % 2 * (key_dim / 2) : channel;
  }

  template <typename Word>
  __device__ Word* ThetasOf(int64_t chunk_head, int block) const {
    return static_cast<Word*>(thetas) +
           (chunk_head * angle_blocks + block) * (ChunkTokens() * kBlockPairs);
  }

  __device__ uint32_t* FirstThetasOf(int64_t chunk_head, int block) const {
    return first_thetas + (chunk_head * angle_blocks + block) * kBlockPairs;
  }

  __device__ const float* BiasesOf(int head, int block) const {
    return biases + int64_t{head * key_blocks + block} * (2 * kKeyBlock << rank_bits);
  }

  __device__ uint64_t Skipped(int64_t chunk_head) const {
    return masks ? scalars[chunk_head].skipped : 0;
  }
};

// A checkpoint is a slice of W before a chunk, or of G' after it, in T. It lies as matrices of
// 8 x 8, [key tiles, warps, quarters], so that a warp stores whole lines. Its tail repeats a float,
// the unit of its values. Only float16 and the layout of `saved` need one.
inline constexpr int kTailBytes = 1024;

SEQFUSE_HOST_DEVICE constexpr int CheckpointBytes(int keys, int element_bytes) {
  return kSlice * keys * element_bytes + kTailBytes;
}

// Sums [rows, width] into a parameter's gradient, if there is one.
inline void SumInto(const Context& context, const float* parts, int64_t rows, int64_t width,
                    const TokenView& grad) {
  if (grad) SumPartials(context, parts, rows, width, SumTargets<1>{{grad.values}});
}

// Launches the kernels that set the tables of `layout`, and in the forward pass the final theta.
void FillTables(Context& context, const Work<float>& work, Layout& layout);

}  // namespace seqfuse::gpu::ssd
