// The rotary kernel for aligned heads. common/rope/params.h has the maths.
//
// A row is one head of one token, and a block takes a tile of consecutive rows. It starts its
// loads, works out the turns of the tile's few tokens in shared memory while they are in flight,
// and then finishes the rows. A row belongs to a group of lanes, and each lane to two vectors of it:
//
//   turned lane j     channels from j * kWidth, and from pairs + j * kWidth
//   the other lanes   the channels from 2 * pairs on, which pass through
//
// So a lane holds both channels of its pairs in either style.
#pragma once

#include "kernels/funcs/aligned_vector.h"
#include "kernels/funcs/fast_divisor.h"
#include "kernels/funcs/reduce.cuh"
#include "kernels/fusion/common/rope/params.h"

namespace seqfuse::gpu::rope_tiled {

using rope::kNormedParts;

enum class Norm { kNone, kForward, kBackward };

#ifndef ROPE_THREADS
#define ROPE_THREADS 128
#endif
#ifndef ROPE_PASSES
#define ROPE_PASSES 2
#endif
#ifndef ROPE_BLOCKS
#define ROPE_BLOCKS 4
#endif
inline constexpr int kThreads = ROPE_THREADS;
inline constexpr int kPasses = ROPE_PASSES;  // rows for each lane in a tile

struct Tiling {
  FastDivisor heads, seq_len, pairs;
  int64_t rows;
  int lanes_log2;   // a row's group of lanes is padded to a power of two
  int turned_lanes;
  int tile_tokens;  // the most tokens that a tile touches

  SEQFUSE_HOST_DEVICE int Lanes() const { return 1 << lanes_log2; }
  SEQFUSE_HOST_DEVICE int PassRows() const { return kThreads >> lanes_log2; }
  SEQFUSE_HOST_DEVICE int TileRows() const { return kPasses * PassRows(); }

  __device__ rope::Token TokenAt(const rope::Params& params, int64_t index) const {
    const int64_t batch = seq_len.Divide(index);
    return {batch, index - batch * params.seq_len};
  }
};

// One thread's share of the work.
template <typename T, Norm kNorm>
class Lane {
 public:
  static constexpr int kWidth = kWidestAccess / sizeof(T);
  static constexpr int kValues = 2 * kWidth;
  using Vector = AlignedVector<T, kWidth>;

  // Shared memory holds the weights, and then the turns. In both, the values of neighbouring lanes
  // alternate in units of 16 bytes, which avoids bank conflicts:
  //   weights   float  [kNormedParts][kValues / 4][lanes][4]
  //   turns     float2 [tile_tokens][kValues / 2][turned_lanes][2], as (keep, cross) by channel
  // The sums of the weights' gradients, float [kThreads][kValues], reuse it at the end.
  static size_t SharedBytes(const Tiling& tiling) {
    const size_t weights = kNorm == Norm::kNone ? 0 : kNormedParts * kValues * tiling.Lanes();
    const size_t turns = 2 * tiling.tile_tokens * kValues * tiling.turned_lanes;
    const size_t sums = kNorm == Norm::kBackward ? kThreads * kValues : 0;
    return std::max(weights + turns, sums) * sizeof(float);
  }

  __device__ Lane(const rope::Params& params, const Tiling& tiling, float4* shared)
      : params_(params),
        tiling_(tiling),
        lane_(threadIdx.x & (tiling.Lanes() - 1)),
        weights_(shared),
        turns_(shared + (kNorm == Norm::kNone ? 0 : kNormedParts * kValues / 4 * tiling.Lanes())) {
    for (int half = 0; half < 2; ++half) channels_[half] = ChannelOf(lane_, half * kWidth);
  }

