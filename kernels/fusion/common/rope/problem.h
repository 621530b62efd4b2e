// Turns each rotary op's arguments into the Params that the kernels of both devices work on.
#pragma once

#include <vector>

#include "generated/ops.h"
#include "kernels/fusion/common/rope/params.h"

namespace seqfuse::rope {

struct Problem {
  Params params;
  // Frequencies from the host that are too many for `params.frequencies`. `params.inv_freq` points
  // at them, so the GPU's launcher must upload them.
  std::vector<double> many_frequencies;
};

Problem Describe(const Context&, const FusedQkvRopeArgs&, const FusedQkvRopeOuts&);
Problem Describe(const Context&, const FusedQkvRopeGradArgs&, const FusedQkvRopeGradOuts&);
Problem Describe(const Context&, const FusedRopeArgs&, const FusedRopeOuts&);
Problem Describe(const Context&, const FusedRopeGradArgs&, const FusedRopeGradOuts&);
Problem Describe(const Context&, const FusedRotaryPositionEmbeddingArgs&,
                 const FusedRotaryPositionEmbeddingOuts&);
Problem Describe(const Context&, const FusedRotaryPositionEmbeddingGradArgs&,
                 const FusedRotaryPositionEmbeddingGradOuts&);

}  // namespace seqfuse::rope
