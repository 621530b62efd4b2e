// The chunked backward kernel, which takes the chunks from last to first. In chunk.cuh's terms,
// with X = A S^T + Aak V, and G the state's gradient after the chunk times exp(c):
//
//   dU = B G^T + Arb^T dY,  dX = (I - Aab)^-T dU,  dV = K G^T + Ark^T dY + Aak^T dX
//   dS = G + dY^T R + dX^T A
//   dAab, dAak, dArb, dArk = dX U^T, dX V^T, dY U^T, dY V^T, each where its pairing is not 0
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

#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/fusion/gpu/rwkv7/hard.cuh"

namespace seqfuse::gpu::rwkv7 {

template <int kKeys>
struct BackwardMemory {
  static constexpr int kTile = ValueTile<kKeys>::kBytes, kState = kKeys / 16 * kTile;

  char inputs[2]
             [Tiles<kKeys>::BytesBefore(kMostTiles)];  // the key inputs give way to their gradients
  char states[kState], grads[kState];                  // S and G
  char u[kTile], dx[kTile];                            // or a hard chunk's du
  char dv[kTile];
  char pairing_grads[kPairings * Tile<16>::kBytes];
  ChunkMemory<kKeys> chunk;
};

template <typename T, int kKeys>
class Retreater {
 public:
  __device__ Retreater(const ChunkedParams& params, BackwardMemory<kKeys>& shared)
      : block_(params, shared.chunk.cursors),
        shared_(shared),
        memory_(shared.chunk),
        summarising_(params.summarising) {}

  __device__ __forceinline__ void Run() {
    if (!block_.Start()) return;
    const int last = block_.Chunks() - 1;
    if (last >= 0) block_.template Fetch<true>(last, TilesOf(last)), FetchState(last);
    block_.Enter(grad_, kGauge);
    for (int chunk = last;; --chunk) {
      CpAsyncWaitAll();
      __syncthreads();
      // A thread reads the very pieces that it then loads over, so this needs no barrier.
      if (!summarising_ && chunk < last) Flush(chunk + 1);
      if (chunk < 0) break;
      if (chunk > 0)
        block_.template Fetch<true>(chunk - 1, TilesOf(chunk - 1)), PrefetchState(chunk - 1);
      if (block_.StartsSequence(chunk)) FetchInitialState();
      const Tiles<kKeys> tiles = TilesOf(chunk);
      Factors factors;
      bool hard = ScaleChunk(block_, tiles, memory_, factors);

      __syncthreads();
      hard |= PairChunk<T>(chunk, memory_);
      const Square x = ShareState();

      if (__syncthreads_or(hard)) {
        RunHard(tiles);
        __syncthreads();
        FetchState(chunk - 1);
        continue;
      }
      Retreat(tiles, x);
      if (summarising_) continue;

      __syncthreads();
      FindPairingGrads(chunk, tiles);
      if constexpr (kKeys == Geometry<kKeys>::kRows) {
        ScaledGrads grads = GradsFromStates(tiles, WarpIndex());

        __syncthreads();
        FetchState(chunk - 1);
        FinishKeyGrads(tiles, WarpIndex(), factors, grads);
      } else {  // the registers hold only one part's factors and gradients
        __syncthreads();
#pragma unroll 1
        for (int square = WarpIndex(); square < kSquares; square += kWarps) {
          ScaledGrads grads = GradsFromStates(tiles, square);
          FindFactors(block_, tiles, square, memory_, factors);
          __syncwarp();
          FinishKeyGrads(tiles, square, factors, grads);
        }
        __syncthreads();
        FetchState(chunk - 1);
      }
    }
    block_.Leave(grad_, 1 / kGauge);
  }

 private:
  static constexpr int kWarps = Geometry<kKeys>::kWarps, kSquares = Geometry<kKeys>::kSquares;
  static constexpr float kGauge = Range<T>::kGauge;

  // Transposed, for a square's key channels.
  struct ScaledGrads {
    Square of[kScaledTiles];
    Square crossing;  // G^T S, whose diagonal holds the paths through the whole chunk
  };

  __device__ Tiles<kKeys> TilesOf(int chunk) const { return {shared_.inputs[chunk & 1]}; }
  __device__ Tile<kKeys> States(int rows) const { return Tile<kKeys>{shared_.states} + rows; }
  __device__ Tile<kKeys> Grads(int rows) const { return Tile<kKeys>{shared_.grads} + rows; }
  __device__ Tile<16> PairingGrad(int index) const {
    return Tile<16>{shared_.pairing_grads} + index;
  }

