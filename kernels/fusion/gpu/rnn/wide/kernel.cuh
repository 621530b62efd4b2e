// The persistent kernel for float32 layers whose weights fill nearly all registers and shared
// memory, and so leave no room for cell warps.
//
// It is the stepwise recurrence in one launch. All threads take turns at a product and at the
// cells, with a grid barrier after each. A block holds kColumns columns of the product's matrix,
// and its warps share out the inner dimension in tiles of 8. Backward, a block holds only one
// gate's rows, and the cells add up the gates' partial sums.
#pragma once

#include <cooperative_groups.h>

#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/funcs/ptx/mma.cuh"
#include "kernels/fusion/common/rnn/stepwise.h"
#include "kernels/fusion/gpu/rnn/wide/plan.h"

namespace seqfuse::gpu::persistent::wide {

using Step = rnn::Step<float, float>;

// `out` [rows, width] = `operand` [rows, hidden] times the weights, for each part of a pass.
class Product {
 public:
  __device__ Product(const rnn::View& weight, int hidden, const Plan& plan, bool backward)
      : hidden_(hidden), plan_(plan) {
    const int column = blockIdx.x * kColumns + threadIdx.x % 32 / 4;
    const auto pair_at = [&](int tile, int piece) {
      const auto at = [&](int inner) {
        const int outer = column + 8 * piece;
        if (tile >= plan.warp_tiles || inner >= hidden || outer >= plan.width) return 0.f;
        return backward ? weight.At<float>(blockIdx.y * hidden + inner, outer)
                        : weight.At<float>(outer, inner);
      };
      return float2{at(FirstInner() + 8 * tile), at(FirstInner() + 8 * tile + 4)};
    };
    // The registers are filled through the sums' memory, so that only a copy is unrolled.
    float2* staging = reinterpret_cast<float2*>(Sums()) + threadIdx.x;
#pragma unroll
    for (int tile = 0; tile < kRegisterTiles; ++tile) {
#pragma unroll 1
      for (int piece = 0; piece < kPieces; ++piece)
        staging[piece * kThreads] = pair_at(tile, piece);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece)
        weights_[tile][piece] = staging[piece * kThreads];
    }
    for (int tile = kRegisterTiles; tile < plan.warp_tiles; ++tile) {
      for (int piece = 0; piece < kPieces; ++piece)
        SharedWeight(tile, piece) = pair_at(tile, piece);
    }
    __syncthreads();
  }

  __device__ void Run(const float* operand, int pitch, float* out, int rows) {
    const int lane = threadIdx.x % 32;
    const float* upper = operand + min(lane / 4, rows - 1) * pitch + FirstInner();
    const float* lower = operand + min(lane / 4 + 8, rows - 1) * pitch + FirstInner();
    const int left = hidden_ - FirstInner();
    const auto load = [&](int tile) {
      const int at = 8 * tile;
      return float4{at < left ? upper[at] : 0, at < left ? lower[at] : 0,
                    at + 4 < left ? upper[at + 4] : 0, at + 4 < left ? lower[at + 4] : 0};
    };

    float sums[kPieces][4] = {};
    float4 ahead[kAhead];
#pragma unroll
    for (int tile = 0; tile < kAhead; ++tile) ahead[tile] = load(tile);
#pragma unroll
    for (int tile = 0; tile < kMostTiles; ++tile) {
      if (tile >= plan_.warp_tiles) break;
      const uint4 values = BitCast<uint4>(ahead[tile % kAhead]);
      if (tile + kAhead < kMostTiles) ahead[tile % kAhead] = load(tile + kAhead);
      static_assert(kPieces == 2 + 2 + 3 && kSumPieces * 64 == kThreads);
      Multiply<0, 2>(tile, values, sums);
      Multiply<2, 2>(tile, values, sums);
      Multiply<4, 3>(tile, values, sums);
    }
    Store<0, kSumPieces>(sums, out, rows);
    Store<kSumPieces, kPieces - kSumPieces>(sums, out, rows);
  }

 private:
  static constexpr int kAhead = 3;  // tiles whose loads are under way

  template <int kFirst, int kCount>
  __device__ void Multiply(int tile, const uint4& values, float (&sums)[kPieces][4]) const {
    uint2 weights[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      weights[i] =
          BitCast<uint2>(tile < kRegisterTiles ? weights_[tile % kRegisterTiles][kFirst + i]
                                               : SharedWeight(tile, kFirst + i));
      asm volatile(""
                   : "+r"(weights[i].x), "+r"(weights[i].y));  // or their parts would be kept too
    }
    MmaFloat32<kCount>(sums + kFirst, values, weights);
  }

