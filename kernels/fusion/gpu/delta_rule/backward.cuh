// The chunked backward kernel, which takes the chunks from last to first. In chunk.cuh's terms,
// with X = A S^T + Aak V, and G the state's gradient after the chunk times exp(c):
//
//   dU = B G^T + Arb^T dY,  dX = (I - Aab)^-T dU,  dV = K G^T + Ark^T dY + Aak^T dX
//   dS = G + dY^T R + dX^T A
//   dAab, dAak, dArb, dArk = dX U^T, dX V^T, dY U^T, dY V^T, each where its Gram matrix is not 0
//   dA = dX S + dAab B + dAak K      dB = U G + dAab^T A + dArb^T R
//   dR = dY S + dArb B + dArk K      dK = V G + dAak^T A + dArk^T R
//
// For the first two lines a warp has 16 rows of the state, and for the rest 16 key channels.
//
// The gradient of log d at a token is the sum over all paths that cross it. That is the sum over
// the paths from the chunk's start, less that of A dA + R dR - B dB - K dK over the earlier tokens.
// The operands there are the rounded ones, so paths that do not cross cancel to float32's
// precision. level_grads.cuh has the last lines for a chunk that goes by levels, where G is not yet
// times exp(c).
#pragma once

#include "kernels/fusion/gpu/delta_rule/level_grads.cuh"
#include "kernels/fusion/gpu/delta_rule/recurrent_chunk.cuh"

namespace seqfuse::gpu::rwkv7 {

template <typename S>
struct BackwardMemory {
  static constexpr int kStages = S::kCompact ? 1 : 2;
  static constexpr int kTile = S::ValueTile::kBytes, kState = S::kKeyTiles * kTile;
  static_assert(kGramPartsBytes<S> <= kState);

  // The key inputs are replaced by their gradients.
  char inputs[kStages][Tiles<S>::BytesBefore(kMostTiles)];
  char states[kState];       // levels.cuh's scratch, and then S
  char grads[kState];        // G
  char u[kTile], dx[kTile];  // or a recurrent chunk's du
  char dv[kTile];
  char gram_grads[kGrams * S::GramTile::kBytes];
  ChunkMemory<S> chunk;
};

template <typename S>
class BackwardMainloop {
 public:
  __device__ BackwardMainloop(const Pass& pass, const Params& params, BackwardMemory<S>& shared)
      : block_(pass, params, shared.chunk.iterators),
        shared_(shared),
        memory_(shared.chunk),
        summarising_(pass.summarising) {}

  __device__ __forceinline__ void Run() {
    if (!block_.Start()) return;
    int chunk = block_.Chunks() - 1;
    if (chunk >= 0 && !S::kCompact) block_.template Load<true>(chunk, TilesOf(chunk));
    LoadCheckpoint(chunk);
    grad_ = block_.LoadState(kScale);
    Enter(chunk, /*stores=*/false);
    if constexpr (!S::kFloat) {
      while (chunk >= 0 && RunChunk</*kByLevels=*/false>(chunk)) Enter(--chunk, !summarising_);
    }
    for (; chunk >= 0; Enter(--chunk, !summarising_)) {
      if (RunChunk</*kByLevels=*/true>(chunk)) continue;
      RunRecurrently(TilesOf(chunk));
      __syncthreads();
      LoadCheckpoint(chunk - 1);
    }
    block_.StoreState(grad_, 1 / kScale);
  }

 private:
  using T = typename S::T;
  using Operand = OperandOf<T>;
  using KeyTile = typename S::KeyTile;
  using ValueTile = typename S::ValueTile;
  static constexpr int kWarps = S::kWarps, kKeyTiles = S::kKeyTiles;
  static constexpr float kScale = Range<T>::kScale;

  __device__ Tiles<S> TilesOf(int chunk) const {
    return {shared_.inputs[chunk & (BackwardMemory<S>::kStages - 1)]};
  }

  __device__ KeyTile States(int rows) const { return KeyTile{shared_.states} + rows; }
  __device__ KeyTile Grads(int rows) const { return KeyTile{shared_.grads} + rows; }
  __device__ typename S::GramTile GramGrad(int index) const {
    return typename S::GramTile{shared_.gram_grads} + index;
  }

