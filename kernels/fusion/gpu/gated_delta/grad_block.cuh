// What a block of the gradient kernel loads and stores.
//
// A block takes one chunk of one key head at a time, and its value heads in turn. Each load for the
// next task starts as soon as there is room for it. What a task leaves for a later one lies in a
// scratch, of which each thread reads only what it wrote itself.
#pragma once

#include "kernels/fusion/gpu/gated_delta/grad_tasks.cuh"
#include "kernels/fusion/gpu/gated_delta/workspace.cuh"

namespace seqfuse::gpu::gated_delta {

struct GradParams {
  Problem problem;
  Scalars scalars;
  GradTasks list;
  char* state_grads;   // their checkpoints
  char* scratch;       // [blocks, ScratchBytes()], or null for shared memory
  float* bias_parts;   // [slots of chunks, heads, GateDim()], zeros or null
  float* a_log_parts;  // [slots of chunks, key tiles or 1, heads], likewise
  int slices, stages, gate_bytes;
};

template <int kKeys>
struct alignas(1024) GradVectors {
  GradTask tasks[3];
  ChunkScalars scalars[2];  // of this task and the next
  GradScalars grad_scalars[2];
  char *carried, *sums;  // the scratch's two parts
  alignas(16) float biases[kKeys];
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
  static constexpr int kStageColumns = 3 * kSlice;
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kKeyPanels = kKeys / Matrix<T>::kPanelColumns,
                       kSlicePanels = kSlice / Matrix<T>::kPanelColumns;
  using Copy = TokenCopy<kChunk, kThreads, 8>;

  // Without g's. With one stage of values, dM and dL take its place.
  static constexpr int Bytes(int stages) {
    return sizeof(GradVectors<kKeys>) +
           Matrix<T>::Bytes(2 * kKeys + stages * kStageColumns + (stages - 1) * 2 * kChunk);
  }

  // The carried states of a key head's value heads, and the sums of their gradients of q and k.
  SEQFUSE_HOST_DEVICE static int64_t ScratchBytes(int64_t heads, int slices) {
    return (heads * slices + 2 * (heads > 1)) * Checkpoint<T, kKeys>::kSliceBytes;
  }

  __device__ explicit GradBlock(const GradParams& params)
      : params(params),
        p(params.problem),
        vectors(*reinterpret_cast<GradVectors<kKeys>*>(DynamicShared())) {
    const int64_t bytes = ScratchBytes(p.HeadsPerKey(), params.slices);
    if (threadIdx.x > 0) return;
    vectors.carried = params.scratch
                          ? params.scratch + blockIdx.x * bytes
                          : GramGrads().From(params.stages == 2 ? kChunk : 2 * kChunk).memory;
    vectors.sums = vectors.carried + bytes - 2 * Checkpoint<T, kKeys>::kSliceBytes;
  }

  // q and k are normalised. These three are replaced by their gradients, the first two after the
  // last value head.
  __device__ Matrix<T> Queries() const { return {reinterpret_cast<char*>(&vectors + 1)}; }
  __device__ Matrix<T> Keys() const { return Queries().From(kKeys); }
  __device__ char* Gates() const { return Keys().From(kKeys).memory; }
  __device__ bool HasWideGates() const { return p.in.g.values.dtype == DType::kFloat32; }

  __device__ Matrix<T> ValuesOf(int slice, GradOperand which) const {
    return Stages().From((slice & (params.stages - 1)) * kStageColumns + (which - kW) * kSlice);
  }

  __device__ Matrix<T> ScoreGrads() const {
    return Stages().From((params.stages - 1) * 2 * kStageColumns);
  }
  __device__ Matrix<T> GramGrads() const { return ScoreGrads().From(kChunk); }

  // The present task, or one of the next two.
  __device__ GradTask& Task(int ahead = 0) const { return vectors.tasks[(count_ + ahead) % 3]; }
  __device__ ChunkScalars& Scalars(int ahead = 0) const {
    return vectors.scalars[(count_ + ahead) % 2];
  }
  __device__ GradScalars& Factors(int ahead = 0) const {
    return vectors.grad_scalars[(count_ + ahead) % 2];
  }
  __device__ void Advance() { ++count_; }

