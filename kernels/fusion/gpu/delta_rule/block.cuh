// What a block of the delta rule's kernels loads and stores.
//
// The keys are padded with zeros to kKeys channels. A block has a warp for each 16 rows of its
// slice, and a thread for each 16 bytes of a chunk of v. Keys that are wider than that come in
// parts.
#pragma once

#include "kernels/fusion/gpu/rwkv7/launch.h"
#include "kernels/fusion/gpu/scan/affine_summary.cuh"
#include "kernels/fusion/gpu/scan/token_copy.cuh"

namespace seqfuse::gpu::rwkv7 {

struct Params {
  Problem problem;
  PartialGrads partials;
};

// A chunk's tiles, after the inputs. A float32 w takes two: its own and kWideW.
enum { kWideW = kInputs, kY, kMostTiles };

template <int kKeys>
struct Shape : AffineShape<SliceRows(kKeys), kKeys> {
  static constexpr int kChunk = rwkv7::kChunk, kSliceRows = SliceRows(kKeys);
  static constexpr int kParts = kKeys / kSliceRows, kKeyTiles = kKeys / 16;
  static constexpr int kWarps = kSliceRows / 16, kThreads = 32 * kWarps;
  static constexpr int kCheckpointVectors = kSliceRows * kKeys / 8;
  static_assert(kChunk == 16, "a chunk's tokens are one side of a tensor-core matrix");
};

template <int kKeys>
using ValueTile = Tile<SliceRows(kKeys)>;

// A chunk's tiles in shared memory.
template <int kKeys>
struct Tiles {
  char* memory;

  SEQFUSE_HOST_DEVICE static constexpr int BytesBefore(int tile) {
    const int narrow = (tile > kV) + (tile > kY);
    return (tile - narrow) * Tile<kKeys>::kBytes + narrow * ValueTile<kKeys>::kBytes;
  }

  __device__ Tile<kKeys> Key(int tile) const { return {memory + BytesBefore(tile)}; }
  __device__ ValueTile<kKeys> Value(int tile) const { return {memory + BytesBefore(tile)}; }

  __device__ float& WideW(int t, int channel) const {
    return Key(channel < kKeys / 2 ? kW : kWideW).template At<float>(t, channel % (kKeys / 2));
  }
};

struct Iterators {
  TokenIterator loads[kMostTiles], stores[kMostTiles];
};

template <typename T, int kKeys>
class Block : public AffineWorkTile<Shape<kKeys>> {
 public:
  using Base = AffineWorkTile<Shape<kKeys>>;
  using Base::kSliceRows, Base::kParts, Base::pass, Base::slice, Base::span, Base::length;
  using State = WarpAccumulator<Base::kKeyTiles>;
  using Copy = TokenCopy<kChunk, Base::kThreads, kSliceRows / 8>;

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

  __device__ bool HasWideW() const { return p.inputs[kW].values.dtype == DType::kFloat32; }

  // Starts to load a chunk. Masked tokens and padding become values that change nothing.
  template <bool kBackward>
  __device__ void Load(int chunk, Tiles<kKeys> tiles) const {
    const bool kept = Keeps(chunk);
    Copy copies[kMostTiles];  // first, since no load from shared memory may pass a cp.async
#pragma unroll
    for (int tile = 0; tile < kMostTiles; ++tile)
      copies[tile] = {iterators_.loads[tile], chunk, kAnyLength};  // `kept` knows the length
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const auto load = [&](int tile) { copies[tile].Load(Own(tiles, tile, part), part, kept); };
      const auto load_w = [&](int tile) {
        if (kept && copies[tile].Exists(part)) return load(tile);
        constexpr uint32_t kMinusInfinities = std::is_same_v<T, BFloat16> ? 0xff80ff80 : 0xfc00fc00;
        const uint32_t word = p.decay == DecayForm::kLog ? 0
                              : HasWideW()           ? 0xff800000
                                                     : kMinusInfinities;
        *Own(tiles, tile, part) = {word, word, word, word};
      };
      load(kR);
      load(kK);
      load(kA);
      load(kB);
      if (part == 0) load(kV);
      if (part == 0 && kBackward) load(kY);
      load_w(kW);
      if (HasWideW()) load_w(kWideW);
    }
  }

  // Stores the tiles from kFirst to kLast. `values` stands in for the tile of v or y.
  template <int kFirst, int kLast>
  __device__ void Store(int chunk, Tiles<kKeys> tiles, ValueTile<kKeys> values) const {
    const bool kept = Keeps(chunk);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      typename Copy::Vectors vectors[kMostTiles] = {};
      Copy copies[kMostTiles];
#pragma unroll
      for (int i = kFirst; i <= kLast; ++i) {
        if (kept) vectors[i] = Copy::Read(IsValue(i) ? Copy::Own(values) : Own(tiles, i, part));
        copies[i] = Copy(iterators_.stores[i], chunk, length);
      }
#pragma unroll
      for (int i = kFirst; i <= kLast; ++i) {
        if (part == 0 || !IsValue(i)) copies[i].Store(vectors[i], part);
      }
    }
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

  const Problem& p;

 private:
  static constexpr uint32_t kAnyLength = ~0u;

  __device__ static constexpr bool IsValue(int tile) { return tile == kV || tile == kY; }

  __device__ static uint4* Own(Tiles<kKeys> tiles, int tile, int part) {
    return IsValue(tile) ? Copy::Own(tiles.Value(tile)) : Copy::Own(tiles.Key(tile), part);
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