  __device__ void RunTile(int64_t first_row, bool first_tile) {
    const int64_t first_token = tiling_.heads.Divide(first_row);
    Row rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int offset = pass * tiling_.PassRows() + (threadIdx.x >> tiling_.lanes_log2);
      rows[pass] = Start(first_row + offset, first_token);
    }
    if (!first_tile) __syncthreads();
    if (first_tile && kNorm != Norm::kNone) StageWeights();
    const int64_t last_row = min(first_row + tiling_.TileRows(), tiling_.rows) - 1;
    StageTurns(first_token, tiling_.heads.Divide(last_row) - first_token + 1);
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) Finish(rows[pass]);
  }

  // Writes the block's sums to `partials` [kNormedParts, head_dim].
  __device__ void StoreWeightSums(float* partials) const {
    float* sums = reinterpret_cast<float*>(weights_);
    const int row_values = tiling_.Lanes() * kValues;
#pragma unroll
    for (int part = 0; part < kNormedParts; ++part) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kValues; ++i) sums[threadIdx.x * kValues + i] = weight_sums_[part][i];
      __syncthreads();
      for (int at = threadIdx.x; at < row_values; at += kThreads) {
        float sum = 0;
        for (int row = 0; row < tiling_.PassRows(); ++row) sum += sums[row * row_values + at];
        const int channel = ChannelOf(at / kValues, at % kValues);
        if (channel < params_.head_dim) partials[part * params_.head_dim + channel] = sum;
      }
    }
  }

 private:
  struct Row {
    Vector source[2], input[2];
    T* destination;  // null past the last row
    int part;
    int token;  // within the tile
  };

  // The channel of a lane's value. It is head_dim or more where the lane has none.
  __device__ int ChannelOf(int lane, int value) const {
    if (lane >= tiling_.turned_lanes) return lane * kValues + value;
    return lane * kWidth + value % kWidth + value / kWidth * static_cast<int>(params_.pairs);
  }

  __device__ bool Has(int half) const { return channels_[half] < static_cast<int>(params_.head_dim); }

  __device__ void Load(const rope::HeadsView& view, const rope::Token& token, int64_t head,
                       bool wanted, Vector* to) const {
    const T* from = view.Head<T>(token, head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      to[half] = wanted && Has(half) ? Vector::Load(from + channels_[half]) : Vector::Zero();
    }
  }

  __device__ Row Start(int64_t index, int64_t first_token) const {
    const bool exists = index < tiling_.rows;
    const int64_t token_index = tiling_.heads.Divide(index);
    const rope::Token token = tiling_.TokenAt(params_, token_index);
    int64_t head = index - token_index * params_.Heads();
    Row row;
    row.part = params_.SplitHead(head);
    row.token = token_index - first_token;
    const rope::Part& part = params_.parts[row.part];
    Load(part.source, token, head, exists && part.source.data, row.source);
    if (kNorm == Norm::kBackward) Load(part.input, token, head, exists && part.weight, row.input);
    row.destination = exists ? part.destination.Head<T>(token, head) : nullptr;
    return row;
  }

  __device__ void StageWeights() const {
    const int lanes = tiling_.Lanes();
    for (int at = threadIdx.x; at < kNormedParts * kValues * lanes; at += kThreads) {
      const int quad = at / 4 >> tiling_.lanes_log2;
      const rope::Part& part = params_.parts[quad / (kValues / 4)];
      const int channel = ChannelOf(at / 4 & (lanes - 1), quad % (kValues / 4) * 4 + at % 4);
      const bool exists = part.weight && channel < params_.head_dim;
      reinterpret_cast<float*>(weights_)[at] =
          exists ? part.weight.Load<float>(channel * part.weight_stride) : 0;
    }
  }

  __device__ void StageTurns(int64_t first_token, int tokens) const {
    const int pairs = params_.pairs;
    for (int at = threadIdx.x; at < tokens * pairs; at += kThreads) {
      const int token = tiling_.pairs.Divide(at), pair = at - token * pairs;
      const auto turn = params_.TurnOf<float>(tiling_.TokenAt(params_, first_token + token), pair);
      const auto stage = [&](unsigned channel, float keep, float cross) {
        const unsigned half = channel >= pairs, within = channel - half * pairs;
        const unsigned lane = within / kWidth, value = half * kWidth + within % kWidth;
        const int unit = (token * (kValues / 2) + value / 2) * tiling_.turned_lanes + lane;
        reinterpret_cast<float2*>(turns_ + unit)[value % 2] = {keep, cross};
      };
      stage(params_.ChannelA(pair), turn.keep_a, turn.cross_a);
      stage(params_.ChannelB(pair), turn.keep_b, turn.cross_b);
    }
  }

  __device__ static void Widen(const Vector* from, float* to) {
    from[0].Widen(to);
    from[1].Widen(to + kWidth);
  }

  __device__ void Finish(const Row& row) {
    const rope::Part& part = params_.parts[row.part];
    const bool normed = row.destination && part.weight;
    float values[kValues];
    Widen(row.source, values);
    if (kNorm == Norm::kForward) Normalise(row, normed, values);
    if (row.destination && part.turned && lane_ < tiling_.turned_lanes) {
      params_.interleaved ? Turn<1>(row, values) : Turn<kWidth>(row, values);
    }
    if (kNorm == Norm::kBackward) NormaliseBackward(row, normed, values);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!row.destination || !Has(half)) continue;
      Vector::Round(values + half * kWidth).Store(row.destination + channels_[half]);
    }
  }

  // Value i pairs with value i ^ kPartner.
  template <int kPartner>
  __device__ void Turn(const Row& row, float* values) const {
    const float4* turns = turns_ + row.token * (kValues / 2) * tiling_.turned_lanes + lane_;
    float turned[kValues];
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float4 two = turns[i / 2 * tiling_.turned_lanes];
      turned[i] = fmaf(values[i], two.x, values[i ^ kPartner] * two.y);
      turned[i + 1] = fmaf(values[i + 1], two.z, values[(i + 1) ^ kPartner] * two.w);
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = turned[i];
  }

  __device__ void ReadWeights(int part, float* to) const {
#pragma unroll
    for (int quad = 0; quad < kValues / 4; ++quad) {
      const float4 four = weights_[((part * kValues / 4 + quad) << tiling_.lanes_log2) + lane_];
      memcpy(to + 4 * quad, &four, sizeof(four));
    }
  }

  // The whole warp must call this, and the functions that use it.
  __device__ float MeanProduct(const float* x, const float* y) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) sum = fmaf(x[i], y[i], sum);
    return __fdividef(GroupSum(sum, tiling_.Lanes()), static_cast<int>(params_.head_dim));
  }

  __device__ float InverseRms(const float* x) const {
    return rsqrtf(MeanProduct(x, x) + static_cast<float>(params_.norm_eps));
  }

  __device__ void Normalise(const Row& row, bool normed, float* values) const {
    const float inverse = InverseRms(values);
    if (!normed) return;
    float weights[kValues];
    ReadWeights(row.part, weights);
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= inverse * weights[i];
  }

  __device__ void NormaliseBackward(const Row& row, bool normed, float* grads) {
    float x[kValues];
    Widen(row.input, x);
    const float inverse = InverseRms(x);
    if (normed) {
      float weights[kValues];
      ReadWeights(row.part, weights);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        x[i] *= inverse;
        if (row.part == 0) weight_sums_[0][i] = fmaf(grads[i], x[i], weight_sums_[0][i]);
        if (row.part == 1) weight_sums_[1][i] = fmaf(grads[i], x[i], weight_sums_[1][i]);
        grads[i] *= weights[i];
      }
    }
    const float along = MeanProduct(grads, x);
    if (!normed) return;
