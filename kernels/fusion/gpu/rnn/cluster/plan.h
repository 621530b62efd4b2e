// How the cluster kernel divides a layer, and what a block holds, which memory.cuh explains. Each
// group is one cluster.
#pragma once

#include "kernels/fusion/gpu/rnn/common/plan.h"

namespace seqfuse::gpu::persistent::cluster {

inline constexpr int kUnits = 32;  // of a block
inline constexpr int kRows = 8;    // of a chunk
inline constexpr int kMostBlocks = 16;
inline constexpr int kThreads = kMmaThreads + kRows * kUnits / 2;
inline constexpr int kWeightVectors = 32;  // of an MMA thread
inline constexpr int kQuarters = 4;        // the warps that share a forward sum
inline constexpr int kSumPitch = kUnits + 1;

struct Piece {
  uint4 values[kRows][4];
  float scales[kRows];
};

template <bool kBackward>
struct Chunk {
  struct alignas(16) Slot {
    Piece pieces[kMostBlocks];
    uint64_t remote, local, empty;
  } slots[2];
  float4 sums[kQuarters][kRows][kSumPitch];  // of the even units, and then of the odd ones
};

template <>
struct Chunk<true> {
  struct alignas(16) Slot {
    float4 partials[kMostBlocks][2][kRows / 2][8];  // by sender: two rows of two units
    Piece pieces[4];
    uint64_t remote, local, empty;
  } slots[2];
};

struct Plan {
  int blocks;  // in a cluster
  int groups, group_rows, chunks;

  double Cost() const { return chunks == 1 ? 0.74 : 0.05 + 0.6 * chunks; }

  size_t SharedBytes(bool backward) const {
    const size_t chunk = backward ? sizeof(Chunk<true>) : sizeof(Chunk<false>);
    return chunks * (chunk + kRows * (kUnits * sizeof(float) + sizeof(Row)));
  }
};

// How many clusters of this size the device runs at once, with a block on each multiprocessor.
int ClustersAtOnce(int device, int blocks);

// A plan, if the device has clusters and the layer fits one. hidden must be even.
std::optional<Plan> MakePlan(Share share, Precision precision, int64_t batch_size, int64_t hidden);

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Pass<T, O, kPrecision>& pass, const Plan& plan);

}  // namespace seqfuse::gpu::persistent::cluster
