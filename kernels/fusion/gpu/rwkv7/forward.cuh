// The chunked forward kernel. chunk.cuh has the maths.
//
// The warps hold the state as accumulators, and so work with transposes: it is their left operand.
// A chunk has three phases with a barrier before each, and the next chunk loads meanwhile. Several
// blocks share a multiprocessor, and fill each other's waits.
#pragma once

#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/funcs/ptx/wgmma.cuh"
#include "kernels/fusion/gpu/rwkv7/hard.cuh"

namespace seqfuse::gpu::rwkv7 {

template <int kKeys>
struct ForwardMemory {
  char inputs[2][Tiles<kKeys>::BytesBefore(kY)];
  char y[ValueTile<kKeys>::kBytes];
  ChunkMemory<kKeys> chunk;
};

// Two matrices side by side, as the accumulator of a warpgroup's product.
struct SquarePair {
  Square* squares;

  __device__ float& operator[](int i) const { return squares[i / 8][i % 8]; }
};

template <int kSquares>
__device__ __forceinline__ void PinState(Square (&state)[kSquares]) {
#pragma unroll
  for (int i = 0; i < 8 * kSquares; ++i) WarpgroupFenceOperand(state[i / 8][i % 8]);
}

// Starts to add V^T K + U^T B to the state. A warpgroup's product reads K and B once for its four
// warps, which spares shared memory.
template <typename T, int kSquares>
__device__ __forceinline__ void StartUpdate(Square (&state)[kSquares], const Left& values,
                                            const Left& u, SmemDescriptor panels) {
  PinState(state), WarpgroupArrive();
#pragma unroll
  for (int i = 0; i < 2 * kSquares; i += 2) {
    const int square = i % kSquares, tile = i < kSquares ? kScaledK : kScaledB;
    const SquarePair pair{state + square};
    Wgmma<T, true>(pair, (i < kSquares ? values : u).words,
                   panels.At(square / 4 * 64 + 16 * tile, square % 4 * 16), true);
  }
  WarpgroupCommitBatch();
}

// The grid is [slots * heads, slices], with further slices while summarising.
template <typename T, int kKeys>
__global__ void __launch_bounds__(Geometry<kKeys>::kThreads, 256 / kKeys)
    ForwardKernel(const __grid_constant__ ChunkedParams params) {
  constexpr int kSquares = kKeys / 16;
  constexpr float kGauge = Range<T>::kGauge;
  auto& shared = *reinterpret_cast<ForwardMemory<kKeys>*>(DynamicShared());
  static_assert(offsetof(ForwardMemory<kKeys>, chunk) % 1024 == 0);  // as a panel must be
  ChunkMemory<kKeys>& memory = shared.chunk;
  const Block<T, kKeys> block(params, memory.cursors);
  if (!block.Start()) return;
  const int chunks = block.Chunks(), warp = WarpIndex();
  const bool emits = !params.summarising && block.p.y;
  const bool saves = !params.summarising && block.p.saved;
  const ValueTile<kKeys> y_tile{shared.y};
  const auto tiles_of = [&](int chunk) { return Tiles<kKeys>{shared.inputs[chunk & 1]}; };

  if (chunks > 0) block.template Fetch<false>(0, tiles_of(0));
  const SmemDescriptor panels = SmemDescriptor::Of(memory.scaled);
  Square state[kSquares];
  block.Enter(state, 1 / kGauge);
  for (int chunk = 0;; ++chunk) {
    CpAsyncWaitAll();
    __syncthreads();
    if (chunk + 1 < chunks) block.template Fetch<false>(chunk + 1, tiles_of(chunk + 1));
    if (emits && chunk > 0) block.template Flush<kY, kY>(chunk - 1, {}, y_tile);
    if (chunk == chunks) break;
    const Tiles<kKeys> tiles = tiles_of(chunk);
    Factors factors;
    bool hard = ScaleChunk(block, tiles, memory, factors);

    FenceProxyAsync();
    __syncthreads();
    hard |= PairChunk<T>(chunk, memory);
    Square x, y;
    uint4* checkpoint = saves && !block.StartsSequence(chunk) ? block.Checkpoint(chunk) : nullptr;
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      const Left rounded = state[i].template Round<T>();
      if (checkpoint) checkpoint[i * block.kThreads] = rounded.words;
      x.AddProduct<T>(rounded, memory.Scaled(kScaledA).AsRight(i));
      y.AddProduct<T>(rounded, memory.Scaled(kScaledR).AsRight(i));
    }

    if (__syncthreads_or(hard)) {
      HardRows<T, kKeys>::Lend(state, 1 / kGauge, [&](auto& rows) {
        AdvanceHard(HardChunk<T, kKeys>(block, tiles, memory), rows, y_tile);
      });
      continue;
    }
    const Left values = tiles.Value(kV).AsLeftT(warp), u = Solve<T>(x, values, memory);
    if constexpr (kHasWgmma) StartUpdate<T>(state, values, u, panels);
    y.AddProduct<T>(values, memory.Pairing(kRk).AsRight());
    y.AddProduct<T>(u, memory.Pairing(kRb).AsRight());
    y_tile.StoreT(y.Round<T>(), warp);
    WarpgroupWait(), PinState(state);
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      if constexpr (!kHasWgmma) {
        state[i].template AddProduct<T>(values, memory.Scaled(kScaledK).AsRightT(i));
        state[i].template AddProduct<T>(u, memory.Scaled(kScaledB).AsRightT(i));
      }
      ApplyDecays(state[i], memory.decays + 16 * i);
    }
  }
  block.Leave(state, kGauge);
  if (saves) block.ClearLastCheckpoint();
}

}  // namespace seqfuse::gpu::rwkv7
