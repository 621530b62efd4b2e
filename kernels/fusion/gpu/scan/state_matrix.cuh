// Moves a state between global memory and a block's accumulators.
//
// This is rare in a kernel, so it stays out of line, and goes through local memory.
#pragma once

#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::gpu {

// Outside its rows and columns it reads as zeros, and is not written. `State` is an accumulator
// with kValues in each lane, whose row and column are `Position(i)`.
struct StateMatrix {
  FloatPointer values;
  int64_t row_stride, column_stride;
  int rows, columns;

  // The part of a head's state from `first_row` on. `sequence` may be negative, for none.
  __device__ static StateMatrix Of(const StateView& view, int64_t sequence, int head, int first_row,
                                   int rows, int columns) {
    const int64_t place = view.PlaceOf(sequence);
    const StateMatrix all{{view.data, view.IsHalf() ? view.dtype : DType::kFloat32},
                          view.row_stride,
                          view.column_stride,
                          place < 0 ? 0 : rows - first_row,
                          columns};
    return all.MovedBy(view.Offset(place, head, first_row, 0));
  }

  __device__ StateMatrix MovedBy(int64_t elements) const {
    StateMatrix moved = *this;
    moved.values.data =
        static_cast<char*>(values.data) + elements * (values.dtype == DType::kFloat32 ? 4 : 2);
    return moved;
  }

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
    const bool is_bfloat16 = matrix.values.dtype == DType::kBFloat16;
    if (matrix.values.dtype == DType::kFloat32) {
      const auto same = [](float x) { return x; };
      return matrix.MoveAs<kStores, float>(state, same, same);
    }
    matrix.MoveAs<kStores, uint16_t>(
        state, [=](float x) { return is_bfloat16 ? BFloat16(x).bits : Float16(x).bits; },
        [=](uint16_t x) -> float {
          return is_bfloat16 ? float(BitCast<BFloat16>(x)) : float(BitCast<Float16>(x));
        });
  }

  template <bool kStores, typename Word, typename State, typename Round, typename Widen>
  __device__ __forceinline__ void MoveAs(State& state, Round round, Widen widen) const {
    // The accesses in flight. A store's caller may still need its registers.
    constexpr int kBatch = kStores                    ? 8
                           : State::kValues % 32 == 0 ? 32
                           : State::kValues % 16 == 0 ? 16
                                                      : 8;
    static_assert(State::kValues % kBatch == 0);
#pragma unroll(kStores ? sizeof(Word) / 2 : 1)
    for (int first = 0; first < State::kValues; first += kBatch) {
      Word words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) words[i] = kStores ? round(state[first + i]) : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto [row, column] = State::Position(first + i);
        if (row >= rows || column >= columns) continue;
        Word& held = static_cast<Word*>(values.data)[row * row_stride + column * column_stride];
        (kStores ? held : words[i]) = kStores ? words[i] : held;
      }
#pragma unroll
      for (int i = 0; !kStores && i < kBatch; ++i) state[first + i] = widen(words[i]);
    }
  }
};

}  // namespace seqfuse::gpu
