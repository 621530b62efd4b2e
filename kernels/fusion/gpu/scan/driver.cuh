// Launches the passes of a chunked scan: a forward pass again if its checkpoints are missing, the
// segments' summaries if the sequences are too few to fill the GPU, and then the main pass. A
// scan's summary stops before that.
//
// A `Scan` has WorkTile's shape, and these:
//
//   kExtraSummarySlices               slices that only the summaries have
//   Kernel(backward)                  which takes the Pass and `params`
//   KernelForFewBlocks(backward)      the same where each block has a multiprocessor to itself
//   SharedBytes(backward, on_hopper)
//   LeastSegments(backward)           from which on cutting a sequence pays
//   ForEachInput(problem, visit)      calls visit(view, heads, channels)
//   Scan(context, problem, pass)      sets `params`, and launches what a pass needs first
//   Chain(pass), Finish()             run after the summaries, and after the main pass
#pragma once

#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/gpu/scan/work_tile.cuh"

namespace seqfuse::gpu {

// Launches a kernel over the tasks from `first` to before `end`.
template <typename Kernel, typename Params>
void LaunchTasks(const Context& context, Kernel kernel, LaunchShape shape, Pass pass,
                 const Params& params, int64_t first, int64_t end) {
  pass.first_task = first;
  shape.grid = GridOf((end - first) * pass.heads * pass.BlocksPerHead());
  Launch(context, kernel, shape, pass, params);
}

template <typename Shape>
float* NewSummaries(Context& context, const Pass& pass) {
  return context.Workspace<float>(pass.segments.Slots() * pass.heads * pass.summary_slices *
                                  Shape::kSummaryFloats);
}

// Launches a kernel over the segments, after their summaries if any sequence may be cut. No segment
// needs the summary of a sequence's last one.
template <typename Shape, typename Kernel, typename Params, typename Chain>
void LaunchPass(Context& context, Kernel kernel, const LaunchShape& shape, Pass pass,
                const Params& params, const Chain& chain) {
  const Context::Scope summaries(context);
  const int64_t tasks = pass.segments.Tasks();
  if (pass.segments.MayCut() || pass.only_summaries) {
    pass.summaries = NewSummaries<Shape>(context, pass);
    pass.summarising = true;
    const int64_t first = pass.only_summaries ? 0 : pass.segments.Sequences();
    LaunchTasks(context, kernel, shape, pass, params, first, tasks);
    chain(pass);
  }
  pass.summarising = false;
  if (!pass.only_summaries) LaunchTasks(context, kernel, shape, pass, params, 0, tasks);
}

// The kernels count a sequence's tokens, and the bytes from one to the next, in 32 bits.
inline bool FitsOffsets(int64_t seq_len, int64_t heads, int64_t slices) {
  return seq_len < 1 << 30 && heads * slices < 1 << 21;
}

template <typename Scan, typename Problem>
void RunPass(Context& context, const Problem& p, const Spans& spans, int slices) {
  const Context::Scope workspaces(context);
  const auto kernel = Scan::Kernel(p.backward);
  const LaunchShape shape{dim3(1), dim3(Scan::kThreads),
                          Scan::SharedBytes(p.backward, RunsHopperCode(kernel))};
  const int summary_slices = slices + Scan::kExtraSummarySlices;
  Pass pass{Segments::Plan(spans, p.heads * (p.summarises ? summary_slices : slices), Scan::kChunk,
                           ResidentBlocks(context, kernel, shape),
                           {p.summarises ? 1 : Scan::LeastSegments(p.backward)}),
            int(p.heads), slices, summary_slices, p.backward};
  pass.only_summaries = p.summarises;
  pass.checkpoints = static_cast<uint4*>(p.saved.data);
  pass.rows = p.rows;
  // These mainloops have no registers to spare for a stop, so each snapshot ends a segment.
  if (const int64_t every = p.rows.snapshot_every) pass.segments = {spans, every, every};
  Scan scan(context, p, pass);
  const bool has_few_blocks =
      !pass.segments.MayCut() &&
      spans.count * p.heads * slices <=
          DeviceAttribute(cudaDevAttrMultiProcessorCount, context.device.index);
  LaunchPass<Scan>(context, has_few_blocks ? Scan::KernelForFewBlocks(p.backward) : kernel, shape,
                   pass, scan.params, [&](const Pass& summarised) { scan.Chain(summarised); });
  scan.Finish();
}

template <typename Scan>
bool FitsShared(const Context& context, bool backward) {
  return Scan::SharedBytes(backward, false) <= size_t(SharedLimit(context.device.index));
}

// Returns false if the call does not fit the kernels. A forward pass may fit where its backward
// pass does not, which then has no use for the checkpoints.
template <typename Scan, typename Problem>
bool RunChunkedScan(Context& context, Problem p, const Spans& spans) {
  if (!FitsShared<Scan>(context, p.backward)) return false;
  const int64_t slices = CeilDiv(p.value_dim, Scan::kSliceRows);
  if (!FitsOffsets(p.seq_len, p.heads, slices)) return false;

  const auto align = [&](TokenView& view, int64_t heads, int64_t channels) {
    view = WithVectors(context, view, p.batch_size, p.seq_len, heads, channels);
  };
  Scan::ForEachInput(p, align);
  if (p.backward) align(p.y, p.heads, p.value_dim);

  if (p.backward && !p.saved && !p.summarises) {
    p.saved.data = context.Workspace<uint4>(p.batch_size * p.heads * slices * p.seq_len *
                                            WorkTile<Scan>::kVectorsPerToken);
    Problem forward = p;
    forward.backward = false;
    forward.y = {};
    forward.last = {};
    RunPass<Scan>(context, forward, spans, slices);
  }
  RunPass<Scan>(context, p, spans, slices);
  return true;
}

}  // namespace seqfuse::gpu
