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
// precision.
#pragma once

#include "kernels/fusion/gpu/delta_rule/recurrent_chunk.cuh"

namespace seqfuse::gpu::rwkv7 {

template <int kKeys>
struct BackwardMemory {
  static constexpr int kTile = ValueTile<kKeys>::kBytes, kState = kKeys / 16 * kTile;

  // The key inputs are replaced by their gradients.
  char inputs[2][Tiles<kKeys>::BytesBefore(kMostTiles)];
  char states[kState], grads[kState];  // S and G
  char u[kTile], dx[kTile];            // or a recurrent chunk's du
  char dv[kTile];
  char gram_grads[kGrams * Tile<16>::kBytes];
  ChunkMemory<kKeys> chunk;
};

template <typename T, int kKeys>
class BackwardMainloop {
 public:
  __device__ BackwardMainloop(const Pass& pass, const Params& params, BackwardMemory<kKeys>& shared)
      : block_(pass, params, shared.chunk.iterators),
        shared_(shared),
        memory_(shared.chunk),
        summarising_(pass.summarising) {}

  __device__ __forceinline__ void Run() {
    if (!block_.Start()) return;
    const int last = block_.Chunks() - 1;
    if (last >= 0) {
      block_.template Load<true>(last, TilesOf(last));
      LoadCheckpoint(last);
    }
    grad_ = block_.LoadState(kScale);
    for (int chunk = last;; --chunk) {
      // Phase 1: scale the chunk's inputs, while the next chunk loads.
      CpAsyncWaitAll();
      __syncthreads();
      // A thread reads the very vectors that it then loads over, so this needs no barrier.
      if (!summarising_ && chunk < last) StoreGrads(chunk + 1);
      if (chunk < 0) break;
      if (chunk > 0) {
        block_.template Load<true>(chunk - 1, TilesOf(chunk - 1));
        PrefetchCheckpoint(chunk - 1);
      }
      if (block_.StartsSequence(chunk)) LoadInitialState();
      const Tiles<kKeys> tiles = TilesOf(chunk);
      Factors factors;
      bool out_of_range = ScaleChunk(block_, tiles, memory_, factors);

      // Phase 2: the Gram matrices, and the product with the checkpoint.
      __syncthreads();
      out_of_range |= FindGrams<T>(chunk, memory_);
      const Accumulator x = ShareState();

      // Phase 3: dV, and the state's gradient.
      if (__syncthreads_or(out_of_range)) {
        RunRecurrently(tiles);
        __syncthreads();
        LoadCheckpoint(chunk - 1);
        continue;
      }
      UpdateStateGrad(tiles, x);
      if (summarising_) continue;

      // Phase 4: the gradients of the Gram matrices, and then of the key inputs.
      __syncthreads();
      FindGramGrads(chunk, tiles);
      if constexpr (kKeys == Shape<kKeys>::kSliceRows) {
        ScaledGrads grads = GradsFromStates(tiles, WarpIndex());

        __syncthreads();
        LoadCheckpoint(chunk - 1);
        FinishKeyGrads(tiles, WarpIndex(), factors, grads);
      } else {  // the registers hold only one part's factors and gradients
        __syncthreads();
#pragma unroll 1
        for (int tile_index = WarpIndex(); tile_index < kKeyTiles; tile_index += kWarps) {
          ScaledGrads grads = GradsFromStates(tiles, tile_index);
          FindFactors(block_, tiles, tile_index, memory_, factors);
          __syncwarp();
          FinishKeyGrads(tiles, tile_index, factors, grads);
        }
        __syncthreads();
        LoadCheckpoint(chunk - 1);
      }
    }
    block_.StoreState(grad_, 1 / kScale);
  }

 private:
  static constexpr int kWarps = Shape<kKeys>::kWarps, kKeyTiles = Shape<kKeys>::kKeyTiles;
  static constexpr float kScale = Range<T>::kScale;

  // Transposed, for a tile's key channels.
  struct ScaledGrads {
    Accumulator of[kScaledTiles];
    Accumulator crossing;  // G^T S, whose diagonal holds the paths through the whole chunk
  };

