// Gives each block of a chunked kernel its work: one slice of the rows of one head's state, over
// one segment of one sequence.
#pragma once

#include "kernels/funcs/sequence/state_rows.h"
#include "kernels/fusion/gpu/scan/segments.cuh"
#include "kernels/fusion/gpu/scan/state_matrix.cuh"

namespace seqfuse::gpu {

// One launch of a chunked kernel. Its grid is [tasks * heads * BlocksPerHead()].
struct Pass {
  Segments segments;
  int heads, slices, summary_slices;
  bool backward, summarising;
  float* summaries;    // [slots, heads, summary_slices, ...]
  uint4* checkpoints;  // [batch_size, heads, slices, seq_len, ...], or null

  int slices_per_block = 1;
  int first_task = 0;  // the grid leaves out those before it
  StateRows rows{};    // of a serving call, which has no backward pass
  // A scan's summary has no main pass, and needs the summaries of all segments.
  bool only_summaries = false;

  SEQFUSE_HOST_DEVICE int Slices() const { return summarising ? summary_slices : slices; }
  SEQFUSE_HOST_DEVICE unsigned BlocksPerHead() const {
    return unsigned(Slices() + slices_per_block - 1) / slices_per_block;
  }
};

// `Shape` has kChunk, kSliceRows, and the sizes of what a block stores: kSummaryFloats for its
// segment, and kCheckpointVectors of 16 bytes for a chunk.
template <typename Shape>
class WorkTile : public Shape {
 public:
  using Shape::kChunk, Shape::kSliceRows;
  static constexpr int kVectorsPerToken = Shape::kCheckpointVectors / kChunk;
  static_assert(Shape::kCheckpointVectors % kChunk == 0, "a chunk's tokens share its checkpoint");

  __device__ explicit WorkTile(const Pass& pass)
      : pass(pass),
        slice(blockIdx.x % pass.BlocksPerHead() * pass.slices_per_block),
        head(blockIdx.x / pass.BlocksPerHead() % pass.heads),
        span(SpanOf(Task())),
        slot(FirstSlot() + (span.begin - span.first) / pass.segments.length),
        length(span.end - span.begin) {}

  __device__ int Task() const {
    return pass.first_task + blockIdx.x / pass.BlocksPerHead() / pass.heads;
  }

  // A cut's task summarises the segment that leads to the cut, and runs the one that follows it.
  __device__ Span SpanOf(int task) const {
    return pass.segments.AtTask(task, /*before_cut=*/pass.backward != pass.summarising);
  }

  // Of the sequence's segments, in the pass's direction.
  __device__ bool IsFirst() const { return pass.backward ? span.Ends() : span.Starts(); }
  __device__ bool IsLast() const { return pass.backward ? span.Starts() : span.Ends(); }

  __device__ int Chunks() const { return (length + kChunk - 1) / kChunk; }
  __device__ int TokensIn(int chunk) const { return min(length - chunk * kChunk, kChunk); }
  __device__ bool StartsSequence(int chunk) const { return chunk == 0 && span.Starts(); }
  __device__ Coord CoordOf(int chunk, int t = 0) const {
    return {span.batch, span.begin + chunk * kChunk + t, head};
  }

  __device__ float NanIfInvalid() const { return pass.segments.spans.NanIfInvalid(); }

  // The block's slice of its sequence's state.
  __device__ StateMatrix SliceOf(const StateView& view, int value_dim, int key_dim) const {
    return StateMatrix::Of(view, span.sequence, head, slice * kSliceRows, value_dim, key_dim);
  }

  // A mainloop may stop for each snapshot. This is its next stop after so many chunks.
  __device__ int NextStop(int chunks) const {
    if (!TakesSnapshots()) return Chunks();
    const uint32_t every = pass.rows.snapshot_every / kChunk;
    const uint32_t before = (span.begin - span.first) / kChunk + chunks;
    return min(Chunks(), int(chunks + every - before % every));
  }

  // The block's slice of the snapshot after so many chunks, which is empty if there is none.
  __device__ StateMatrix SnapshotAfter(int chunks, const StateView& view, int value_dim,
                                       int key_dim) const {
    const int64_t row = pass.rows.After(span, span.begin + min(chunks * kChunk, length) - 1);
    return StateMatrix::Of(view, row, head, slice * kSliceRows, value_dim, key_dim);
  }

  __device__ bool TakesSnapshots() const { return pass.rows.snapshot_every && !pass.summarising; }

  // The last segment overwrites a pool's row, perhaps before the others have started. So the first
  // one's summarising block copies that row to the last one's summary, which is free.
  __device__ bool CopiesPoolRow() const { return pass.rows.targets && !(IsFirst() && IsLast()); }
  __device__ int FirstSlot() const { return pass.segments.FirstSlot(span); }
  __device__ int LastSlot() const { return FirstSlot() + pass.segments.CountIn(span) - 1; }

  // That of the same head and slice in any segment.
  __device__ float* Summary(int64_t of_slot) const {
    const int64_t index = (of_slot * pass.heads + head) * pass.summary_slices + slice;
    return pass.summaries + index * Shape::kSummaryFloats;
  }

  // The state before a chunk lies at the tokens of the chunk before, so that the checkpoints' size
  // does not depend on the bounds of a packed batch. A sequence's first chunk has none.
  __device__ uint4* Checkpoint(int chunk) const {
    const int64_t row = (span.batch * pass.heads + head) * pass.slices + slice;
    const int64_t token = row * pass.segments.spans.seq_len + span.begin + (chunk - 1) * kChunk;
    return pass.checkpoints + token * kVectorsPerToken;
  }

  // That leaves the tokens of a sequence's last chunk, and no output may stay unset.
  __device__ void ClearLastCheckpoint() const {
    if (!span.Ends() || length == 0) return;
    uint4* first = Checkpoint(Chunks());
    const int vectors = TokensIn(Chunks() - 1) * kVectorsPerToken;
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) first[i] = {};
  }

  const Pass& pass;
  const int slice, head;  // the first of its slices
  const Span span;
  const int slot, length;
};

}  // namespace seqfuse::gpu
