// How the grid kernel divides a layer. The MMA warps share out the inner dimension in tiles.
#pragma once

#include "kernels/fusion/gpu/rnn/common/plan.h"

namespace seqfuse::gpu::persistent::grid {

inline constexpr int kChunkRows = 16;
inline constexpr int kWindow = 8;  // the tiles that a warp loads at once

// What h is exchanged in, or backward the gradients. Only h is sure to fit scaled float16.
SEQFUSE_HOST_DEVICE constexpr Precision ExchangedAs(Precision precision, bool backward) {
  return precision == Precision::kTf32 && !backward ? Precision::kFloat16 : precision;
}

// What follows from the exchange's precision and the number of units.
struct Shape {
  Precision precision;
  int units;

  SEQFUSE_HOST_DEVICE constexpr bool IsHalf() const {
    return precision == Precision::kBFloat16 || precision == Precision::kFloat16;
  }

  // A tile is this many units of a chunk: 16 bytes for each lane.
  SEQFUSE_HOST_DEVICE constexpr int TileUnits() const { return IsHalf() ? 16 : 8; }

  // The 8-byte pieces of weights that a lane holds for a tile. TF32 weights are kept in 16 bits.
  SEQFUSE_HOST_DEVICE constexpr int Pieces() const {
    return precision == Precision::kTf32 ? units / 4 : units / 2;
  }

  // A warp keeps the weights of this many tiles in registers, which takes at most 64 a lane.
  SEQFUSE_HOST_DEVICE constexpr int RegisterTiles() const {
    return units == 4 ? kWindow : 32 / Pieces();
  }

  // Whether the weights that do not fit on chip may be read from L2 in every step.
  SEQFUSE_HOST_DEVICE constexpr bool MayStream() const {
    return precision == Precision::kFloat32 && units == 16;
  }

  // A cell thread has this many neighbouring units of one row.
  SEQFUSE_HOST_DEVICE constexpr int ThreadUnits() const { return units > 8 ? 2 : 1; }
  SEQFUSE_HOST_DEVICE constexpr int CellThreads() const {
    return kChunkRows * units / ThreadUnits();
  }
  SEQFUSE_HOST_DEVICE constexpr int Threads() const { return kMmaThreads + CellThreads(); }

  // Between rows of the warps' partial sums, in float4. The padding avoids bank conflicts.
  SEQFUSE_HOST_DEVICE constexpr int SumPitch() const { return units + 2; }
  SEQFUSE_HOST_DEVICE constexpr int SumsPerWarp() const { return kChunkRows * SumPitch(); }
};

struct Buffers {
  const uint2* weights;
  const uint32_t* largest;  // see scales.cuh
  uint4* vectors;
  int parts;            // of each vector
  uint32_t* mailboxes;  // for the backward pass
};

struct Plan {
  Shape shape;
  int blocks;  // in a group
  int groups;
  int group_rows;
  int chunks;        // in a group
  int tiles;         // in all; warp w takes tiles w, w + kWarps and so on
  int warp_tiles;    // the most that a warp takes, rounded up to an even number
  int shared_tiles;  // of those, how many have their weights in shared memory
  int shared_bytes;

  double Cost() const;
};

// The fastest plan that fits the current device, if there is one. `precision` is the exchange's.
std::optional<Plan> MakePlan(Share share, rnn::Cell cell, Precision precision, int64_t batch_size,
                             int64_t hidden);

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Pass<T, O, kPrecision>& pass, const Plan& plan);

}  // namespace seqfuse::gpu::persistent::grid
