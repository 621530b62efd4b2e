// The float32 counterpart of tiles.cuh's Tile. Its operands lie in registers as accumulators do.
#pragma once

#include "kernels/funcs/tile/tiles.cuh"

namespace seqfuse::gpu {

// 16 rows of kColumns floats in shared memory. Each row's pairs of 16-byte vectors are permuted, so
// that four neighbouring rows lie in different banks, and so do four that are two apart.
template <int kColumns>
struct FloatTile {
  static constexpr int kVectors = kColumns / 4, kBytes = 64 * kColumns;
  static_assert(kColumns == 16 || kColumns % 32 == 0);

  char* memory;

  __device__ FloatTile operator+(int count) const { return {memory + count * kBytes}; }

  __device__ char* Vector(unsigned row, unsigned vector) const {
    const unsigned shift = kColumns == 16 ? row & 2 : (row % 4 ^ row / 4 % 2) * 2;
    return memory + 16 * (row * kVectors + (vector ^ shift));
  }

  template <typename T = float>
  __device__ T& At(unsigned row, unsigned column) const {
    return *reinterpret_cast<T*>(Vector(row, column / 4) + column % 4 * sizeof(float));
  }

  // Matrix number `index`, or its transpose.
  __device__ Accumulator LoadA(int index = 0) const {
    return Accumulator::From([&](int i) {
      const float2 pair = At<float2>(Accumulator::Row(i), 16 * index + Accumulator::Column(i & ~1));
      return i % 2 ? pair.y : pair.x;
    });
  }

  __device__ Accumulator LoadTransposedA(int index = 0) const {
    return Accumulator::From([&](int i) { return Mirrored(index, i); });
  }

  __device__ Accumulator LoadB(int index = 0) const { return LoadA(index); }
  __device__ Accumulator LoadTransposedB(int index = 0) const { return LoadTransposedA(index); }

  __device__ void Store(const Accumulator& values, int index = 0) const {
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      At<float2>(Accumulator::Row(i), 16 * index + Accumulator::Column(i)) = {values[i],
                                                                              values[i + 1]};
  }

  __device__ void StoreTransposed(const Accumulator& values, int index = 0) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) Mirrored(index, i) = values[i];
  }

 private:
  __device__ float& Mirrored(int index, int i) const {
    return At(Accumulator::Column(i), 16 * index + Accumulator::Row(i));
  }
};

template <typename T, int kColumns>
using TileOf = std::conditional_t<sizeof(T) == 4, FloatTile<kColumns>, Tile<kColumns>>;

// A left operand.
template <typename T>
using OperandOf = std::conditional_t<sizeof(T) == 4, Accumulator, FragmentA>;

// The same entries as a right operand.
__device__ __forceinline__ FragmentB AsB(const FragmentA& a) { return FragmentB::Of(a); }
__device__ __forceinline__ Accumulator AsB(const Accumulator& a) { return a; }

}  // namespace seqfuse::gpu
