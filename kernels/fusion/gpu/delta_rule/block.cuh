// What a block of the delta rule's kernels loads and stores.
//
// The keys are padded with zeros to kKeys channels. A block has a warp for each 16 rows of its
// slice, and a thread for each 8 channels of a chunk of v. Tokens that are wider than 16 bytes for
// each thread come in parts.
#pragma once

#include "kernels/funcs/tile/float_tile.cuh"
#include "kernels/fusion/gpu/rwkv7/launch.h"
#include "kernels/fusion/gpu/scan/affine_summary.cuh"
#include "kernels/fusion/gpu/scan/token_copy.cuh"

namespace seqfuse::gpu::rwkv7 {

struct Params {
  Problem problem;
  PartialGrads partials;
};

// A chunk's tiles, after the inputs. A float32 w beside half inputs takes two: its own and kWideW.
enum { kWideW = kInputs, kY, kMostTiles };

// A compact shape spares shared memory: its slices are narrow, and its backward pass does not load
// one chunk during another.
template <typename Element, int kKeyDim, bool kIsCompact>
struct Shape : AffineShape<kIsCompact ? 64 : SliceRows(kKeyDim), kKeyDim> {
  using T = Element;
  static constexpr bool kCompact = kIsCompact, kFloat = sizeof(T) == 4;
  static constexpr int kKeys = kKeyDim, kChunk = rwkv7::kChunk;
  static constexpr int kSliceRows = kCompact ? 64 : SliceRows(kKeys);
  static constexpr int kKeyTiles = kKeys / 16, kWarps = kSliceRows / 16, kThreads = 32 * kWarps;
  static constexpr int kTilesPerWarp = kKeyTiles / kWarps;
  static constexpr int kOperandVectors = sizeof(OperandOf<T>) / sizeof(uint4);
  static constexpr int kCheckpointVectors = kKeyTiles * kOperandVectors * kThreads;
  static_assert(kChunk == 16, "a chunk's tokens are one side of a tensor-core matrix");

  using KeyTile = TileOf<T, kKeys>;
  using ValueTile = TileOf<T, kSliceRows>;
  using GramTile = TileOf<T, 16>;
  using State = WarpAccumulator<kKeyTiles>;
};

// A thread's share of a state, as operands. Its vectors lie kThreads apart.
template <typename S>
struct StateShare {
  using Operand = OperandOf<typename S::T>;
  struct Vectors {
    uint4 of[S::kOperandVectors];
  };

  uint4* own;

  __device__ void Store(int tile, const Operand& operand) const {
    const Vectors vectors = BitCast<Vectors>(operand);
#pragma unroll
    for (int i = 0; i < S::kOperandVectors; ++i) At(tile, i) = vectors.of[i];
  }

  __device__ Operand Load(int tile) const {
    Vectors vectors;
#pragma unroll
    for (int i = 0; i < S::kOperandVectors; ++i) vectors.of[i] = At(tile, i);
    return BitCast<Operand>(vectors);
  }

 private:
  __device__ uint4& At(int tile, int i) const {
    return own[(tile * S::kOperandVectors + i) * S::kThreads];
  }
};

// A chunk's tiles in shared memory.
template <typename S>
struct Tiles {
  char* memory;

  SEQFUSE_HOST_DEVICE static constexpr int BytesBefore(int tile) {
    const int narrow = (tile > kV) + (tile > kY), absent = S::kFloat && tile > kWideW;
    return (tile - narrow - absent) * S::KeyTile::kBytes + narrow * S::ValueTile::kBytes;
  }

  __device__ typename S::KeyTile Key(int tile) const { return {memory + BytesBefore(tile)}; }
  __device__ typename S::ValueTile Value(int tile) const { return {memory + BytesBefore(tile)}; }

  __device__ float& WideW(int t, int channel) const {
    constexpr int kHalf = S::kKeys / 2;
    return Key(channel < kHalf ? kW : kWideW).template At<float>(t, channel % kHalf);
  }
};

struct Iterators {
  TokenIterator loads[kMostTiles], stores[kMostTiles];
};

template <typename S>
class Block : public AffineWorkTile<S> {
 public:
  using Base = AffineWorkTile<S>;
  using Base::kSliceRows, Base::kKeys, Base::pass, Base::slice, Base::span, Base::length;
  using T = typename S::T;
  using State = typename S::State;
  using Copy = TokenCopy<kChunk, S::kThreads, kSliceRows / 8>;

  __device__ Block(const Pass& pass, const Params& params, Iterators& iterators)
      : Base(pass), p(params.problem), partials_(params.partials), iterators_(iterators) {}

  // Returns false if the block has nothing to do. The whole block calls it.
  __device__ bool Start() const {
    if (this->ActiveSlices() <= 0) return false;
    if (threadIdx.x < 2 * kMostTiles) {
      const int tile = threadIdx.x % kMostTiles;
      const bool stores = threadIdx.x >= kMostTiles;
      const bool partial = kKeys > 64 && stores && !IsValue(tile) && slice > 0;
      const TokenView* views = partial ? partials_.of : stores ? p.grads : p.inputs;
      Coord start = this->CoordOf(0);
      if (partial) start.head = start.head * (pass.slices - 1) + slice - 1;
      const int first = IsValue(tile) ? slice * kSliceRows : tile == kWideW ? kKeys / 2 : 0;
      const int end = !Needs(tile) ? 0 : IsValue(tile) ? p.value_dim : p.key_dim;
      (stores ? iterators_.stores : iterators_.loads)[tile] = TokenIterator::Of(
          tile == kY ? p.y : views[tile == kWideW ? kW : tile], start, first, end);
    }
    __syncthreads();
    return true;
  }

