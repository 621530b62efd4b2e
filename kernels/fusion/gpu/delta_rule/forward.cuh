// The chunked forward kernel. chunk.cuh has the maths.
//
// The warps hold the state as accumulators, and so work with transposes: it is their left operand.
// Several blocks share a multiprocessor, and fill each other's waits.
#pragma once

#include "kernels/fusion/gpu/delta_rule/levels.cuh"
#include "kernels/fusion/gpu/delta_rule/recurrent_chunk.cuh"

namespace seqfuse::gpu::rwkv7 {

template <typename S>
struct ForwardMemory {
  char inputs[2][Tiles<S>::BytesBefore(kY)];  // levels.cuh's scratch takes the keys' place
  char y[S::ValueTile::kBytes];
  ChunkMemory<S> chunk;

  static_assert(kGramPartsBytes<S> <= Tiles<S>::BytesBefore(kV));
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

template <typename S>
class ForwardMainloop {
 public:
  __device__ ForwardMainloop(const Pass& pass, const Params& params, ForwardMemory<S>& shared)
      : block_(pass, params, shared.chunk.iterators),
        shared_(shared),
        memory_(shared.chunk),
        writes_y_(!pass.summarising && params.problem.y),
        saves_(!pass.summarising && params.problem.saved) {}

  __device__ __forceinline__ void Run() {
    if (!block_.Start()) return;
    const int chunks = block_.Chunks();
    if (chunks > 0) block_.template Load<false>(0, TilesOf(0));
    panels_ = SmemDescriptor::Of(memory_.scaled);
    state_ = block_.LoadState(1 / kScale);
    int chunk = 0;
    Enter(chunk);
    if constexpr (!S::kFloat) {
      while (chunk < chunks && RunChunk</*kByLevels=*/false>(chunk)) Enter(++chunk);
    }
    for (; chunk < chunks; Enter(++chunk)) {
      if (!RunChunk</*kByLevels=*/true>(chunk)) RunRecurrently(chunk);
    }
    block_.StoreState(state_, kScale);
    block_.StoreSnapshot(state_, kScale);
    if (saves_) block_.ClearLastCheckpoint();
  }

 private:
  using T = typename S::T;
  static constexpr float kScale = Range<T>::kScale;
  static constexpr bool kUsesWgmma = kHasWgmma && !S::kFloat;

  __device__ Tiles<S> TilesOf(int chunk) const { return {shared_.inputs[chunk & 1]}; }
  __device__ typename S::ValueTile YTile() const { return {shared_.y}; }

  // Waits for a chunk, starts to load the next one, and stores the last one's y.
  __device__ __forceinline__ void Enter(int chunk) const {
    CpAsyncWaitAll();
    __syncthreads();
    if (chunk + 1 < block_.Chunks()) block_.template Load<false>(chunk + 1, TilesOf(chunk + 1));
    if (writes_y_ && chunk > 0) block_.template Store<kY, kY>(chunk - 1, {}, YTile());
  }

  // Returns false, with the state as it was, if an operand is out of range.
  template <bool kByLevels>
  __device__ __forceinline__ bool RunChunk(int chunk) {
    // Phase 1: scale the chunk's inputs.
    const Tiles<S> tiles = TilesOf(chunk);
    float4* const scratch = reinterpret_cast<float4*>(tiles.memory);
    bool out_of_range;
    if constexpr (kByLevels) {
      const Spilled<S::kKeys == 64 && !S::kFloat ? 2 : 0> spilled(state_);
      out_of_range = ScaleByLevels(block_, tiles, memory_, scratch);
      spilled.Restore(state_);
    } else {
      Factors factors;
      out_of_range = ScaleChunk(block_, tiles, memory_, factors);
    }
    out_of_range |= block_.HasNonFiniteValue(tiles);

    // Phase 2: the Gram matrices, and the products with the state.
    if (kUsesWgmma) FenceProxyAsync();
    __syncthreads();
    if (const int role = GramRole<S>(chunk); role < kGrams) {
      out_of_range |= StoreGram(
          role, kByLevels ? GramOfParts<S>(role, scratch) : GramOfScaled(role, memory_), memory_);
    }
    Accumulator x, y;
    const StateShare<S> checkpoint{
        saves_ && !block_.StartsSequence(chunk) ? block_.Checkpoint(chunk) + threadIdx.x : nullptr};
#pragma unroll
    for (int i = 0; i < S::kKeyTiles; ++i) {
      const OperandOf<T> rounded = state_.tiles[i].template Round<T>();
      if (checkpoint.own) checkpoint.Store(i, rounded);
      x.Mma<T>(rounded, memory_.Scaled(kScaledA).LoadB(i));
      y.Mma<T>(rounded, memory_.Scaled(kScaledR).LoadB(i));
    }

    // Phase 3: solve for U, and update y and the state.
    if (__syncthreads_or(out_of_range | MayOverflow<T>(x))) return false;
    if (kByLevels) memory_.ApplyDecays(state_);
    const OperandOf<T> values = tiles.Value(kV).LoadTransposedA(WarpIndex());
    const OperandOf<T> u = Solve(x, values, memory_);
    if constexpr (kUsesWgmma) StartUpdate<T>(state_, values, u, panels_);
    y.Mma<T>(values, memory_.Gram(kRk).LoadB());
    y.Mma<T>(u, memory_.Gram(kRb).LoadB());
    YTile().StoreTransposed(y.Round<T>(), WarpIndex());
    if constexpr (kUsesWgmma) WarpgroupWait(state_);
#pragma unroll
    for (int i = 0; i < S::kKeyTiles; ++i) {
      if constexpr (!kUsesWgmma) {
        state_.tiles[i].template Mma<T>(values, memory_.Scaled(kScaledK).LoadTransposedB(i));
        state_.tiles[i].template Mma<T>(u, memory_.Scaled(kScaledB).LoadTransposedB(i));
      }
      if (!kByLevels) memory_.ApplyDecays(state_.tiles[i], i);
    }
    return true;
  }

  // The levels' scratch has overwritten the inputs.
  __device__ __forceinline__ void RunRecurrently(int chunk) {
    block_.template Load<false>(chunk, TilesOf(chunk));
    CpAsyncWaitAll();
    __syncthreads();
    RecurrentRows<S>::WithCopy(state_, 1 / kScale, [&](auto& rows) {
      RecurrentForward(RecurrentChunk<S>(block_, TilesOf(chunk), memory_), rows, YTile());
    });
  }

  const Block<S> block_;
  ForwardMemory<S>& shared_;
  ChunkMemory<S>& memory_;
  const bool writes_y_, saves_;
  SmemDescriptor panels_;
  typename S::State state_;
};

template <typename S, int kBlocksAtOnce = S::kCompact ? 2 : 256 / S::kKeys>
__global__ void __launch_bounds__(S::kThreads, kBlocksAtOnce)
    ForwardKernel(const __grid_constant__ Pass pass, const __grid_constant__ Params params) {
  static_assert(offsetof(ForwardMemory<S>, chunk) % 1024 == 0);  // as a panel must be
  auto& shared = *reinterpret_cast<ForwardMemory<S>*>(DynamicShared());
  ForwardMainloop<S>(pass, params, shared).Run();
}

}  // namespace seqfuse::gpu::rwkv7
