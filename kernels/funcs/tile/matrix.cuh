// Matrices of 64 rows and of any floating type in shared memory, their fragments, and a warpgroup's
// products of them. float32 is multiplied as three TF32 products, at its own accuracy.
#pragma once

#include "kernels/funcs/tile/tiles.cuh"

namespace seqfuse::gpu {

// A 16 x 16 operand in a warp's registers. A lane has the same entries as of an Accumulator.
template <typename T>
struct Fragment {
  uint4 words;

  __device__ static Fragment Of(const Accumulator& values) { return {values.Round<T>().words}; }
  __device__ Accumulator Widen() const { return Accumulator::Widen<T>({words}); }

  __device__ Fragment Transposed() const {
    return {{Movmatrix(words.x), Movmatrix(words.z), Movmatrix(words.y), Movmatrix(words.w)}};
  }

  // Zeroes the lane's value number i unless `keeps(i)`.
  template <typename Keeps>
  __device__ Fragment Where(const Keeps& keeps) const {
    const auto mask = [&](int i) {
      return (keeps(i) ? 0xffff : 0) | (keeps(i + 1) ? 0xffff0000 : 0);
    };
    return {{words.x & mask(0), words.y & mask(2), words.z & mask(4), words.w & mask(6)}};
  }
};

template <>
struct alignas(16) Fragment<float> {
  Accumulator values;

  __device__ static Fragment Of(const Accumulator& values) { return {values}; }
  __device__ Accumulator Widen() const { return values; }

  __device__ Fragment Transposed() const { return {values.Transposed()}; }

  template <typename Keeps>
  __device__ Fragment Where(const Keeps& keeps) const {
    return {Accumulator::From([&](int i) { return keeps(i) ? values[i] : 0; })};
  }
};

// c += a b^T, in one warp.
template <typename T>
__device__ __forceinline__ void Mma(Accumulator& c, const Fragment<T>& a, const Fragment<T>& b) {
  if constexpr (std::is_same_v<T, float>) {
    c.Mma<T>(a.values, b.values);
  } else {
    c.Mma<T>({a.words}, FragmentB::Of({b.words}));
  }
}

// kCount fragments side by side: a warp's 16 rows of a warpgroup's left operand.
template <typename T, int kCount>
struct Fragments {
  Fragment<T> of[kCount];

  template <typename Make>
  __device__ static Fragments From(const Make& make) {
    Fragments fragments;
#pragma unroll
    for (int i = 0; i < kCount; ++i) fragments.of[i] = make(i);
    return fragments;
  }

  __device__ static Fragments Of(const Accumulator* tiles) {
    return From([&](int i) { return Fragment<T>::Of(tiles[i]); });
  }
};

template <typename T, int kCount>
__device__ __forceinline__ void WarpgroupFenceOperand(Fragments<T, kCount>& fragments) {
#pragma unroll
  for (Fragment<T>& fragment : fragments.of) {
    WarpgroupFenceOperand(fragment.words.x);
    WarpgroupFenceOperand(fragment.words.y);
    WarpgroupFenceOperand(fragment.words.z);
    WarpgroupFenceOperand(fragment.words.w);
  }
}

// Drops the first item. A loop that stays rolled goes through an array of registers with this.
template <typename Item, int kCount>
__device__ __forceinline__ void MoveToFront(Item (&items)[kCount]) {
#pragma unroll
  for (int i = 1; i < kCount; ++i) items[i - 1] = items[i];
}

inline constexpr int kPanelBytes = 64 * 128;

// It lies in panels of 128 bytes from each row, swizzled like a Tile<64>, and is aligned to 1,024
// bytes. `row` and `column` count blocks of 16 x 16.
template <typename T>
struct Matrix {
  static constexpr int kPanelColumns = 128 / sizeof(T);

  char* memory;

  SEQFUSE_HOST_DEVICE static constexpr int Bytes(int columns) { return 64 * columns * sizeof(T); }

  // The columns from a panel's first on.
  __device__ Matrix From(int first_column) const { return {memory + Bytes(first_column)}; }
  __device__ Tile<64> Panel(int index) const { return {memory + index * kPanelBytes}; }

  // kAsB only puts it in the registers that a right operand needs.
  template <bool kTransposed = false, bool kAsB = false>
  __device__ Fragment<T> Load(unsigned row, unsigned column) const {
    if constexpr (sizeof(T) == 4) {
      return {Accumulator::From([&](int i) {
        if (kTransposed) return At<true>(row, column, i);
        const float2 pair = reinterpret_cast<float2&>(At<false>(row, column, i & ~1));
        return i % 2 ? pair.y : pair.x;
      })};
    } else if constexpr (kAsB) {
      const Tile<64> tile = Panel(column / 4) + row;
      const uint4 words =
          (kTransposed ? tile.LoadTransposedB(column % 4) : tile.LoadB(column % 4)).words;
      return {{words.x, words.z, words.y, words.w}};
    } else {
      const Tile<64> tile = Panel(column / 4) + row;
      return {(kTransposed ? tile.LoadTransposedA(column % 4) : tile.LoadA(column % 4)).words};
    }
  }

  template <bool kTransposed = false>
  __device__ Fragment<T> LoadB(unsigned row, unsigned column) const {
    return Load<kTransposed, true>(row, column);
  }

