// The chunked forward kernel. chunk.cuh has the maths.
//
// The warps hold the state as accumulators, and so work with transposes: it is their left operand.
// A chunk has three phases with a barrier before each, and the next chunk loads meanwhile. Several
// blocks share a multiprocessor, and fill each other's waits.
#pragma once

#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/funcs/ptx/wgmma.cuh"
#include "kernels/fusion/gpu/delta_rule/recurrent_chunk.cuh"

namespace seqfuse::gpu::rwkv7 {

template <int kKeys>
struct ForwardMemory {
  char inputs[2][Tiles<kKeys>::BytesBefore(kY)];
  char y[ValueTile<kKeys>::kBytes];
  ChunkMemory<kKeys> chunk;
};

// Two matrices side by side, as the accumulator of a warpgroup's product.
struct SquarePair {
  Accumulator* tiles;

  __device__ float& operator[](int i) const { return tiles[i / 8][i % 8]; }
};

template <int kKeyTiles>
__device__ __forceinline__ void PinState(Accumulator (&state)[kKeyTiles]) {
#pragma unroll
  for (int i = 0; i < 8 * kKeyTiles; ++i) WarpgroupFenceOperand(state[i / 8][i % 8]);
}

// Starts to add V^T K + U^T B to the state. A warpgroup's product reads K and B once for its four
// warps, which spares shared memory.
template <typename T, int kKeyTiles>
__device__ __forceinline__ void StartUpdate(Accumulator (&state)[kKeyTiles],
                                            const FragmentA& values, const FragmentA& u,
                                            SmemDescriptor panels) {
  PinState(state);
  WarpgroupArrive();
#pragma unroll
  for (int i = 0; i < 2 * kKeyTiles; i += 2) {
    const int tile_index = i % kKeyTiles, tile = i < kKeyTiles ? kScaledK : kScaledB;
    const SquarePair pair{state + tile_index};
    Wgmma<T, true>(pair, (i < kKeyTiles ? values : u).words,
                   panels.At(tile_index / 4 * 64 + 16 * tile, tile_index % 4 * 16), true);
  }
  WarpgroupCommitBatch();
}

// The grid is [slots * heads, slices], with further slices while summarising.
template <typename T, int kKeys>
__global__ void __launch_bounds__(Geometry<kKeys>::kThreads, 256 / kKeys)
    ForwardKernel(const __grid_constant__ ChunkedParams params) {
  constexpr int kKeyTiles = kKeys / 16;
  constexpr float kScale = Range<T>::kScale;
  auto& shared = *reinterpret_cast<ForwardMemory<kKeys>*>(DynamicShared());
  static_assert(offsetof(ForwardMemory<kKeys>, chunk) % 1024 == 0);  // as a panel must be
  ChunkMemory<kKeys>& memory = shared.chunk;
  const Block<T, kKeys> block(params, memory.cursors);
  if (!block.Start()) return;
  const int chunks = block.Chunks(), warp = WarpIndex();
  const bool writes_y = !params.summarising && block.p.y;
  const bool saves = !params.summarising && block.p.saved;
  const ValueTile<kKeys> y_tile{shared.y};
  const auto tiles_of = [&](int chunk) { return Tiles<kKeys>{shared.inputs[chunk & 1]}; };

  if (chunks > 0) block.template Fetch<false>(0, tiles_of(0));
  const SmemDescriptor panels = SmemDescriptor::Of(memory.scaled);
  Accumulator state[kKeyTiles];
  block.Enter(state, 1 / kScale);
  for (int chunk = 0;; ++chunk) {
    CpAsyncWaitAll();
    __syncthreads();
    if (chunk + 1 < chunks) block.template Fetch<false>(chunk + 1, tiles_of(chunk + 1));
    if (writes_y && chunk > 0) block.template Flush<kY, kY>(chunk - 1, {}, y_tile);
    if (chunk == chunks) break;
    const Tiles<kKeys> tiles = tiles_of(chunk);
    Factors factors;
    bool out_of_range = ScaleChunk(block, tiles, memory, factors);

    FenceProxyAsync();
    __syncthreads();
    out_of_range |= FindGrams<T>(chunk, memory);
    Accumulator x, y;
    uint4* checkpoint = saves && !block.StartsSequence(chunk) ? block.Checkpoint(chunk) : nullptr;
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      const FragmentA rounded = state[i].template Round<T>();
      if (checkpoint) checkpoint[i * block.kThreads] = rounded.words;
      x.Mma<T>(rounded, memory.Scaled(kScaledA).LoadB(i));
      y.Mma<T>(rounded, memory.Scaled(kScaledR).LoadB(i));
    }

    if (__syncthreads_or(out_of_range)) {
      RecurrentRows<T, kKeys>::WithCopy(state, 1 / kScale, [&](auto& rows) {
        RecurrentForward(RecurrentChunk<T, kKeys>(block, tiles, memory), rows, y_tile);
      });
      continue;
    }
    const FragmentA values = tiles.Value(kV).LoadTransposedA(warp), u = Solve<T>(x, values, memory);
    if constexpr (kHasWgmma) StartUpdate<T>(state, values, u, panels);
    y.Mma<T>(values, memory.Gram(kRk).LoadB());
    y.Mma<T>(u, memory.Gram(kRb).LoadB());
    y_tile.StoreTransposed(y.Round<T>(), warp);
    WarpgroupWait();
    PinState(state);
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      if constexpr (!kHasWgmma) {
        state[i].template Mma<T>(values, memory.Scaled(kScaledK).LoadTransposedB(i));
        state[i].template Mma<T>(u, memory.Scaled(kScaledB).LoadTransposedB(i));
      }
      ApplyDecays(state[i], memory.decays + 16 * i);
    }
  }
  block.Leave(state, kScale);
  if (saves) block.ClearLastCheckpoint();
}

}  // namespace seqfuse::gpu::rwkv7