#pragma unroll
    for (int i = 0; i < kValues; ++i) grads[i] = inverse * fmaf(-x[i], along, grads[i]);
  }

  const rope::Params& params_;
  const Tiling& tiling_;
  const int lane_;
  float4 *const weights_, *const turns_;
  int channels_[2];
  float weight_sums_[kNormedParts][kValues] = {};
};

// With Norm::kBackward the blocks loop over the tiles, and `partials` is
// [blocks, kNormedParts, head_dim]. Otherwise there is a block for each tile.
template <typename T, Norm kNorm>
__global__ void __launch_bounds__(kThreads, kNorm == Norm::kBackward ? ROPE_BLOCKS : 2 * ROPE_BLOCKS)
    Kernel(const __grid_constant__ Tiling tiling, float* partials,
           const __grid_constant__ rope::Params params) {
  extern __shared__ float4 shared[];
  Lane<T, kNorm> lane(params, tiling, shared);
  const int64_t first_row = int64_t{blockIdx.x} * tiling.TileRows();
  if constexpr (kNorm == Norm::kBackward) {
    const int64_t step = int64_t{gridDim.x} * tiling.TileRows();
    for (int64_t row = first_row; row < tiling.rows; row += step) lane.RunTile(row, row == first_row);
    lane.StoreWeightSums(partials + blockIdx.x * kNormedParts * params.head_dim);
  } else {
    lane.RunTile(first_row, true);
  }
}

}  // namespace seqfuse::gpu::rope_tiled
