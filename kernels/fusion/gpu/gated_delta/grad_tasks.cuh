// Lists the gradient kernel's tasks ahead of it, where their 64-bit arithmetic would hold up a
// block.
#pragma once

#include "kernels/fusion/gpu/gated_delta/scalars.cuh"
#include "kernels/fusion/gpu/scan/token_copy.cuh"

namespace seqfuse::gpu::gated_delta {

// The tensors that a block copies. The first four have key
// heads.
enum GradOperand { kQIn, kKIn, kQGrad, kKGrad, kGIn, kGGrad, kW, kYGrad, kZ, kGradOperands };

// Z lies in v's gradient, and a head's g is absent.
struct GradViews {
  TokenView of[kGradOperands];
};

// One value head of one chunk. They are [slots of chunks, heads].
struct GradTask {
  TokenIterator iterators[kGradOperands];
  int64_t index, next;  // of the block's next task with tokens, or -1
  int64_t slot, sequence;
  Coord start;
  uint64_t skipped;
  int tokens;
  bool is_first, is_last;  // of its key head
  GateOfHead gate;
};

// The blocks take turns at the chunks' key heads, and each goes through a key head's value heads.
const GradTask* ListGradTasks(Context& context, const Problem& p, const Spans& spans,
                              const Scalars& scalars, const GradViews& views, int blocks);

}  // namespace seqfuse::gpu::gated_delta
