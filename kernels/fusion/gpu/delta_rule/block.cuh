// What a block of the chunked kernels moves: its segment's tokens, and the states at its ends.
//
// A block runs one slice of one head of one segment, padded with zeros to kKeys channels. It has a
// warp for each 16 rows of the slice, and a thread for each 16 bytes of a chunk of v. Keys that are
// wider than that come in parts.
#pragma once

#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/funcs/tile/state_rows.cuh"
#include "kernels/fusion/gpu/rwkv7/launch.h"
#include "kernels/fusion/gpu/scan/segments.cuh"

namespace seqfuse::gpu::rwkv7 {

struct ChunkedParams {
  Problem problem;
  Segments segments;

  int slices;  // of a head
  PartialGrads partials;

  // A segment takes a state S to S P + Q. The pass that summarises finds Q, and in further slices
  // P, which starts from the identity and has no v or dy. Chaining then turns Q into the state
  // after the segment. The backward pass does the same in reverse.
  float* summaries;  // Q: [slots, heads, slices, rows of a slice, kKeys]
  float* maps;       // P: [slots, heads, kKeys, kKeys]
  bool summarising;
};

// A chunk's tiles, after the inputs. A float32 w takes two: its own and kWideW.
enum { kWideW = kInputs, kY, kMostTiles };

template <int kKeys>
struct Geometry {
  static constexpr int kRows = SliceRows(kKeys), kParts = kKeys / kRows;
  static constexpr int kWarps = kRows / 16, kThreads = 32 * kWarps;
  static constexpr int kKeyTiles = kKeys / 16;  // across the state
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

// Token t of the segment starts at `base + t * stride`.
struct alignas(16) Cursor {
  char* base;
  int64_t stride;
};

struct Cursors {
  Cursor reads[kMostTiles], writes[kMostTiles];
};

template <typename T, int kKeys>
class Block : public Geometry<kKeys> {
 public:
  using Geometry<kKeys>::kRows, Geometry<kKeys>::kParts, Geometry<kKeys>::kThreads,
      Geometry<kKeys>::kKeyTiles;
  using State = Accumulator[kKeyTiles];  // a warp's rows

  __device__ Block(const ChunkedParams& params, Cursors& cursors)
      : p(params.problem),
        params_(params),
        cursors_(cursors),
        head_(blockIdx.x % unsigned(p.heads)),
        slot_(blockIdx.x / unsigned(p.heads)),
        span_(params.segments.AtSlot(slot_)),
        length_(span_.end - span_.begin),
        pieces_(FindPieces()),
        reads_(pieces_ & ~(FindUnread() * 0x01010101)) {}

  // Returns false if the block has nothing to do. The whole block calls it.
  __device__ bool Start() const {
    if (!span_.Exists() || (params_.summarising && (Leaves() || (FindsMap() && Enters())))) {
      return false;
    }
    if (threadIdx.x < 2 * kMostTiles) {
      const int tile = threadIdx.x % kMostTiles;
      const bool writes = threadIdx.x >= kMostTiles;
      const bool partials = kKeys > 64 && writes && !IsValue(tile) && Slice() > 0;
      const TokenView* views = partials ? params_.partials.of : writes ? p.grads : p.inputs;
      const TokenView& view = tile == kY ? p.y : views[tile == kWideW ? kW : tile];
      const int size = view.values.dtype == DType::kFloat32 ? 4 : 2;
      const int64_t head = partials ? int64_t{head_} * (params_.slices - 1) + Slice() - 1 : head_;
      const int channel = IsValue(tile) ? Slice() * kRows : tile == kWideW ? kKeys / 2 : 0;
      const int64_t first = view.Offset({span_.batch, span_.begin, head}) + channel;
      (writes ? cursors_.writes : cursors_.reads)[tile] = {
          static_cast<char*>(view.values.data) + first * size, view.step_stride * size};
    }
    __syncthreads();
    return true;
  }

  __device__ int Chunks() const { return (length_ + kChunk - 1) / kChunk; }
  __device__ bool HasWideW() const { return p.inputs[kW].values.dtype == DType::kFloat32; }
  __device__ bool StartsSequence(int chunk) const { return chunk == 0 && span_.Starts(); }

