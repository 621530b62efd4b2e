// The grid kernel's MMA warps. Each loads its own tiles from L2 straight into fragments, so the
// block reads each value once. A step's time is mostly that of one warp's instructions, so these
// are few.
#pragma once

#include "kernels/fusion/gpu/rnn/grid/memory.cuh"

namespace seqfuse::gpu::persistent::grid {

inline constexpr unsigned kSettleCycles = 150;  // for the other blocks' stores to reach L2

template <Precision kPrecision, int kUnits>
class MmaWarp {
 public:
  __device__ MmaWarp(const Plan& plan, const Buffers& buffers)
      : plan_(plan),
        slots_(plan, buffers),
        count_((plan.tiles - static_cast<int>(threadIdx.x) / 32 + kWarps - 1) / kWarps),
        shared_weights_(Storage::Weights() + threadIdx.x - kRegisterTiles * kTileWords),
        packed_(buffers.weights + blockIdx.x * plan.warp_tiles * kTileWords + threadIdx.x) {
#pragma unroll
    for (int tile = 0; tile < kRegisterTiles; ++tile) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        weights_[tile][piece] = tile < plan.warp_tiles ? packed_[IndexOf(tile, piece)] : uint2{};
      }
    }
    for (int tile = kRegisterTiles; tile < kRegisterTiles + plan.shared_tiles; ++tile) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece)
        shared_weights_[IndexOf(tile, piece)] = packed_[IndexOf(tile, piece)];
    }
  }

  __device__ void Run(int rounds, int rows, int part) {
    slots_.first += part * slots_.part_bytes + threadIdx.x * sizeof(uint4);
    const int chunks = (rows + kChunkRows - 1) / kChunkRows;
    const int rows_after = rows - threadIdx.x % 32 / 4 * 2;  // from the lane's first row on
    const auto source_of = [&](int round, int chunk) {
      return Source{reinterpret_cast<const uint4*>(slots_.At(round, chunk)),
                    chunk * kChunkRows < rows_after ? count_ : 0, TagOf(round)};
    };
    uint32_t sums_to = Storage::SumsOfLane();
    asm volatile("" : "+r"(sums_to));  // or it would be worked out anew for each chunk

    int empty_phase = 0;
    Source source = source_of(0, 0);
    Request(source);
    for (int round = 0, chunk = 0; round < rounds;) {
      // Poll for the chunk's vector, and multiply it.
      float sums[kColumnTiles][4] = {};
      Multiply(source, sums);
      Increment(round, chunk, chunks);
      source = source_of(round, chunk);
      // Hand the sums to the cell warps. With several chunks the next one's vector is there
      // already, and loads meanwhile. With one it cannot be there before they are done.
      if (chunks > 1) {
        Request(source);
        Storage::EmptyBarrier().Wait(empty_phase++);
      }
      Store(sums, sums_to);
      Storage::FullBarrier().Arrive();
      if (chunks == 1) {
        Storage::EmptyBarrier().Wait(empty_phase++);
        SpinFor(kSettleCycles);
        Request(source);
      }
    }
  }

 private:
  static constexpr Shape kShape{kPrecision, kUnits};
  static constexpr int kPieces = kShape.Pieces(), kRegisterTiles = kShape.RegisterTiles();
  static constexpr int kPitch = kShape.SumPitch(), kColumnTiles = kUnits / 2;
  static constexpr int kTileWords = kPieces * kMmaThreads;
  static_assert(kColumnTiles % 2 == 0 && kWindow % 2 == 0, "both are taken in pairs");
  using Storage = Shared<kPrecision, kUnits>;
  using Tiles = Vector<kPrecision>;

  // One chunk of one round. A lane loads `count` tiles.
  struct Source {
    const uint4* tiles;
    int count;
    uint32_t tag;
  };

  __device__ static int IndexOf(int tile, int piece) {
    return tile * kTileWords + piece * kMmaThreads;
  }

  // Those that are not in registers.
  __device__ uint2 LaterWeights(int tile, int piece) const {
    const bool streams = kShape.MayStream() && tile >= kRegisterTiles + plan_.shared_tiles;
    return (streams ? packed_ : shared_weights_)[IndexOf(tile, piece)];
  }

  __device__ void Request(const Source& source) {
#pragma unroll
    for (int i = 0; i < kWindow; ++i) {
      window_[i] = Tiles::Blank(source.tag);
      LoadTileIf<Tiles::kHalf>(i < source.count, source.tiles + i * kMmaThreads, window_[i]);
    }
  }

  // The first window must have been requested.
  __device__ void Multiply(const Source& source, float (&sums)[kColumnTiles][4]) {
    constexpr int kUnrolled = CeilDiv(kRegisterTiles, kWindow) * kWindow;
#pragma unroll
    for (int first = 0; first < kUnrolled; first += kWindow) {
      if (first > 0 && first >= plan_.warp_tiles) return;
      MultiplyWindow(source, first, sums, [&](int tile, int piece) {
        return tile < kRegisterTiles ? weights_[tile % kRegisterTiles][piece]
                                     : LaterWeights(tile, piece);
      });
    }
#pragma unroll 1
    for (int first = kUnrolled; first < plan_.warp_tiles; first += kWindow) {
      MultiplyWindow(source, first, sums,
                     [&](int tile, int piece) { return LaterWeights(tile, piece); });
    }
  }

  template <typename Weights>
  __device__ void MultiplyWindow(const Source& source, int first, float (&sums)[kColumnTiles][4],
                                 const Weights& weights) {
    const uint4* tiles = source.tiles + first * kMmaThreads;
    PollTiles<kWindow>([&](int i) { return Tiles::Mismatch(window_[i], source.tag); },
                       [&](bool stale, int i) {
                         LoadTileIf<Tiles::kHalf>(stale, tiles + i * kMmaThreads, window_[i]);
                       });
#pragma unroll
    for (int i = 0; i < kWindow; ++i) {
      if (i > 0 && i % 2 == 0 && first + i >= plan_.warp_tiles) break;
      const uint4 values = Tiles::Untagged(window_[i]);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        Accumulate(values, weights(first + i, piece), piece, sums);
      }
      // A slot that is not loaded again keeps its tag, and meets weights of zero.
      LoadTileIf<Tiles::kHalf>(first + kWindow + i < source.count,
                               tiles + (kWindow + i) * kMmaThreads, window_[i]);
    }
  }

  __device__ static void Store(const float (&sums)[kColumnTiles][4], uint32_t to) {
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; tile += 2) {
      const float *low = sums[tile], *high = sums[tile + 1];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        asm volatile(
            "st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to + 16 * (2 * tile + row * kPitch)),
            "f"(low[2 * row]), "f"(low[2 * row + 1]), "f"(high[2 * row]), "f"(high[2 * row + 1])
            : "memory");
      }
    }
  }

  __device__ static void Accumulate(const uint4& values, uint2 weights, int piece,
                                    float (&sums)[kColumnTiles][4]) {
    // Hides that the weights never change, or their expanded forms would be kept in registers too.
    if (!Tiles::kHalf) asm volatile("" : "+r"(weights.x), "+r"(weights.y));
    if constexpr (Tiles::kHalf) {
      Mma<typename Tiles::Operand>(sums[piece], values, weights);
    } else if constexpr (kPrecision == Precision::kTf32) {
      Mma<Tf32>(sums[2 * piece], values, Expand(weights.x));
      Mma<Tf32>(sums[2 * piece + 1], values, Expand(weights.y));
    } else {
      MmaFloat32(&sums[piece], values, &weights);
    }
  }

  __device__ static uint2 Expand(uint32_t pair) {
    float low, high;
    UnpackPair<Float16>(pair, low, high);
    return {__float_as_uint(low), __float_as_uint(high)};
  }

  const Plan& plan_;
  Slots slots_;
  const int count_;              // of this warp's tiles
  uint2* const shared_weights_;  // in shared memory, indexed like the packed weights
  const uint2* const packed_;
  uint2 weights_[kRegisterTiles][kPieces];
  uint4 window_[kWindow];
};

}  // namespace seqfuse::gpu::persistent::grid
