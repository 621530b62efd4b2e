#include "kernels/fusion/gpu/gated_delta/grad_tasks.cuh"

namespace seqfuse::gpu::gated_delta {
namespace {

constexpr int kTasksPerBlock = 64;

__global__ void FindGradTasks(const __grid_constant__ Problem p, const Spans spans,
                              const Scalars scalars, const __grid_constant__ GradViews views,
                              int blocks, int64_t count, GradTask* tasks) {
  GradTask task;
  task.index = int64_t{blockIdx.x} * kTasksPerBlock + threadIdx.x;
  if (task.index >= count) return;
  const auto tokens_of = [](const Span& span) {
    return int(max(span.end - span.begin, int64_t{0}));
  };
  task.slot = task.index / p.heads;
  const Span span = spans.AtSlot(task.slot, kChunk);
  const int head = task.index % p.heads, group = p.HeadsPerKey();
  task.sequence = span.sequence;
  task.start = {span.batch, span.begin, head};
  task.tokens = tokens_of(span);
  task.skipped = task.tokens ? scalars.chunks[task.index].skipped : 0;
  task.is_first = head % group == 0;
  task.is_last = head % group == group - 1;
  task.gate = GateOfHead(p, head);
  task.next = task.index + 1;
  if (task.is_last || task.tokens == 0) {
    task.next = task.index - head % group;
    do {
      task.next += int64_t{blocks} * group;
    } while (task.next < count && tokens_of(spans.AtSlot(task.next / p.heads, kChunk)) == 0);
    if (task.next >= count) task.next = -1;
  }
#pragma unroll
  for (int i = 0; i < kGradOperands; ++i) {
    task.iterators[i] = TokenIterator::Of(views.of[i], i < kGIn ? p.OfKeys(task.start) : task.start,
                                          0, i < kW ? p.key_dim : p.value_dim);
  }
  tasks[task.index] = task;
}

}  // namespace

const GradTask* ListGradTasks(Context& context, const Problem& p, const Spans& spans,
                              const Scalars& scalars, const GradViews& views, int blocks) {
  const int64_t count = spans.Slots(kChunk) * p.heads;
  GradTask* tasks = context.Workspace<GradTask>(count);
  Launch(context, FindGradTasks, {GridOf(CeilDiv(count, kTasksPerBlock)), dim3(kTasksPerBlock)}, p,
         spans, scalars, views, blocks, count, tasks);
  return tasks;
}

}  // namespace seqfuse::gpu::gated_delta
