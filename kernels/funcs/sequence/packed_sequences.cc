#include "kernels/funcs/sequence/packed_sequences.h"

namespace seqfuse {

PackedSequences PackedSequences::From(const Context& context, const Tensor& cu_seqlens,
                                      int64_t tokens) {
  if (!cu_seqlens) return {};
  if (cu_seqlens.dim(0) == 1 && tokens > 0)
    throw ValueError(cu_seqlens.name,
                     " must hold a sequence for the tokens, but has only one bound");
  if (context.ChecksIndices()) {
    const std::vector<int64_t> bounds = context.ReadIndices(cu_seqlens);
    if (bounds.front() != 0) {
      throw ValueError(cu_seqlens.name, " must start at 0, but starts at ", bounds.front());
    }
    for (size_t i = 1; i < bounds.size(); ++i) {
      if (bounds[i] >= bounds[i - 1]) continue;
      throw ValueError(cu_seqlens.name, " must not decrease, but falls from ", bounds[i - 1],
                       " to ", bounds[i], " at index ", i);
    }
    if (bounds.back() > tokens) {
      throw ValueError(cu_seqlens.name, " must end at or before seq_len = ", tokens,
                       ", but ends at ", bounds.back());
    }
  }
  return {IndexPointer::To(cu_seqlens), cu_seqlens.stride(0), cu_seqlens.dim(0) - 1, tokens};
}

}  // namespace seqfuse
