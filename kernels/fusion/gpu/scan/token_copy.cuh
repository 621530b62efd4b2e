// Copies a chunk's tokens between a tensor and a tile in shared memory, in 16-byte vectors.
#pragma once

#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/funcs/sequence/token_view.h"
#include "kernels/funcs/tile/tiles.cuh"

namespace seqfuse::gpu {

// Token t of a segment starts at `base + t * stride`, and has this many vectors. A block keeps one
// for each tensor in shared memory, since they would take too many registers.
struct alignas(16) TokenIterator {
  char* base;
  uint32_t stride;
  int vectors;

  // The channels from `first` to before `end`. An absent tensor has none.
  __device__ static TokenIterator Of(const TokenView& view, const Coord& start, int first,
                                     int end) {
    const int size = view.values.dtype == DType::kFloat32 ? 4 : 2;
    return {static_cast<char*>(view.values.data) + (view.Offset(start) + first) * size,
            uint32_t(view.step_stride * size), view ? (end - first) * size / 16 : 0};
  }
};

// Starts to copy a small struct to shared memory, with a thread for each of its vectors.
template <typename Struct>
__device__ __forceinline__ void LoadStruct(Struct& to, const Struct& from,
                                           unsigned thread = threadIdx.x) {
  static_assert(alignof(Struct) == 16 && sizeof(Struct) <= 16 * 128, "a warpgroup covers it");
  if (thread >= sizeof(Struct) / 16) return;
  CpAsync(reinterpret_cast<uint4*>(&to) + thread, reinterpret_cast<const uint4*>(&from) + thread,
          true);
}

// A thread's share of one copy. kAcross threads share a token, and a wider token comes in parts.
// A thread stores the very vectors of a tile that it loads, so it needs no barrier between the two.
template <int kChunk, int kThreads, int kAcross>
class TokenCopy {
 public:
  static constexpr int kRows = kThreads / kAcross, kCount = kChunk / kRows;
  static_assert(kChunk % kRows == 0 && kRows % 8 == 0, "a thread's rows have the same swizzle");

  struct Vectors {
    uint4 of[kCount];
  };

  __device__ static int Row() { return threadIdx.x % kThreads / kAcross; }

  // The thread's first vector in a tile. Any others follow kThreads apart.
  template <typename AnyTile>
  __device__ static uint4* Own(AnyTile tile, int part = 0) {
    static_assert(kCount == 1 || AnyTile::kVectors == kAcross);
    return reinterpret_cast<uint4*>(tile.Vector(Row(), Column() + part * kAcross));
  }

  __device__ static Vectors Read(const uint4* own) {
    Vectors vectors;
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors.of[i] = own[i * kThreads];
    return vectors;
  }

  // Picks the bits of the thread's tokens from those of a chunk's skipped tokens, and inverts them.
  __device__ static uint32_t KeptOf(uint64_t skipped) {
    uint32_t kept = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) kept |= (~skipped >> (Row() + i * kRows) & 1) << i;
    return kept;
  }

  TokenCopy() = default;

  // The segment has `length` tokens.
  __device__ TokenCopy(const TokenIterator& shared, int chunk, uint32_t length)
      : t_(chunk * kChunk + Row()), length_(length) {
    const uint4 words = reinterpret_cast<const uint4&>(shared);  // in one load
    tokens_ = {reinterpret_cast<char*>(uint64_t{words.y} << 32 | words.x), words.z, int(words.w)};
  }

  __device__ bool Exists(int part, int i = 0) const {
    return Column() + part * kAcross < tokens_.vectors && t_ + i * kRows < length_;
  }

  // Starts to load. What the tensor lacks becomes zeros, and so does the thread's token i unless
  // bit i of `kept` is set.
  __device__ void Load(uint4* own, int part, uint32_t kept = ~0u) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      CpAsync(own + i * kThreads, Address(part, i), kept >> i & 1 && Exists(part, i));
  }

  // The same into registers.
  __device__ Vectors Load(int part, uint32_t kept = ~0u) const {
    Vectors vectors;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      vectors.of[i] = LoadGlobal(Address(part, i), kept >> i & 1 && Exists(part, i));
    return vectors;
  }

  __device__ void Store(const Vectors& vectors, int part) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (Exists(part, i)) StoreGlobal(Address(part, i), vectors.of[i]);
    }
  }

 private:
  __device__ static int Column() { return threadIdx.x % kAcross; }

  __device__ char* Address(int part, int i) const {
    return tokens_.base + 16 * Column() + uint64_t{t_ + i * kRows} * tokens_.stride +
           16 * kAcross * part;
  }

  TokenIterator tokens_;
  uint32_t t_, length_;
};

}  // namespace seqfuse::gpu
