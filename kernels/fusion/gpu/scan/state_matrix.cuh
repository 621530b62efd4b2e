// Moves a float32 state between global memory and a block's accumulators.
//
// This happens once in a kernel, so it stays out of line, and goes through local memory.
#pragma once

#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::gpu {

// Outside its rows and columns it reads as zeros, and is not written. `State` is an accumulator
// with kValues in each lane, whose row and column are `Position(i)`.
struct StateMatrix {
  float* data;
  int64_t row_stride, column_stride;
  int rows, columns;

  // Times `factor`, plus `shift`.
  template <typename State>
  __device__ __forceinline__ State Load(float factor, float shift) const {
    State local, state;
    if (rows > 0) Move<false>(*this, local);
#pragma unroll
    for (int i = 0; i < State::kValues; ++i) state[i] = local[i] * factor + shift;
    return state;
  }

  template <typename State>
  __device__ __forceinline__ void Store(const State& state, float factor) const {
    State local;
#pragma unroll
    for (int i = 0; i < State::kValues; ++i) local[i] = state[i] * factor;
    if (rows > 0) Move<true>(*this, local);
  }

 private:
  template <bool kStores, typename State>
  __device__ __noinline__ static void Move(StateMatrix matrix, State& state) {
    constexpr int kBatch = 8;  // loads in flight
    static_assert(State::kValues % kBatch == 0);
#pragma unroll 2
    for (int first = 0; first < State::kValues; first += kBatch) {
      float values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) values[i] = kStores ? state[first + i] : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto [row, column] = State::Position(first + i);
        if (row >= matrix.rows || column >= matrix.columns) continue;
        float& held = matrix.data[row * matrix.row_stride + column * matrix.column_stride];
        (kStores ? held : values[i]) = kStores ? values[i] : held;
      }
#pragma unroll
      for (int i = 0; !kStores && i < kBatch; ++i) state[first + i] = values[i];
    }
  }
};

}  // namespace seqfuse::gpu
