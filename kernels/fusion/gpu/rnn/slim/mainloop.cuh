// The slim kernel's MMA warps. The weights are the A fragments, as four times 16 outputs: forward
// the gates of the block's units, and backward the units of the team's blocks.
//
// Warp w takes the kTiles tiles w, w + kWarps and so on. In place of a tile or a row that does not
// exist it loads another, which meets weights of zero or gives sums that nobody uses.
#pragma once

#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/fusion/gpu/rnn/slim/memory.cuh"

namespace seqfuse::gpu::persistent::slim {

template <Precision kPrecision, bool kBackward, int kTiles>
class MmaWarp {
 public:
  __device__ __forceinline__ explicit MmaWarp(const Memory& memory) : memory_(memory) {
    const uint4* packed =
        memory.buffers.weights + threadIdx.x + blockIdx.x * kVectors * kMmaThreads;
#pragma unroll
    for (int i = 0; i < kRegisterVectors; ++i) weights_[i] = packed[i * kMmaThreads];
#pragma unroll 1
    for (int i = kRegisterVectors; i < kVectors; ++i)
      CpAsync(&SharedWeight(i), packed + i * kMmaThreads, true);
    CpAsyncWaitAll();
  }

  __device__ __forceinline__ void Run(int rounds, int rows) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tiles = memory_.plan.Tiles();
    const int first_tile = warp + (kBackward ? blockIdx.x % kTeam * tiles : 0);
    int first = memory_.GroupOffset() + first_tile * kTileBytes +
                (min(lane / 4, rows - 1) * 4 + lane % 4) * sizeof(uint4);
    int sums_to = SharedAddress(&Memory::Shared().sums[0][warp][lane % 4 * 2][lane / 4]);
    last_ = warp + (kTiles - 1) * kWarps < tiles ? (kTiles - 1) * kMmaThreads : 0;
    FenceOperand(first);
    FenceOperand(sums_to);
    FenceOperand(last_);
    const auto source_of = [&](int round, int strip) {
      return reinterpret_cast<const uint4*>(memory_.buffers.vectors +
                                            (first + memory_.StripOffset(round, strip)));
    };
    const bool several = rows > kRows;

    RequestIf(true, source_of(0, 0));
    int empty_phases = 0;  // a bit for each warpgroup's barrier
    for (int round = 0, strip = 0; round < rounds;) {
      // Poll for the strip's vector.
      const int warpgroup = strip % kCellWarpgroups;
      Wait(source_of(round, strip), TagOf(round));
      if (++strip * kRows >= rows) {
        strip = 0;
        ++round;
      }

      // Multiply. The next strip loads during the last few tiles' products.
      float sums[4][4] = {}, scales[kTiles][2];
      uint4 values[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        values[tile] = Untagged(window_[tile]);
        if (kScaled) FindScales(window_[tile], scales[tile]);
        if (tile < kTiles - kLateTiles) Multiply(tile, values[tile], scales[tile], sums);
      }
      RequestIf(several, source_of(round, strip));
#pragma unroll
      for (int tile = kTiles - kLateTiles; tile < kTiles; ++tile)
        Multiply(tile, values[tile], scales[tile], sums);

      // Hand the sums to the cell warps.
      if (several) Memory::EmptyBarrier(warpgroup).Wait(empty_phases >> warpgroup);
      Store(sums, sums_to + warpgroup * sizeof(SharedStorage::sums[0]));
      Memory::ArriveFull(warpgroup);
      // A lone strip's next vector cannot be there before the cells are done.
      if (!several) {
        Memory::EmptyBarrier(0).Wait(empty_phases);
        if constexpr (!kBackward) SpinFor(kSettleCycles);
        RequestIf(true, source_of(round, 0));
      }
      empty_phases ^= 1 << warpgroup;
    }
  }

