// Numbers the tokens that a mask keeps, in each row of the batch.
#pragma once

#include "kernels/funcs/core/context.h"
#include "kernels/funcs/sequence/mask.h"

namespace seqfuse {

// Without tables it keeps all.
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

namespace cpu {
KeptTokens FindKept(Context& context, const Mask& mask, int64_t batch_size, int64_t seq_len);
}

namespace gpu {
KeptTokens FindKept(Context& context, const Mask& mask, int64_t batch_size, int64_t seq_len);
}

}  // namespace seqfuse
