// What a block of the gradient kernel loads and stores.
//
// A block takes one chunk of one key head at a time, and its value heads in turn. It asks L2 for
// the next head's data while it works on one, so that its own loads are short.
#pragma once

#include "kernels/fusion/gpu/gated_delta/pipeline.cuh"

namespace seqfuse::gpu::gated_delta {

struct GradParams {
  Problem problem;
  Spans spans;
  Scalars scalars;
  TokenView w;                 // Z lies in v's gradient
  void *states, *state_grads;  // the checkpoints
  float* bias_parts;           // [slots of chunks, heads, GateDim()], zeros or null
  float* a_log_parts;          // [slots of chunks, key tiles or 1, heads], likewise
  int slices, stages, gate_bytes;
};

template <int kKeys>
struct alignas(1024) GradVectors {
  ChunkScalars scalars;
  ChunkSlopes slopes;
  float own_scores[kChunk];  // the diagonal of dM
  float beta_grads[kChunk];
  // Each key tile's part of a head's dg: at the chunk's start, and what it falls by after a token.
  float starts[kKeys / 16], drops[kKeys / 16][kChunk];
};

// One value head of one chunk.
struct GradTask {
  int64_t key_task, slot, sequence;
  Coord start;
  int tokens = 0;  // 0 after the block's last task
};

template <typename T, int kKeys>
class GradBlock {
 public:
  static constexpr int kWarps = kKeys == 64 ? 4 : 8, kThreads = kWarps * kWarpSize;
  static constexpr int kFixedBytes = sizeof(GradVectors<kKeys>) + Matrix<T>::Bytes(2 * kKeys);
  static constexpr int kStageBytes = Matrix<T>::Bytes(3 * kSlice);
  enum Values { kW, kYGrad, kZ };

  __device__ explicit GradBlock(const GradParams& params)
      : params(params),
        p(params.problem),
        vectors(*reinterpret_cast<GradVectors<kKeys>*>(DynamicShared())) {}

  // q and k are normalised. These three are replaced by their gradients.
  __device__ Matrix<T> Queries() const { return {reinterpret_cast<char*>(&vectors + 1)}; }
  __device__ Matrix<T> Keys() const { return Queries().From(kKeys); }
  __device__ char* Gates() const { return Keys().From(kKeys).memory; }
  __device__ bool HasWideGates() const { return p.in.g.values.dtype == DType::kFloat32; }

  __device__ Matrix<T> ValuesOf(int slice, Values which) const {
    return Matrix<T>{Gates() + params.gate_bytes + (slice & params.stages - 1) * kStageBytes}.From(
        which * kSlice);
  }

  // dM and dL, once the values have been used.
  __device__ Matrix<T> ScoreGrads() const { return ValuesOf(0, kW); }
  __device__ Matrix<T> GramGrads() const { return ValuesOf(0, kYGrad); }

  // The first task from this key head of a chunk on.
  __device__ GradTask FirstFrom(int64_t key_task) const {
    for (const int64_t count = params.spans.Slots(kChunk) * p.key_heads; key_task < count;
         key_task += gridDim.x) {
      const int64_t slot = key_task / p.key_heads;
      const Span span = params.spans.AtSlot(slot, kChunk);
      const Coord start{span.batch, span.begin, (key_task - slot * p.key_heads) * p.HeadsPerKey()};
      if (span.begin < span.end)
        return {key_task, slot, span.sequence, start, int(span.end - span.begin)};
    }
    return {};
  }

  __device__ GradTask After(GradTask task) const {
    return uint32_t(++task.start.head) % p.HeadsPerKey() ? task
                                                         : FirstFrom(task.key_task + gridDim.x);
  }

  __device__ void Start(const GradTask& task) {
    task_ = task;
    const uint64_t skipped = p.mask.data ? params.scalars.chunks[ChunkHead(task)].skipped : 0;
    kept_ = 0;
#pragma unroll
    for (int i = 0; i < Copy::kCount; ++i)
      kept_ |= (~skipped >> (Copy::Row() + i * Copy::kRows) & 1) << i;
  }

  __device__ const GradTask& Task() const { return task_; }

