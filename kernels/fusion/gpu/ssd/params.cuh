// What the state kernel and the gradient kernel take. Their tensors have a row where the user's
// have a token, and their spans count rows.
#pragma once

#include "kernels/fusion/gpu/scan/token_copy.cuh"
#include "kernels/fusion/gpu/ssd/workspace.cuh"

namespace seqfuse::gpu::ssd {

// The values are v or do, and `kOut` is y or dv. With `finds_gate_grads` it is do.
enum Operand { kQ, kK, kValues, kOut, kZ, kYGrad, kZGrad, kOperands };

struct StateParams {
  Layout layout;
  TokenView operands[kOperands];  // without `kOut` the kernel only carries the state
  TokenView d;
  bool finds_gate_grads;
  float* d_parts;  // with the gate's gradients, [slots, slices, warps, heads], or null
  StateView from, to, snapshots;  // each may be null
  StateRows rows;

  // Any checkpoints go to `checkpoints`, [slots, heads, slices], or to the op's output `saved`.
  // That lacks each sequence's first chunk, so the backward direction rounds `initial` to
  // `first_checkpoints`, [sequences, heads, slices].
  char *checkpoints, *saved, *first_checkpoints;
  StateView initial;
  int checkpoint_bytes, stages;
  int first_sequence;  // the kernel leaves out those before it

  // A scan's summary finds only `to`, and the decay in any transition.
  bool only_summaries;
  StateView transition;
};

struct GradParams {
  Layout layout;
  Spans spans;
  TokenView q, k, v, out_grad;
  char *states, *saved, *first_states;  // as in StateParams
  char* state_grads;
  int checkpoint_bytes;
  int first_slot;  // the kernel leaves out those before it

  // A group's heads may be split among several blocks, which then write float32 parts.
  int groups, splits, heads_per_split;
  TokenView key_grads[2];  // of q and k, with the splits of each group as heads

  // These have tokens. With shared angles, each split of each group is a head of `angle_grads`.
  TokenView angles, angle_grads;
  int angle_count;
  bool shares_angles;
  float* terms;         // Work's, with the key blocks of each slice as slices
  int64_t term_stride;  // from one term to the next

  StateView final_theta_grads, last_key_grads;
  float* bias_parts[2];  // [slots, slices, heads, ranks, key_dim]
  float* d_parts;        // [slots, heads, value_dim], or else [slots, slices, warps, heads]
  bool has_wide_d;
};

inline constexpr int kMostStages = 4;

// A stage's vectors, beside its matrices.
struct StageVectors {
  ChunkScalars scalars;
  // Of what a row reads from the state, and of what it writes to it.
  float read_factors[kChunk], write_factors[kChunk];
};

struct PipelineMemory {
  TokenIterator iterators[kOperands];
  uint64_t full[kMostStages], empty[kMostStages];
  float largest[2][4];  // of each warp's part of the state, for two chunks
};

// What the gradient kernel's warps add up together. grads.cuh explains the terms.
struct alignas(16) WarpSums {
  float columns[4][kChunk];
  float read[kChunk], written[kChunk], within[kChunk], gamma[kChunk];
  float crosses[4][2][kBlockPairs];
  float states[4];
};

// Where a block of the gradient kernel finds something, as a function of the head.
struct alignas(16) Strided {
  char* base;
  int64_t stride;

  // `address(i)` must be linear.
  template <typename Address>
  __device__ static Strided Of(const Address& address) {
    return {(char*)address(0), (const char*)address(1) - (const char*)address(0)};
  }

  template <typename Element>
  __device__ Element* At(uint32_t index) const {
    char* address = base + index * stride;
    __builtin_assume(__isGlobal(address));
    return reinterpret_cast<Element*>(address);
  }
};

// It lies in shared memory, which spares each iteration most of its 64-bit arithmetic.
struct GradAddresses {
  Strided v, out_grad, scalars, thetas, first_thetas, biases, angles;
  Strided angle_grads, terms, bias_parts[2], d_parts;
  Strided states, state_grads;  // these count the slices of all heads
};

SEQFUSE_HOST_DEVICE constexpr int StateSharedBytes(int keys, int element_bytes, int stages) {
  const int matrices = kChunk * (2 * keys + kSlice + kChunk) * element_bytes;
  return stages * (matrices + sizeof(StageVectors)) + sizeof(PipelineMemory);
}

// In float32 the kernel's later phases use the memory of the earlier ones.
SEQFUSE_HOST_DEVICE constexpr int GradSharedBytes(int element_bytes) {
  return 2 * sizeof(ChunkScalars) + sizeof(GradAddresses) +
         (element_bytes == 4 ? 6 * Matrix<float>::Bytes(64)
                             : 11 * Matrix<Float16>::Bytes(64) + sizeof(WarpSums));
}

static_assert(StateSharedBytes(128, 4, 1) <= 99 << 10 && GradSharedBytes(2) <= 99 << 10 &&
                  GradSharedBytes(4) <= 99 << 10,
              "keys up to 128 fit every GPU");

static_assert(CheckpointBytes(128, 2) == kChunk * (128 / 2 + 4) * sizeof(float),
              "as in SavedWidth");

// The key_dim to which the state kernel pads a head.
constexpr int PaddedKeys(int key_dim) { return key_dim <= 64 ? 64 : key_dim <= 128 ? 128 : 256; }

// Each type is compiled apart.
template <typename T>
void RunStates(Context& context, const Spans& spans, bool backward, const StateParams& params);

template <typename T>
void RunGrads(const Context& context, const GradParams& params);

}  // namespace seqfuse::gpu::ssd
