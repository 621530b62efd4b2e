// What a block of the gradient kernel loads and stores.
//
// A block takes one chunk of one key head at a time, and its value heads in turn. It asks L2 for
// the next head's data while it works on one, so that its own loads are short.
#pragma once
#ifndef VNOPRE
#define VNOPRE 0
#endif

#include "kernels/fusion/gpu/gated_delta/workspace.cuh"
#include "kernels/fusion/gpu/scan/token_copy.cuh"

namespace seqfuse::gpu::gated_delta {

// The tensors that a block copies, in the order of GradParams::views. The first four have key
// heads.
enum GradOperand { kQIn, kKIn, kQGrad, kKGrad, kGIn, kGGrad, kW, kYGrad, kZ, kGradOperands };

struct GradParams {
  Problem problem;
  Spans spans;
  Scalars scalars;
  TokenView views[kGradOperands];  // Z lies in v's gradient; a head's g is absent
  void *states, *state_grads;      // the checkpoints
  float* bias_parts;               // [slots of chunks, heads, GateDim()], zeros or null
  float* a_log_parts;              // [slots of chunks, key tiles or 1, heads], likewise
  int64_t key_tasks;               // slots of chunks, times key heads
  int slices, stages, gate_bytes;
};

// One value head of one chunk.
struct GradTask {
  int64_t key_task, slot, sequence;
  Coord start;
  int tokens;     // 0 after the block's last task
  bool is_first;  // of its key head
  uint64_t skipped;
  TokenIterator iterators[kGradOperands];
};

template <int kKeys>
struct alignas(1024) GradVectors {
  ChunkScalars scalars;
  ChunkSlopes slopes;
  GradTask tasks[2];
  float norms[2][kChunk];    // the reciprocals of q's and k's
  float own_scores[kChunk];  // the diagonal of dM
  float beta_grads[kChunk];
  // Each key tile's part of a head's dg: at the chunk's start, and what it falls by after a token.
  float starts[kKeys / 16];
  alignas(8) float drops[kKeys / 16][kChunk];
};

template <typename T, int kKeys>
class GradBlock {
 public:
  static constexpr int kWarps = kKeys == 64 ? 4 : 8, kThreads = kWarps * kWarpSize;
  static constexpr int kFixedBytes = sizeof(GradVectors<kKeys>) + Matrix<T>::Bytes(2 * kKeys);
  static constexpr int kStageBytes = Matrix<T>::Bytes(3 * kSlice);
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kKeyPanels = kKeys / Matrix<T>::kPanelColumns,
                       kSlicePanels = kSlice / Matrix<T>::kPanelColumns;
  using Copy = TokenCopy<kChunk, kThreads, 8>;

  __device__ explicit GradBlock(const GradParams& params)
      : params(params),
        p(params.problem),
        vectors(*reinterpret_cast<GradVectors<kKeys>*>(DynamicShared())) {}

  // q and k are normalised. These three are replaced by their gradients.
  __device__ Matrix<T> Queries() const { return {reinterpret_cast<char*>(&vectors + 1)}; }
  __device__ Matrix<T> Keys() const { return Queries().From(kKeys); }
  __device__ char* Gates() const { return Keys().From(kKeys).memory; }
  __device__ bool HasWideGates() const { return p.in.g.values.dtype == DType::kFloat32; }

  __device__ Matrix<T> ValuesOf(int slice, GradOperand which) const {
    return Matrix<T>{Gates() + params.gate_bytes + (slice & params.stages - 1) * kStageBytes}.From(
        (which - kW) * kSlice);
  }

  // dM and dL, once the values have been used.
  __device__ Matrix<T> ScoreGrads() const { return ValuesOf(0, kW); }
  __device__ Matrix<T> GramGrads() const { return ValuesOf(0, kYGrad); }

  __device__ const GradTask& Task() const { return vectors.tasks[parity_]; }
  __device__ const GradTask& NextTask() const { return vectors.tasks[!parity_]; }