  // The transpose of 16 columns.
  __device__ Fragments<T, 4> LoadColumns(unsigned column) const {
    return Fragments<T, 4>::From([&](int row) { return Load<true>(row, column); });
  }

  template <bool kTransposed = false>
  __device__ void Store(const Fragment<T>& fragment, unsigned row, unsigned column) const {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 8; ++i) At<kTransposed>(row, column, i) = fragment.values[i];
    } else if constexpr (kTransposed) {
      (Panel(column / 4) + row).StoreTransposed({fragment.words}, column % 4);
    } else {
      (Panel(column / 4) + row).Store({fragment.words}, column % 4);
    }
  }

  __device__ void StoreColumns(const Fragments<T, 4>& fragments, unsigned column) const {
#pragma unroll
    for (int row = 0; row < 4; ++row) Store<true>(fragments.of[row], row, column);
  }

 private:
  // The lane's value number i of a block of floats.
  template <bool kTransposed>
  __device__ float& At(unsigned row, unsigned column, int i) const {
    // The swizzle is linear in each bit, so the lane's part is worked out once for all values.
    const auto offset = [](unsigned down, unsigned across) {
      return (kTransposed ? 128 * across + 4 * down : 128 * down + 4 * across) ^
             (kTransposed ? across : down) % 8 * 16;
    };
    const unsigned of_lane = offset(LaneIndex() / 4, LaneIndex() % 4 * 2);
    const unsigned of_value = offset(i / 2 % 2 * 8, i % 2 + i / 4 * 8) ^ column % 2 * 64;
    return *reinterpret_cast<float*>((Panel(column / 2) + row).memory + (of_lane ^ of_value % 128) +
                                     of_value / 128 * 128);
  }
};

// Encloses a warpgroup's products, which for 16-bit operands on Hopper run while the threads go on.
// The arguments are the accumulators and fragments that the products use.
template <typename T>
struct MmaBatch {
  template <typename... Operands>
  __device__ __forceinline__ static void Arrive(Operands&... operands) {
    if constexpr (sizeof(T) == 2) WarpgroupArrive(operands...);
  }

  __device__ __forceinline__ static void Commit() {
    if constexpr (sizeof(T) == 2) WarpgroupCommitBatch();
  }

  // For all batches but the last kLeft.
  template <int kLeft = 0, typename... Operands>
  __device__ __forceinline__ static void Wait(Operands&... operands) {
    if constexpr (sizeof(T) == 2) {
      WarpgroupWait<kLeft>();
      (WarpgroupFenceOperand(operands), ...);
    }
  }
};

// How a product reads its right operand b. A lower one has only zeros above its diagonal.
enum Form { kPlain, kTransposed, kLower, kLowerTransposed };

// c += a b^T, or c += a b for the transposed forms, in a warpgroup. It is part of an MmaBatch.
template <Form kForm, typename T, int kTiles, int kInner>
__device__ __forceinline__ void Mma(WarpAccumulator<kTiles>& c, const Fragments<T, kInner>& a,
                                    Matrix<T> b) {
  constexpr bool kFlips = kForm == kTransposed || kForm == kLowerTransposed;
  static_assert(kTiles % 4 == 0 && (kFlips ? kInner : kTiles) == 4, "b has 64 rows");
  if constexpr (kHasWgmma && sizeof(T) == 2) {
    const SmemDescriptor panels = SmemDescriptor::Of(b.memory);
#pragma unroll
    for (int i = 0; i < kInner * kTiles / 4; ++i) {
      const int inner = i % kInner, panel = i / kInner;
      float* tiles = &c[32 * panel];
      Wgmma<T, kFlips, 64>(tiles, a.of[inner].words,
                           kFlips ? panels.At(64 * panel + 16 * inner, 0)
                                  : panels.At(inner / 4 * 64, inner % 4 * 16),
                           true);
    }
  } else {
    // Unrolled, the products of float32 would overflow the instruction cache.
    Fragments<T, kInner> queue = a;
#pragma unroll(sizeof(T) == 2 ? kInner : 1)
    for (int inner = 0; inner < kInner; ++inner) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int row = kFlips ? inner : tile, column = kFlips ? tile : inner;
        if (kForm < kLower || column <= row)
          Mma(c.tiles[tile], queue.of[0], b.template LoadB<kFlips>(row, column));
      }
      MoveToFront(queue.of);
    }
  }
}

// Likewise c += a b^T for two matrices of kColumns. Blocks above the diagonal may be left out.
template <int kColumns, typename T>
__device__ __forceinline__ void LowerMma(WarpAccumulator<4>& c, Matrix<T> a, Matrix<T> b) {
  if constexpr (kHasWgmma && sizeof(T) == 2) {
    const SmemDescriptor left = SmemDescriptor::Of(a.memory), right = SmemDescriptor::Of(b.memory);
#pragma unroll
    for (int i = 0; i < kColumns; i += 16)
      Wgmma<T, false, false, 64>(c, left.At(i / 64 * 64, i % 64), right.At(i / 64 * 64, i % 64),
                                 true);
  } else {
    const int row = WarpIndex() % 4;
#pragma unroll 2
    for (int inner = 0; inner < kColumns / 16; ++inner) {
      const Fragment<T> left = a.Load(row, inner);
#pragma unroll
      for (int tile = 0; tile < 4; ++tile) {
        if (tile <= row) Mma(c.tiles[tile], left, b.LoadB(tile, inner));
      }
    }
  }
}

}  // namespace seqfuse::gpu
