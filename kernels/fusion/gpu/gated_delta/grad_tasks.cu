#include "kernels/fusion/gpu/gated_delta/grad_tasks.cuh"

namespace seqfuse::gpu::gated_delta {
namespace {

constexpr int kTasksPerBlock = 64;

// The first task of a turn, or of the same block's next one that has tokens. The turns are [slots
// of checkpoints, key heads].
__device__ int64_t FirstTask(const Problem& p, const Spans& spans, int64_t turn, int blocks) {
  for (; turn < spans.Slots(kCheckpointTokens) * p.key_heads; turn += blocks) {
    const Span span = spans.AtSlot(turn / p.key_heads, kCheckpointTokens);
    if (span.begin >= span.end) continue;
    const int64_t slot =
        spans.FirstSlot(span.sequence, kChunk) + (span.begin - span.first) / kChunk;
    return slot * p.heads + turn % p.key_heads * p.HeadsPerKey();
  }
  return -1;
}

__global__ void FindGradTasks(const __grid_constant__ Problem p, const Spans spans,
                              const Scalars scalars, const __grid_constant__ GradSources sources,
                              int blocks, int64_t count, GradTask* tasks, int64_t* firsts) {
  GradTask task;
  task.index = int64_t{blockIdx.x} * kTasksPerBlock + threadIdx.x;
  if (task.index >= count) return;
  if (task.index < blocks) firsts[task.index] = FirstTask(p, spans, task.index, blocks);
  task.slot = task.index / p.heads;
  const Span span = spans.AtSlot(task.slot, kChunk);
  if (span.begin >= span.end) return;
  const int head = task.index % p.heads, group = p.HeadsPerKey();
  task.sequence = span.sequence;
  task.start = {span.batch, span.begin, head};
  task.tokens = span.end - span.begin;
  task.skipped = scalars.chunks[task.index].skipped;
  task.member = head % group;
  task.is_first = task.member == 0;
  task.is_last = task.member == group - 1;
  task.gate = GateOfHead(p, head);

  const int64_t before = span.begin - span.first;
  task.state = before % kCheckpointTokens ? nullptr : p.saved.StateBefore(task.start);
  if (before == 0) {
    task.state = sources.initial_states +
                 (span.sequence * p.heads + head) * kCheckpointTokens * p.saved.checkpoint_bytes;
  }
  task.carries = !span.Ends() && (before + kChunk) % kCheckpointTokens;
  task.next = task.is_last ? task.index - task.member + p.heads : task.index + 1;
  if (task.is_last && !task.carries) {
    const int64_t slot =
        spans.FirstSlot(span.sequence, kCheckpointTokens) + before / kCheckpointTokens;
    task.next = FirstTask(p, spans, slot * p.key_heads + head / group + blocks, blocks);
  }
#pragma unroll
  for (int i = 0; i < kGradOperands; ++i) {
    task.iterators[i] =
        TokenIterator::Of(sources.views[i], i < kGIn ? p.OfKeys(task.start) : task.start, 0,
                          i < kW ? p.key_dim : p.value_dim);
  }
  tasks[task.index] = task;
}

}  // namespace

GradTasks ListGradTasks(Context& context, const Problem& p, const Spans& spans,
                        const Scalars& scalars, const GradSources& sources, int blocks) {
  const int64_t count = spans.Slots(kChunk) * p.heads;
  GradTask* tasks = context.Workspace<GradTask>(count);
  int64_t* firsts = context.Workspace<int64_t>(blocks);
  Launch(context, FindGradTasks, {GridOf(CeilDiv(count, kTasksPerBlock)), dim3(kTasksPerBlock)}, p,
         spans, scalars, sources, blocks, count, tasks, firsts);
  return {tasks, firsts};
}

}  // namespace seqfuse::gpu::gated_delta
