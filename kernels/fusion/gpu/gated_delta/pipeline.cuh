// The state kernel's ring of stages in shared memory, and the producer warpgroup that fills it.
#pragma once

#include "kernels/funcs/tile/tensor_map.cuh"
#include "kernels/fusion/gpu/gated_delta/workspace.cuh"
#include "kernels/fusion/gpu/scan/affine_summary.cuh"
#include "kernels/fusion/gpu/scan/pipeline_state.cuh"
#include "kernels/fusion/gpu/scan/token_copy.cuh"

namespace seqfuse::gpu::gated_delta {

inline constexpr int kMostStages = 3;

template <typename T, int kKeys>
struct Shape : AffineShape<kSlice, kKeys> {
  static constexpr bool kFirstRunsEarly = true;
  static constexpr int kChunk = gated_delta::kChunk;
  static constexpr int kMostSlices = kKeys == 256 ? 1 : 2;  // in a block, as the registers allow
  static constexpr int kCheckpointVectors = kSlice * kKeys * sizeof(T) / 16;
};

enum Operand { kQ, kK, kValues, kOperands };

template <typename T, int kKeys>
struct StateParams {
  TensorMap maps[kOperands];  // on Hopper
  Problem problem;
  Scalars scalars;
  Prepared<T, kKeys> prepared;
  TokenView operands[kOperands];  // the values are v or dy, which may be absent
  TokenView out, w;               // y or Z, and the saved W; each may be absent
  // The backward pass writes the checkpoints of G after each chunk, [slots of chunks, heads], and
  // those of the initial states, [sequences, heads].
  char *state_grads, *initial_states;
  int stages, stage_bytes;
};

// Without K", k serves twice. The values of each slice come last.
template <typename T, int kKeys>
struct Stage {
  static constexpr int kVectorBytes = sizeof(ChunkVectors<kKeys>);
  static_assert(kVectorBytes % 1024 == 0);

  char* memory;
  bool per_channel;

  static constexpr int Bytes(bool per_channel, int slices) {
    return kVectorBytes +
           Matrix<T>::Bytes(2 * kChunk + (2 + per_channel) * kKeys + slices * kSlice);
  }

  __device__ ChunkVectors<kKeys>& Vectors() const {
    return *reinterpret_cast<ChunkVectors<kKeys>*>(memory);
  }
  __device__ Matrix<T> Solver() const { return {memory + kVectorBytes}; }
  __device__ Matrix<T> Scores() const { return Solver().From(kChunk); }
  __device__ Matrix<T> Queries() const { return Scores().From(kChunk); }
  __device__ Matrix<T> Keys() const { return Queries().From(kKeys); }
  __device__ Matrix<T> UpdateKeys() const { return Keys().From(per_channel ? kKeys : 0); }
  __device__ Matrix<T> Values(int slice) const { return UpdateKeys().From(kKeys + slice * kSlice); }
};

// Something that each of a segment's chunks has in global memory.
struct alignas(16) PerChunk {
  char* first;
  int64_t stride;

  template <typename Item>
  __device__ static PerChunk Of(Item* first, Item* second) {
    char* bytes = reinterpret_cast<char*>(first);
    return {bytes, reinterpret_cast<char*>(second) - bytes};
  }

  __device__ char* At(int chunk) const { return first + chunk * stride; }
};

// The stages follow it. The addresses are kept here, since they would take too many registers.
struct alignas(1024) PipelineMemory {
  TokenIterator iterators[kOperands], out, w;
  PerChunk scalars, prepared, checkpoints;  // the last are null if the pass writes none
  char* last_prepared;
  Coord starts[kOperands];
  int earlier_chunks;  // of the sequence
  uint64_t full[kMostStages], empty[kMostStages];
};

template <typename T, int kKeys>
class Pipeline : public AffineWorkTile<Shape<T, kKeys>> {
 public:
  using Base = AffineWorkTile<Shape<T, kKeys>>;
  using Base::pass, Base::span, Base::head, Base::slice;
  using Copy = TokenCopy<kChunk, kWarpgroupSize, 8>;

  __device__ Pipeline(const Pass& pass, const StateParams<T, kKeys>& params)
      : Base(pass),
        params(params),
        p(params.problem),
        shared(*reinterpret_cast<PipelineMemory*>(DynamicShared())),
        active_slices(this->ActiveSlices()),
        chunks(this->Chunks()) {}

