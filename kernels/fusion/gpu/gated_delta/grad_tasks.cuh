// Lists the gradient kernel's tasks ahead of it, where their 64-bit arithmetic would hold up a
// block.
#pragma once

#include "kernels/fusion/gpu/gated_delta/scalars.cuh"
#include "kernels/fusion/gpu/scan/token_copy.cuh"

namespace seqfuse::gpu::gated_delta {

// The tensors that a block copies. The first four have key heads.
enum GradOperand { kQIn, kKIn, kQGrad, kKGrad, kGIn, kGGrad, kW, kYGrad, kZ, kGradOperands };

struct GradSources {
  TokenView views[kGradOperands];  // Z lies in v's gradient, and a head's g is absent
  char* initial_states;            // their checkpoints, [sequences, heads]
};

// One value head of one chunk. They are [slots of chunks, heads].
struct GradTask {
  TokenIterator iterators[kGradOperands];
  int64_t index, next;  // of the block's next task with tokens, or -1
  int64_t slot, sequence;
  Coord start;
  uint64_t skipped;
  char* state;             // its checkpoint, or null if the block has carried it here
  int tokens, member;      // the latter counts a key head's value heads
  bool is_first, is_last;  // of those
  bool carries;            // whether the block goes on with the next chunk
  GateOfHead gate;
};

struct GradTasks {
  const GradTask* tasks;
  const int64_t* firsts;  // each block's first one, or -1
};

// The blocks take turns at a key head's chunks from one checkpoint to the next. In each chunk a
// block goes through the value heads.
GradTasks ListGradTasks(Context& context, const Problem& p, const Spans& spans,
                        const Scalars& scalars, const GradSources& sources, int blocks);

}  // namespace seqfuse::gpu::gated_delta
