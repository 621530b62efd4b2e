// What a block of the chunked kernels moves: its segment's tokens, the checkpoints, and the states
// at its ends. A block runs one slice of one head of one segment, padded with zeros to kDim
// channels.
#pragma once

#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/funcs/ptx/wgmma.cuh"
#include "kernels/fusion/common/mamba3/ends.h"
#include "kernels/fusion/gpu/scan/segments.cuh"
#include "kernels/fusion/gpu/ssd/scalars.cuh"

namespace seqfuse::gpu::mamba3 {

struct ChunkedParams {
  Work<float> work;
  Segments segments;
  const ChunkScalars* scalars;

  // [blocks, Carry::kFloats, kThreads]. A segment takes W to `decay W + X`. The pass that
  // summarises finds these with theta from 0, and in the main pass a block chains those of the
  // segments before its own. The backward pass does the same in reverse.
  float* summaries;
  bool summarising;
};

// Only Hopper has the shared memory to load one chunk during another.
inline constexpr bool kPipelined = kHasWgmma;

// What passes from chunk to chunk: a warp's part of W or of its gradient, and its pairs' theta.
template <int kDim>
struct Carry {
  static constexpr int kCount = StripAccumulator<kDim>::kCount, kFloats = 17 * kCount + 1;

  StripAccumulator<kDim> state;
  double theta[kCount] = {};
  float decay = 1;  // of the chunks so far
};

// The tensors that pass through panels. A vector of angles is four floats.
enum Stream { kQ, kK, kAngles, kV, kZ, kY, kQGrad, kKGrad, kAnglesGrad, kVGrad, kZGrad, kStreams };

// Token t of the segment starts at `base + t * stride`, and has this many 16-byte vectors.
struct alignas(16) Cursor {
  char* base;
  uint32_t stride;
  int vectors;
};

template <typename T, int kDim>
class Block {
 public:
  static constexpr int kCount = StripAccumulator<kDim>::kCount;

  // The grid is [slots * heads * slices].
  __device__ Block(const ChunkedParams& params, Cursor* cursors)
      : w(params.work),
        slice(blockIdx.x % unsigned(w.slices)),
        head(blockIdx.x / unsigned(w.slices) % unsigned(w.heads)),
        slot(blockIdx.x / unsigned(w.slices * w.heads)),
        span(params.segments.AtSlot(slot)),
        length(span.end - span.begin),
        params_(params),
        cursors_(cursors),
        scalars_(params.scalars +
                 (w.spans.FirstSlot(span.sequence, kChunk) + (span.begin - span.first) / kChunk) *
                     w.heads +
                 head) {}

  // Returns false if the block has nothing to do. The whole block calls it.
  __device__ bool Start() const {
    if (!span.Exists() || (params_.summarising && Leaves())) return false;
    if (const int stream = threadIdx.x; stream < kStreams) {
      const TokenView* const views[] = {&w.in.q,        &w.in.k,    &w.in.angles, &w.in.v,
                                        &w.in.z,        &w.y,       &w.q_parts,   &w.k_parts,
                                        &w.angle_parts, &w.grads.v, &w.grads.z};
      const TokenView* view = views[0];
#pragma unroll
      for (int i = 1; i < kStreams; ++i) view = stream == i ? views[i] : view;
      const int kind = stream % kQGrad, size = kind == kAngles ? sizeof(float) : sizeof(T);
      const Coord coord = kind >= kV         ? CoordOf(0)
                          : stream >= kQGrad ? w.PartAt(slice, CoordOf(0))
                          : kind == kAngles  ? CoordOf(0)
                                             : w.InGroup(CoordOf(0));
      const int skipped = kind >= kV ? slice * kSlice : 0;
      const int width = kind >= kV ? w.value_dim - skipped : kind == kAngles ? w.angles : w.key_dim;
      cursors_[stream] = {
          static_cast<char*>(view->values.data) + (view->Offset(coord) + skipped) * size,
          uint32_t(view->step_stride * size), *view ? width * size / 16 : 0};
    }
    __syncthreads();
    return true;
  }

  __device__ int Chunks() const { return (length + kChunk - 1) / kChunk; }
  __device__ int TokensIn(int chunk) const { return min(length - chunk * kChunk, kChunk); }
  __device__ bool StartsSequence(int chunk) const { return chunk == 0 && span.Starts(); }
  __device__ Coord CoordOf(int chunk, int t = 0) const {
    return {span.batch, span.begin + chunk * kChunk + t, head};
  }

  // Starts to load one panel of a chunk. What the tensor lacks becomes zeros.
  __device__ __forceinline__ void Fetch(Stream stream, int chunk, Panel& panel,
                                        int index = 0) const {
    const Pieces vectors = PiecesOf(stream, chunk, index);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) CpAsync(Own(panel, i), vectors.at[i], vectors.exist[i]);
  }

