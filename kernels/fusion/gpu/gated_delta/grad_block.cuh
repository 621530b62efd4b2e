// What a block of the gradient kernel loads and stores.
//
// A block takes one chunk of one key head at a time, and its value heads in turn. Each load for the
// next task starts as soon as there is room for it.
#pragma once
#ifndef VNOPRE
#define VNOPRE 0
#endif

#include "kernels/fusion/gpu/gated_delta/grad_tasks.cuh"
#include "kernels/fusion/gpu/gated_delta/workspace.cuh"

namespace seqfuse::gpu::gated_delta {

struct GradParams {
  Problem problem;
  Scalars scalars;
  const GradTask* tasks;
  void *states, *state_grads;  // the checkpoints
  float* bias_parts;           // [slots of chunks, heads, GateDim()], zeros or null
  float* a_log_parts;          // [slots of chunks, key tiles or 1, heads], likewise
  int slices, stages, gate_bytes;
};

struct LoadedTask : GradTask {
  ChunkScalars scalars;
  ChunkSlopes slopes;
};

template <int kKeys>
struct alignas(1024) GradVectors {
  LoadedTask tasks[3];
  float biases[kKeys];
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
    return Stages().From((slice & (params.stages - 1)) * kStageColumns + (which - kW) * kSlice);
  }

  __device__ Matrix<T> ScoreGrads() const {
    return Stages().From((params.stages - 1) * 2 * kStageColumns);
  }
  __device__ Matrix<T> GramGrads() const { return ScoreGrads().From(kChunk); }

  // The present task, or one of the next two.
  __device__ LoadedTask& Task(int ahead = 0) const {
    return vectors.tasks[present_ + ahead - (present_ + ahead < 3 ? 0 : 3)];
  }
  __device__ void Advance() { present_ = present_ < 2 ? present_ + 1 : 0; }

  // Starts to load the task that is so far ahead.
  __device__ void LoadTask(int64_t index, int ahead) const {
    LoadStruct<GradTask>(Task(ahead), params.tasks[index]);
  }

  // Asks L2 for what is loaded into registers, which leaves less time to wait.
  __device__ __forceinline__ void Prefetch(const GradTask& task) const {
    const int bytes = params.slices * Matrix<T>::Bytes(kKeys);
#pragma unroll 1
    for (int at = 128 * threadIdx.x; at < bytes; at += 128 * kThreads) {
      PrefetchToL2(static_cast<char*>(params.states) + task.index * bytes + at);
      PrefetchToL2(static_cast<char*>(params.state_grads) + task.index * bytes + at);
    }
    const TokenIterator tokens = task.iterators[threadIdx.x / kChunk % 2];
    const uint32_t t = threadIdx.x % kChunk;
#pragma unroll 1
    for (int line = threadIdx.x / (2 * kChunk);
         task.is_first && t < task.tokens && 8 * line < tokens.vectors;
         line += kThreads / (2 * kChunk))
      PrefetchToL2(tokens.base + uint64_t{t} * tokens.stride + 128 * line);
  }

  // A tile of keys in a slice of S and of G, with a value channel in each row.
  struct Checkpoints {
    Fragments<T, 4> states, grads;
  };

  __device__ __forceinline__ Checkpoints LoadCheckpoints(const GradTask& task, int slice,
                                                         int tile) const {
    const auto load = [&](void* checkpoints) {
      const Fragment<T>* own =
          CheckpointOf<T, kKeys>(checkpoints, task.index, params.slices, slice) +
          tile * kWarpgroupSize + LaneIndex();
      return Fragments<T, 4>::From([&](int i) { return own[i * kWarpSize]; });
    };
    return {load(params.states), load(params.state_grads)};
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

  __device__ __forceinline__ void LoadGatesAndScalars(LoadedTask& task) const {
    LoadStruct(task.scalars, params.scalars.chunks[task.index]);
    LoadStruct(task.slopes, params.scalars.slopes[task.index]);
    const Copy copy = CopyFrom(task, kGIn);
    const uint32_t kept = Copy::KeptOf(task.skipped);
#pragma unroll 1
    for (int panel = 0; panel < params.gate_bytes / kPanelBytes; ++panel)
      copy.Load(Copy::Own(Matrix<T>{Gates()}.Panel(panel)), panel, kept);
  }

  // The thread's channel of dt_bias.
  __device__ float LoadBias() const {
    static_assert(kKeys <= kThreads);
    return threadIdx.x < p.key_dim ? p.in.dt_bias.Load<float>(Task().start, threadIdx.x) : 0;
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
      float norm = p.normalises && !Task().is_first ? vectors.norms[operand][Token(i)] : 1;
      if (p.normalises && Task().is_first) {
        norm = rsqrtf(Dot(rows, rows, i) + float(kNormEpsilon));
        if (threadIdx.x % 8 == 0) vectors.norms[operand][Token(i)] = norm;
      }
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
        own.of[i] = Scaled(own.of[i], params.scalars.grad_unit * Task().scalars.beta[Token(i)]);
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

  // Adds the gradient of q or k, times `factor`, to the `sums` of the key head's earlier value
  // heads. The last one takes the sums back through the norm of `raw`.
  __device__ __forceinline__ void StoreKeyGrads(int operand, const Rows& raw, Rows sums,
                                                float factor) const {
#pragma unroll
    for (int i = 0; i < Copy::kCount; ++i) {
      Floats grads[kKeyPanels];
#pragma unroll
      for (int panel = 0; panel < kKeyPanels; ++panel) {
        grads[panel] =
            Widen(Copy::Own(Queries().Panel(operand * kKeyPanels + panel))[i * kThreads]);
      }
      const auto for_values = [&](const Rows& rows, const auto& visit) {
#pragma unroll
        for (int c = 0; c < kKeyPanels * kWidth; ++c)
          visit(grads[c / kWidth].of[c % kWidth],
                Widen(rows.panels[c / kWidth].of[i]).of[c % kWidth]);
      };
      for_values(sums, [&](float& grad, float) { grad *= factor; });
      if (!Task().is_first) for_values(sums, [&](float& grad, float sum) { grad += sum; });
      if (Task().is_last && p.normalises) {
        float along = 0;
        for_values(raw, [&](float grad, float x) { along += grad * x; });
        const float norm = vectors.norms[operand][Token(i)];
        along = norm * norm * norm * GroupSum(along, 8);
        for_values(raw, [&](float& grad, float x) { grad = norm * grad - along * x; });
      }
#pragma unroll
      for (int panel = 0; panel < kKeyPanels; ++panel)
        sums.panels[panel].of[i] = BitCast<uint4>(Vector::Round(grads[panel].of));
    }
    const Copy copy = CopyTo(kQGrad + operand);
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
  __device__ Copy CopyTo(int operand) const {
    return {Task().iterators[operand], 0, uint32_t(Task().tokens)};
  }

  __device__ static Copy CopyFrom(const GradTask& task, int operand) {
    return {task.iterators[operand], 0, kChunk};
  }
  __device__ Matrix<T> Stages() const { return {Gates() + params.gate_bytes}; }

  int present_ = 0;
};

}  // namespace seqfuse::gpu::gated_delta
