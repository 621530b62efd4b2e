// Picks the gated delta rule's path on the GPU.
#include "kernels/funcs/sequence/scan_path.h"
#include "kernels/fusion/gpu/gated_delta/launch.h"

namespace seqfuse::gpu::gated_delta {
namespace {

void Run(Context& context, Problem problem) {
  RejectFloat64(problem.dtype, "q");
  if (problem.key_dim > kLargestKeyDim) {
    throw ValueError("q must have key_dim <= ", kLargestKeyDim, " on the GPU, but has ",
                     problem.key_dim);
  }
  const Spans spans = SpansOf(context, problem.packed, problem.batch_size, problem.seq_len);
  // Without tokens there are still states to hand on, and parameters' gradients to clear.
  if (problem.batch_size > 0 && problem.seq_len > 0) {
    if (RunStep(context, problem)) {
      problem.ClearSaved(context);
      return NoteStepPath();
    }
    if (!problem.pool.indices && RunChunked(context, problem, spans)) return NoteChunkedPath();
    problem.ClearSaved(context);
    const double tokens = problem.batch_size * problem.seq_len * problem.heads;
    NoteRecurrentPath("the gated delta rule", tokens * problem.key_dim * problem.value_dim);
    problem.pool = WithoutRepeats(context, problem.pool, problem.batch_size);
  }
  RunRecurrent(context, problem, spans);
}

}  // namespace
}  // namespace seqfuse::gpu::gated_delta

namespace seqfuse::gpu {
SEQFUSE_DEFINE_KERNELS(GatedDeltaRule, gated_delta::Run, gated_delta::Describe)
SEQFUSE_DEFINE_KERNELS(GatedDeltaRuleStep, gated_delta::Run, gated_delta::Describe)
}  // namespace seqfuse::gpu