  __device__ __forceinline__ void PrefetchTokens(const GradTask& task) const {
    const auto prefetch = [&](const TokenView& view, const Coord& start, int channels) {
      const TokenIterator tokens = TokenIterator::Of(view, start, 0, channels);
      const uint32_t t = threadIdx.x % kChunk;
#pragma unroll 1
      for (int line = threadIdx.x / kChunk; t < task.tokens && 8 * line < tokens.vectors;
           line += kThreads / kChunk)
        PrefetchToL2(tokens.base + uint64_t{t} * tokens.stride + 128 * line);
    };
    if (task.key_task != task_.key_task) {
      prefetch(p.in.q, p.OfKeys(task.start), p.key_dim);
      prefetch(p.in.k, p.OfKeys(task.start), p.key_dim);
    }
    if (p.per_channel) prefetch(p.in.g, task.start, p.key_dim);
    prefetch(params.w, task.start, p.value_dim);
    prefetch(p.y, task.start, p.value_dim);
    prefetch(p.grads.v, task.start, p.value_dim);
  }

  __device__ __forceinline__ void PrefetchCheckpoints(const GradTask& task) const {
    constexpr int kLines = Shape<T, kKeys>::kCheckpointVectors / 8;
#pragma unroll 1
    for (int line = threadIdx.x; task.tokens && line < kLines * params.slices; line += kThreads) {
      PrefetchToL2(reinterpret_cast<char*>(Checkpoint(params.states, task, 0)) + 128 * line);
      PrefetchToL2(reinterpret_cast<char*>(Checkpoint(params.state_grads, task, 0)) + 128 * line);
    }
  }

  // A tile of keys in a slice, with a value channel in each row.
  __device__ __forceinline__ Fragments<T, 4> LoadCheckpoint(void* checkpoints, int slice,
                                                            int tile) const {
    const Fragment<T>* own =
        Checkpoint(checkpoints, task_, slice) + tile * kWarpgroupSize + LaneIndex();
    return Fragments<T, 4>::From([&](int i) { return own[i * kWarpSize]; });
  }

  // These two only start to load.
  __device__ __forceinline__ void LoadValues(int slice) const {
    const auto load = [&](const TokenView& view, Values which) {
      const Copy copy = CopyOf(view, task_.start, slice * kSlice, p.value_dim);
#pragma unroll
      for (int panel = 0; panel < kSlicePanels; ++panel)
        copy.Load(Copy::Own(ValuesOf(slice, which).Panel(panel)), panel, kept_);
    };
    load(params.w, kW);
    load(p.y, kYGrad);
    load(p.grads.v, kZ);
  }

  __device__ __forceinline__ void LoadGatesAndScalars() const {
    const auto load = [&](auto& to, const auto* from) {
      static_assert(sizeof(to) / 16 <= kThreads);
      if (threadIdx.x < sizeof(to) / 16)
        CpAsync(reinterpret_cast<uint4*>(&to) + threadIdx.x,
                reinterpret_cast<const uint4*>(from + ChunkHead(task_)) + threadIdx.x, true);
    };
    load(vectors.scalars, params.scalars.chunks);
    load(vectors.slopes, params.scalars.slopes);
    const Copy copy = CopyOf(p.in.g, task_.start, 0, p.key_dim);
#pragma unroll 1
    for (int panel = 0; panel < params.gate_bytes / kPanelBytes; ++panel)
      copy.Load(Copy::Own(Matrix<T>{Gates()}.Panel(panel)), panel, kept_);
  }

  __device__ __forceinline__ void LoadQueriesAndKeys() const {
    const Rows queries = LoadRows(p.in.q), keys = LoadRows(p.in.k);
    const auto normalise = [&](const Rows& rows, Matrix<T> to) {
#pragma unroll
      for (int i = 0; i < Copy::kCount; ++i) {
        const float norm = p.normalises ? NormOf(rows, i) : 1;
#pragma unroll
        for (int panel = 0; panel < kKeyPanels; ++panel)
          Copy::Own(to.Panel(panel))[i * kThreads] = Scaled(rows.panels[panel].of[i], norm);
      }
    };
    normalise(queries, Queries());
    normalise(keys, Keys());
  }

  // Turns the thread's own vectors of Z into dV.
  __device__ __forceinline__ void StoreValueGrads(int slice) const {
    const Copy copy = CopyOf(p.grads.v, task_.start, slice * kSlice, p.value_dim);
#pragma unroll
    for (int panel = 0; panel < kSlicePanels; ++panel) {
      auto own = Copy::Read(Copy::Own(ValuesOf(slice, kZ).Panel(panel)));
#pragma unroll
      for (int i = 0; i < Copy::kCount; ++i)
        own.of[i] = Scaled(own.of[i], vectors.scalars.beta[Copy::Row() + i * Copy::kRows]);
      copy.Store(own, panel);
    }
  }

