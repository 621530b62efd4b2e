// The GPU paths of Mamba's scans. Each is compiled apart.
#pragma once

#include "kernels/fusion/common/ssd/work.h"

namespace seqfuse::gpu::ssd {

using namespace seqfuse::ssd;
using seqfuse::ssd::Form;  // and not the one of matrix.cuh

// One token, or a few with `save_indices`, with an aligned state. It returns false if it declines.
bool RunStep(Context& context, Problem& problem, const Spans& spans);

// The part of that for the multi-input form.
bool RunMimoStep(Context& context, Problem& problem, const Spans& spans);

// Chunks on the tensor cores. It returns false if the call does not fit them.
bool RunChunked(Context& context, const Problem& problem, const Spans& spans);

// The same for the commonest calls of Mamba-3.
namespace single_pass {
bool Run(Context& context, const Problem& problem, const Spans& spans);
}

// Everything else.
void RunRecurrent(Context& context, const Problem& problem, const Spans& spans);

}  // namespace seqfuse::gpu::ssd