  // Starts to load the task that is so far ahead.
  __device__ void LoadTask(int64_t index, int ahead) const {
    LoadStruct(Task(ahead), params.list.tasks[index]);
  }

  __device__ void LoadScalars(int ahead) const {
    LoadStruct(Scalars(ahead), params.scalars.chunks[Task(ahead).index]);
    LoadStruct(Factors(ahead), params.scalars.of_grads[Task(ahead).index]);
  }

  // A slice of S before a task's chunk, of S after it, and of G after it.
  using Slice = Checkpoint<T, kKeys>;

  __device__ Slice State(const GradTask& task, int slice) const {
    return task.state ? Slice{task.state} + slice : Carried(task, slice);
  }
  __device__ Slice Carried(const GradTask& task, int slice) const {
    return Slice{vectors.carried} + (task.member * params.slices + slice);
  }
  __device__ Slice StateGrad(const GradTask& task, int slice) const {
    return Slice{params.state_grads} + (task.index * params.slices + slice);
  }

  // The gradient of q or k from the key head's earlier value heads, with the tokens as columns.
  __device__ Slice Sums(int operand) const { return Slice{vectors.sums} + operand; }

  // Asks L2 for what is loaded late, which leaves less time to wait.
  __device__ __forceinline__ void Prefetch(const GradTask& task) const {
    const char* grads = StateGrad(task, 0).memory;
#pragma unroll 1
    for (int at = 128 * threadIdx.x; at < params.slices * Slice::kSliceBytes;
         at += 128 * kThreads) {
      if (task.state) PrefetchToL2(task.state + at);
      PrefetchToL2(grads + at);
    }
    if (task.is_first) PrefetchRows(task);
    if (params.gate_bytes) Prefetch(task, kGIn, threadIdx.x / kChunk, kThreads / kChunk);
  }

  __device__ __forceinline__ void PrefetchRows(const GradTask& task) const {
    Prefetch(task, threadIdx.x / kChunk % 2, threadIdx.x / kChunk / 2, kThreads / kChunk / 2);
  }

  // These two only start to load.
  __device__ __forceinline__ void LoadValues(const GradTask& task, int first_slice,
                                             int count) const {
    const uint32_t kept = Copy::KeptOf(task.skipped);
    const Copy copies[] = {CopyFrom(task, kW), CopyFrom(task, kYGrad), CopyFrom(task, kZ)};
#pragma unroll 1
    for (int slice = first_slice; slice < min(first_slice + count, params.slices); ++slice) {
#pragma unroll
      for (int i = 0; i < 3 * kSlicePanels; ++i) {
        copies[i / kSlicePanels].Load(Copy::Own(ValuesOf(slice, kW).Panel(i)),
                                      slice * kSlicePanels + i % kSlicePanels, kept);
      }
    }
  }

  __device__ __forceinline__ void LoadGates(const GradTask& task) const {
    const Copy copy = CopyFrom(task, kGIn);
    const uint32_t kept = Copy::KeptOf(task.skipped);
#pragma unroll 1
    for (int panel = 0; panel < params.gate_bytes / kPanelBytes; ++panel)
      copy.Load(Copy::Own(Matrix<T>{Gates()}.Panel(panel)), panel, kept);
  }

  // The thread's channel of dt_bias.
  __device__ float LoadBias(const GradTask& task) const {
    static_assert(kKeys <= kThreads);
    return threadIdx.x < p.key_dim ? p.in.dt_bias.Load<float>(task.start, threadIdx.x) : 0;
  }

  // The thread's vectors of q or k. Eight lanes share a token.
  struct Rows {
    typename Copy::Vectors panels[kKeyPanels];
  };

  __device__ __forceinline__ Rows LoadRows(const GradTask& task, int operand) const {
    const Copy copy = CopyFrom(task, operand);
    const uint32_t kept = Copy::KeptOf(task.skipped);
    Rows rows;
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) rows.panels[panel] = copy.Load(panel, kept);
    return rows;
  }

