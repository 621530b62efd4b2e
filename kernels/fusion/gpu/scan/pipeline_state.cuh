// A warpgroup's place in a ring of stages in shared memory.
#pragma once

namespace seqfuse::gpu {

struct PipelineState {
  int step = 0, stage = 0, phase = 0;

  __device__ void Advance(int stages) {
    ++step;
    if (++stage < stages) return;
    stage = 0;
    ++phase;
  }
};

}  // namespace seqfuse::gpu