  __device__ Tiles<kKeys> TilesOf(int chunk) const { return {shared_.inputs[chunk & 1]}; }
  __device__ Tile<kKeys> States(int rows) const { return Tile<kKeys>{shared_.states} + rows; }
  __device__ Tile<kKeys> Grads(int rows) const { return Tile<kKeys>{shared_.grads} + rows; }
  __device__ Tile<16> GramGrad(int index) const { return Tile<16>{shared_.gram_grads} + index; }

  __device__ __forceinline__ void StoreGrads(int chunk) const {
    block_.template Store<kR, kWideW>(chunk, TilesOf(chunk), {shared_.dv});
  }

  // A checkpoint arrives in G's place, between one chunk's use of that and the next one's.
  __device__ uint4* CheckpointBuffer(int index) const {
    return reinterpret_cast<uint4*>(shared_.grads) + index * block_.kThreads + threadIdx.x;
  }

  // That leaves only time for a load from L2, so it is sent for earlier.
  __device__ __forceinline__ void PrefetchCheckpoint(int chunk) const {
    constexpr int kLines = BackwardMemory<kKeys>::kState / 128;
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
    for (int i = 0; i < kKeyTiles; ++i)
      CpAsync(CheckpointBuffer(i), checkpoint + i * block_.kThreads, true);
  }

  // It stands in for a checkpoint at a sequence's first chunk.
  __device__ __forceinline__ void LoadInitialState() const {
    const auto initial = block_.LoadInitialState(1 / kScale);
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i)
      *CheckpointBuffer(i) = initial.tiles[i].template Round<T>().words;
  }

