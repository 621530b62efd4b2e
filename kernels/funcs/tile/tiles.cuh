// 16 x 16 matrices for the tensor cores, in a warp's registers and in shared memory.
//
// The one product is c += a b^T, so both operands have the inner dimension along their rows.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/funcs/ptx/mma.cuh"
#include "kernels/funcs/ptx/wgmma.cuh"

namespace seqfuse::gpu {

__device__ __forceinline__ int LaneIndex() { return threadIdx.x % 32; }
__device__ __forceinline__ int WarpIndex() { return threadIdx.x / 32; }

// The 16-bit operands a and b. They hold the same words, in the orders that the instruction wants.
struct FragmentA {
  uint4 words;
};

struct FragmentB {
  uint4 words;

  __device__ static FragmentB Of(const FragmentA& a) {
    return {{a.words.x, a.words.z, a.words.y, a.words.w}};
  }
};

// In float32. A lane has eight values: two rows, of which it has two pairs of columns.
struct Accumulator {
  float halves[2][4] = {};

  __device__ static int Row(int i) { return LaneIndex() / 4 + i / 2 % 2 * 8; }
  __device__ static int Column(int i) { return LaneIndex() % 4 * 2 + i % 2 + i / 4 * 8; }

  __device__ float& operator[](int i) { return halves[i / 4][i % 4]; }
  __device__ float operator[](int i) const { return halves[i / 4][i % 4]; }

  // The matrix with `value(i)` as the lane's value number i.
  template <typename Value>
  __device__ static Accumulator From(const Value& value) {
    Accumulator result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result[i] = value(i);
    return result;
  }

  template <typename T>
  __device__ static Accumulator Widen(const FragmentA& a) {
    Accumulator result;
    BitCast<AlignedVector<T, 8>>(a.words).Widen(result.halves[0]);
    return result;
  }

  // An operand in float32 is an Accumulator itself.
  template <typename T>
  __device__ static Accumulator Widen(const Accumulator& a) {
    return a;
  }

  template <typename T>
  __device__ auto Round() const {
    if constexpr (sizeof(T) == 4) {
      return *this;
    } else {
      return FragmentA{BitCast<uint4>(AlignedVector<T, 8>::Round(halves[0]))};
    }
  }

  template <typename T>
  __device__ void Mma(const FragmentA& a, const FragmentB& b) {
    gpu::Mma<T>(halves[0], a.words, {b.words.x, b.words.y});
    gpu::Mma<T>(halves[1], a.words, {b.words.z, b.words.w});
  }

  // Three TF32 products of high and low parts give float32's accuracy.
  template <typename T>
  __device__ __forceinline__ void Mma(const Accumulator& a, const Accumulator& b) {
    static_assert(std::is_same_v<T, float>);
    // The tensor cores truncate as they add, so the sum so far stays outside them.
    const auto high = [](const Accumulator& x) {
      return From(
          [&](int i) { return __uint_as_float((__float_as_uint(x[i]) + 0x1000) & 0xffffe000); });
    };
    const auto low = [&](const Accumulator& x) {
      return From([&](int i) { return x[i] - high(x)[i]; });
    };
    Accumulator sum;
    const auto add = [&](const Accumulator& left, const Accumulator& right) {
#pragma unroll
      for (int i = 0; i < 8; i += 4) {  // a lane's two neighbouring columns stand for q and q + 4
        const auto x = [&](int at) { return __float_as_uint(left[i + at]); };
        const auto y = [&](int at) { return __float_as_uint(right[i + at]); };
        gpu::Mma<Tf32>(sum.halves[0], {x(0), x(2), x(1), x(3)}, {y(0), y(1)});
        gpu::Mma<Tf32>(sum.halves[1], {x(0), x(2), x(1), x(3)}, {y(2), y(3)});
      }
    };
    add(low(a), high(b));
    add(high(a), low(b));
    add(high(a), high(b));
#pragma unroll
    for (int i = 0; i < 8; ++i) (*this)[i] += sum[i];
  }