  // A thread writes out the very vectors that it fetches, so it needs no barrier between the two.
  __device__ __forceinline__ void Flush(Stream stream, int chunk, Panel& panel,
                                        int index = 0) const {
    const Pieces vectors = PiecesOf(stream, chunk, index);
    const uint4 values[kOwn] = {*Own(panel, 0), *Own(panel, 1)};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (vectors.exist[i]) StoreGlobal(vectors.at[i], values[i]);
    }
  }

  __device__ __forceinline__ void Fetch(Stream stream, int chunk, Panel (&panels)[kCount]) const {
#pragma unroll
    for (int index = 0; index < kCount; ++index) Fetch(stream, chunk, panels[index], index);
  }

  __device__ __forceinline__ void Flush(Stream stream, int chunk, Panel (&panels)[kCount]) const {
#pragma unroll
    for (int index = 0; index < kCount; ++index) Flush(stream, chunk, panels[index], index);
  }

  __device__ __forceinline__ void LoadScalars(int chunk, ChunkScalars& scalars) const {
    const uint4* from = reinterpret_cast<const uint4*>(scalars_ + chunk * w.heads) + threadIdx.x;
    if (threadIdx.x < sizeof(ChunkScalars) / 16)
      CpAsync(reinterpret_cast<uint4*>(&scalars) + threadIdx.x, from, true);
  }

  // The checkpoint before a chunk lies where the chunk before has its tokens in `saved`. It is an
  // image of W's panels, and then a float for each thread, which holds theta many times over.
  __device__ __forceinline__ void SaveCheckpoint(int chunk, Panel* state,
                                                 const float (&theta)[kCount]) const {
    uint4* to = Saved(chunk - 1);
    uint4 vectors[kCount * kOwn];
#pragma unroll
    for (int i = 0; i < kCount * kOwn; ++i)
      vectors[i] = state[i / kOwn].vectors[i % kOwn * kThreads + threadIdx.x];
#pragma unroll
    for (int i = 0; i < kCount * kOwn; ++i)
      StoreGlobal(to + threadIdx.x + i * kThreads, vectors[i]);
    reinterpret_cast<float*>(to + kStateVectors)[threadIdx.x] =
        LaneIndex() & 4 ? theta[kCount - 1] : theta[0];
  }

  // Null panels are not wanted.
  __device__ __forceinline__ void FetchCheckpoint(int chunk, Panel* state, float* theta) const {
    if (StartsSequence(chunk)) return;
    const uint4* from = Saved(chunk - 1);
    if (threadIdx.x < kThreads / 4)
      CpAsync(theta + 4 * threadIdx.x, from + kStateVectors + threadIdx.x, true);
    if (!state) return;
    from += Own(*state, 0) - state->vectors;
#pragma unroll
    for (int i = 0; i < kCount * kOwn; ++i)
      CpAsync(Own(state[i / kOwn], i % kOwn), from + i * kThreads, true);
  }

  __device__ float ThetaBefore(int chunk, int strip, const float* fetched) const {
    return StartsSequence(chunk) ? InitialTheta(strip) : fetched[(threadIdx.x & ~4) + 4 * strip];
  }

  // No checkpoint lies at a sequence's last chunk.
  __device__ void ClearLastCheckpoint() const {
    if (!span.Ends() || length == 0) return;
    const int tokens = TokensIn(Chunks() - 1);
    uint4* first = Saved(Chunks() - 1);
    for (int i = threadIdx.x; i < tokens * kSavedVectors; i += kThreads) first[i] = {};
  }

  __device__ __forceinline__ StripAccumulator<kDim> LoadState(const StateView& view) const {
    StripAccumulator<kDim> state;
    const float nan_if_invalid = w.spans.NanIfInvalid();
    if (view) state = Move<false>(view, state);
    if (nan_if_invalid != 0) state.Scale([&](int) { return nan_if_invalid; });
    return state;
  }

  // What the block starts with.
  __device__ __forceinline__ void Enter(Carry<kDim>& carry) const {
    if (params_.summarising) return;
    carry.state = LoadState(w.backward ? w.last_grad.s : w.folded_initial);
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip)
      carry.theta[strip] = w.backward ? 0 : InitialTheta(strip);
    const int64_t first = w.spans.FirstSlot(span.sequence, params_.segments.length);
    const int step = w.backward ? -1 : 1;
    for (int other = w.backward ? first + params_.segments.CountIn(span) - 1 : first; other != slot;
         other += step) {
      const float* summary = SummaryOf(other);
      const float decay = summary[0];
#pragma unroll
      for (int strip = 0; strip < kCount; ++strip) {
        const float* own = summary + (1 + 17 * strip) * kThreads;
        const Rotation<float> rotation = RotationBy<float>(carry.theta[strip], false);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          Pair<float> added{own[2 * i * kThreads], own[(2 * i + 1) * kThreads]};
          rotation.Apply(added.a, added.b);
          const Pair<float> old = carry.state.At(strip, i);
          carry.state.Set(strip, i, {decay * old.a + added.a, decay * old.b + added.b});
        }
        carry.theta[strip] = Wrapped(carry.theta[strip] + own[16 * kThreads]);
      }
    }
  }

  __device__ __forceinline__ void Leave(const Carry<kDim>& carry) const {
    if (params_.summarising) {
      float* summary = SummaryOf(slot);
      summary[0] = carry.decay;
#pragma unroll
      for (int strip = 0; strip < kCount; ++strip) {
        float* own = summary + (1 + 17 * strip) * kThreads;
#pragma unroll
        for (int i = 0; i < 16; ++i) own[i * kThreads] = carry.state.values[strip][i / 4][i % 4];
        own[16 * kThreads] = carry.theta[strip];
      }
      return;
    }
    const StateView& to = w.backward ? w.initial_grad.s : w.last.s;
    if (!to || !Leaves()) return;
    Move<true>(to, carry.state);
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      const int pair = StripAccumulator<kDim>::PairIndex(strip);
      if (w.backward || slice != 0 || LaneIndex() >= 4 || pair >= w.angles) continue;
      w.last.theta.At<float>(span.sequence, head, 0, pair) = carry.theta[strip];
    }
  }

  const Work<float>& w;
  const int slice, head, slot;
  const Span span;
  const int length;

 private:
  static constexpr int kStateVectors = kSlice * kDim / 8;
  static constexpr int kSavedVectors =
      (kStateVectors + kThreads / 4) / kChunk;  // for a token's slice

  __device__ bool Leaves() const { return w.backward ? span.Starts() : span.Ends(); }

  __device__ float InitialTheta(int strip) const {
    const int pair = StripAccumulator<kDim>::PairIndex(strip);
    return pair < w.angles
               ? w.initial.theta.Load<float>(span.sequence, head, 0, pair) + w.spans.NanIfInvalid()
               : 0;
  }

  static constexpr int kOwn = Panel::kVectors / kThreads;  // a thread's vectors of a panel

  __device__ static uint4* Own(Panel& panel, int i) {
    return reinterpret_cast<uint4*>(panel.Rows().Vector(threadIdx.x / 8, threadIdx.x % 8)) +
           i * kThreads;
  }

  // The same vectors in a tensor.
  struct Pieces {
    char* at[kOwn];
    bool exist[kOwn];
  };

  __device__ __forceinline__ Pieces PiecesOf(Stream stream, int chunk, int panel) const {
    const auto cursor = BitCast<Cursor>(reinterpret_cast<const uint4*>(cursors_)[stream]);
    const int vector = threadIdx.x % 8;
    Pieces vectors;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const uint32_t t = chunk * kChunk + (threadIdx.x + i * kThreads) / 8;
      vectors.at[i] = cursor.base + 16 * vector + uint64_t{t} * cursor.stride + 128 * panel;
      vectors.exist[i] = 8 * panel + vector < cursor.vectors && t < length;
    }
    return vectors;
  }

  // It happens once in a kernel, so it stays out of line.
  template <bool kStores>
  __device__ __forceinline__ StripAccumulator<kDim> Move(
      const StateView& view, const StripAccumulator<kDim>& state) const {
    StripAccumulator<kDim> passing = state;
    MoveRows<kStores>(&view.At<float>(span.sequence, head, slice * kSlice, 0), view.row_stride,
                      view.column_stride, min(w.value_dim - slice * kSlice, int64_t{kSlice}),
                      w.key_dim, &passing.values[0][0][0]);
    return passing;
  }

  template <bool kStores>
  __device__ __noinline__ static void MoveRows(float* data, int64_t row_stride,
                                               int64_t column_stride, int rows, int columns,
                                               float* values) {
#pragma unroll 8
    for (int i = 0; i < 16 * kCount; ++i) {
      const int row = StripAccumulator<kDim>::Row(i / 2 % 8),
                column = 2 * StripAccumulator<kDim>::PairIndex(i / 16) + i % 2;
      if (row >= rows || column >= columns) continue;
      float& held = data[row * row_stride + column * column_stride];
      (kStores ? held : values[i]) = kStores ? values[i] : held;
    }
  }

  __device__ float* SummaryOf(int64_t other) const {
    return params_.summaries + w.PartRow(other, slice, head) * Carry<kDim>::kFloats * kThreads +
           threadIdx.x;
  }

  __device__ uint4* Saved(int chunk) const {
    const int parts = w.heads * w.slices, own = blockIdx.x - slot * parts;
    const int64_t token = (span.batch * parts + own) * w.seq_len + span.begin + chunk * kChunk;
    return static_cast<uint4*>(w.saved.data) + token * kSavedVectors;
  }

  const ChunkedParams& params_;
  Cursor* const cursors_;
  const ChunkScalars* const scalars_;
};

}  // namespace seqfuse::gpu::mamba3
