// The chunked forward kernel. chunk.cuh has the maths.
//
// The warps hold the state as accumulators, and so work with transposes: it is their left operand.
// Several blocks share a multiprocessor, and fill each other's waits.
#pragma once

#include "kernels/fusion/gpu/delta_rule/recurrent_chunk.cuh"

namespace seqfuse::gpu::rwkv7 {

template <int kKeys>
struct ForwardMemory {
  char inputs[2][Tiles<kKeys>::BytesBefore(kY)];
  char y[ValueTile<kKeys>::kBytes];
  ChunkMemory<kKeys> chunk;
};

// Starts to add V^T K + U^T B to the state. A warpgroup's product reads K and B once for its four
// warps, which spares shared memory.
template <typename T, int kKeyTiles>
__device__ __forceinline__ void StartUpdate(WarpAccumulator<kKeyTiles>& state,
                                            const FragmentA& values, const FragmentA& u,
                                            SmemDescriptor panels) {
  WarpgroupArrive(state);
#pragma unroll
  for (int i = 0; i < 2 * kKeyTiles; i += 2) {
    const int tile_index = i % kKeyTiles, tile = i < kKeyTiles ? kScaledK : kScaledB;
    float* two_tiles = &state[8 * tile_index];
    Wgmma<T, true>(two_tiles, (i < kKeyTiles ? values : u).words,
                   panels.At(tile_index / 4 * 64 + 16 * tile, tile_index % 4 * 16), true);
  }
  WarpgroupCommitBatch();
}

template <typename T, int kKeys>
__global__ void __launch_bounds__(Shape<kKeys>::kThreads, 256 / kKeys)
    ForwardKernel(const __grid_constant__ Pass pass, const __grid_constant__ Params params) {
  constexpr int kKeyTiles = kKeys / 16;
  constexpr float kScale = Range<T>::kScale;
  auto& shared = *reinterpret_cast<ForwardMemory<kKeys>*>(DynamicShared());
  static_assert(offsetof(ForwardMemory<kKeys>, chunk) % 1024 == 0);  // as a panel must be
  ChunkMemory<kKeys>& memory = shared.chunk;
  const Block<T, kKeys> block(pass, params, memory.iterators);
  if (!block.Start()) return;
  const int chunks = block.Chunks(), warp = WarpIndex();
  const bool writes_y = !pass.summarising && block.p.y;
  const bool saves = !pass.summarising && block.p.saved;
  const ValueTile<kKeys> y_tile{shared.y};
  const auto tiles_of = [&](int chunk) { return Tiles<kKeys>{shared.inputs[chunk & 1]}; };

  if (chunks > 0) block.template Load<false>(0, tiles_of(0));
  const SmemDescriptor panels = SmemDescriptor::Of(memory.scaled);
  auto state = block.LoadState(1 / kScale);
  for (int chunk = 0;; ++chunk) {
    // Phase 1: scale the chunk's inputs, while the next chunk loads.
    CpAsyncWaitAll();
    __syncthreads();
    if (chunk + 1 < chunks) block.template Load<false>(chunk + 1, tiles_of(chunk + 1));
    if (writes_y && chunk > 0) block.template Store<kY, kY>(chunk - 1, {}, y_tile);
    if (chunk == chunks) break;
    const Tiles<kKeys> tiles = tiles_of(chunk);
    Factors factors;
    bool out_of_range = ScaleChunk(block, tiles, memory, factors);

    // Phase 2: the Gram matrices, and the products with the state.
    FenceProxyAsync();
    __syncthreads();
    out_of_range |= FindGrams<T>(chunk, memory);
    Accumulator x, y;
    uint4* checkpoint =
        saves && !block.StartsSequence(chunk) ? block.Checkpoint(chunk) + threadIdx.x : nullptr;
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      const FragmentA rounded = state.tiles[i].template Round<T>();
      if (checkpoint) checkpoint[i * block.kThreads] = rounded.words;
      x.Mma<T>(rounded, memory.Scaled(kScaledA).LoadB(i));
      y.Mma<T>(rounded, memory.Scaled(kScaledR).LoadB(i));
    }

    // Phase 3: solve for U, and update y and the state.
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
    WarpgroupWait(state);
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      if constexpr (!kHasWgmma) {
        state.tiles[i].template Mma<T>(values, memory.Scaled(kScaledK).LoadTransposedB(i));
        state.tiles[i].template Mma<T>(u, memory.Scaled(kScaledB).LoadTransposedB(i));
      }
      state.tiles[i].ScaleColumns(memory.decays + 16 * i);
    }
  }
  block.StoreState(state, kScale);
  if (saves) block.ClearLastCheckpoint();
}

}  // namespace seqfuse::gpu::rwkv7
