// The state kernel's shared memory, and the loads that fill it.
//
// A chunk passes through one of a ring of stages: it is loaded, one warpgroup prepares it, and the
// others take their slices of the state through it. An mbarrier marks the end of each of these.
#pragma once

#include "kernels/funcs/ptx/named_barrier.cuh"
#include "kernels/funcs/tile/tensor_map.cuh"
#include "kernels/fusion/gpu/gated_delta/scalars.cuh"
#include "kernels/fusion/gpu/scan/affine_summary.cuh"
#include "kernels/fusion/gpu/scan/token_copy.cuh"

namespace seqfuse::gpu::gated_delta {

inline constexpr int kSlice = 64;  // the rows of the state that a warpgroup holds
inline constexpr int kMostStages = 3;

template <typename T, int kKeys>
struct Shape : AffineShape<kSlice, kKeys> {
  static constexpr int kChunk = gated_delta::kChunk, kKeyTiles = kKeys / 16;
  static constexpr int kMostSlices = kKeys == 256 ? 1 : 2;  // in a block, as the registers allow
  static constexpr int kCheckpointVectors = kSlice * kKeys * sizeof(T) / 16;
};

// A checkpoint is a slice of the state before a chunk, or of its gradient after the chunk, as the
// lanes hold it. They are [slots of chunks, heads, slices, key tiles, warps, lanes].
template <typename T, int kKeys>
__device__ Fragment<T>* CheckpointOf(void* checkpoints, int64_t chunk_head, int slices, int slice) {
  return static_cast<Fragment<T>*>(checkpoints) +
         (chunk_head * slices + slice) * (kKeys / 16) * kWarpgroupSize;
}

enum Operand { kQ, kK, kG, kValues, kOperands };

struct StateParams {
  TensorMap maps[kOperands];  // on Hopper
  Problem problem;
  Scalars scalars;
  TokenView operands[kOperands];  // the values are v or dy; an absent one is not loaded
  TokenView out;                  // y, W or Z
  void* checkpoints;              // null if `out` is y
  int stages, stage_bytes, gate_bytes;
};

// What a stage holds beside its matrices, in prepare.cuh's terms.
template <int kKeys>
struct alignas(1024) StageVectors {
  ChunkScalars scalars;
  float key_factors[kChunk], query_factors[kChunk], update_factors[kChunk];
  float key_norms[kChunk];                  // their reciprocals
  float decays[kKeys], decay_rests[kKeys];  // of the whole chunk, and what rounding took from those
};

template <typename T, int kKeys>
struct Stage {
  static constexpr int kKeyBytes = Matrix<T>::Bytes(kKeys), kSquareBytes = Matrix<T>::Bytes(64);
  static constexpr int kFixedBytes = 2 * kKeyBytes + 2 * kSquareBytes + sizeof(StageVectors<kKeys>);

  char* memory;
  int gate_bytes;

  __device__ Matrix<T> Queries() const { return {memory}; }
  __device__ Matrix<T> Keys() const { return {memory + kKeyBytes}; }
  __device__ Matrix<T> Inverse() const { return {memory + 2 * kKeyBytes}; }
  __device__ Matrix<T> Scores() const { return Inverse().From(64); }
  __device__ StageVectors<kKeys>& Vectors() const {
    return *reinterpret_cast<StageVectors<kKeys>*>(Inverse().From(128).memory);
  }
  __device__ char* Gates() const { return memory + kFixedBytes; }
  __device__ Matrix<T> UpdateKeys() const { return gate_bytes ? Matrix<T>{Gates()} : Keys(); }
  __device__ Matrix<T> Values(int slice) const {
    return {Gates() + gate_bytes + slice * kSquareBytes};
  }
};

template <int kKeys>
struct alignas(1024) BlockMemory {
  float biases[kKeys];
  float block_decays[4][kKeys], block_logs[4][kKeys];  // of each 16 tokens
  TokenIterator iterators[kOperands], out;
  uint64_t loaded[kMostStages], prepared[kMostStages], freed[kMostStages];
};

// A warpgroup's place in the ring.
struct PipelineState {
  int step = 0, stage = 0, phase = 0;

  __device__ void Advance(int stages) {
    ++step;
    if (++stage < stages) return;
    stage = 0;
    ++phase;
  }
};

template <typename T, int kKeys>
class Pipeline : public AffineWorkTile<Shape<T, kKeys>> {
 public:
  using Base = AffineWorkTile<Shape<T, kKeys>>;
  using Base::pass, Base::span, Base::head, Base::slice;
  using Copy = TokenCopy<kChunk, kWarpgroupSize, 8>;

  __device__ Pipeline(const Pass& pass, const StateParams& params)
      : Base(pass),
        params(params),
        p(params.problem),
        shared(*reinterpret_cast<BlockMemory<kKeys>*>(DynamicShared())),
        active_slices(this->ActiveSlices()),
        chunks(this->Chunks()),
        first_chunk_head_((pass.segments.spans.FirstSlot(span.sequence, kChunk) +
                           (span.begin - span.first) / kChunk) *
                              pass.heads +
                          head) {}

