// Lines a span's tokens up as the rows of a tile, on which the convolution is a dense one whatever
// the mask, the bounds and the state are.
#pragma once

#include "kernels/funcs/sequence/kept_tokens.h"
#include "kernels/funcs/sequence/spans.h"

namespace seqfuse::conv {

// A tile has `halo` rows of history, then the span's own tokens, then up to `halo` later ones.
struct TileRows {
  int64_t first_rank;  // of row 0
  int first_token;     // the rows before it precede the sequence
  int own;             // tokens
  int end;             // of all rows

  SEQFUSE_HOST_DEVICE TileRows(const KeptTokens& kept, const Span& span, int halo) {
    const int64_t begin = kept.Rank(span.batch, span.begin), stop = kept.Rank(span.batch, span.end);
    const int64_t before = begin - kept.Rank(span.batch, span.first);
    const int64_t after = kept.Rank(span.batch, span.last) - stop;
    first_rank = begin - halo;
    first_token = before < halo ? halo - before : 0;
    own = stop - begin;
    end = halo + own + (after < halo ? after : halo);
  }

  // The slot of the initial state that a row before `first_token` holds. It is negative for none.
  SEQFUSE_HOST_DEVICE int InitialSlot(int row, int width) const {
    return row - first_token + width - 1;
  }

  // The slot of the final state that a row of history or an own row goes to, likewise.
  SEQFUSE_HOST_DEVICE int FinalSlot(int row, int width) const { return row - end + width - 1; }
};

}  // namespace seqfuse::conv
