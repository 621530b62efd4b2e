#include "kernels/funcs/sequence/spans.h"

namespace seqfuse::cpu {

Spans SpansOf(Context& context, const PackedSequences& packed, int64_t batch_size,
              int64_t seq_len) {
  if (!packed) return {nullptr, batch_size, seq_len};
  int64_t* bounds = context.Workspace<int64_t>(packed.count + 2);
  for (int64_t i = 0; i <= packed.count; ++i) bounds[i] = packed.Start(i);
  bounds[packed.count + 1] = 0;  // bad bounds have raised
  return {bounds, packed.count, seq_len};
}

}  // namespace seqfuse::cpu
