// A persistent block's shared memory, and the two barriers between its product and cell warps.
//
//   barriers  16 bytes
//   sums      float4 [kWarps][16 rows][SumPitch]    each warp's share of a unit's four sums
//   weights   uint2  [shared_tiles][pieces][kProductThreads]
//   states    float  [chunks][16 * units]
//   rows      Row    [chunks][16]
#pragma once

#include "kernels/funcs/ptx/mbarrier.cuh"
#include "kernels/fusion/gpu/rnn/grid/plan.h"

namespace seqfuse::gpu::persistent {

template <Precision kPrecision, int kUnits>
class Shared {
 public:
  __device__ explicit Shared(const Plan& plan) : plan_(plan) {}

  __device__ static uint2* Weights() {
    return reinterpret_cast<uint2*>(Sums() + kWarps * kSumsPerWarp);
  }

  __device__ float* States() const {
    return reinterpret_cast<float*>(Weights() + plan_.shared_tiles * kTileWords);
  }

  __device__ Row* Rows() const {
    return reinterpret_cast<Row*>(States() + plan_.chunks * kChunkRows * kUnits);
  }

  // Where a product thread's first sums go, as an address in shared memory.
  __device__ static uint32_t SumsOfLane() {
    const int lane = threadIdx.x % 32;
    return __cvta_generic_to_shared(Sums() + threadIdx.x / 32 * kSumsPerWarp +
                                    lane / 4 * 2 * kPitch + lane % 4);
  }

  __device__ static const float4* SumsOfCell(int row, int place) {
    return Sums() + row * kPitch + place;
  }

  // Adds up the warps' shares, as a tree.
  __device__ static void Gather(const float4* from, float* to) {
    float4 parts[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) parts[warp] = from[warp * kSumsPerWarp];
#pragma unroll
    for (int at = 0; at < kWarps - 1; ++at) {
      const float4 a = parts[2 * at % kWarps], b = parts[(2 * at + 1) % kWarps];
      parts[at] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    }
    memcpy(to, &parts[kWarps - 2], sizeof(float4));
  }

  // The product warps signal that the sums are full, and the cell warps that they are empty.
  __device__ static Mbarrier Full() { return {SharedAddress(&Memory()->x)}; }
  __device__ static Mbarrier Empty() { return {SharedAddress(&Memory()->z)}; }

  __device__ static void InitMbarriers() {
    if (threadIdx.x == 0) {
      Full().Init(kProductThreads);
      Empty().Init(kCellThreads);
    }
    __syncthreads();
  }

 private:
  static constexpr Shape kShape{kPrecision, kUnits};
  static constexpr int kPitch = kShape.SumPitch(), kSumsPerWarp = kShape.SumsPerWarp();
  static constexpr int kTileWords = kShape.Pieces() * kProductThreads,
                       kCellThreads = kShape.CellThreads();

  __device__ static float4* Memory() {
    extern __shared__ float4 memory[];
    return memory;
  }

  __device__ static float4* Sums() { return Memory() + 1; }

  const Plan& plan_;
};

}  // namespace seqfuse::gpu::persistent