  __device__ __forceinline__ void Flush(int chunk) const {
    block_.template Flush<kR, kWideW>(chunk, TilesOf(chunk), {shared_.dv});
  }

  // A checkpoint arrives in G's place, between one chunk's use of that and the next one's.
  __device__ uint4* Arrived(int index) const {
    return reinterpret_cast<uint4*>(shared_.grads) + index * block_.kThreads + threadIdx.x;
  }

  // That leaves only time for a load from L2, so it is sent for earlier.
  __device__ __forceinline__ void PrefetchState(int chunk) const {
    constexpr int kLines = BackwardMemory<kKeys>::kState / 128;
    if (summarising_ || block_.StartsSequence(chunk)) return;
#pragma unroll
    for (int first = 0; first < kLines; first += 32 * kWarps) {
      if (threadIdx.x < kLines)
        PrefetchToL2(block_.Checkpoint(chunk) + 8 * first +
                     7 * threadIdx.x);  // a line for each thread
    }
  }

  __device__ __forceinline__ void FetchState(int chunk) const {
    if (summarising_ || chunk < 0 || block_.StartsSequence(chunk)) return;
    const uint4* checkpoint = block_.Checkpoint(chunk);
#pragma unroll
    for (int i = 0; i < kSquares; ++i) CpAsync(Arrived(i), checkpoint + i * block_.kThreads, true);
  }

  // It stands in for a checkpoint at a sequence's first chunk.
  __device__ __forceinline__ void FetchInitialState() const {
    Square initial[kSquares];
    block_.LoadInitial(initial, 1 / kGauge);
#pragma unroll
    for (int i = 0; i < kSquares; ++i) *Arrived(i) = initial[i].template Round<T>().words;
  }

  // Puts the warp's rows of S in their tile, and returns S A^T.
  __device__ __forceinline__ Square ShareState() const {
    Square x;
    if (summarising_) return x;
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      const Left state{*Arrived(i)};
      States(WarpIndex()).Store(state, i);
      x.AddProduct<T>(state, memory_.Scaled(kScaledA).AsRight(i));
    }
    return x;
  }

