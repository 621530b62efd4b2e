// Picks the path of Mamba's scans on the GPU.
#include <cstdlib>

#include "kernels/funcs/sequence/scan_path.h"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd {
namespace {

// SEQFUSE_OLD_SSD=1 picks the kernels of old/, to time them beside the present ones.
bool TakesOldKernels(const Problem& p) {
  const char* setting = std::getenv("SEQFUSE_OLD_SSD");
  if (!setting || *setting != '1') return false;
  if (p.backward && p.seq_len < 16) return false;
  if (p.dtype == DType::kFloat32 || p.form == Form::kMimo || p.d_width > 1) return false;
  return SavedDim(p.key_dim, p.value_dim) && p.angles % 4 == 0 && !p.pool.indices &&
         p.in.trap.values.dtype != DType::kFloat64;
}

void Run(Context& context, Problem problem) {
  RejectFloat64(problem.dtype, problem.form == Form::kMamba2 ? "x" : "v");
  const Spans spans = SpansOf(context, problem.packed, problem.batch_size, problem.seq_len);
  if (RunStep(context, problem)) return NoteStepPath();
  problem.pool = WithoutRepeats(context, problem.pool, problem.batch_size);
  if (spans.count > 0 && TakesOldKernels(problem)) {
    const auto run =
        problem.dtype == DType::kBFloat16 ? old::RunChunked<BFloat16> : old::RunChunked<Float16>;
    if (run(context, problem, spans)) return NoteChunkedPath();
  } else if (RunChunked(context, problem, spans)) {
    return NoteChunkedPath();
  }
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
