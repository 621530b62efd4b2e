// Picks the path of Mamba's scans on the GPU.
#include "kernels/funcs/sequence/scan_path.h"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd {
namespace {

void RunScan(Context& context, const Problem& p, const Spans& spans) {
  if (!(p.is_step && p.serving.pool) &&
      (single_pass::Run(context, p, spans) || RunChunked(context, p, spans)))
    return NoteChunkedPath();
  const double tokens = p.batch_size * p.seq_len * p.heads * p.ranks;
  NoteRecurrentPath("Mamba's scan", tokens * p.StateSize());
  RunRecurrent(context, p, spans);
}

void Run(Context& context, Problem problem) {
  RejectFloat64(problem.dtype, problem.form == Form::kMamba2 ? "x" : "v");
  const Spans spans = SpansOf(context, problem.packed, problem.batch_size, problem.seq_len);
  if (!problem.summarises && RunStep(context, problem, spans)) return NoteStepPath();
  problem.UseRows(RowsOf(context, problem.serving, spans));
  RunScan(context, problem, spans);
  FillPadding(context, problem, spans, FillSpans);
}

}  // namespace
}  // namespace seqfuse::gpu::ssd

namespace seqfuse::gpu {
SEQFUSE_DEFINE_KERNELS(FusedMamba2Scan, ssd::Run, ssd::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba2Step, ssd::Run, ssd::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba3Scan, ssd::Run, ssd::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba3Step, ssd::Run, ssd::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba3MimoScan, ssd::Run, ssd::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba3MimoStep, ssd::Run, ssd::Describe)
}  // namespace seqfuse::gpu