  // The thread's token in a chunk.
  struct Token {
    uint32_t t;
    bool exists, kept;
  };

  __device__ Token TokenIn(int chunk) const {
    const uint32_t t = chunk * kChunk + Row();
    return {t, t < length_, t < length_ && p.mask.Keeps(span_.batch, span_.begin + t)};
  }

  // Starts to load a chunk. Masked tokens and padding become values that change nothing.
  template <bool kBackward>
  __device__ void Fetch(int chunk, Tiles<kKeys> tiles) const {
    const Token token = TokenIn(chunk);
    const char* from[kMostTiles];
#pragma unroll
    for (int tile = 0; tile < kMostTiles; ++tile)
      from[tile] = Address(cursors_.reads[tile], token.t);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint32_t wanted = token.kept ? reads_ >> 8 * part : 0;
      const auto copy = [&](int tile) {
        CpAsync(Own(tiles, tile, part), from[tile] + 2 * kRows * part, wanted >> tile & 1);
      };
      const auto copy_w = [&](int tile) {
        if (wanted >> tile & 1) return copy(tile);
        constexpr uint32_t kMinusInfinities = std::is_same_v<T, BFloat16> ? 0xff80ff80 : 0xfc00fc00;
        const uint32_t word = p.decay == Decay::kLog ? 0
                              : HasWideW()           ? 0xff800000
                                                     : kMinusInfinities;
        *Own(tiles, tile, part) = {word, word, word, word};
      };
      copy(kR);
      copy(kK);
      copy(kA);
      copy(kB);
      if (part == 0) copy(kV);
      if (part == 0 && kBackward) copy(kY);
      copy_w(kW);
      if (HasWideW()) copy_w(kWideW);
    }
  }

  // Writes out the thread's vectors of the tensors from kFirst to kLast. `values` stands in for the
  // tile of v or y.
  template <int kFirst, int kLast>
  __device__ void Flush(int chunk, Tiles<kKeys> tiles, ValueTile<kKeys> values) const {
    const Token token = TokenIn(chunk);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      uint4 vectors[kMostTiles] = {};
      char* to[kMostTiles];
#pragma unroll
      for (int i = kFirst; i <= kLast; ++i) {
        if (token.kept) vectors[i] = *(IsValue(i) ? Own(values) : Own(tiles, i, part));
        to[i] = Address(cursors_.writes[i], token.t) + 2 * kRows * part;
      }
#pragma unroll
      for (int i = kFirst; i <= kLast; ++i) {
        if (part > 0 && IsValue(i)) continue;
        if (token.exists & (pieces_ >> (8 * part + i) & 1)) StoreGlobal(to[i], vectors[i]);
      }
    }
  }

  template <int kColumns>
  __device__ static uint4* Own(Tile<kColumns> tile, int part = 0) {
    return reinterpret_cast<uint4*>(tile.Vector(Row(), Vector() + part * kRows / 8));
  }

  // The state, or its gradient, with which the block starts, times `factor`.
  __device__ void Enter(State& state, float factor) const {
    StateMatrix from = Summary(slot_ + (p.backward ? 1 : -1));
    if (params_.summarising) from.rows = 0;
    if (Enters()) from = StateOf(p.backward ? p.last : p.initial);
    from.Load(16 * WarpIndex(), state, factor, NanIfInvalid());
#pragma unroll
    for (int i = 0; i < 8 * kKeyTiles; ++i) {
      const int tile_index = (Slice() - params_.slices) * kRows / 16 + WarpIndex();
      const bool diagonal =
          i / 8 == tile_index && Accumulator::Row(i % 8) == Accumulator::Column(i % 8);
      if (FindsMap() && diagonal) state[i / 8][i % 8] = factor;
    }
  }

  __device__ void LoadInitial(State& state, float factor) const {
    StateOf(p.initial).Load(16 * WarpIndex(), state, factor, NanIfInvalid());
  }

  __device__ void Leave(State& state, float factor) const {
    StateMatrix to = StateOf(p.backward ? p.initial_grad : p.last);
    if (!Leaves()) to.rows = 0;
    if (params_.summarising) to = Summary(slot_);
    to.Store(16 * WarpIndex(), state, factor);
  }

