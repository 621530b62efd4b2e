// Runs the stages of common/ssd/ on the GPU, with a warp as a team.
#pragma once

#include "kernels/funcs/core/reduce.cuh"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd {

inline constexpr int kStageThreads = 128;

struct Warp {
  static constexpr int kSize = kWarpSize;
  int lane;

  __device__ float Sum(float value) const { return GroupSum(value); }
  __device__ void Sync() const { __syncwarp(); }
};

template <typename Task>
__global__ void __launch_bounds__(kStageThreads)
    RunTeams(int64_t count, const __grid_constant__ Task task) {
  const int64_t index = (int64_t{blockIdx.x} * kStageThreads + threadIdx.x) / kWarpSize;
  LaunchDependents();
  if (index < count) task(index, Warp{int(threadIdx.x % kWarpSize)});
}

template <typename Task>
__global__ void __launch_bounds__(kStageThreads)
    RunEach(int64_t count, const __grid_constant__ Task task) {
  const int64_t index = int64_t{blockIdx.x} * kStageThreads + threadIdx.x;
  LaunchDependents();
  if (index < count) task(index);
  if (index == count - 1)
    GridDependencySync();  // so that it never ends before the kernel before it
}

struct Backend {
  Context& context;

  template <typename Task>
  void ForTeams(int64_t count, const Task& task) {
    if (count > 0) Launch(context, RunTeams<Task>, ShapeFor(count * kWarpSize), count, task);
  }

  template <typename Task>
  void ForEach(int64_t count, const Task& task) {
    if (count > 0) Launch(context, RunEach<Task>, ShapeFor(count), count, task);
  }

  // The same, beside the stage before it, with which it must share no memory that either writes.
  template <typename Task>
  void ForEachBeside(int64_t count, const Task& task) {
    if (count > 0) LaunchDependent(context, RunEach<Task>, ShapeFor(count), count, task);
  }

 private:
  static LaunchShape ShapeFor(int64_t threads) {
    return {GridOf(CeilDiv(threads, kStageThreads)), dim3(kStageThreads)};
  }
};

}  // namespace seqfuse::gpu::ssd
