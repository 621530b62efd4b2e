// How the bulk kernel divides a layer. The inner dimension comes in the stages of a TMA pipeline.
#pragma once

#include "kernels/fusion/gpu/rnn/common/plan.h"

namespace seqfuse::gpu::persistent::bulk {

inline constexpr int kRows = 32;  // of a chunk
inline constexpr int kCellThreads = 8 * kRows;
inline constexpr int kThreads = 2 * kWarpgroupThreads + kCellThreads;
inline constexpr int kWeightPanels = 4;    // the panels of weights in a stage
inline constexpr int kRegisterStages = 2;  // whose weights stay in registers
inline constexpr int kMostSlots = 8;
inline constexpr int kWeightPanelBytes = 64 * 128, kPanelBytes = kRows * 128;
inline constexpr int kCounterWords = 32;  // a counter has a cache line to itself

struct Shape {
  int units;

  // A cell thread has this many neighbouring units of one row.
  SEQFUSE_HOST_DEVICE constexpr int ThreadUnits() const { return units / 8; }

  // Of the vector, in a stage.
  SEQFUSE_HOST_DEVICE constexpr int Panels() const { return kWeightPanels * 16 / units; }
  SEQFUSE_HOST_DEVICE constexpr int StageBytes() const { return Panels() * kPanelBytes + 1024; }

  // Between rows of the sums, in floats. The padding avoids bank conflicts.
  SEQFUSE_HOST_DEVICE constexpr int SumPitch() const { return 4 * units + 4; }
};

// memory.cuh has the layouts. All but the first two start as zeros.
struct Buffers {
  const uint4* weights;
  const uint32_t* largest;
  char* vectors;
  uint32_t* mailboxes;
  uint32_t* counters;
};

struct Plan : Shape {
  bool backward;
  int blocks;  // in a group
  int groups, group_rows, chunks;
  int stages;  // of a block's product
  int slots;   // the stages of the vector that shared memory has room for

  int weights_at, sums_at, states_at, rows_at, mbarriers_at, shared_bytes;

  // The stages of a chunk's whole vector.
  SEQFUSE_HOST_DEVICE int VectorStages() const { return stages * (backward ? kTeam : 1); }

  double Cost() const;
};

// Whether the device runs Hopper's own instructions, and cooperative launches.
bool RunsWgmma(int device);

// The fastest plan that fits, if the device runs Hopper's own instructions.
std::optional<Plan> MakePlan(Share share, Precision precision, int64_t batch_size, int64_t hidden,
                             bool backward);

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Pass<T, O, kPrecision>& pass, const Plan& plan);

}  // namespace seqfuse::gpu::persistent::bulk