  // Takes the state's gradient through the chunk, and leaves G, U, dX and dV in shared memory.
  __device__ __forceinline__ void Retreat(Tiles<kKeys> tiles, const Square& x) {
    const int warp = WarpIndex();
    const Left dy = tiles.Value(kY).AsLeftT(warp);
    Square du, dv, dx;
    du.AddProduct<T>(dy, memory_.Pairing(kRb).AsRightT());
    dv.AddProduct<T>(dy, memory_.Pairing(kRk).AsRightT());
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      ApplyDecays(grad_[i], memory_.decays + 16 * i);
      const Left rounded = grad_[i].template Round<T>();
      du.AddProduct<T>(rounded, memory_.Scaled(kScaledB).AsRight(i));
      dv.AddProduct<T>(rounded, memory_.Scaled(kScaledK).AsRight(i));
      Grads(warp).Store(rounded, i);
    }
    dx.AddProduct<T>(du.Round<T>(), memory_.Pairing(kAb).AsRight());
    const Left u = Solve<T>(x, tiles.Value(kV).AsLeftT(warp), memory_), rounded_dx = dx.Round<T>();
    dv.AddProduct<T>(rounded_dx, memory_.Pairing(kAk).AsRightT());
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      grad_[i].template AddProduct<T>(dy, memory_.Scaled(kScaledR).AsRightT(i));
      grad_[i].template AddProduct<T>(rounded_dx, memory_.Scaled(kScaledA).AsRightT(i));
    }
    ValueTile<kKeys>{shared_.u}.StoreT(u, warp);
    ValueTile<kKeys>{shared_.dx}.StoreT(rounded_dx, warp);
    ValueTile<kKeys>{shared_.dv}.StoreT(dv.Round<T>(), warp);
  }

  __device__ __forceinline__ void FindPairingGrads(int chunk, Tiles<kKeys> tiles) const {
    const int role = unsigned(WarpIndex() + chunk) % kWarps;
    if (role >= kPairings) return;
    const ValueTile<kKeys> left = role < kRb ? ValueTile<kKeys>{shared_.dx} : tiles.Value(kY);
    const ValueTile<kKeys> right = role % 2 ? tiles.Value(kV) : ValueTile<kKeys>{shared_.u};
    Square grads;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) grads.AddProduct<T>(left.AsLeft(i), right.AsRight(i));
    PairingGrad(role).Store(grads.Lower(role < kRb).Round<T>());
  }

  __device__ __forceinline__ ScaledGrads GradsFromStates(Tiles<kKeys> tiles, int square) const {
    ScaledGrads grads;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const Left state = States(i).AsLeftT(square), grad = Grads(i).AsLeftT(square);
      grads.of[kScaledA].template AddProduct<T>(state, ValueTile<kKeys>{shared_.dx}.AsRight(i));
      grads.of[kScaledR].template AddProduct<T>(state, tiles.Value(kY).AsRight(i));
      grads.of[kScaledB].template AddProduct<T>(grad, ValueTile<kKeys>{shared_.u}.AsRight(i));
      grads.of[kScaledK].template AddProduct<T>(grad, tiles.Value(kV).AsRight(i));
      grads.crossing.template AddProduct<T>(grad, Right::Of(state));
    }
    return grads;
  }

  __device__ __forceinline__ void FinishKeyGrads(Tiles<kKeys> tiles, int square,
                                                 const Factors& factors, ScaledGrads& grads) const {
    Left operands[kScaledTiles];
    Square scaled[kScaledTiles];
#pragma unroll
    for (int i = 0; i < kScaledTiles; ++i) {
      operands[i] = memory_.Scaled(i).AsLeftT(square);
      scaled[i] = Square::Widen<T>(operands[i]);
    }
    const auto along = [&](int tile, int i) { return scaled[tile][i] * grads.of[tile][i]; };
    float from_start[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      from_start[i / 2 % 2] += along(kScaledA, i) + along(kScaledR, i);
      if (Square::Row(i) == Square::Column(i)) from_start[i / 2 % 2] += grads.crossing[i];
    }
#pragma unroll
    for (int pairing = 0; pairing < kPairings; ++pairing) {
      const int query = kScaledA + pairing / 2, key = kScaledB + pairing % 2;
      grads.of[query].template AddProduct<T>(operands[key], PairingGrad(pairing).AsRight());
      grads.of[key].template AddProduct<T>(operands[query], PairingGrad(pairing).AsRightT());
    }

    const RowScan scan(Square::From([&](int i) {
      return along(kScaledA, i) + along(kScaledR, i) - along(kScaledB, i) - along(kScaledK, i);
    }));
#pragma unroll
    for (int row = 0; row < 2; ++row) from_start[row] = GroupSum(from_start[row], 4);
    const Square dw = Square::From([&](int i) {
      return factors.slopes[i] * (from_start[i / 2 % 2] - scan.before[i] - along(kScaledA, i));
    });
    if (block_.HasWideW()) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        tiles.WideW(Square::Column(i), 16 * square + Square::Row(i)) = dw[i];
    } else {
      tiles.Key(kW).StoreT(dw.Round<T>(), square);
    }
    const auto write = [&](int input, int tile, const Square& by) {
      const Square grad = Square::From([&](int i) { return grads.of[tile][i] * by[i]; });
      tiles.Key(input).StoreT(grad.Round<T>(), square);
    };
    write(kA, kScaledA, factors.of_a), write(kR, kScaledR, factors.of_r);
    write(kB, kScaledB, factors.of_keys), write(kK, kScaledK, factors.of_keys);
  }

  __device__ __forceinline__ void RunHard(Tiles<kKeys> tiles) {
    const HardChunk<T, kKeys> chunk(block_, tiles, memory_);
    auto* du = reinterpret_cast<RowFloats<kKeys>*>(shared_.u);
    Square state[kSquares];
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      Grads(WarpIndex()).Store(grad_[i].template Round<T>(), i);
      if (!summarising_) state[i] = Square::Widen<T>(States(WarpIndex()).AsLeft(i));
    }
    HardRows<T, kKeys>::Lend(grad_, kGauge, [&](auto& grads) {
      grads.Lend(state, 1 / kGauge, [&](auto& rows) { AdvanceHard(chunk, rows, {nullptr}); });
      RetreatHard(chunk, grads, du, {shared_.dv});
      if (!summarising_) FindHardKeyGrads(chunk, du, States(0), Grads(0));
    });
  }

  const Block<T, kKeys> block_;
  BackwardMemory<kKeys>& shared_;
  ChunkMemory<kKeys>& memory_;
  const bool summarising_;
  Square grad_[kSquares];
};

// The grid is as in the forward pass.
template <typename T, int kKeys>
__global__ void __launch_bounds__(Geometry<kKeys>::kThreads, kKeys == 64 ? 2 : 1)
    BackwardKernel(const __grid_constant__ ChunkedParams params) {
  Retreater<T, kKeys>(params, *reinterpret_cast<BackwardMemory<kKeys>*>(DynamicShared())).Run();
}

}  // namespace seqfuse::gpu::rwkv7