  // The whole block calls it.
  __device__ void Start() const {
    if (threadIdx.x < kMostStages) {
      Loaded(threadIdx.x).Init(kHasWgmma ? 1 : kWarpgroupSize);
      Prepared(threadIdx.x).Init(kWarpgroupSize);
      Freed(threadIdx.x).Init(active_slices * kWarpgroupSize);
      FenceProxyAsync();
    }
    if (const int operand = threadIdx.x; !kHasWgmma && operand < kOperands) {
      const bool is_values = operand == kValues;
      shared.iterators[operand] =
          TokenIterator::Of(params.operands[operand], StartOf(operand, 0),
                            is_values ? slice * kSlice : 0, is_values ? p.value_dim : p.key_dim);
    }
    if (threadIdx.x == 0)
      shared.out = TokenIterator::Of(params.out, this->CoordOf(0), slice * kSlice, p.value_dim);
    __syncthreads();
  }

  __device__ Mbarrier Loaded(int stage) const { return {SharedAddress(shared.loaded + stage)}; }
  __device__ Mbarrier Prepared(int stage) const { return {SharedAddress(shared.prepared + stage)}; }
  __device__ Mbarrier Freed(int stage) const { return {SharedAddress(shared.freed + stage)}; }

  __device__ Stage<T, kKeys> StageAt(int stage) const {
    return {reinterpret_cast<char*>(&shared + 1) + stage * params.stage_bytes, params.gate_bytes};
  }

  __device__ int ChunkAt(int step) const { return pass.backward ? chunks - 1 - step : step; }
  __device__ int64_t ChunkHead(int chunk) const {
    return first_chunk_head_ + int64_t{chunk} * pass.heads;
  }

  // The warpgroup of the last slice loads: one thread with TMA, or else all with cp.async.
  __device__ bool Loads() const {
    return threadIdx.x / (kHasWgmma ? 1 : kWarpgroupSize) ==
           (active_slices - 1) * (kHasWgmma ? kWarpgroupSize : 1);
  }

  __device__ __forceinline__ void Load(int step, int index) const {
    const Stage<T, kKeys> stage = StageAt(index);
    const int chunk = ChunkAt(step);
    const auto load = [&](int operand, char* to, int bytes, int first, int panel_columns) {
      if constexpr (kHasWgmma) Loaded(index).ExpectTx(bytes);
#pragma unroll 1
      for (int panel = 0; panel < bytes / kPanelBytes; ++panel, to += kPanelBytes) {
        if constexpr (kHasWgmma) {
          params.maps[operand].Load(to, StartOf(operand, chunk), first + panel * panel_columns,
                                    shared.loaded + index);
        } else {
          Copy(shared.iterators[operand], chunk, this->length).Load(Copy::Own(Tile<64>{to}), panel);
        }
      }
    };
    constexpr int kColumns = Matrix<T>::kPanelColumns;
    load(kK, stage.Keys().memory, stage.kKeyBytes, 0, kColumns);
    if (NeedsQueries()) load(kQ, stage.Queries().memory, stage.kKeyBytes, 0, kColumns);
    if (p.per_channel) load(kG, stage.Gates(), stage.gate_bytes, 0, HasWideGates() ? 32 : kColumns);
    // Channels past the last one give the zeros that P's slices, and an absent dy, need.
    load(kValues, stage.Values(0).memory, active_slices * stage.kSquareBytes,
         params.operands[kValues] ? slice * kSlice : INT32_MAX / 2, kColumns);
    ChunkScalars* to = &stage.Vectors().scalars;
    const ChunkScalars* from = params.scalars.chunks + ChunkHead(chunk);
    if constexpr (kHasWgmma) {
      CpAsyncBulk(SharedAddress(to), from, sizeof(ChunkScalars), Loaded(index));
    } else {
      static_assert(sizeof(ChunkScalars) / 16 <= kWarpgroupSize);
      if (const int i = threadIdx.x % kWarpgroupSize; i < sizeof(ChunkScalars) / 16)
        CpAsync(reinterpret_cast<uint4*>(to) + i, reinterpret_cast<const uint4*>(from) + i, true);
      Loaded(index).ArriveAfterCpAsync();
    }
  }

  __device__ bool WritesY() const { return !pass.summarising && !params.checkpoints; }
  __device__ bool NeedsQueries() const { return pass.backward || WritesY(); }
  __device__ bool HasWideGates() const { return p.in.g.values.dtype == DType::kFloat32; }

  const StateParams& params;
  const Problem& p;
  BlockMemory<kKeys>& shared;
  const int active_slices, chunks;

 private:
  __device__ Coord StartOf(int operand, int chunk) const {
    return operand <= kK ? p.OfKeys(this->CoordOf(chunk)) : this->CoordOf(chunk);
  }

  const int64_t first_chunk_head_;
};

}  // namespace seqfuse::gpu::gated_delta
