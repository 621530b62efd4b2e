// What a serving call says about its states. docs/serving.md has the meaning of each argument.
#pragma once

#include "kernels/funcs/core/context.h"
#include "kernels/funcs/sequence/mask.h"
#include "kernels/funcs/sequence/pool_indices.h"

namespace seqfuse {

inline constexpr int kMostStepTokens = 8;  // with `save_indices`
inline constexpr int kSnapshotMultiple = 64;

// The arguments that an op's generated variants add. A plain call has none of them.
struct ServingArgs {
  const Tensor &state_indices, &has_initial_state, &save_indices;
  int64_t snapshot_every;
};

struct Serving {
  PoolIndices pool, saves;
  Mask has_initial_state;
  int64_t snapshot_every = 0;

  // Raises on bad indices wherever the context checks indices.
  static Serving From(const Context& context, const ServingArgs& args, const Tensor& pool);
};

}  // namespace seqfuse
