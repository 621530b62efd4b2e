// What the plans of the persistent kernels share. Such a kernel runs all steps in one launch.
//
// The batch is split into independent groups. Each of a group's blocks owns some hidden
// units, keeps their recurrent weights on chip, and works through the group's rows in chunks. In
// each round its MMA warps multiply the vector, which is h or backward the gates' gradients, by
// those weights. Its cell warps turn the sums into their part of the next vector, and publish that
// to the group.
//
// A plan's `Cost()` is a step's rough duration in microseconds, fitted to Hopper's forward pass.
#pragma once

#include <vector_types.h>

#include <optional>

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/fusion/common/rnn/problem.h"

namespace seqfuse::gpu::persistent {

using rnn::Precision;

inline constexpr int kWarps = 8;  // the MMA warps, which come before the cell warps
inline constexpr int kMmaThreads = 32 * kWarps, kWarpgroupThreads = 128;

// Backward, a team of blocks splits the product's inner dimension (split-K), and then exchanges
// partial sums. The grid kernel's teams have a block for each gate instead.
inline constexpr int kTeam = 4;

// What a plan may take of a GPU: all of it, or half while the other direction runs.
struct Share {
  int device, parts;

  int Multiprocessors() const;
};

// What a block keeps about each row of the batch.
struct Row {
  int length;
  float scale;  // see scales.cuh
};

template <typename T, typename O, Precision kPrecision>
struct Pass;  // in launch.cuh

}  // namespace seqfuse::gpu::persistent
