// Lets a few long sequences fill the GPU, by giving a block only a segment of a head's sequence.
//
// A scan's state at the end of a segment is a linear function of that at its start. A first pass
// finds these functions, a small kernel chains them, and the main pass starts from the results.
// That more than doubles the work, so a sequence is cut only if it would otherwise hold the rest
// up.
//
// The host does not know a packed batch's bounds. So the grids and the summaries have room for the
// most cuts that its tokens allow, however many sequences it has.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/funcs/core/options.h"
#include "kernels/funcs/sequence/spans.h"

namespace seqfuse::gpu {

// A sequence that is cut takes as long as a whole one of so many segments and tokens.
struct CutCost {
  double segments;
  int tokens = 0;
  int early = 0;  // how many of its segments run beside the summaries
};

struct Segments {
  Spans spans;
  int64_t length;              // in tokens, a whole number of chunks
  int64_t cut_above;           // a sequence of at most this many tokens stays whole
  int64_t first_sequence = 0;  // the tasks leave out those before it

  // The GPU runs `resident` blocks at once.
  static Segments Plan(const Spans& spans, int64_t heads, int chunk, int resident, CutCost cost) {
    const int64_t chunks = std::max<int64_t>(CeilDiv(spans.seq_len, chunk), 1);
    const Options options = Options::Get();
    if (const int64_t forced = options.segment_chunks)
      return {spans, forced * chunk, forced * chunk};
    if (options.batch_invariant) return {spans, kInvariant, 4 * kInvariant};
    const int64_t rows = std::max<int64_t>((spans.bounds ? 1 : spans.count) * heads, 1);
    // The chain is serial, so there are no more segments than chunks in one.
    const int64_t most = std::clamp<int64_t>(resident / rows + cost.early, 1, std::sqrt(chunks));
    const int64_t length = std::max<int64_t>(CeilDiv(chunks, most), kShortest / chunk) * chunk;
    const int64_t cut_above = cost.segments * length + cost.tokens;
    if (spans.seq_len > cut_above) return {spans, length, cut_above};
    return {spans, spans.seq_len + 1, spans.seq_len + 1};
  }

  bool MayCut() const { return spans.seq_len > cut_above; }

  SEQFUSE_HOST_DEVICE int64_t CountIn(const Span& span) const {
    return span.last - span.first > cut_above ? CeilDiv(span.last - span.first, length) : 1;
  }

  // A pass has a task for each sequence, and then one for each cut.
  SEQFUSE_HOST_DEVICE int64_t Sequences() const { return spans.count - first_sequence; }
  int64_t Tasks() const {
    if (!MayCut()) return Sequences();
    return spans.bounds ? Sequences() + (spans.seq_len - 1) / length
                        : Sequences() * CeilDiv(spans.seq_len, length);
  }

  // A sequence's first segment, or the one after a cut. With `before_cut` it is the sequence's last
  // segment, or the one before the cut. It does not exist if the cut is not made.
  __device__ Span AtTask(int64_t task, bool before_cut) const {
    Span span;
    int64_t index;
    if (const int64_t cut = task - Sequences(); cut < 0) {
      span = spans.Whole(first_sequence + task);
      if (span.last - span.first <= cut_above) return span;
      index = before_cut ? CountIn(span) - 1 : 0;
    } else {
      // In a packed batch, the segment before a cut holds exactly one of these tokens.
      const int64_t token = (cut + 1) * length - 1;
      span =
          spans.bounds ? spans.Around(0, token) : spans.Whole(first_sequence + cut % Sequences());
      index = spans.bounds ? (token - span.first) / length : cut / Sequences();
      if (index + 1 >= CountIn(span)) return None(span);
      index += !before_cut;
    }
    span.begin += index * length;
    span.end = min(span.last, span.begin + length);
    return span;
  }

  // The most sequences that may be cut.
  SEQFUSE_HOST_DEVICE int64_t MostCut() const {
    const int64_t that_fit = spans.seq_len / cut_above;
    return spans.bounds && that_fit < spans.count ? that_fit : spans.count;
  }

  // Each sequence that is cut has one index below MostCut(). Such a sequence holds at least one of
  // these tokens, and the first of them stands for it.
  __device__ Span CutAt(int64_t index) const {
    if (MostCut() == spans.count) return spans.Whole(index);
    const int64_t token = (index + 1) * cut_above - 1;
    const Span span = spans.Around(0, token);
    return token - span.first < cut_above ? span : None(span);
  }

  // The places of the summaries. Each segment of a sequence that is cut has its own.
  int64_t Slots() const {
    return spans.bounds ? spans.seq_len / length + MostCut() : spans.Slots(length);
  }

  __device__ int64_t FirstSlot(const Span& span) const {
    if (!spans.bounds) return spans.FirstSlot(span.sequence, length);
    return span.first / length + min(span.sequence, span.first / cut_above);
  }

 private:
  static constexpr int kShortest = 128;    // tokens
  static constexpr int kInvariant = 2048;  // the length where the batch must not matter

  __device__ static Span None(const Span& span) { return {span.sequence, span.batch, 0, 0, 1, 1}; }
};

}  // namespace seqfuse::gpu