  // The thread's first vector of the state before a chunk, which lies where the chunk before has
  // its tokens in `saved`. Its others are kThreads apart.
  __device__ uint4* Checkpoint(int chunk) const { return Saved(chunk - 1); }

  // No checkpoint lies at a sequence's last chunk.
  __device__ void ClearLastCheckpoint() const {
    if (!span_.Ends() || length_ == 0) return;
    const int tokens = length_ - (Chunks() - 1) * kChunk;
    uint4* first = Saved(Chunks() - 1) - threadIdx.x;
    for (int i = threadIdx.x; i < tokens * kSavedVectors; i += kThreads) first[i] = {};
  }

  const Problem& p;

 private:
  static constexpr int kSavedVectors = kRows * kKeys / kChunk / 8;  // for a token's slice

  __device__ static int Row() { return threadIdx.x / (kRows / 8); }
  __device__ static int Vector() { return threadIdx.x % (kRows / 8); }
  __device__ static int Slice() { return blockIdx.y; }
  __device__ static constexpr bool IsValue(int tile) { return tile == kV || tile == kY; }

  __device__ static uint4* Own(Tiles<kKeys> tiles, int tile, int part) {
    return IsValue(tile) ? Own(tiles.Value(tile)) : Own(tiles.Key(tile), part);
  }

  __device__ static char* Address(const Cursor& cursor, uint32_t t) {
    return cursor.base + t * cursor.stride + 16 * Vector();
  }

  // For each part, a byte with a bit for each tile in which the thread's vector is not padding.
  __device__ uint32_t FindPieces() const {
    const auto within = [](int channel, int width, uint32_t tiles) {
      return channel < width ? tiles : 0;
    };
    uint32_t found = within(Slice() * kRows + 8 * Vector(), p.value_dim, 1 << kV | 1 << kY);
    for (int part = 0; part < kParts; ++part) {
      const int vector = Vector() + part * kRows / 8;
      found |= (within(8 * vector, p.key_dim, 1 << kR | 1 << kK | 1 << kA | 1 << kB) |
                within((HasWideW() ? 4 : 8) * vector, p.key_dim, 1 << kW) |
                within(kKeys / 2 + 4 * vector, p.key_dim, HasWideW() << kWideW))
               << 8 * part;
    }
    return found;
  }

  // A bit for each tile that this block can do without.
  __device__ uint32_t FindUnread() const {
    const uint32_t forward = 1 << kK | 1 << kV, backward = 1 << kR | 1 << kY;
    if (FindsMap()) return forward | backward;
    return (p.y ? 0 : 1 << kY) | (!params_.summarising ? 0 : p.backward ? forward : backward);
  }

  __device__ float NanIfInvalid() const { return params_.segments.spans.NanIfInvalid(); }
  __device__ bool Enters() const { return p.backward ? span_.Ends() : span_.Starts(); }
  __device__ bool Leaves() const { return p.backward ? span_.Starts() : span_.Ends(); }
  __device__ bool FindsMap() const { return Slice() >= params_.slices; }

  __device__ StateMatrix StateOf(const StateView& view) const {
    StateMatrix matrix = StateMatrix::Of(view, span_.sequence, head_, p.value_dim, p.key_dim);
    matrix.data += Slice() * kRows * matrix.row_stride;
    matrix.rows -= Slice() * kRows;
    return matrix;
  }

  __device__ StateMatrix Summary(int64_t slot) const {
    const int64_t head = slot * p.heads + head_;
    const int64_t index =
        FindsMap() ? head * kParts + Slice() - params_.slices : head * params_.slices + Slice();
    return {(FindsMap() ? params_.maps : params_.summaries) + index * kRows * kKeys, kKeys, 1,
            kRows, kKeys};
  }

  __device__ uint4* Saved(int chunk) const {
    const int64_t row = (span_.batch * p.heads + head_) * params_.slices + Slice();
    const int64_t token = row * p.seq_len + span_.begin + chunk * kChunk;
    return static_cast<uint4*>(p.saved.data) + token * kSavedVectors + threadIdx.x;
  }

  const ChunkedParams& params_;
  Cursors& cursors_;
  const uint32_t head_, slot_;
  const Span span_;
  const uint32_t length_, pieces_, reads_;
};

}  // namespace seqfuse::gpu::rwkv7