  __device__ Accumulator Transposed() const {
    return From([&](int i) {
      const int lane = Column(i % 2) * 4 + LaneIndex() / 8, at = i / 4 * 2 + i / 2 % 2 * 4;
      const float even = __shfl_sync(~0u, (*this)[at], lane),
                  odd = __shfl_sync(~0u, (*this)[at + 1], lane);
      return LaneIndex() / 4 % 2 ? odd : even;
    });
  }

  // Multiplies each column by one of 16 factors in shared memory.
  __device__ void ScaleColumns(const float* factors) {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const float2 pair = *reinterpret_cast<const float2*>(factors + Column(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) (*this)[i + j] *= j % 2 ? pair.y : pair.x;
    }
  }

  // Multiplies the lane's two rows.
  __device__ void ScaleRows(const float2& factors) {
#pragma unroll
    for (int i = 0; i < 8; ++i) (*this)[i] *= i / 2 % 2 ? factors.y : factors.x;
  }

  // Keeps the entries at least `gap` below the diagonal, and zeroes the others whatever they hold.
  __device__ Accumulator Lower(int gap) const {
    return From([&](int i) { return Row(i) >= Column(i) + gap ? (*this)[i] : 0; });
  }
};

// Entry by entry.
__device__ __forceinline__ Accumulator Product(const Accumulator& a, const Accumulator& b) {
  return Accumulator::From([&](int i) { return a[i] * b[i]; });
}

// kTiles accumulators side by side. Each warp of the block has its own 16 rows.
template <int kTiles>
struct WarpAccumulator {
  static constexpr int kValues = 8 * kTiles;

  Accumulator tiles[kTiles];

  // The row and the column of the lane's value number i.
  __device__ static int2 Position(int i) {
    return {16 * WarpIndex() + Accumulator::Row(i % 8), i / 8 * 16 + Accumulator::Column(i % 8)};
  }

  __device__ float& operator[](int i) { return tiles[i / 8][i % 8]; }
  __device__ float operator[](int i) const { return tiles[i / 8][i % 8]; }

  __device__ void ScaleColumns(const float* factors) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles[i].ScaleColumns(factors + 16 * i);
  }
};

template <int kTiles>
__device__ __forceinline__ void WarpgroupFenceOperand(WarpAccumulator<kTiles>& accumulator) {
#pragma unroll
  for (int i = 0; i < 8 * kTiles; ++i) WarpgroupFenceOperand(accumulator[i]);
}

// These enclose the asynchronous products that write the accumulators.
template <typename... Accumulators>
__device__ __forceinline__ void WarpgroupArrive(Accumulators&... accumulators) {
  (WarpgroupFenceOperand(accumulators), ...);
  WarpgroupArrive();
}

template <typename... Accumulators>
__device__ __forceinline__ void WarpgroupWait(Accumulators&... accumulators) {
  WarpgroupWait();
  (WarpgroupFenceOperand(accumulators), ...);
}

// 16 rows of kColumns 16-bit values in shared memory: kColumns / 16 matrices side by side. Each
// row's 16-byte vectors are permuted, so that eight rows of one vector lie in different banks.
template <int kColumns>
struct Tile {
  static constexpr int kVectors = kColumns / 8, kBytes = 32 * kColumns;
  static_assert(kColumns == 16 || kColumns % 64 == 0);

  char* memory;

  // The tile that lies this many further on.
  __device__ Tile operator+(int count) const { return {memory + count * kBytes}; }

  __device__ char* Vector(int row, int vector) const {
    return memory + 16 * (row * kVectors + (vector ^ (kColumns == 16 ? row / 4 % 2 : row % 8)));
  }

  template <typename T>
  __device__ T& At(int row, int column) const {
    constexpr int kWidth = 16 / sizeof(T);
    return reinterpret_cast<T*>(Vector(row, column / kWidth))[column % kWidth];
  }

  // Matrix number `index`, or its transpose.
  __device__ FragmentA LoadA(int index = 0) const { return {Ldmatrix<false>(Downwards(index))}; }
  __device__ FragmentA LoadTransposedA(int index = 0) const {
    return {Ldmatrix<true>(Across(index))};
  }
  __device__ FragmentB LoadB(int index = 0) const { return {Ldmatrix<false>(Across(index))}; }
  __device__ FragmentB LoadTransposedB(int index = 0) const {
    return {Ldmatrix<true>(Downwards(index))};
  }

