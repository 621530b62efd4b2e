// The token shift's forward pass on a batch that is not packed, with aligned tensors of one dtype.
#pragma once

#include "kernels/fusion/common/rwkv7/token_shift.h"

namespace seqfuse::gpu {

// It returns false if the call is of any other kind. x must not be float64.
bool RunPlainShift(const Context& context, const seqfuse::rwkv7::ShiftProblem& problem);

}  // namespace seqfuse::gpu
