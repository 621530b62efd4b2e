// The grid kernel's vectors in global memory, and a block's shared memory:
//
//   barriers  16 bytes
//   sums      float4 [kWarps][16 rows][SumPitch]    each warp's partial sums of a unit
//   weights   uint2  [shared_tiles][pieces][kMmaThreads]
//   states    float  [chunks][16 * units]
//   rows      Row    [chunks][16]
#pragma once

#include "kernels/fusion/gpu/rnn/common/polling.cuh"
#include "kernels/fusion/gpu/rnn/grid/plan.h"

namespace seqfuse::gpu::persistent::grid {

// A group's vectors, which are [2 slots][groups][chunks][parts][tiles][32 lanes] of 16 bytes.
// Backward, a part holds one gate's gradients.
struct Slots {
  char* first;
  int slot_bytes, chunk_bytes, part_bytes;

  __device__ Slots(const Plan& plan, const Buffers& buffers)
      : part_bytes(plan.tiles * 32 * sizeof(uint4)) {
    chunk_bytes = buffers.parts * part_bytes;
    slot_bytes = plan.groups * plan.chunks * chunk_bytes;
    first = reinterpret_cast<char*>(buffers.vectors) + blockIdx.y * plan.chunks * chunk_bytes;
  }

  __device__ char* At(int round, int chunk) const {
    return first + static_cast<unsigned>((round & 1) * slot_bytes + chunk * chunk_bytes);
  }
};

// A chunk of a vector [16 rows, hidden], laid out as the tensor cores want it. In each tile, lane
// 4 g + q has rows 2 g and 2 g + 1 of the q-th quarter of the units.
template <Precision kPrecision>
struct Vector {
  static constexpr bool kHalf = Shape{kPrecision, 0}.IsHalf();
  using Operand = std::conditional_t<kHalf, OperandOf<kPrecision>, Tf32>;

  // Where a unit's word is in a chunk, in bytes. A half word holds two units of two rows.
  __device__ static int OffsetOf(int row, int unit) {
    constexpr int kUnits = Shape{kPrecision, 0}.TileUnits();
    const int lane = row / 2 * 4 + unit % kUnits / (kUnits / 4);
    return (unit / kUnits * 32 + lane) * 16 + unit / (kUnits / 8) % 2 * 8 + row % 2 * 4;
  }

  __device__ static bool StartsWord(int row, int unit) { return !kHalf || (row | unit) % 2 == 0; }

  // 1 if a half unit gives up its last bit for the tag, else 0. The rows take turns.
  __device__ static uint32_t TagBit(int row, int unit) { return row % 2 == unit / 2 % 2; }

  // Whole warps call this, with kRowThreads threads for each row. `to` is the place of the thread's
  // first unit, and `wanted` is false unless a word starts there.
  template <int kRowThreads, int kCount>
  __device__ static void Publish(char* to, bool wanted, const float (&values)[kCount],
                                 uint32_t tag_bit, uint32_t tag) {
    if constexpr (kHalf) {
      constexpr int kLastBit = std::is_same_v<Operand, Float16> ? 13 : 16;
      const float second = kCount > 1 ? values[kCount - 1] : __shfl_down_sync(~0u, values[0], 1);
      const float first = tag_bit ? DropBits<kLastBit>(values[0]) : values[0];
      const uint32_t pair = (PackPair<Operand>(first, second) & ~tag_bit) | (tag & tag_bit);
      StoreWordIf(wanted, to, pair | uint64_t{__shfl_down_sync(~0u, pair, kRowThreads)} << 32);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float value = kPrecision == Precision::kTf32 ? DropBits<12>(values[i]) : values[i];
        StoreWordIf(wanted, to + 8 * i, Tagged(value, tag));
      }
    }
  }

  // Stands in for a lane's part of a tile that is not loaded: zeros, with the tag.
  __device__ static uint4 Blank(uint32_t tag) {
    return {tag, kHalf ? 0 : tag, kHalf ? 0 : tag, tag};
  }

  // The result's lowest bit is set if any tag is wrong.
  __device__ static uint32_t Mismatch(const uint4& words, uint32_t tag) {
    const uint32_t outer = EitherDiffers(words.x, words.w, tag);
    return kHalf ? outer : outer | EitherDiffers(words.y, words.z, tag);
  }

  // As Mma's first operand. Every word passes through an instruction, with blockIdx.z as a 0 that
  // the assembler cannot see through. Otherwise it copies the operand anew for every product.
  __device__ static uint4 Untagged(const uint4& words) {
    const uint32_t inner = kHalf ? ~blockIdx.z : ~1u;
    return {words.x & ~1u, words.y & inner, words.z & inner, words.w & ~1u};
  }
};

template <Precision kPrecision, int kUnits>
struct Shared {
  static constexpr Shape kShape{kPrecision, kUnits};
  static constexpr int kPitch = kShape.SumPitch(), kSumsPerWarp = kShape.SumsPerWarp();
  static constexpr int kCellThreads = kShape.CellThreads();

  __device__ static float4* Sums() { return reinterpret_cast<float4*>(DynamicShared()) + 1; }
  __device__ static uint2* Weights() {
    return reinterpret_cast<uint2*>(Sums() + kWarps * kSumsPerWarp);
  }

  // Where an MMA thread's first sums go, as an address in shared memory.
  __device__ static uint32_t SumsOfLane() {
    const int lane = threadIdx.x % 32;
    return __cvta_generic_to_shared(Sums() + threadIdx.x / 32 * kSumsPerWarp +
                                    lane / 4 * 2 * kPitch + lane % 4);
  }

  // Adds up the warps' partial sums, as a tree.
  __device__ static void ReduceSums(const float4* from, float* to) {
    static_assert(NextPowerOfTwo(kWarps) == kWarps);
    float4 parts[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) parts[warp] = from[warp * kSumsPerWarp];
#pragma unroll
    for (int at = 0; at < kWarps - 1; ++at)
      parts[at] = Add(parts[2 * at % kWarps], parts[(2 * at + 1) % kWarps]);
    memcpy(to, &parts[kWarps - 2], sizeof(float4));
  }

  // The MMA warps signal that the sums are full, and the cell warps that they are empty.
  __device__ static Mbarrier FullBarrier() { return {SharedAddress(DynamicShared())}; }
  __device__ static Mbarrier EmptyBarrier() { return {SharedAddress(DynamicShared() + 8)}; }

  __device__ static void InitMbarriers() {
    if (threadIdx.x == 0) {
      FullBarrier().Init(kMmaThreads);
      EmptyBarrier().Init(kCellThreads);
    }
    __syncthreads();
  }
};

}  // namespace seqfuse::gpu::persistent::grid