  __device__ void Store(const FragmentA& a, int index = 0) const {
    Stmatrix<false>(Downwards(index), a.words);
  }

  __device__ void StoreTransposed(const FragmentA& a, int index = 0) const {
    Stmatrix<true>(Across(index), a.words);
  }

 private:
  // The lane's row, for the two orders in which to take a matrix's quarters.
  __device__ char* Downwards(int index) const {
    return Vector(LaneIndex() % 16, 2 * index + LaneIndex() / 16);
  }

  __device__ char* Across(int index) const {
    return Vector(LaneIndex() % 8 + LaneIndex() / 16 * 8, 2 * index + LaneIndex() / 8 % 2);
  }
};

// The sum of a value over the lanes before this one.
template <typename T>
__device__ __forceinline__ T SumOfEarlierLanes(T value) {
  T sum = __shfl_up_sync(~0u, value, 1);
  if (LaneIndex() == 0) sum = 0;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(~0u, sum, distance);
    if (LaneIndex() >= distance) sum += earlier;
  }
  return sum;
}

// Sums kCount values over the eight lanes that share a matrix's column. Each round halves what a
// lane has to add up, so lane 4 g + q is left with the sums from number kCount g / 8 on, in front.
template <int kCount>
__device__ __forceinline__ void SumOverRows(float (&values)[kCount]) {
#pragma unroll
  for (int round = 1; round <= 3; ++round) {
    const int count = kCount >> round, distance = 32 >> round;
    const bool upper = LaneIndex() & distance;
    if (count == 0) values[0] += __shfl_xor_sync(~0u, values[0], distance);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (i >= count) continue;
      const float low = values[i], high = values[i + count];
      values[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, distance);
    }
  }
}

// The four lanes that share a matrix's row each bring a value.
struct QuadScan {
  float before, total;  // the sum of the lower lanes' values, and of all

  __device__ explicit QuadScan(float value) {
    const float neighbour = __shfl_xor_sync(~0u, value, 1), pair = value + neighbour;
    const float other_pair = __shfl_xor_sync(~0u, pair, 2);
    before = (LaneIndex() & 1 ? neighbour : 0) + (LaneIndex() & 2 ? other_pair : 0);
    total = pair + other_pair;
  }
};

// Sums along the rows of a matrix.
struct RowScan {
  Accumulator before;  // of the earlier columns
  float totals[2];     // of the lane's two rows

  __device__ explicit RowScan(const Accumulator& values) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int at = 2 * row;
      const QuadScan low(values[at] + values[at + 1]), high(values[at + 4] + values[at + 5]);
      before[at] = low.before;
      before[at + 1] = before[at] + values[at];
      before[at + 4] = low.total + high.before;
      before[at + 5] = before[at + 4] + values[at + 4];
      totals[row] = low.total + high.total;
    }
  }
};

// Whether any value of a vector is NaN or infinite.
template <typename T>
__device__ __forceinline__ bool HasNonFinite(const uint4& words) {
  constexpr uint32_t kSigns = sizeof(T) == 4 ? 0x80000000 : 0x80008000;
  constexpr uint32_t kExponents = sizeof(T) == 4                ? 0x7f800000
                                  : std::is_same_v<T, BFloat16> ? 0x7f807f80
                                                                : 0x7c007c00;
  const auto carry = [](uint32_t word) { return (word & kExponents) + (kSigns - kExponents); };
  return (carry(words.x) | carry(words.y) | carry(words.z) | carry(words.w)) & kSigns;
}

// Likewise of the lane's part of an operand.
template <typename T>
__device__ __forceinline__ bool HasNonFinite(const FragmentA& a) {
  return HasNonFinite<T>(a.words);
}

template <typename T>
__device__ __forceinline__ bool HasNonFinite(const Accumulator& a) {
  return HasNonFinite<T>(BitCast<uint4>(a.halves[0])) |
         HasNonFinite<T>(BitCast<uint4>(a.halves[1]));
}

}  // namespace seqfuse::gpu
