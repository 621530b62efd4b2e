#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/sequence/padding.h"

namespace seqfuse::gpu {
namespace {

constexpr int kThreads = 512, kLanes = 32, kMostOutputs = 12;

struct Outputs {
  TokenOutput of[kMostOutputs];
  int count = 0;
};

__global__ void __launch_bounds__(kThreads)
    FillKernel(const Spans spans, const int64_t* sources, const __grid_constant__ Outputs outputs) {
  GridDependencySync();
  const struct {
    unsigned team, teams, lane, lanes;
  } share{(blockIdx.x * kThreads + threadIdx.x) / kLanes, gridDim.x * kThreads / kLanes,
          threadIdx.x % kLanes, kLanes};
  const auto fill = [&](const Span& span, float value) {
    for (int i = 0; i < outputs.count; ++i) outputs.of[i].Fill(span, value, share);
  };
  const auto has_no_row = [&](int64_t sequence) {
    return sources[sequence] == PoolIndices::kSkipped || sources[sequence] == PoolIndices::kBad;
  };
  fill(spans.Padding(), 0);
  bool any = false;
  for (int64_t i = threadIdx.x; sources && i < spans.count; i += kThreads) any |= has_no_row(i);
  if (!__syncthreads_or(any)) return;
  for (int64_t i = 0; i < spans.count; ++i) {
    if (has_no_row(i)) fill(spans.Whole(i), sources[i] == PoolIndices::kBad ? NAN : 0);
  }
}

}  // namespace

void FillSpans(const Context& context, const Spans& spans, const StateRows& rows,
               const TokenOutputs& outputs) {
  if (spans.seq_len == 0) return;
  Outputs present;
  for (const TokenOutput& output : outputs) {
    if (!output.view) continue;
    if (present.count == kMostOutputs) throw RuntimeError("an op has too many padded outputs");
    present.of[present.count++] = output;
  }
  if (present.count == 0) return;
  const dim3 grid(DeviceAttribute(cudaDevAttrMultiProcessorCount, context.device.index));
  LaunchDependent(context, FillKernel, {grid, dim3(kThreads)}, spans, rows.sources, present);
}

}  // namespace seqfuse::gpu
