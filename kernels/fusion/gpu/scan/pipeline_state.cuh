// A warpgroup's place in a ring of stages in shared memory.
#pragma once

namespace seqfuse::gpu {

struct PipelineState {
  int step = 0, stage = 0, phase = 0;

  // By at most `stages` steps.
  __device__ void Advance(int stages, int steps = 1) {
    step += steps;
    stage += steps;
    if (stage < stages) return;
    stage -= stages;
    ++phase;
  }
};

}  // namespace seqfuse::gpu