  // Adds up the warps' partial sums of some pieces.
  template <int kFirst, int kCount>
  __device__ void Store(const float (&sums)[kPieces][4], float* out, int rows) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Sums()[i * kThreads + threadIdx.x] = BitCast<float4>(sums[kFirst + i]);
    }
    __syncthreads();
    const int piece = threadIdx.x / 64, lane = threadIdx.x % 64 / 2, lower = threadIdx.x % 2;
    const int row = lane / 4 + 8 * lower;
    const int column = blockIdx.x * kColumns + 8 * (kFirst + piece) + lane % 4 * 2;
    if (piece < kCount && row < rows) {
      const float2* partials = reinterpret_cast<float2*>(Sums() + piece * kThreads + lane) + lower;
      float2 total{};
      for (int warp = 0; warp < kWarps; ++warp) {
        total.x += partials[64 * warp].x;
        total.y += partials[64 * warp].y;
      }
      if (column < plan_.width) out[row * plan_.width + column] = total.x;
      if (column + 1 < plan_.width) out[row * plan_.width + column + 1] = total.y;
    }
    __syncthreads();
  }

  // Shared memory has float4 [kSumPieces][kThreads] sums, then float2 [tiles][kPieces][kThreads].
  __device__ static float4* Sums() { return reinterpret_cast<float4*>(DynamicShared()); }

  __device__ static float2& SharedWeight(int tile, int piece) {
    float2* held = reinterpret_cast<float2*>(Sums() + kSumPieces * kThreads);
    return held[((tile - kRegisterTiles) * kPieces + piece) * kThreads + threadIdx.x];
  }

  __device__ int FirstInner() const {
    return threadIdx.x / 32 * plan_.warp_tiles * 8 + threadIdx.x % 4;
  }

  const int hidden_;
  const Plan& plan_;
  float2 weights_[kRegisterTiles][kPieces];
};

// Gives a thread one unit of every loop over a row.
struct UnitLoop {
  int unit, hidden;

  template <typename Body>
  __device__ void operator()(int count, const Body& body) const {
#pragma unroll 1
    for (int i = unit; i < count; i += hidden) body(i);
  }
};

// The grid is [blocks, 1] forward, and [blocks, gates] backward, where `partials` is
// [gates, batch_size, hidden].
template <rnn::Cell kCell, bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    Kernel(const __grid_constant__ Step first, const __grid_constant__ rnn::View weight,
           const __grid_constant__ Plan plan, float* partials) {
  const int hidden = first.hidden, rows = first.batch_size, units = rows * hidden;
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  Product product(weight, hidden, plan, kBackward);
  const auto multiply = [&] {
    const int pitch = gridDim.y * hidden;
    float* out = kBackward ? partials + blockIdx.y * units : first.product;
#pragma unroll 1
    for (int row = 0; row < rows; row += 16) {
      product.Run(first.operand + row * pitch + blockIdx.y * hidden, pitch, out + row * plan.width,
                  rows - row);
    }
    grid.sync();
  };
  const auto for_units = [&](const auto& task) {
#pragma unroll 1
    for (int at = grid.thread_rank(); at < units; at += grid.size()) {
      task(at, at / hidden, UnitLoop{at % hidden, hidden});
    }
  };
  const auto add_partials = [&](int at) {
    float sum = 0;
    for (int gate = 0; gate < rnn::GatesOf(kCell); ++gate) sum += partials[gate * units + at];
    first.product[at] = sum;
  };

  // Prologue: the initial h is the first operand.
  if (!kBackward) {
    for_units([&](int at, int, const UnitLoop&) { first.operand[at] = first.h[at]; });
    grid.sync();
  }
  // Mainloop: forward the product comes first, and backward the cells.
  for (int done = 0; done < first.seq_len; ++done) {
    if (!kBackward) multiply();
    for_units([&](int at, int batch, const UnitLoop& loop) {
      Step s = first;
      s.step = kBackward ? first.seq_len - 1 - done : done;
      if constexpr (kBackward) {
        if (done > 0) add_partials(at);
        rnn::StepCellsBackward<float, float, kCell, false>{s}(batch, loop);
      } else {
        rnn::StepCells<float, float, kCell>{s}(batch, loop);
      }
    });
    grid.sync();
    if (kBackward) multiply();
  }
  // Epilogue: the initial h's gradient.
  if (!kBackward) return;
  for_units([&](int at, int batch, const UnitLoop& loop) {
    add_partials(at);
    rnn::KeepInitialGrad<float, float>{first}(batch, loop);
  });
}

}  // namespace seqfuse::gpu::persistent::wide
