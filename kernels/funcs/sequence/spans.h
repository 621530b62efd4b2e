// The sequences of a batch, packed or not, as a scan divides them among threads or blocks.
#pragma once

#include <cmath>

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/sequence/packed_sequences.h"

namespace seqfuse {

// Some consecutive tokens of one sequence, which runs from step `first` to before `last`.
struct Span {
  int64_t sequence, batch, first, last;
  int64_t begin, end;

  SEQFUSE_HOST_DEVICE bool Starts() const { return begin == first; }
  SEQFUSE_HOST_DEVICE bool Ends() const { return end == last; }

  // An empty sequence has one span, so that its state is handed on.
  SEQFUSE_HOST_DEVICE bool Exists() const { return begin < end || Starts(); }
};

// Cutting every sequence into spans of some length needs no table. Each span has a slot, and the
// slots of a packed batch leave room for whatever its bounds are.
struct Spans {
  // For a packed batch, count + 1 valid bounds, and then 1 if they stand in for bad ones, else 0.
  const int64_t* bounds = nullptr;
  int64_t count = 0, seq_len = 0;

  // Whether every result must be NaN.
  SEQFUSE_HOST_DEVICE bool IsInvalid() const { return bounds && bounds[count + 1]; }

  // NaN if so, and else 0. Kernels add it to their results.
  SEQFUSE_HOST_DEVICE float NanIfInvalid() const { return IsInvalid() ? NAN : 0; }

  SEQFUSE_HOST_DEVICE Span Whole(int64_t sequence) const {
    if (!bounds) return {sequence, sequence, 0, seq_len, 0, seq_len};
    const int64_t first = bounds[sequence], last = bounds[sequence + 1];
    return {sequence, 0, first, last, first, last};
  }

  // The tokens behind a packed batch's last sequence.
  SEQFUSE_HOST_DEVICE Span Padding() const {
    const int64_t first = bounds ? bounds[count] : seq_len;
    return {count, 0, first, seq_len, first, seq_len};
  }

  SEQFUSE_HOST_DEVICE bool IsPadding(int64_t step) const { return bounds && step >= bounds[count]; }

  // The sequence that holds a token, or for padding the last one.
  SEQFUSE_HOST_DEVICE Span Around(int64_t batch, int64_t step) const {
    int64_t low = bounds ? 0 : batch;
    for (int64_t high = bounds ? count : 0; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (bounds[middle] <= step ? low : high) = middle;
    }
    return Whole(low);
  }

  SEQFUSE_HOST_DEVICE int64_t FirstSlot(int64_t sequence, int64_t length) const {
    if (!bounds) return sequence * (seq_len ? CeilDiv(seq_len, length) : 1);
    return bounds[sequence] / length + sequence;
  }

  SEQFUSE_HOST_DEVICE int64_t Slots(int64_t length) const {
    return bounds ? seq_len / length + count : FirstSlot(count, length);
  }

  SEQFUSE_HOST_DEVICE Span AtSlot(int64_t slot, int64_t length) const {
    int64_t low = bounds ? 0 : slot / FirstSlot(1, length);
    for (int64_t high = bounds ? count : 0; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (FirstSlot(middle, length) <= slot ? low : high) = middle;
    }
    Span span = Whole(low);
    span.begin += (slot - FirstSlot(low, length)) * length;
    span.end = span.last - span.begin < length ? span.last : span.begin + length;
    return span;
  }
};

namespace cpu {
Spans SpansOf(Context& context, const PackedSequences& packed, int64_t batch_size, int64_t seq_len);
}

namespace gpu {
Spans SpansOf(Context& context, const PackedSequences& packed, int64_t batch_size, int64_t seq_len);
}

}  // namespace seqfuse