  // A few threads call it, since its 64-bit arithmetic would hold all up. A barrier must follow.
  __device__ __forceinline__ void FindNextTask(bool is_first) const {
    const int operand = threadIdx.x;
    if (operand >= kGradOperands) return;
    int64_t key_task = is_first ? int64_t{blockIdx.x} - gridDim.x : Task().key_task;
    int64_t slot = Task().slot, sequence = Task().sequence;
    Coord start = Task().start;
    int tokens = Task().tokens;
    const bool starts_keys = is_first || uint32_t(++start.head) % p.HeadsPerKey() == 0;
    if (starts_keys) tokens = 0;
    while (tokens <= 0 && (key_task += gridDim.x) < params.key_tasks) {
      slot = key_task / p.key_heads;
      const Span span = params.spans.AtSlot(slot, kChunk);
      sequence = span.sequence;
      start = {span.batch, span.begin, (key_task - slot * p.key_heads) * p.HeadsPerKey()};
      tokens = max(span.end - span.begin, int64_t{0});
    }
    GradTask& next = vectors.tasks[!parity_];
    next.iterators[operand] =
        TokenIterator::Of(params.views[operand], operand < kGIn ? p.OfKeys(start) : start, 0,
                          operand < kW ? p.key_dim : p.value_dim);
    if (operand > 0) return;
    next.key_task = key_task;
    next.slot = slot;
    next.sequence = sequence;
    next.start = start;
    next.tokens = tokens;
    next.is_first = starts_keys;
    next.skipped = p.mask.data && tokens ? params.scalars.chunks[ChunkHead(next)].skipped : 0;
  }

  // Returns false if there is none.
  __device__ bool StartNextTask() {
    parity_ = !parity_;
    kept_ = Copy::KeptOf(Task().skipped);
    return Task().tokens > 0;
  }

  __device__ __forceinline__ void PrefetchTokens() const {
    const GradTask& task = NextTask();
    const uint32_t t = threadIdx.x % kChunk;
    if (VNOPRE || t >= task.tokens) return;
#pragma unroll
    for (const GradOperand operand : {kQIn, kKIn, kGIn, kW, kYGrad, kZ}) {
      const TokenIterator tokens = task.iterators[operand];
      if (operand <= kKIn && !task.is_first) continue;
#pragma unroll 1
      for (int line = threadIdx.x / kChunk; 8 * line < tokens.vectors; line += kThreads / kChunk)
        PrefetchToL2(tokens.base + uint64_t{t} * tokens.stride + 128 * line);
    }
  }

  __device__ __forceinline__ void PrefetchCheckpoints() const {
    if (VNOPRE || NextTask().tokens == 0) return;
    const int bytes = params.slices * Matrix<T>::Bytes(kKeys);
    const int64_t first = ChunkHead(NextTask()) * bytes;
#pragma unroll 1
    for (int at = 128 * threadIdx.x; at < bytes; at += 128 * kThreads) {
      PrefetchToL2(static_cast<char*>(params.states) + first + at);
      PrefetchToL2(static_cast<char*>(params.state_grads) + first + at);
    }
  }

  // A tile of keys in a slice, with a value channel in each row.
  __device__ __forceinline__ Fragments<T, 4> LoadCheckpoint(void* checkpoints, int slice,
                                                            int tile) const {
    const Fragment<T>* own =
        CheckpointOf<T, kKeys>(checkpoints, ChunkHead(Task()), params.slices, slice) +
        tile * kWarpgroupSize + LaneIndex();
    return Fragments<T, 4>::From([&](int i) { return own[i * kWarpSize]; });
  }

  // These two only start to load.
  __device__ __forceinline__ void LoadValues(int slice) const {
    const Copy copies[] = {CopyOf(kW), CopyOf(kYGrad), CopyOf(kZ)};
#pragma unroll
    for (int i = 0; i < 3 * kSlicePanels; ++i) {
      copies[i / kSlicePanels].Load(Copy::Own(ValuesOf(slice, kW).Panel(i)),
                                    slice * kSlicePanels + i % kSlicePanels, kept_);
    }
  }