  // Returns false if the block has nothing to do. The whole block calls it.
  __device__ bool Start() const {
    if (active_slices <= 0) return false;
    if (threadIdx.x < kMostStages) {
      Full(threadIdx.x).Init(kWarpgroupSize);
      Empty(threadIdx.x).Init(active_slices * kWarpgroupSize);
    }
    if (const int operand = threadIdx.x; operand < kOperands) {
      const bool is_values = operand == kValues;
      shared.starts[operand] = !is_values ? p.OfKeys(this->CoordOf(0)) : this->CoordOf(0);
      shared.iterators[operand] =
          TokenIterator::Of(params.operands[operand], shared.starts[operand],
                            is_values ? slice * kSlice : 0, is_values ? p.value_dim : p.key_dim);
    }
    if (threadIdx.x < 2) {
      (threadIdx.x ? shared.w : shared.out) = TokenIterator::Of(
          threadIdx.x ? params.w : params.out, this->CoordOf(0), slice * kSlice, p.value_dim);
    }
    if (threadIdx.x == kWarpSize) FindAddresses();
    for (int index = 0; index < params.stages; ++index) {  // for the blocks above the diagonals
      uint4* squares = reinterpret_cast<uint4*>(StageAt(index).Solver().memory);
      for (int i = threadIdx.x; i < Matrix<T>::Bytes(2 * kChunk) / 16; i += blockDim.x)
        squares[i] = {};
    }
    FenceProxyAsync();
    __syncthreads();
    return true;
  }

  __device__ Mbarrier Full(int stage) const { return {SharedAddress(shared.full + stage)}; }
  __device__ Mbarrier Empty(int stage) const { return {SharedAddress(shared.empty + stage)}; }

  __device__ Stage<T, kKeys> StageAt(int stage) const {
    return {reinterpret_cast<char*>(&shared + 1) + stage * params.stage_bytes, p.per_channel};
  }

  __device__ int ChunkAt(int step) const { return pass.backward ? chunks - 1 - step : step; }

  __device__ PreparedChunk<T, kKeys>& PreparedAt(int chunk) const {
    return *reinterpret_cast<PreparedChunk<T, kKeys>*>(
        chunk + 1 < chunks ? shared.prepared.At(chunk) : shared.last_prepared);
  }

  // That of G after a chunk, or of S before it, from the block's first slice on. It may be null.
  __device__ Checkpoint<T, kKeys> CheckpointAt(int chunk) const {
    const unsigned index = shared.earlier_chunks + chunk;
    const bool has_one = pass.backward || (index > 0 && index % kChunksPerCheckpoint == 0);
    return {has_one && shared.checkpoints.first ? shared.checkpoints.At(chunk) : nullptr};
  }

  // The producer's mainloop. On Hopper, TMA loads the large matrices, unless tokens must become
  // zeros.
  __device__ __forceinline__ void Produce() const {
    for (PipelineState at; at.step < chunks; at.Advance(params.stages)) {
      const int chunk = ChunkAt(at.step);
      const uint64_t skipped =
          p.mask.data ? reinterpret_cast<ChunkScalars*>(shared.scalars.At(chunk))->skipped : 0;
      const bool uses_tma = kHasWgmma && !skipped && this->TokensIn(chunk) == kChunk;
      if (at.phase > 0) Empty(at.stage).Wait(at.phase - 1);
      // TMA overwrites the consumers' outputs. In their threads the fence would wait for their
      // stores.
      if (uses_tma && Thread() == 0) FenceProxyAsync();
      LoadSmallParts(StageAt(at.stage), PreparedAt(chunk));
      if (!uses_tma) LoadWithCpAsync(StageAt(at.stage), chunk, Copy::KeptOf(skipped));
      if constexpr (kHasWgmma) {
        if (uses_tma && Thread() == 0) LoadWithTma(at.stage, chunk);
        CpAsyncWaitAll();
        FenceProxyAsync();
        Full(at.stage).Arrive();
      } else {
        Full(at.stage).ArriveAfterCpAsync();
      }
    }
    if (params.w && !pass.summarising && slice == 0) ClearUnusedSaved();
  }

  const StateParams<T, kKeys>& params;
  const Problem& p;
  PipelineMemory& shared;
  const int active_slices, chunks;

 private:
  static constexpr int kKeyBytes = Matrix<T>::Bytes(kKeys), kColumns = Matrix<T>::kPanelColumns;

  __device__ static int Thread() { return threadIdx.x % kWarpgroupSize; }
  __device__ int FirstOperand() const { return pass.backward || !pass.summarising ? kQ : kK; }

  __device__ __forceinline__ void FindAddresses() const {
    shared.earlier_chunks = (span.begin - span.first) / kChunk;
    const int64_t first_slot = pass.segments.spans.FirstSlot(span.sequence, kChunk);
    const auto chunk_head = [&](int chunk) {
      return (first_slot + shared.earlier_chunks + chunk) * pass.heads + head;
    };
    const auto prepared = [&](int chunk) {
      return &params.prepared.At(p, span, this->CoordOf(chunk), chunk_head(chunk));
    };
    const auto checkpoint = [&](int chunk) {
      using Slices = Checkpoint<T, kKeys>;
      const Slices first = pass.backward
                               ? Slices{params.state_grads} + chunk_head(chunk) * pass.slices
                               : Slices{p.saved.StateBefore(this->CoordOf(chunk))};
      return (first + slice).memory;
    };
    shared.scalars =
        PerChunk::Of(params.scalars.chunks + chunk_head(0), params.scalars.chunks + chunk_head(1));
    shared.prepared = PerChunk::Of(prepared(0), prepared(1));
    shared.last_prepared = reinterpret_cast<char*>(prepared(chunks - 1));
    const bool writes = !pass.summarising && (pass.backward || params.w);
    shared.checkpoints = writes ? PerChunk::Of(checkpoint(0), checkpoint(1)) : PerChunk{};
  }

