#include "kernels/funcs/sequence/kept_tokens.h"

#include "kernels/funcs/core/parallel.h"

namespace seqfuse::cpu {

KeptTokens FindKept(Context& context, const Mask& mask, int64_t batch_size, int64_t seq_len) {
  if (!mask.data) return {};
  const KeptTokens kept = KeptTokens::Allocate(context, batch_size, seq_len);
  ParallelFor(context, batch_size, [&](int64_t batch) {
    int64_t* ranks = kept.ranks + batch * (seq_len + 1);
    int64_t count = ranks[0] = 0;
    for (int64_t step = 0; step < seq_len; ++step) {
      if (mask.Keeps(batch, step)) kept.steps[batch * seq_len + count++] = step;
      ranks[step + 1] = count;
    }
  });
  return kept;
}

}  // namespace seqfuse::cpu
