// Picks the path of Mamba's scans on the GPU.
#include "kernels/funcs/sequence/scan_path.h"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd {
namespace {

void Run(Context& context, Problem problem) {
  RejectFloat64(problem.dtype, problem.form == Form::kMamba2 ? "x" : "v");
  const Spans spans = SpansOf(context, problem.packed, problem.batch_size, problem.seq_len);
  if (RunStep(context, problem)) return NoteStepPath();
  problem.pool = WithoutRepeats(context, problem.pool, problem.batch_size);
  if (single_pass::Run(context, problem, spans) || RunChunked(context, problem, spans))
    return NoteChunkedPath();
  const double tokens = problem.batch_size * problem.seq_len * problem.heads * problem.ranks;
  NoteRecurrentPath("Mamba's scan", tokens * problem.StateSize());
  RunRecurrent(context, problem, spans);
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