  // Waits for a chunk, stores the gradients of the one after it, and starts to load the one before.
  __device__ __forceinline__ void Enter(int chunk, bool stores) const {
    if (!S::kCompact) CpAsyncWaitAll();
    __syncthreads();
    // A thread reads the very vectors that it then loads over, so this needs no barrier.
    constexpr int kLastGrad = S::kFloat ? int{kV} : kWideW;
    if (stores) block_.template Store<kR, kLastGrad>(chunk + 1, TilesOf(chunk + 1), {shared_.dv});
    if (chunk < 0) return;
    if (S::kCompact) {
      block_.template Load<true>(chunk, TilesOf(chunk));
      CpAsyncWaitAll();
      __syncthreads();
    }
    if (chunk > 0) {
      if (!S::kCompact) block_.template Load<true>(chunk - 1, TilesOf(chunk - 1));
      PrefetchCheckpoint(chunk - 1);
    }
    if (block_.StartsSequence(chunk)) LoadInitialState();
  }

  // Returns false, with the state's gradient as it was, if an operand is out of range.
  template <bool kByLevels>
  __device__ __forceinline__ bool RunChunk(int chunk) {
    // Phase 1: scale the chunk's inputs.
    const Tiles<S> tiles = TilesOf(chunk);
    float4* const scratch = reinterpret_cast<float4*>(shared_.states);
    Factors factors;
    bool out_of_range;
    if constexpr (kByLevels) {
      out_of_range = ScaleByLevels(block_, tiles, memory_, scratch);
    } else {
      out_of_range = ScaleChunk(block_, tiles, memory_, factors);
    }
    out_of_range |= block_.HasNonFiniteValue(tiles);

    // Phase 2: the Gram matrices, and the product with the checkpoint.
    __syncthreads();
    const int role = GramRole<S>(chunk);
    if constexpr (kByLevels) {
      const Accumulator gram = role < kGrams ? GramOfParts<S>(role, scratch) : Accumulator{};
      __syncthreads();
      if (role < kGrams) out_of_range |= StoreGram(role, gram, memory_);
    } else if (role < kGrams) {
      out_of_range |= StoreGram(role, GramOfScaled(role, memory_), memory_);
    }
    const Accumulator x = ShareState();

    // Phase 3: dV, and the state's gradient.
    if (__syncthreads_or(out_of_range | MayOverflow<T>(x))) return false;
    UpdateStateGrad<kByLevels>(tiles, x);
    if (summarising_) return true;

    // Phase 4: the gradients of the Gram matrices, and then of the key inputs.
    __syncthreads();
    if (role < kGrams) FindGramGrad(role, tiles);
    if constexpr (S::kTilesPerWarp == 1 && !kByLevels) {
      ScaledGrads grads = GradsFromStates(tiles, WarpIndex());

      __syncthreads();
      LoadCheckpoint(chunk - 1);
      FinishKeyGrads(tiles, WarpIndex(), factors, grads);
    } else {  // the registers hold only one tile's factors and gradients
      __syncthreads();
      const Spilled<kByLevels && S::kKeys == 256 ? kKeyTiles / 2 : 0> spilled(grad_);
#pragma unroll 1
      for (int tile_index = WarpIndex(); tile_index < kKeyTiles; tile_index += kWarps) {
        const auto from_states = [&] { return GradsFromStates(tiles, tile_index); };
        if constexpr (kByLevels) {
          FinishByLevels(block_, tiles, tile_index, GramGrad(0), from_states);
        } else {
          ScaledGrads grads = from_states();
          FindFactors(block_, tiles, tile_index, memory_, factors);
          __syncwarp();
          FinishKeyGrads(tiles, tile_index, factors, grads);
        }
      }
      spilled.Restore(grad_);
      __syncthreads();
      LoadCheckpoint(chunk - 1);
    }
    return true;
  }

  // A checkpoint arrives in G's place, between one chunk's use of that and the next one's.
  __device__ StateShare<S> CheckpointBuffer() const {
    return {reinterpret_cast<uint4*>(shared_.grads) + threadIdx.x};
  }