  __device__ __forceinline__ void LoadGatesAndScalars() const {
    const auto load = [&](auto& to, const auto* from) {
      static_assert(sizeof(to) / 16 <= kThreads);
      if (threadIdx.x < sizeof(to) / 16)
        CpAsync(reinterpret_cast<uint4*>(&to) + threadIdx.x,
                reinterpret_cast<const uint4*>(from + ChunkHead(Task())) + threadIdx.x, true);
    };
    load(vectors.scalars, params.scalars.chunks);
    load(vectors.slopes, params.scalars.slopes);
    const Copy copy = CopyOf(kGIn);
#pragma unroll 1
    for (int panel = 0; panel < params.gate_bytes / kPanelBytes; ++panel)
      copy.Load(Copy::Own(Matrix<T>{Gates()}.Panel(panel)), panel, kept_);
  }

  // The thread's vectors of q or k. Eight lanes share a token.
  struct Rows {
    typename Copy::Vectors panels[kKeyPanels];
  };

  // Zeros unless `wanted`.
  __device__ __forceinline__ Rows LoadRows(int operand, bool wanted = true) const {
    const Copy copy = CopyOf(operand);
    Rows rows;
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel)
      rows.panels[panel] = copy.Load(panel, wanted ? kept_ : 0);
    return rows;
  }

  // Puts q or k in its matrix.
  __device__ __forceinline__ void Normalise(int operand, const Rows& rows) const {
#pragma unroll
    for (int i = 0; i < Copy::kCount; ++i) {
      const float squares = Dot(rows, rows, i),
                  norm = p.normalises ? rsqrtf(squares + float(kNormEpsilon)) : 1;
      if (threadIdx.x % 8 == 0) vectors.norms[operand][Token(i)] = norm;
#pragma unroll
      for (int panel = 0; panel < kKeyPanels; ++panel)
        Copy::Own(Queries().Panel(operand * kKeyPanels + panel))[i * kThreads] =
            Scaled(rows.panels[panel].of[i], norm);
    }
  }

  // Turns the thread's own vectors of Z into dV.
  __device__ __forceinline__ void StoreValueGrads(int slice) const {
    const Copy copy = CopyOf(kZ);
#pragma unroll
    for (int panel = 0; panel < kSlicePanels; ++panel) {
      auto own = Copy::Read(Copy::Own(ValuesOf(slice, kZ).Panel(panel)));
#pragma unroll
      for (int i = 0; i < Copy::kCount; ++i)
        own.of[i] = Scaled(own.of[i], vectors.scalars.beta[Token(i)]);
      copy.Store(own, slice * kSlicePanels + panel);
    }
  }

  __device__ __forceinline__ void StoreGateGrads() const {
    const Copy copy = CopyOf(kGGrad);
#pragma unroll 2
    for (int panel = 0; panel < params.gate_bytes / kPanelBytes; ++panel)
      copy.Store(Copy::Read(Copy::Own(Matrix<T>{Gates()}.Panel(panel))), panel);
  }

  // Takes the gradient of q or k, times `factor`, back through the norm of `raw`, and adds it to
  // the `sums` of the key head's earlier value heads.
  __device__ __forceinline__ void StoreKeyGrads(int operand, const Rows& raw, Rows sums,
                                                float factor) const {
    Rows own;
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel)
      own.panels[panel] = Copy::Read(Copy::Own(Queries().Panel(operand * kKeyPanels + panel)));
#pragma unroll
    for (int i = 0; i < Copy::kCount; ++i) {
      const float norm = vectors.norms[operand][Token(i)], along = norm * norm * Dot(raw, own, i);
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
    const Copy copy = CopyOf(kQGrad + operand);
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) copy.Store(sums.panels[panel], panel);
  }

  const GradParams& params;
  const Problem& p;
  GradVectors<kKeys>& vectors;

 private:
  using Vector = AlignedVector<T, kWidth>;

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

  __device__ static int Token(int i) { return Copy::Row() + i * Copy::kRows; }
  __device__ Copy CopyOf(int operand) const {
    return {Task().iterators[operand], 0, Task().tokens};
  }

  __device__ int64_t ChunkHead(const GradTask& task) const {
    return task.slot * p.heads + task.start.head;
  }

  bool parity_ = false;
  uint32_t kept_;  // a bit for each of the thread's tokens
};

}  // namespace seqfuse::gpu::gated_delta
