// Picks the gated delta rule's path on the GPU.
#include "kernels/funcs/sequence/scan_path.h"
#include "kernels/fusion/gpu/gated_delta/launch.h"

namespace seqfuse::gpu::gated_delta {
namespace {

void RunScan(Context& context, const Problem& p, const Spans& spans) {
  // Without tokens there are still states to hand on, and parameters' gradients to clear.
  if (p.batch_size > 0 && p.seq_len > 0) {
    if (!(p.is_step && p.serving.pool) && RunChunked(context, p, spans)) return NoteChunkedPath();
    p.ClearSaved(context);
    const double tokens = p.batch_size * p.seq_len * p.heads;
    NoteRecurrentPath("the gated delta rule", tokens * p.key_dim * p.value_dim);
  }
  RunRecurrent(context, p, spans);
  if (p.transition) RunRecurrent(context, ForTransition<float>(context, p), spans);
}

void Run(Context& context, Problem problem) {
  RejectFloat64(problem.dtype, "q");
  if (problem.key_dim > kLargestKeyDim) {
    throw ValueError("q must have key_dim <= ", kLargestKeyDim, " on the GPU, but has ",
                     problem.key_dim);
  }
  const Spans spans = SpansOf(context, problem.packed, problem.batch_size, problem.seq_len);
  if (!problem.summarises && RunStep(context, problem, spans)) {
    problem.ClearSaved(context);
    return NoteStepPath();
  }
  problem.UseRows(RowsOf(context, problem.serving, spans));
  RunScan(context, problem, spans);
  FillPadding(context, problem, spans, FillSpans);
}

}  // namespace
}  // namespace seqfuse::gpu::gated_delta

namespace seqfuse::gpu {
SEQFUSE_DEFINE_KERNELS(GatedDeltaRule, gated_delta::Run, gated_delta::Describe)
SEQFUSE_DEFINE_KERNELS(GatedDeltaRuleStep, gated_delta::Run, gated_delta::Describe)
}  // namespace seqfuse::gpu