  __device__ __forceinline__ void StoreGateGrads() const {
    const Copy copy = CopyOf(p.grads.g, task_.start, 0, p.key_dim);
#pragma unroll 2
    for (int panel = 0; panel < params.gate_bytes / kPanelBytes; ++panel)
      copy.Store(Copy::Read(Copy::Own(Matrix<T>{Gates()}.Panel(panel))), panel);
  }

  // Takes the gradient of q or k, times `factor`, back through the norm, and adds it to that of the
  // key head's earlier value heads.
  __device__ __forceinline__ void StoreKeyGrads(const TokenView& input, const TokenView& output,
                                                Matrix<T> grads, float factor) const {
    const Rows raw = LoadRows(p.normalises ? input : TokenView{});
    Rows sums = LoadRows(uint32_t(task_.start.head) % p.HeadsPerKey() ? output : TokenView{}), own;
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel)
      own.panels[panel] = Copy::Read(Copy::Own(grads.Panel(panel)));
#pragma unroll
    for (int i = 0; i < Copy::kCount; ++i) {
      const float norm = p.normalises ? NormOf(raw, i) : 1, along = norm * norm * Dot(raw, own, i);
#pragma unroll
      for (int panel = 0; panel < kKeyPanels; ++panel) {
        Floats sum = Widen(sums.panels[panel].of[i]);
        const Floats x = Widen(raw.panels[panel].of[i]), grad = Widen(own.panels[panel].of[i]);
#pragma unroll
        for (int c = 0; c < kWidth; ++c)
          sum.of[c] += factor * norm * (grad.of[c] - along * x.of[c]);
        sums.panels[panel].of[i] = BitCast<uint4>(Vector::Round(sum.of));
      }
    }
    const Copy copy = CopyOf(output, p.OfKeys(task_.start), 0, p.key_dim);
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) copy.Store(sums.panels[panel], panel);
  }

  const GradParams& params;
  const Problem& p;
  GradVectors<kKeys>& vectors;

 private:
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kKeyPanels = kKeys / Matrix<T>::kPanelColumns,
                       kSlicePanels = kSlice / Matrix<T>::kPanelColumns;
  using Copy = TokenCopy<kChunk, kThreads, 8>;
  using Vector = AlignedVector<T, kWidth>;

  // The thread's vectors of q or k. Eight lanes share a token.
  struct Rows {
    typename Copy::Vectors panels[kKeyPanels];
  };

  struct Floats {
    float of[kWidth];
  };

  __device__ static Floats Widen(const uint4& words) {
    Floats floats;
    BitCast<Vector>(words).Widen(floats.of);
    return floats;
  }

  __device__ static uint4 Scaled(const uint4& words, float factor) {
    Floats floats = Widen(words);
#pragma unroll
    for (float& value : floats.of) value *= factor;
    return BitCast<uint4>(Vector::Round(floats.of));
  }

  __device__ static float Dot(const Rows& a, const Rows& b, int i) {
    float sum = 0;
#pragma unroll
    for (int c = 0; c < kKeyPanels * kWidth; ++c)
      sum += Widen(a.panels[c / kWidth].of[i]).of[c % kWidth] *
             Widen(b.panels[c / kWidth].of[i]).of[c % kWidth];
    return GroupSum(sum, 8);
  }

  // Its reciprocal.
  __device__ static float NormOf(const Rows& rows, int i) {
    return rsqrtf(Dot(rows, rows, i) + float(kNormEpsilon));
  }

  __device__ Copy CopyOf(const TokenView& view, const Coord& start, int first, int end) const {
    return {TokenIterator::Of(view, start, first, end), 0, task_.tokens};
  }

  __device__ __forceinline__ Rows LoadRows(const TokenView& view) const {
    const Copy copy = CopyOf(view, p.OfKeys(task_.start), 0, p.key_dim);
    Rows rows;
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) rows.panels[panel] = copy.Load(panel, kept_);
    return rows;
  }

  __device__ int64_t ChunkHead(const GradTask& task) const {
    return task.slot * p.heads + task.start.head;
  }

  __device__ Fragment<T>* Checkpoint(void* checkpoints, const GradTask& task, int slice) const {
    return CheckpointOf<T, kKeys>(checkpoints, ChunkHead(task), params.slices, slice);
  }

  GradTask task_;
  uint32_t kept_;  // a bit for each of the thread's tokens
};

}  // namespace seqfuse::gpu::gated_delta
