// What the plans of the persistent kernels share. Such a kernel runs all steps in one launch.
#pragma once

#include <vector_types.h>

#include <optional>

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/fusion/common/rnn/problem.h"

namespace seqfuse::gpu::persistent {

using rnn::Precision;

inline constexpr int kWarps = 8;  // MMA warps, which multiply. The cell warps come after them
inline constexpr int kMmaThreads = 32 * kWarps, kWarpgroupThreads = 128;

// Backward, a team of blocks splits the product's inner dimension (split-K), and then exchanges
// partial sums. The grid kernel's teams have a block for each gate instead.
inline constexpr int kTeam = 4;

// What a block keeps about each row of the batch.
struct Row {
  int length;
  float scale;  // see scales.cuh
};

template <typename T, typename O, Precision kPrecision>
struct Pass;  // in launch.cuh

}  // namespace seqfuse::gpu::persistent
