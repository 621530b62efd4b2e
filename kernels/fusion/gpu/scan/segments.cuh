// Lets a few long sequences fill the GPU, by giving a block only a segment of a head's sequence.
//
// A scan's state at the end of a segment is a linear function of that at its start. A first pass
// finds these functions, a small kernel chains them, and the main pass starts from the results.
// That more than doubles the work, so a sequence is cut only if it would otherwise hold the rest
// up.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/funcs/core/options.h"
#include "kernels/funcs/sequence/spans.h"

namespace seqfuse::gpu {

struct Segments {
  Spans spans;
  int64_t length;     // in tokens, a whole number of chunks
  int64_t cut_above;  // a sequence of at most this many tokens stays whole

  // The GPU runs `resident` blocks at once. Cutting pays from about `least` segments on.
  static Segments Plan(const Spans& spans, int64_t heads, int chunk, int resident, double least) {
    const int64_t chunks = std::max<int64_t>(CeilDiv(spans.seq_len, chunk), 1);
    const Options options = Options::Get();
    if (const int64_t forced = options.segment_chunks)
      return {spans, forced * chunk, forced * chunk};
    if (options.batch_invariant) return {spans, kInvariant, 4 * kInvariant};
    const int64_t rows = std::max<int64_t>((spans.bounds ? 1 : spans.count) * heads, 1);
    // The chain is serial, so there are no more segments than chunks in one.
    const int64_t most = std::clamp<int64_t>(resident / rows, 1, std::sqrt(chunks));
    const int64_t length = std::max<int64_t>(CeilDiv(chunks, most), kShortest / chunk) * chunk;
    if (spans.seq_len > least * length) return {spans, length, int64_t(least * length)};
    return {spans, spans.seq_len + 1, spans.seq_len};
  }

  bool MayCut() const { return spans.seq_len > cut_above; }
  int64_t Slots() const { return spans.Slots(length); }

  SEQFUSE_HOST_DEVICE int64_t CountIn(const Span& span) const {
    return span.last - span.first > cut_above ? CeilDiv(span.last - span.first, length) : 1;
  }

  SEQFUSE_HOST_DEVICE Span AtSlot(int64_t slot) const {
    Span span = spans.AtSlot(slot, length);
    if (span.last - span.first <= cut_above) span.end = span.Starts() ? span.last : span.begin;
    return span;
  }

 private:
  static constexpr int kShortest = 128;    // tokens
  static constexpr int kInvariant = 2048;  // the length where the batch must not matter
};

}  // namespace seqfuse::gpu
