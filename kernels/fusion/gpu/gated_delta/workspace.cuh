// What the chunked kernels hand to each other through global memory. prepare.cuh has the maths.
#pragma once

#include "kernels/funcs/ptx/named_barrier.cuh"
#include "kernels/fusion/gpu/gated_delta/scalars.cuh"

namespace seqfuse::gpu::gated_delta {

inline constexpr int kSlice = 64;  // the rows of the state that a warpgroup holds

template <int kKeys>
struct alignas(16) ChunkVectors {
  // They turn a token's rows of the operands into -K', scale Q' and K".
  float key_factors[kChunk], query_factors[kChunk], update_factors[kChunk];
  float beta[kChunk];
  uint32_t has_rests[4];                    // for each row of blocks of B, a bit for each column
  float decays[kKeys], decay_rests[kKeys];  // of the whole chunk, and what rounding took from those
};

// The blocks of 16 x 16 from the diagonal down, row by row, each as its four quarters.
template <typename T>
struct alignas(16) LowerTriangle {
  static constexpr int kPerRow = sizeof(T) / 2, kVectors = 10 * 32 * kPerRow;  // of 16 bytes

  AlignedVector<T, 2> pairs[10][4][kWarpSize];

  __device__ void Store(const Accumulator& block, int row, int column) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float pair[] = {block[2 * quarter], block[2 * quarter + 1]};
      pairs[row * (row + 1) / 2 + column][quarter][LaneIndex()] = AlignedVector<T, 2>::Round(pair);
    }
  }

  __device__ Fragment<T> Load(int row, int column) const {
    const auto word = [&](int quarter) {
      return pairs[row * (row + 1) / 2 + column][quarter][LaneIndex()].words[0];
    };
    return {{word(0), word(1), word(2), word(3)}};
  }

  // Where a vector belongs.
  __device__ static char* PlaceIn(Matrix<T> matrix, unsigned vector) {
    const unsigned line = vector / kPerRow, block = line / 32, quarter = line / 8 % 4;
    const unsigned row = (block >= 1) + (block >= 3) + (block >= 6);
    const unsigned across =
        (2 * (block - row * (row + 1) / 2) + quarter / 2) * kPerRow + vector % kPerRow;
    return matrix.Panel(across / 8).Vector(16 * row + quarter % 2 * 8 + line % 8, across % 8);
  }
};

template <typename T, int kKeys>
struct PreparedChunk {
  LowerTriangle<T> solver, scores;  // -B and M
  ChunkVectors<kKeys> vectors;
  // Where beta nears 2 on nearly equal keys, B is large all over and its roundings add up. For such
  // blocks this holds what rounding took from them.
  LowerTriangle<T> solver_rests;
};

// Both are [slots of chunks, heads].
template <typename T, int kKeys>
struct Prepared {
  PreparedChunk<T, kKeys>* chunks;
  char* operands;  // with a decay for each channel, images of the matrices Q', K' and K"

  static constexpr int kOperandBytes = Matrix<T>::Bytes(3 * kKeys);
};

// A checkpoint is a slice of the state before a chunk, or of its gradient after the chunk, as the
// lanes hold it. They are [slots of chunks, heads, slices, key tiles, warps, lanes].
template <typename T, int kKeys>
__device__ Fragment<T>* CheckpointOf(void* checkpoints, int64_t chunk_head, int slices, int slice) {
  return static_cast<Fragment<T>*>(checkpoints) +
         (chunk_head * slices + slice) * (kKeys / 16) * kWarpgroupSize;
}

// A block of g in shared memory, where it is float32 or else T.
template <typename T, bool kTransposed>
__device__ __forceinline__ Accumulator LoadGates(char* gates, bool wide, int row, int column) {
  return sizeof(T) == 4 || wide ? Matrix<float>{gates}.Load<kTransposed>(row, column).Widen()
                                : Matrix<T>{gates}.template Load<kTransposed>(row, column).Widen();
}

}  // namespace seqfuse::gpu::gated_delta
