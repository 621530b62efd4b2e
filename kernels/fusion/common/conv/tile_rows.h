// Lines a span's tokens up as the rows of a tile, on which the convolution is a dense one whatever
// the mask, the bounds and the state are.
#pragma once

#include "kernels/funcs/sequence/spans.h"

namespace seqfuse::conv {

// Numbers the tokens that a mask keeps, in each row of the batch. Without tables it keeps all.
struct KeptTokens {
  int64_t* ranks = nullptr;  // [batch_size, seq_len + 1]: how many are kept before each step
  int64_t* steps = nullptr;  // [batch_size, seq_len]: the step of each rank
  int64_t seq_len = 0;

  // Its tables are not filled yet.
  static KeptTokens Allocate(Context& context, int64_t batch_size, int64_t seq_len) {
    int64_t* tables = context.Workspace<int64_t>(batch_size * (2 * seq_len + 1));
    return {tables, tables + batch_size * (seq_len + 1), seq_len};
  }

  SEQFUSE_HOST_DEVICE int64_t Rank(int64_t batch, int64_t step) const {
    return ranks ? ranks[batch * (seq_len + 1) + step] : step;
  }

  SEQFUSE_HOST_DEVICE int64_t Step(int64_t batch, int64_t rank) const {
    return ranks ? steps[batch * seq_len + rank] : rank;
  }

  SEQFUSE_HOST_DEVICE bool Keeps(int64_t batch, int64_t step) const {
    return Rank(batch, step + 1) > Rank(batch, step);
  }
};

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
