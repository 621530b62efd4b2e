// The outputs of a scan's summary variant.
#pragma once

#include "infermeta/check.h"
#include "kernels/funcs/sequence/summary.h"

namespace seqfuse {

// Follows the scan's own rules. `state` is the output that the scan carries, `others` are any other
// parts of the final state, and the transition ends in `last_dims`.
void SetSummary(const SummaryArgs& summary, const Tensor& cu_seqlens, Tensor& y,
                const Tensor& state, std::initializer_list<Tensor*> others, Tensor* transition,
                std::initializer_list<int64_t> last_dims);

}  // namespace seqfuse
