// What the chunked kernels hand to each other through global memory. prepare.cuh has the maths.
#pragma once

#include "kernels/funcs/ptx/named_barrier.cuh"
#include "kernels/fusion/gpu/gated_delta/scalars.cuh"

namespace seqfuse::gpu::gated_delta {

template <int kKeys>
struct alignas(16) ChunkVectors {
  static constexpr int kChannels = kKeys > 128 ? kKeys : 128;  // which makes whole KiB

  // They turn a token's rows of the operands into -K', scale Q' and K".
  float key_factors[kChunk], query_factors[kChunk], update_factors[kChunk];
  float beta[kChunk];
  float decays[kChannels];  // of the whole chunk
  union {
    float decay_rests[kChannels];  // in float32, what rounding took from those
    uint32_t has_rests[4];         // in 16 bits, for each row of blocks of B a bit for each column
  };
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

// -B and M. Where beta nears 2 on nearly equal keys, B is large all over and its roundings to 16
// bits add up. For such blocks a third triangle holds what rounding took from them.
enum Triangle { kSolver, kScores, kSolverRests };

template <typename T, int kKeys>
struct PreparedChunk {
  LowerTriangle<T> triangles[sizeof(T) == 2 ? 3 : 2];
  ChunkVectors<kKeys> vectors;

  // With a decay for each channel, images of the matrices Q', K' and K" follow it.
  __device__ char* Operands() { return reinterpret_cast<char*>(this + 1); }
};

// Whole chunks lie in the problem's `saved`, if there is one. The others lie in a workspace.
template <typename T, int kKeys>
struct Prepared {
  using Chunk = PreparedChunk<T, kKeys>;
  static_assert(sizeof(Chunk) == PreparedBytes(sizeof(T), kKeys));

  char* others;  // [slots of chunks, heads], or beside `saved` [sequences, heads]

  // `start` is a chunk's first token, and `chunk_head` counts the slots' heads.
  __device__ Chunk& At(const Problem& p, const Span& sequence, const Coord& start,
                       int64_t chunk_head) const {
    if (!p.saved || start.step + kChunk > sequence.last) {
      const int64_t index = p.saved ? sequence.sequence * p.heads + start.head : chunk_head;
      return *reinterpret_cast<Chunk*>(others + index * kChunk * p.saved.prepared_bytes);
    }
    return *reinterpret_cast<Chunk*>(p.saved.PreparedAt(start));
  }
};

// A checkpoint is a state or its gradient, with the key channels as rows, as the lanes of the
// gradient kernel hold it: [slices, key tiles, value tiles, lanes].
template <typename T, int kKeys>
struct Checkpoint {
  static constexpr int kSliceBytes = Matrix<T>::Bytes(kKeys);

  char* memory;

  // The one that lies this many slices further on.
  __device__ Checkpoint operator+(int64_t slices) const { return {memory + slices * kSliceBytes}; }

  // The lane's part of a block in the first slice.
  __device__ Fragment<T>& At(int key_tile, int value_tile) const {
    return (reinterpret_cast<Fragment<T>*>(memory) +
            LaneIndex())[(4 * key_tile + value_tile) * kWarpSize];
  }

  __device__ Fragments<T, 4> Load(int key_tile) const {
    return Fragments<T, 4>::From([&](int i) { return At(key_tile, i); });
  }
};

// Zeroes whole vectors, with a warpgroup.
__device__ __forceinline__ void ClearVectors(void* first, void* end) {
#pragma unroll 1
  for (uint4* at = static_cast<uint4*>(first) + threadIdx.x % kWarpgroupSize; at < end;
       at += kWarpgroupSize)
    *at = {};
}

// A block of g in shared memory, where it is float32 or else T.
template <typename T, bool kTransposed>
__device__ __forceinline__ Accumulator LoadGates(char* gates, bool wide, int row, int column) {
  return sizeof(T) == 4 || wide ? Matrix<float>{gates}.Load<kTransposed>(row, column).Widen()
                                : Matrix<T>{gates}.template Load<kTransposed>(row, column).Widen();
}

}  // namespace seqfuse::gpu::gated_delta