  // Puts q or k in its matrix.
  __device__ __forceinline__ void Normalise(int operand, const Rows& rows) const {
#pragma unroll
    for (int i = 0; i < Copy::kCount; ++i) {
      const float norm = p.normalises ? rsqrtf(Dot(rows, rows, i) + float(kNormEpsilon)) : 1;
      if (threadIdx.x % 8 == 0) vectors.norms[operand][Token(i)] = norm;
#pragma unroll
      for (int panel = 0; panel < kKeyPanels; ++panel)
        Copy::Own(Queries().Panel(operand * kKeyPanels + panel))[i * kThreads] =
            Scaled(rows.panels[panel].of[i], norm);
    }
  }

  // Turns the thread's own vectors of Z into dV.
  __device__ __forceinline__ void StoreValueGrads(int slice) const {
    const Copy copy = CopyTo(kZ);
#pragma unroll
    for (int panel = 0; panel < kSlicePanels; ++panel) {
      auto own = Copy::Read(Copy::Own(ValuesOf(slice, kZ).Panel(panel)));
#pragma unroll
      for (int i = 0; i < Copy::kCount; ++i)
        own.of[i] = Scaled(own.of[i], params.scalars.unit * Scalars().beta[Token(i)]);
      copy.Store(own, slice * kSlicePanels + panel);
    }
  }

  __device__ __forceinline__ void StoreGateGrads() const {
    const Copy copy = CopyTo(kGGrad);
    const uint32_t kept = Copy::KeptOf(Task().skipped);
#pragma unroll 1
    for (int panel = 0; panel < params.gate_bytes / kPanelBytes; ++panel) {
      auto own = Copy::Read(Copy::Own(Matrix<T>{Gates()}.Panel(panel)));
#pragma unroll
      for (int i = 0; i < Copy::kCount; ++i) own.of[i] = kept >> i & 1 ? own.of[i] : uint4{};
      copy.Store(own, panel);
    }
  }

  // Takes the gradient of q or k back through the norm of `raw`.
  __device__ __forceinline__ void StoreKeyGrads(int operand, const Rows& raw) const {
    Rows grads;
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel)
      grads.panels[panel] = Copy::Read(Copy::Own(Queries().Panel(operand * kKeyPanels + panel)));
#pragma unroll
    for (int i = 0; p.normalises && i < Copy::kCount; ++i) {
      const float norm = vectors.norms[operand][Token(i)];
      const float along = norm * norm * norm * Dot(grads, raw, i);
#pragma unroll
      for (int panel = 0; panel < kKeyPanels; ++panel) {
        Floats floats = Widen(grads.panels[panel].of[i]);
#pragma unroll
        for (int c = 0; c < kWidth; ++c)
          floats.of[c] = norm * floats.of[c] - along * Widen(raw.panels[panel].of[i]).of[c];
        grads.panels[panel].of[i] = BitCast<uint4>(Vector::Round(floats.of));
      }
    }
    const Copy copy = CopyTo(kQGrad + operand);
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) copy.Store(grads.panels[panel], panel);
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

  // Every `jump`-th line of 128 bytes of the thread's token.
  __device__ static void Prefetch(const GradTask& task, int operand, int first_line, int jump) {
    const TokenIterator tokens = task.iterators[operand];
    const uint32_t t = threadIdx.x % kChunk;
#pragma unroll 1
    for (int line = first_line; t < task.tokens && 8 * line < tokens.vectors; line += jump)
      PrefetchToL2(tokens.base + uint64_t{t} * tokens.stride + 128 * line);
  }

  __device__ static int Token(int i) { return Copy::Row() + i * Copy::kRows; }
  __device__ Copy CopyTo(int operand) const {
    return {Task().iterators[operand], 0, uint32_t(Task().tokens)};
  }

  __device__ static Copy CopyFrom(const GradTask& task, int operand) {
    return {task.iterators[operand], 0, kChunk};
  }
  __device__ Matrix<T> Stages() const { return {Gates() + params.gate_bytes}; }

  unsigned count_ = 0;  // of the tasks so far
};

}  // namespace seqfuse::gpu::gated_delta
