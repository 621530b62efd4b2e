// Sequences packed along one axis and delimited by `cu_seqlens`. Tokens behind the last one are
// padding.
#pragma once

#include "kernels/funcs/core/any_pointer.h"
#include "kernels/funcs/core/context.h"

namespace seqfuse {

struct PackedSequences {
  IndexPointer bounds;  // null if the batch is not packed
  int64_t stride = 0;
  int64_t count = 0;
  int64_t tokens = 0;

  // Raises on bad bounds wherever the context checks indices.
  static PackedSequences From(const Context& context, const Tensor& cu_seqlens, int64_t tokens);

  SEQFUSE_HOST_DEVICE explicit operator bool() const { return bounds.data != nullptr; }
  SEQFUSE_HOST_DEVICE int64_t Start(int64_t sequence) const { return bounds[sequence * stride]; }

  // Whether a token lies behind the last sequence, and that one's bounds are good.
  SEQFUSE_HOST_DEVICE bool IsPadding(int64_t token) const {
    if (!bounds || token < Start(count)) return false;
    return 0 <= Start(count - 1) && Start(count - 1) <= Start(count);
  }

  // The sequence that holds a token, or -1 if there is none or its bounds are bad.
  SEQFUSE_HOST_DEVICE int64_t Find(int64_t token) const {
    if (count == 0) return -1;
    int64_t low = 0, high = count;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (Start(middle) <= token ? low : high) = middle;
    }
    const int64_t begin = Start(low), end = Start(high);
    const bool inside = 0 <= begin && begin <= token && token < end && end <= tokens;
    const bool follows = low == 0 ? begin == 0 : Start(low - 1) <= begin;
    const bool precedes = high == count || end <= Start(high + 1);
    return inside && follows && precedes ? low : -1;
  }
};

}  // namespace seqfuse
