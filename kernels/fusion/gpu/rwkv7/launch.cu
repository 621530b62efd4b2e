// Picks the generalized delta rule's path on the GPU.
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/sequence/scan_path.h"
#include "kernels/fusion/gpu/rwkv7/launch.h"

namespace seqfuse::gpu::rwkv7 {
namespace {

template <typename T>
bool RunChunkedIn(Context& context, const Problem& problem, const Spans& spans) {
  const int keys = ChunkedKeys(problem.key_dim, problem.value_dim);
  const auto run = [&](int size, auto launch) {
    return keys == size && launch(context, problem, spans);
  };
  if constexpr (std::is_same_v<T, float>) {
    return run(64, RunChunked<T, 64, true>) || run(128, RunChunked<T, 128, true>);
  } else {
    return run(64, RunChunked<T, 64, false>) || run(128, RunChunked<T, 128, false>) ||
           run(128, RunChunked<T, 128, true>) || run(256, RunChunked<T, 256, false>);
  }
}

void RunScan(Context& context, const Problem& problem, const Spans& spans) {
  const auto run = problem.dtype == DType::kBFloat16  ? RunChunkedIn<BFloat16>
                   : problem.dtype == DType::kFloat16 ? RunChunkedIn<Float16>
                                                      : RunChunkedIn<float>;
  if (!(problem.is_step && problem.serving.pool) && run(context, problem, spans))
    return NoteChunkedPath();
  const double tokens = problem.batch_size * problem.seq_len * problem.heads;
  NoteRecurrentPath("the generalized delta rule", tokens * problem.StateSize());
  problem.ClearSaved(context);
  RunRecurrent(context, problem, spans);
  if (problem.transition) RunRecurrent(context, ForTransition<float>(context, problem), spans);
}

void Run(Context& context, Problem problem) {
  RejectFloat64(problem.dtype, "r");
  if (problem.key_dim > kLargestKeyDim) {
    throw ValueError("r must have key_dim <= ", kLargestKeyDim, " on the GPU, but has ",
                     problem.key_dim);
  }
  const Spans spans = SpansOf(context, problem.packed, problem.batch_size, problem.seq_len);
  const int64_t state_size = problem.heads * problem.StateSize();
  if (state_size == 0) return;
  const FloatPointer shared_grad{problem.initial_grad.data, DType::kFloat32};
  if (problem.broadcasts) {
    problem.initial_grad = StateView::Dense(context.Workspace<float>(spans.count * state_size),
                                            problem.heads, problem.value_dim, problem.key_dim);
  }
  if (spans.count > 0 && !problem.summarises && RunStep(context, problem, spans))
    return NoteStepPath();
  problem.UseRows(RowsOf(context, problem.serving, spans));
  if (spans.count > 0) RunScan(context, problem, spans);
  FillPadding(context, problem, spans, FillSpans);
  if (problem.broadcasts) {
    SumPartials(context, static_cast<const float*>(problem.initial_grad.data), spans.count,
                state_size, SumTargets<1>{{shared_grad}});
  }
}

}  // namespace
}  // namespace seqfuse::gpu::rwkv7

namespace seqfuse::gpu {
SEQFUSE_DEFINE_KERNELS(GeneralizedDeltaRule, rwkv7::Run, rwkv7::Describe)
SEQFUSE_DEFINE_KERNELS(GeneralizedDeltaRuleStep, rwkv7::Run, rwkv7::Describe)
}  // namespace seqfuse::gpu
