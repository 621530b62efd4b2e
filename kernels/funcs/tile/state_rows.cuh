// Moves a warp's 16 rows of a float32 state between global memory and its accumulators.
//
// This happens once in a kernel, so it stays out of line, and goes through local memory.
#pragma once

#include "kernels/funcs/sequence/token_view.h"
#include "kernels/funcs/tile/tiles.cuh"

namespace seqfuse::gpu {

// One head's state. Outside its rows and columns it reads as zeros, and is not written.
struct StateMatrix {
  float* data;
  int64_t row_stride, column_stride;
  int rows, columns;

  __device__ static StateMatrix Of(const StateView& view, int64_t sequence, int64_t head, int rows,
                                   int columns) {
    return {&view.At<float>(sequence, head, 0, 0), view.row_stride, view.column_stride,
            view ? rows : 0, columns};
  }

  // Sets `state` to the rows from `first_row` on, times `factor`, plus `shift`.
  template <int kCount>
  __device__ __forceinline__ void Load(int first_row, Accumulator (&state)[kCount], float factor,
                                       float shift) const {
    Accumulator passing[kCount];
    Move<false>(*this, first_row, passing, kCount);
#pragma unroll
    for (int i = 0; i < 8 * kCount; ++i)
      state[i / 8][i % 8] = passing[i / 8][i % 8] * factor + shift;
  }

  template <int kCount>
  __device__ __forceinline__ void Store(int first_row, const Accumulator (&state)[kCount],
                                        float factor) const {
    Accumulator passing[kCount];
#pragma unroll
    for (int i = 0; i < 8 * kCount; ++i) passing[i / 8][i % 8] = state[i / 8][i % 8] * factor;
    if (rows > 0) Move<true>(*this, first_row, passing, kCount);
  }

 private:
  template <bool kStores>
  __device__ __noinline__ static void Move(StateMatrix matrix, int first_row, Accumulator* state,
                                           int count) {
#pragma unroll 2
    for (int index = 0; index < count; ++index) {
      Accumulator tile_index = state[index];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = first_row + Accumulator::Row(i),
                  column = 16 * index + Accumulator::Column(i);
        if (row >= matrix.rows || column >= matrix.columns) continue;
        float& held = matrix.data[row * matrix.row_stride + column * matrix.column_stride];
        (kStores ? held : tile_index[i]) = kStores ? tile_index[i] : held;
      }
      if (!kStores) state[index] = tile_index;
    }
  }
};

}  // namespace seqfuse::gpu
