// How the wide kernel divides a layer. wide/kernel.cuh explains it.
#pragma once

#include "kernels/fusion/gpu/rnn/common/plan.h"

namespace seqfuse::gpu::persistent::wide {

inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kPieces = 7, kColumns = 8 * kPieces;   // of a block
inline constexpr int kRegisterTiles = 12, kMostTiles = 27;  // of a warp
inline constexpr int kSumPieces = 4;                        // whose sums shared memory has room for

struct Plan {
  int warp_tiles;
  int shared_bytes;
  int width;  // of the product, which the launch sets for its pass
};

std::optional<Plan> MakePlan(int device, rnn::Cell cell, int64_t batch_size, int64_t hidden);

void LaunchKernel(const Pass<float, float, Precision::kFloat32>& pass, Plan plan);

}  // namespace seqfuse::gpu::persistent::wide
