#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/sequence/state_rows.h"

namespace seqfuse::gpu {
namespace {

constexpr int kThreads = 256, kLanes = 32;

// Whether a sequence saves to a bad row, or to one that is written twice or that another sequence
// starts from, or itself starts from a row that another one writes. A thread takes some tokens.
__device__ bool SavesConflict(const Serving& serving, const Spans& spans, int64_t sequence) {
  const int tokens = spans.seq_len;
  const int64_t source = serving.pool.At(sequence);
  int64_t own[kMostStepTokens];
  bool conflicts = false;
#pragma unroll
  for (int t = 0; t < kMostStepTokens; ++t) {
    own[t] = t < tokens ? serving.saves.At(sequence, t) : PoolIndices::kSkipped;
    conflicts |= own[t] == PoolIndices::kBad;
  }
  const int step = threadIdx.x % tokens, at_once = kThreads / tokens;
  for (int64_t other = threadIdx.x / tokens; other < spans.count; other += at_once) {
    const int64_t read = serving.pool.At(other), written = serving.saves.At(other, step);
    if (read == PoolIndices::kSkipped) continue;
    const bool is_other = other != sequence;
    conflicts |= is_other && written == source;
#pragma unroll
    for (int t = 0; t < kMostStepTokens; ++t) {
      const bool meets =
          is_other ? own[t] == read || own[t] == written : t != step && own[t] == written;
      conflicts |= own[t] >= 0 && meets;
    }
  }
  return __syncthreads_or(conflicts);
}

// The grid is [sequences].
__global__ void __launch_bounds__(kThreads)
    FindRows(const __grid_constant__ StateRowTables tables) {
  const Serving& serving = tables.serving;
  const int64_t sequence = blockIdx.x;
  JoinDependentLaunches();
  int64_t row = tables.spans.IsInvalid() ? PoolIndices::kBad : serving.pool.At(sequence);
  if (!serving.saves) {
    row = serving.pool.IfUnique(row, sequence, tables.spans.count);
  } else if (row >= 0 && tables.spans.seq_len > 0 &&
             SavesConflict(serving, tables.spans, sequence)) {
    row = PoolIndices::kBad;
  }
  if (threadIdx.x == 0) tables.Set(sequence, row);
}

// How many sequences start from a row of the pool, and how many tokens are saved to it.
struct Uses {
  unsigned reads, writes;
};

// A thread takes a sequence. `uses` starts as zeros.
__global__ void __launch_bounds__(kThreads)
    CountUses(const __grid_constant__ StateRowTables tables, Uses* uses) {
  const Serving& serving = tables.serving;
  const int64_t sequence = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  LaunchDependents();
  const int64_t row =
      sequence < tables.spans.count ? serving.pool.At(sequence) : PoolIndices::kSkipped;
  if (row == PoolIndices::kSkipped) return;
  if (row >= 0) atomicAdd(&uses[row].reads, 1);
  for (int step = 0; serving.saves && step < tables.spans.seq_len; ++step) {
    if (const int64_t target = serving.saves.At(sequence, step); target >= 0)
      atomicAdd(&uses[target].writes, 1);
  }
}

// The same as FindRows, whose time grows with the square of the batch. A thread takes a sequence.
__global__ void __launch_bounds__(kThreads)
    FindRowsByUses(const __grid_constant__ StateRowTables tables, const Uses* uses) {
  const Serving& serving = tables.serving;
  const int64_t sequence = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  LaunchDependents();
  GridDependencySync();
  if (sequence >= tables.spans.count) return;
  const int64_t row = tables.spans.IsInvalid() ? PoolIndices::kBad : serving.pool.At(sequence);
  if (row < 0) return tables.Set(sequence, row);
  bool conflicts = !serving.saves && uses[row].reads > 1;
  unsigned own_writes = 0;
  for (int step = 0; serving.saves && step < tables.spans.seq_len; ++step) {
    const int64_t target = serving.saves.At(sequence, step);
    own_writes += target == row;
    conflicts |= target == PoolIndices::kBad;
    if (target >= 0) conflicts |= uses[target].writes > 1 || uses[target].reads > (target == row);
  }
  tables.Set(sequence, conflicts || uses[row].writes > own_writes ? PoolIndices::kBad : row);
}

// One warp takes the running sum.
__global__ void CountSnapshots(const __grid_constant__ StateRowTables tables) {
  const int64_t count = tables.spans.count;
  int64_t total = 0;
  for (int64_t sequence = threadIdx.x; sequence - threadIdx.x < count; sequence += kLanes) {
    int64_t sum = sequence < count ? tables.SnapshotsOf(sequence) : 0;
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(~0u, sum, distance);
      if (threadIdx.x >= distance) sum += earlier;
    }
    if (sequence < count) tables.snapshot_bounds[sequence + 1] = total + sum;
    total += __shfl_sync(~0u, sum, kLanes - 1);
  }
  if (threadIdx.x == 0) tables.snapshot_bounds[0] = tables.snapshot_bounds[count + 1] = 0;
}

}  // namespace

StateRows RowsOf(Context& context, const Serving& serving, const Spans& spans) {
  const StateRowTables tables(context, serving, spans);
  if (tables.snapshot_bounds) Launch(context, CountSnapshots, {dim3(1), dim3(kLanes)}, tables);
  constexpr int64_t kMostCompared = 1024;  // indices
  if (serving.pool && spans.count * (serving.saves ? spans.seq_len : 1) > kMostCompared) {
    Uses* uses = context.Workspace<Uses>(serving.pool.pool_size);
    context.Fill(uses, 0, serving.pool.pool_size * sizeof(Uses));
    const LaunchShape shape{GridOf(CeilDiv(spans.count, kThreads)), dim3(kThreads)};
    Launch(context, CountUses, shape, tables, uses);
    LaunchDependent(context, FindRowsByUses, shape, tables, uses);
  } else if (tables.sources) {
    LaunchDependent(context, FindRows, {GridOf(spans.count), dim3(kThreads)}, tables);
  }
  return tables.Rows();
}

}  // namespace seqfuse::gpu
