// Picks the path of Mamba's scans on the GPU.
#include "kernels/funcs/core/options.h"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd {
namespace {

bool SuitsChunks(const Problem& p) {
  // A few tokens have only a few scalar gradients, in which rounded operands would stand out.
  if (p.backward && p.seq_len < 16) return false;
  if (p.form == Form::kMimo || p.d_width > 1) return false;
  return ChunkedDim(p.key_dim, p.value_dim) && p.angles % 4 == 0 && !p.pool.indices &&
         p.in.trap.values.dtype != DType::kFloat64;
}

void Run(Context& context, Problem problem) {
  RejectFloat64(problem.dtype, problem.form == Form::kMamba2 ? "x" : "v");
  const Spans spans = SpansOf(context, problem.packed, problem.batch_size, problem.seq_len);
  if (RunStep(context, problem)) return;
  problem.pool = WithoutRepeats(context, problem.pool, problem.batch_size);
  if (spans.count > 0 && SuitsChunks(problem)) {
    if (problem.dtype == DType::kBFloat16 && RunChunked<BFloat16>(context, problem, spans)) return;
    if (problem.dtype == DType::kFloat16 && RunChunked<Float16>(context, problem, spans)) return;
  }
  RefuseIfTestForces("chunked");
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