  __device__ static void CopyBytes(char* to, const void* from, int first, int end) {
#pragma unroll 1
    for (int at = first + 16 * Thread(); at < end; at += 16 * kWarpgroupSize)
      CpAsync(to + at, static_cast<const char*>(from) + at, true);
  }

  __device__ __forceinline__ void LoadSmallParts(const Stage<T, kKeys>& stage,
                                                 const PreparedChunk<T, kKeys>& from) const {
    constexpr int kUnused =
        sizeof(T) == 4 ? 0 : sizeof(from.vectors.decay_rests) - sizeof(from.vectors.has_rests);
    CopyBytes(stage.memory, &from.vectors, 0, sizeof(from.vectors) - kUnused);
#pragma unroll 1
    for (int i = Thread(); i < LowerTriangle<T>::kVectors; i += kWarpgroupSize) {
      char* to = LowerTriangle<T>::PlaceIn(stage.Solver(), i);
      CpAsync(to, reinterpret_cast<const uint4*>(from.triangles + kSolver) + i, true);
      if (FirstOperand() == kQ)
        CpAsync(to + Matrix<T>::Bytes(kChunk),
                reinterpret_cast<const uint4*>(from.triangles + kScores) + i, true);
    }
  }

  __device__ __forceinline__ void LoadWithCpAsync(const Stage<T, kKeys>& stage, int chunk,
                                                  uint32_t kept) const {
    if (p.per_channel)
      CopyBytes(stage.Queries().memory, PreparedAt(chunk).Operands(), FirstOperand() * kKeyBytes,
                3 * kKeyBytes);
#pragma unroll 1
    for (int operand = p.per_channel ? kValues : FirstOperand(); operand < kOperands; ++operand) {
      const Copy copy(shared.iterators[operand], chunk, this->length);
#pragma unroll 1
      for (int panel = 0; panel < PanelsOf(operand); ++panel)
        copy.Load(Copy::Own(MatrixOf(stage, operand).Panel(panel)), panel, kept);
    }
  }

  __device__ __forceinline__ void LoadWithTma(int index, int chunk) const {
    const Stage<T, kKeys> stage = StageAt(index);
    if (const int first = FirstOperand() * kKeyBytes; p.per_channel) {
      Full(index).ExpectTx(3 * kKeyBytes - first);
      CpAsyncBulk(SharedAddress(stage.Queries().memory + first),
                  PreparedAt(chunk).Operands() + first, 3 * kKeyBytes - first, Full(index));
    }
#pragma unroll 1
    for (int operand = p.per_channel ? kValues : FirstOperand(); operand < kOperands; ++operand) {
      Coord start = shared.starts[operand];
      start.step += chunk * kChunk;
      // Channels past the last one give the zeros that P's slices, and an absent dy, need.
      const int first = operand != kValues         ? 0
                        : params.operands[kValues] ? slice * kSlice
                                                   : INT32_MAX / 2;
      Full(index).ExpectTx(PanelsOf(operand) * kPanelBytes);
#pragma unroll 1
      for (int panel = 0; panel < PanelsOf(operand); ++panel)
        params.maps[operand].Load(MatrixOf(stage, operand).Panel(panel).memory, start,
                                  first + panel * kColumns, shared.full + index);
    }
  }

  __device__ int PanelsOf(int operand) const {
    return (operand == kValues ? active_slices * kSlice : kKeys) / kColumns;
  }

  __device__ static Matrix<T> MatrixOf(const Stage<T, kKeys>& stage, int operand) {
    return operand == kValues ? stage.Values(0) : stage.Queries().From(operand * kKeys);
  }

  // The places of the tokens after the sequence's last whole chunk, and after its last checkpoint.
  // The span is found again, which spares the mainloop its registers.
  __device__ __forceinline__ void ClearUnusedSaved() const {
    int task = this->Task();
    FenceOperand(task);
    const Span own = this->SpanOf(task);
    if (!own.Ends()) return;
    const auto after = [&](int64_t tokens) { return Coord{own.batch, own.first + tokens, head}; };
    const int64_t length = own.last - own.first;
    ClearVectors(p.saved.PreparedAt(after(length / kChunk * kChunk)),
                 p.saved.PreparedAt(after(length)));
    ClearVectors(p.saved.CheckpointAt(after((length - 1) / kCheckpointTokens * kCheckpointTokens)),
                 p.saved.CheckpointAt(after(length)));
  }
};

}  // namespace seqfuse::gpu::gated_delta