  // That leaves only time for a load from L2, so it is sent for earlier.
  __device__ __forceinline__ void PrefetchCheckpoint(int chunk) const {
    constexpr int kLines = BackwardMemory<S>::kState / 128;
    if (summarising_ || block_.StartsSequence(chunk)) return;
#pragma unroll
    for (int first = 0; first < kLines; first += 32 * kWarps) {
      if (threadIdx.x < kLines) PrefetchToL2(block_.Checkpoint(chunk) + 8 * (first + threadIdx.x));
    }
  }

  __device__ __forceinline__ void LoadCheckpoint(int chunk) const {
    if (summarising_ || chunk < 0 || block_.StartsSequence(chunk)) return;
    const uint4* checkpoint = block_.Checkpoint(chunk) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < S::kCheckpointVectors; i += S::kThreads)
      CpAsync(CheckpointBuffer().own + i, checkpoint + i, true);
  }

  // It stands in for a checkpoint at a sequence's first chunk.
  __device__ __forceinline__ void LoadInitialState() const {
    const auto initial = block_.LoadInitialState(1 / kScale);
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i)
      CheckpointBuffer().Store(i, initial.tiles[i].template Round<T>());
  }

  // Puts the warp's rows of S in their tile, and returns S A^T.
  __device__ __forceinline__ Accumulator ShareState() const {
    Accumulator x;
    if (summarising_) return x;
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      const Operand state = CheckpointBuffer().Load(i);
      States(WarpIndex()).Store(state, i);
      x.Mma<T>(state, memory_.Scaled(kScaledA).LoadB(i));
    }
    return x;
  }

  // Takes the state's gradient through the chunk, and leaves G, U, dX and dV in shared memory.
  template <bool kByLevels>
  __device__ __forceinline__ void UpdateStateGrad(Tiles<S> tiles, const Accumulator& x) {
    const int warp = WarpIndex();
    const Operand dy = tiles.Value(kY).LoadTransposedA(warp);
    Accumulator du, dv, dx;
    du.Mma<T>(dy, memory_.Gram(kRb).LoadTransposedB());
    dv.Mma<T>(dy, memory_.Gram(kRk).LoadTransposedB());
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      if (!kByLevels) memory_.ApplyDecays(grad_.tiles[i], i);
      const Operand rounded = grad_.tiles[i].template Round<T>();
      du.Mma<T>(rounded, memory_.Scaled(kScaledB).LoadB(i));
      dv.Mma<T>(rounded, memory_.Scaled(kScaledK).LoadB(i));
      Grads(warp).Store(rounded, i);
    }
    if (kByLevels) memory_.ApplyDecays(grad_);
    dx.Mma<T>(du.Round<T>(), memory_.Gram(kAb).LoadB());
    const Operand u = Solve(x, tiles.Value(kV).LoadTransposedA(warp), memory_),
                  rounded_dx = dx.Round<T>();
    dv.Mma<T>(rounded_dx, memory_.Gram(kAk).LoadTransposedB());
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      grad_.tiles[i].template Mma<T>(dy, memory_.Scaled(kScaledR).LoadTransposedB(i));
      grad_.tiles[i].template Mma<T>(rounded_dx, memory_.Scaled(kScaledA).LoadTransposedB(i));
    }
    ValueTile{shared_.u}.StoreTransposed(u, warp);
    ValueTile{shared_.dx}.StoreTransposed(rounded_dx, warp);
    ValueTile{shared_.dv}.StoreTransposed(dv.Round<T>(), warp);
  }

  __device__ __forceinline__ void FindGramGrad(int role, Tiles<S> tiles) const {
    const ValueTile left = role < kRb ? ValueTile{shared_.dx} : tiles.Value(kY);
    const ValueTile right = role % 2 ? tiles.Value(kV) : ValueTile{shared_.u};
    Accumulator grads;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) grads.Mma<T>(left.LoadA(i), right.LoadB(i));
    GramGrad(role).Store(grads.Lower(role < kRb).Round<T>());
  }

  __device__ __forceinline__ ScaledGrads GradsFromStates(Tiles<S> tiles, int tile_index) const {
    ScaledGrads sums;
#pragma unroll(S::kFloat ? 1 : kWarps)  // as that would overflow the instruction cache
    for (int i = 0; i < kWarps; ++i) {
      const Operand state = States(i).LoadTransposedA(tile_index),
                    grad = Grads(i).LoadTransposedA(tile_index);
      sums.of[kScaledA].template Mma<T>(state, ValueTile{shared_.dx}.LoadB(i));
      sums.of[kScaledR].template Mma<T>(state, tiles.Value(kY).LoadB(i));
      sums.of[kScaledB].template Mma<T>(grad, ValueTile{shared_.u}.LoadB(i));
      sums.of[kScaledK].template Mma<T>(grad, tiles.Value(kV).LoadB(i));
      sums.crossing.template Mma<T>(grad, AsB(state));
    }
    return sums;
  }

  __device__ __forceinline__ void FinishKeyGrads(Tiles<S> tiles, int tile_index,
                                                 const Factors& factors, ScaledGrads& grads) const {
    Operand operands[kScaledTiles];
    Accumulator scaled[kScaledTiles];
#pragma unroll
    for (int i = 0; i < kScaledTiles; ++i) {
      operands[i] = memory_.Scaled(i).LoadTransposedA(tile_index);
      scaled[i] = Accumulator::Widen<T>(operands[i]);
    }
    const auto along = [&](int tile, int i) { return scaled[tile][i] * grads.of[tile][i]; };
    float from_start[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      from_start[i / 2 % 2] += along(kScaledA, i) + along(kScaledR, i);
      if (Accumulator::Row(i) == Accumulator::Column(i)) from_start[i / 2 % 2] += grads.crossing[i];
    }
#pragma unroll
    for (int gram = 0; gram < kGrams; ++gram) {
      const int query = kScaledA + gram / 2, key = kScaledB + gram % 2;
      grads.of[query].template Mma<T>(operands[key], GramGrad(gram).LoadB());
      grads.of[key].template Mma<T>(operands[query], GramGrad(gram).LoadTransposedB());
    }

    const RowScan scan(Accumulator::From([&](int i) {
      return along(kScaledA, i) + along(kScaledR, i) - along(kScaledB, i) - along(kScaledK, i);
    }));
#pragma unroll
    for (int row = 0; row < 2; ++row) from_start[row] = GroupSum(from_start[row], 4);
    const Accumulator dw = Accumulator::From([&](int i) {
      return factors.slopes[i] * (from_start[i / 2 % 2] - scan.before[i] - along(kScaledA, i));
    });
    StoreDecayGrads(dw, block_, tiles, tile_index);
    const auto write = [&](int input, int tile, const Accumulator& by) {
      const Accumulator grad = Accumulator::From([&](int i) { return grads.of[tile][i] * by[i]; });
      tiles.Key(input).StoreTransposed(grad.Round<T>(), tile_index);
    };
    write(kA, kScaledA, factors.of_a);
    write(kR, kScaledR, factors.of_r);
    write(kB, kScaledB, factors.of_keys);
    write(kK, kScaledK, factors.of_keys);
  }

  __device__ __forceinline__ void RunRecurrently(Tiles<S> tiles) {
    const RecurrentChunk<S> chunk(block_, tiles, memory_);
    auto* du = reinterpret_cast<RowFloats<S>*>(shared_.u);
    typename S::State state;
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      Grads(WarpIndex()).Store(grad_.tiles[i].template Round<T>(), i);
      if (!summarising_) state.tiles[i] = Accumulator::Widen<T>(States(WarpIndex()).LoadA(i));
    }
    RecurrentRows<S>::WithCopy(grad_, kScale, [&](auto& grads) {
      grads.WithCopy(state, 1 / kScale,
                     [&](auto& rows) { RecurrentForward(chunk, rows, {nullptr}); });
      RecurrentBackward(chunk, grads, du, {shared_.dv});
      if (!summarising_) RecurrentKeyGrads(chunk, du, States(0), Grads(0));
    });
  }

  const Block<S> block_;
  BackwardMemory<S>& shared_;
  ChunkMemory<S>& memory_;
  const bool summarising_;
  typename S::State grad_;
};

template <typename S>
__global__ void __launch_bounds__(S::kThreads, S::kKeys == 64 ? 2 : 1)
    BackwardKernel(const __grid_constant__ Pass pass, const __grid_constant__ Params params) {
  auto& shared = *reinterpret_cast<BackwardMemory<S>*>(DynamicShared());
  BackwardMainloop<S>(pass, params, shared).Run();
}

}  // namespace seqfuse::gpu::rwkv7
