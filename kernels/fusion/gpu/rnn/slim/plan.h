// How the slim kernel divides a layer, and what a block holds, which memory.cuh explains. The MMA
// warps take a chunk in strips, and share out the inner dimension in tiles.
#pragma once

#include "kernels/fusion/gpu/rnn/common/plan.h"

namespace seqfuse::gpu::persistent::slim {

inline constexpr int kUnits = 16;          // of a block
inline constexpr int kRows = 8;            // of a strip
inline constexpr int kCellWarpgroups = 2;  // which take the strips in turn
inline constexpr int kCellThreads = kCellWarpgroups * kWarpgroupThreads;
inline constexpr int kThreads = kMmaThreads + kCellThreads;
inline constexpr int kTileVectors = 8;                  // of weights, for an MMA thread
inline constexpr int kFewestTiles = 2, kMostTiles = 8;  // of a warp
inline constexpr int kSumPitch = kUnits + 1;
static_assert(kRows * kUnits == kWarpgroupThreads, "a cell thread has one unit of a strip");

// Of an MMA thread. A cell thread has the rest of 256.
SEQFUSE_HOST_DEVICE constexpr int Registers(bool backward) { return backward ? 168 : 184; }

// The weights that have room in them, beside the tiles, the sums and so on.
SEQFUSE_HOST_DEVICE constexpr int RegisterVectors(int tiles, bool backward) {
  const int room = Registers(backward) / 4 - (backward ? 15 : 13) - tiles;
  return room < tiles * kTileVectors ? room : tiles * kTileVectors;
}

// What every block has at the start of its shared memory.
struct SharedStorage {
  float4 sums[kCellWarpgroups][kWarps][kRows][kSumPitch];  // each warp's partial sums
  uint32_t mail[2][kTeam][kCellThreads];
  uint64_t mailbox_barriers[2][kCellThreads / 32];
  uint64_t empty[kCellWarpgroups];
};

// memory.cuh has the layouts. The vectors and the mailboxes start as zeros.
struct Buffers {
  const uint4* weights;
  const uint32_t* largest;
  char* vectors;
  uint32_t* mailboxes;
  unsigned strip_bytes, group_bytes, slot_bytes;  // of the vectors
};

struct Plan {
  bool backward;
  int blocks;  // in a group
  int groups, group_rows;
  bool clustered;  // whether each team is a cluster

  SEQFUSE_HOST_DEVICE int Strips() const { return (group_rows + kRows - 1) / kRows; }
  SEQFUSE_HOST_DEVICE int Tiles() const { return blocks / 2; }
  SEQFUSE_HOST_DEVICE int WarpTiles() const { return (Tiles() + kWarps - 1) / kWarps; }

  // Of the weights that are not in registers.
  SEQFUSE_HOST_DEVICE int SharedVectors() const {
    return (WarpTiles() * kTileVectors - RegisterVectors(WarpTiles(), backward)) * kMmaThreads;
  }

  // The strips, rounded up so that the warpgroups have as many each.
  SEQFUSE_HOST_DEVICE int PaddedRows() const {
    return (Strips() + kCellWarpgroups - 1) / kCellWarpgroups * kCellWarpgroups * kRows;
  }

  size_t SharedBytes() const {
    return sizeof(SharedStorage) + SharedVectors() * sizeof(uint4) +
           PaddedRows() * (kUnits * sizeof(float) + sizeof(Row));
  }

  double Cost() const;
};

// A plan, if the device runs Hopper's own instructions and the layer fits.
std::optional<Plan> MakePlan(Share share, Precision precision, int64_t batch_size, int64_t hidden,
                             bool backward);

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Pass<T, O, kPrecision>& pass, const Plan& plan);

}  // namespace seqfuse::gpu::persistent::slim