 private:
  static constexpr unsigned kSettleCycles = 75;  // for the cells' stores to reach L2
  static constexpr int kVectors = kTiles * kTileVectors,
                       kRegisterVectors = RegisterVectors(kTiles, kBackward);
  static constexpr int kLateTiles = 2;
  static_assert(kLateTiles <= kTiles && kRegisterVectors > 0);
  static constexpr bool kScaled = kBackward && kPrecision == Precision::kTf32;
  using Half = OperandOf<kPrecision>;

  __device__ static uint4& SharedWeight(int index) {
    return Memory::Weights()[(index - kRegisterVectors) * kMmaThreads + threadIdx.x];
  }

  __device__ __forceinline__ void LoadIf(bool wanted, const uint4* source, int tile) {
    LoadTileIf<true>(wanted, source + (tile + 1 < kTiles ? tile * kMmaThreads : last_),
                     window_[tile]);
  }

  __device__ __forceinline__ void RequestIf(bool wanted, const uint4* source) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) LoadIf(wanted, source, tile);
  }

  __device__ __forceinline__ void Wait(const uint4* source, uint32_t tag) {
    PollTiles<kTiles>([&](int i) { return EitherDiffers(window_[i].x, window_[i].z, tag); },
                      [&](bool stale, int i) { LoadIf(stale, source, i); });
  }

  // As in grid/memory.cuh, every word passes through an instruction.
  __device__ __forceinline__ static uint4 Untagged(const uint4& words) {
    const uint32_t kept = kScaled ? ~1u : ~blockIdx.z;
    return {words.x & ~1u, words.y & kept, words.z & ~1u, words.w & kept};
  }

  // The ballots have four bits for each row, and the lane's sums are of rows 2 q and 2 q + 1.
  __device__ __forceinline__ static void FindScales(const uint4& words, float (&scales)[2]) {
    const int shift = threadIdx.x % 4 * 8;
    const uint32_t low = __ballot_sync(~0u, words.y & 1) >> shift,
                   high = __ballot_sync(~0u, words.w & 1) >> shift;
    scales[0] = __uint_as_float((low & 15) << 23 | (high & 15) << 27);
    scales[1] = __uint_as_float((low & 240) << 19 | (high & 240) << 23);
  }

  __device__ __forceinline__ void Multiply(int tile, const uint4& values, const float (&scales)[2],
                                           float (&sums)[4][4]) const {
    const auto add = [&](float (&into)[4], int step, int output) {
      const int index = tile * kTileVectors + 4 * step + output;
      Mma<Half>(into,
                index < kRegisterVectors ? weights_[index % kRegisterVectors] : SharedWeight(index),
                step ? uint2{values.z, values.w} : uint2{values.x, values.y});
    };
    if constexpr (kScaled) {
#pragma unroll
      for (int output = 0; output < 4; ++output) {
        float part[4] = {};
        add(part, 0, output);
        add(part, 1, output);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[output][i] += part[i] * scales[i % 2];
      }
    } else {
#pragma unroll
      for (int at = 0; at < 8; ++at) add(sums[at % 4], at / 4, at % 4);
    }
  }

  __device__ __forceinline__ static void Store(const float (&sums)[4][4], uint32_t to) {
    float4* into = static_cast<float4*>(__cvta_shared_to_generic(to));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      into[i % 2 * kSumPitch + i / 2 * 8] = {sums[0][i], sums[1][i], sums[2][i], sums[3][i]};
  }

  const Memory memory_;
  int last_;                         // from the first tile to the last
  uint4 weights_[kRegisterVectors];  // [tiles][2][outputs]
  uint4 window_[kTiles] = {};
};

// Runs the form for the plan's number of tiles.
template <Precision kPrecision, bool kBackward, int kTiles = kFewestTiles>
__device__ __forceinline__ void RunMainloop(const Memory& memory, int rounds, int rows) {
  if constexpr (kTiles < kMostTiles) {
    if (memory.plan.WarpTiles() > kTiles)
      return RunMainloop<kPrecision, kBackward, kTiles + 1>(memory, rounds, rows);
  }
  MmaWarp<kPrecision, kBackward, kTiles>(memory).Run(rounds, rows);
}

}  // namespace seqfuse::gpu::persistent::slim