  __device__ bool HasWideW() const {
    return !S::kFloat && p.inputs[kW].values.dtype == DType::kFloat32;
  }

  // Starts to load a chunk. Masked tokens and padding become values that change nothing.
  template <bool kBackward>
  __device__ void Load(int chunk, Tiles<S> tiles) const {
    const bool kept = Keeps(chunk);
    Copy copies[kMostTiles];  // first, since no load from shared memory may pass a cp.async
#pragma unroll
    for (int tile = 0; tile < kMostTiles; ++tile)
      copies[tile] = {iterators_.loads[tile], chunk, kAnyLength};  // `kept` knows the length
#pragma unroll
    for (int part = 0; part < kKeyParts; ++part) {
      const auto load = [&](int tile) { copies[tile].Load(Own(tiles, tile, part), part, kept); };
      const auto load_w = [&](int tile) {
        if (kept && copies[tile].Exists(part)) return load(tile);
        constexpr uint32_t kMinusInfinities = std::is_same_v<T, BFloat16> ? 0xff80ff80 : 0xfc00fc00;
        const uint32_t word = p.decay == DecayForm::kLog ? 0
                              : S::kFloat || HasWideW()  ? 0xff800000
                                                         : kMinusInfinities;
        *Own(tiles, tile, part) = {word, word, word, word};
      };
      load(kR);
      load(kK);
      load(kA);
      load(kB);
      if (part < kValueParts) load(kV);
      if (part < kValueParts && kBackward) load(kY);
      load_w(kW);
      if (HasWideW()) load_w(kWideW);
    }
  }

  // Stores the tiles from kFirst to kLast. `values` stands in for the tile of v or y.
  template <int kFirst, int kLast>
  __device__ void Store(int chunk, Tiles<S> tiles, typename S::ValueTile values) const {
    const bool kept = Keeps(chunk);
#pragma unroll
    for (int part = 0; part < kKeyParts; ++part) {
      const auto has_part = [&](int i) { return part < kValueParts || !IsValue(i); };
      typename Copy::Vectors vectors[kMostTiles] = {};
      Copy copies[kMostTiles];
#pragma unroll
      for (int i = kFirst; i <= kLast; ++i) {
        if (kept && has_part(i))
          vectors[i] = Copy::Read(IsValue(i) ? Copy::Own(values, part) : Own(tiles, i, part));
        copies[i] = Copy(iterators_.stores[i], chunk, length);
      }
#pragma unroll
      for (int i = kFirst; i <= kLast; ++i) {
        if (has_part(i)) copies[i].Store(vectors[i], part);
      }
    }
  }

  // Of the values that the thread has loaded.
  __device__ static bool HasNonFiniteValue(Tiles<S> tiles) {
    bool found = false;
#pragma unroll
    for (int part = 0; part < kValueParts; ++part) found |= HasNonFinite<T>(*Own(tiles, kV, part));
    return found;
  }

  __device__ State LoadState(float factor) const {
    return Base::template LoadState<State>(SliceOf(pass.backward ? p.last : p.initial), factor);
  }

  __device__ State LoadInitialState(float factor) const {
    return SliceOf(p.initial).template Load<State>(factor, this->NanIfInvalid());
  }

  __device__ void StoreState(const State& state, float factor) const {
    Base::StoreState(state, SliceOf(pass.backward ? p.initial_grad : p.last), factor);
  }

  // Any snapshot that ends the segment.
  __device__ void StoreSnapshot(const State& state, float factor) const {
    if (!this->TakesSnapshots()) return;
    Base::SnapshotAfter(this->Chunks(), p.snapshots, p.value_dim, p.key_dim).Store(state, factor);
  }

  const Problem& p;

 private:
  static constexpr int kValueParts = sizeof(T) / 2, kKeyParts = kValueParts * S::kTilesPerWarp;
  static constexpr uint32_t kAnyLength = ~0u;

  __device__ static constexpr bool IsValue(int tile) { return tile == kV || tile == kY; }

  __device__ static uint4* Own(Tiles<S> tiles, int tile, int part) {
    return IsValue(tile) ? Copy::Own(tiles.Value(tile), part) : Copy::Own(tiles.Key(tile), part);
  }

  // Whether the thread's token of a chunk exists and is not masked.
  __device__ bool Keeps(int chunk) const {
    const int t = chunk * kChunk + Copy::Row();
    return t < length && p.mask.Keeps(span.batch, span.begin + t);
  }

  __device__ bool FindsMap() const { return slice >= pass.slices; }

  __device__ bool Needs(int tile) const {
    if (tile == kK || tile == kV) return !pass.summarising || (!pass.backward && !FindsMap());
    if (tile == kR || tile == kY) return !pass.summarising || (pass.backward && !FindsMap());
    return tile != kWideW || HasWideW();
  }

  __device__ StateMatrix SliceOf(const StateView& view) const {
    return Base::SliceOf(view, p.value_dim, p.key_dim);
  }

  const PartialGrads& partials_;
  Iterators& iterators_;
};

}  // namespace seqfuse::gpu::rwkv7