  // Puts the warp's rows of S in their tile, and returns S A^T.
  __device__ __forceinline__ Accumulator ShareState() const {
    Accumulator x;
    if (summarising_) return x;
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      const FragmentA state{*CheckpointBuffer(i)};
      States(WarpIndex()).Store(state, i);
      x.Mma<T>(state, memory_.Scaled(kScaledA).LoadB(i));
    }
    return x;
  }

  // Takes the state's gradient through the chunk, and leaves G, U, dX and dV in shared memory.
  __device__ __forceinline__ void UpdateStateGrad(Tiles<kKeys> tiles, const Accumulator& x) {
    const int warp = WarpIndex();
    const FragmentA dy = tiles.Value(kY).LoadTransposedA(warp);
    Accumulator du, dv, dx;
    du.Mma<T>(dy, memory_.Gram(kRb).LoadTransposedB());
    dv.Mma<T>(dy, memory_.Gram(kRk).LoadTransposedB());
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      grad_.tiles[i].ScaleColumns(memory_.decays + 16 * i);
      const FragmentA rounded = grad_.tiles[i].template Round<T>();
      du.Mma<T>(rounded, memory_.Scaled(kScaledB).LoadB(i));
      dv.Mma<T>(rounded, memory_.Scaled(kScaledK).LoadB(i));
      Grads(warp).Store(rounded, i);
    }
    dx.Mma<T>(du.Round<T>(), memory_.Gram(kAb).LoadB());
    const FragmentA u = Solve<T>(x, tiles.Value(kV).LoadTransposedA(warp), memory_),
                    rounded_dx = dx.Round<T>();
    dv.Mma<T>(rounded_dx, memory_.Gram(kAk).LoadTransposedB());
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      grad_.tiles[i].template Mma<T>(dy, memory_.Scaled(kScaledR).LoadTransposedB(i));
      grad_.tiles[i].template Mma<T>(rounded_dx, memory_.Scaled(kScaledA).LoadTransposedB(i));
    }
    ValueTile<kKeys>{shared_.u}.StoreTransposed(u, warp);
    ValueTile<kKeys>{shared_.dx}.StoreTransposed(rounded_dx, warp);
    ValueTile<kKeys>{shared_.dv}.StoreTransposed(dv.Round<T>(), warp);
  }

  __device__ __forceinline__ void FindGramGrads(int chunk, Tiles<kKeys> tiles) const {
    const int role = unsigned(WarpIndex() + chunk) % kWarps;
    if (role >= kGrams) return;
    const ValueTile<kKeys> left = role < kRb ? ValueTile<kKeys>{shared_.dx} : tiles.Value(kY);
    const ValueTile<kKeys> right = role % 2 ? tiles.Value(kV) : ValueTile<kKeys>{shared_.u};
    Accumulator grads;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) grads.Mma<T>(left.LoadA(i), right.LoadB(i));
    GramGrad(role).Store(grads.Lower(role < kRb).Round<T>());
  }

  __device__ __forceinline__ ScaledGrads GradsFromStates(Tiles<kKeys> tiles, int tile_index) const {
    ScaledGrads grads;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const FragmentA state = States(i).LoadTransposedA(tile_index),
                      grad = Grads(i).LoadTransposedA(tile_index);
      grads.of[kScaledA].template Mma<T>(state, ValueTile<kKeys>{shared_.dx}.LoadB(i));
      grads.of[kScaledR].template Mma<T>(state, tiles.Value(kY).LoadB(i));
      grads.of[kScaledB].template Mma<T>(grad, ValueTile<kKeys>{shared_.u}.LoadB(i));
      grads.of[kScaledK].template Mma<T>(grad, tiles.Value(kV).LoadB(i));
      grads.crossing.template Mma<T>(grad, FragmentB::Of(state));
    }
    return grads;
  }

  __device__ __forceinline__ void FinishKeyGrads(Tiles<kKeys> tiles, int tile_index,
                                                 const Factors& factors, ScaledGrads& grads) const {
    FragmentA operands[kScaledTiles];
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
    if (block_.HasWideW()) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        tiles.WideW(Accumulator::Column(i), 16 * tile_index + Accumulator::Row(i)) = dw[i];
    } else {
      tiles.Key(kW).StoreTransposed(dw.Round<T>(), tile_index);
    }
    const auto write = [&](int input, int tile, const Accumulator& by) {
      const Accumulator grad = Accumulator::From([&](int i) { return grads.of[tile][i] * by[i]; });
      tiles.Key(input).StoreTransposed(grad.Round<T>(), tile_index);
    };
    write(kA, kScaledA, factors.of_a);
    write(kR, kScaledR, factors.of_r);
    write(kB, kScaledB, factors.of_keys);
    write(kK, kScaledK, factors.of_keys);
  }

  __device__ __forceinline__ void RunRecurrently(Tiles<kKeys> tiles) {
    const RecurrentChunk<T, kKeys> chunk(block_, tiles, memory_);
    auto* du = reinterpret_cast<RowFloats<kKeys>*>(shared_.u);
    WarpAccumulator<kKeyTiles> state;
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) {
      Grads(WarpIndex()).Store(grad_.tiles[i].template Round<T>(), i);
      if (!summarising_) state.tiles[i] = Accumulator::Widen<T>(States(WarpIndex()).LoadA(i));
    }
    RecurrentRows<T, kKeys>::WithCopy(grad_, kScale, [&](auto& grads) {
      grads.WithCopy(state, 1 / kScale,
                     [&](auto& rows) { RecurrentForward(chunk, rows, {nullptr}); });
      RecurrentBackward(chunk, grads, du, {shared_.dv});
      if (!summarising_) RecurrentKeyGrads(chunk, du, States(0), Grads(0));
    });
  }

  const Block<T, kKeys> block_;
  BackwardMemory<kKeys>& shared_;
  ChunkMemory<kKeys>& memory_;
  const bool summarising_;
  WarpAccumulator<kKeyTiles> grad_;
};

template <typename T, int kKeys>
__global__ void __launch_bounds__(Shape<kKeys>::kThreads, kKeys == 64 ? 2 : 1)
    BackwardKernel(const __grid_constant__ Pass pass, const __grid_constant__ Params params) {
  auto& shared = *reinterpret_cast<BackwardMemory<kKeys>*>(DynamicShared());
  BackwardMainloop<T, kKeys>(pass, params, shared).Run();
}

}  // namespace seqfuse::gpu::rwkv7
