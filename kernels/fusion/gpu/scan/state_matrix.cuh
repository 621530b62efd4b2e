// Moves a state between global memory and a block's accumulators.
//
// A short sequence spends much of its time here, so a float32 state goes straight to and from the
// registers. A half one is rarer. Its code stays out of line, and goes through local memory.
#pragma once

#include "kernels/funcs/ptx/predicated.cuh"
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
    State state;
    if (rows > 0 && values.dtype == DType::kFloat32) {
      ForElements<float, State>(0, [&](int i, bool exists, const float* element) {
        uint32_t word = 0;
        LoadIf<4>(exists, element, &word);
        state[i] = BitCast<float>(word);
      });
    } else if (rows > 0) {
      State local;
      MoveHalves<false>(*this, local);
      state = local;
    }
#pragma unroll
    for (int i = 0; i < State::kValues; ++i) state[i] = state[i] * factor + shift;
    return state;
  }

  template <typename State>
  __device__ __forceinline__ void Store(const State& state, float factor) const {
    if (rows > 0 && values.dtype == DType::kFloat32) {
      ForElements<float, State>(0, [&](int i, bool exists, float* element) {
        const uint32_t word = BitCast<uint32_t>(state[i] * factor);
        StoreIf<4>(exists, element, &word);
      });
    } else if (rows > 0) {
      State local;
#pragma unroll
      for (int i = 0; i < State::kValues; ++i) local[i] = state[i] * factor;
      MoveHalves<true>(*this, local);
    }
  }

 private:
  // Calls `visit(i, exists, element)` for the lane's values `first + i`. Their positions must lie
  // as far apart as those from 0 on.
  template <typename Element, typename State, int kCount = State::kValues, typename Visit>
  __device__ __forceinline__ void ForElements(int first, const Visit& visit) const {
    const int2 start = State::Position(first), origin = State::Position(0);
    Element* element =
        static_cast<Element*>(values.data) + start.x * row_stride + start.y * column_stride;
    int2 last{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int2 at{State::Position(i).x - origin.x, State::Position(i).y - origin.y};
      element += (at.x - last.x) * row_stride + (at.y - last.y) * column_stride;
      FenceOperand(element);  // or each address would take its own 64-bit products
      visit(i, (at.x < rows - start.x) & (at.y < columns - start.y), element);
      last = at;
    }
  }

  template <bool kStores, typename State>
  __device__ __noinline__ static void MoveHalves(StateMatrix matrix, State& state) {
    const bool is_bfloat16 = matrix.values.dtype == DType::kBFloat16;
    // The accesses in flight. A store's caller may still need its registers.
    constexpr int kBatch = kStores || State::kValues % 32 != 0 ? 16 : 32;
    static_assert(State::kValues % kBatch == 0);
#pragma unroll 1
    for (int first = 0; first < State::kValues; first += kBatch) {
      uint32_t words[kBatch] = {};
#pragma unroll
      for (int i = 0; kStores && i < kBatch; ++i)
        words[i] = is_bfloat16 ? BFloat16(state[first + i]).bits : Float16(state[first + i]).bits;
      matrix.ForElements<uint16_t, State, kBatch>(first, [&](int i, bool exists, uint16_t* at) {
        kStores ? StoreIf<2>(exists, at, words + i) : LoadIf<2>(exists, at, words + i);
      });
#pragma unroll
      for (int i = 0; !kStores && i < kBatch; ++i) {
        const uint16_t bits = words[i];
        state[first + i] =
            is_bfloat16 ? float(BitCast<BFloat16>(bits)) : float(BitCast<Float16>(bits));
      }
    }
  }
};

}  // namespace seqfuse::gpu
