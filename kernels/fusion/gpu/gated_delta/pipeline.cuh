// The state kernel's ring of stages in shared memory, and the producer warpgroup that fills it.
#pragma once

#include "kernels/funcs/tile/tensor_map.cuh"
#include "kernels/fusion/gpu/gated_delta/workspace.cuh"
#include "kernels/fusion/gpu/scan/affine_summary.cuh"
#include "kernels/fusion/gpu/scan/token_copy.cuh"

namespace seqfuse::gpu::gated_delta {

inline constexpr int kMostStages = 3;

template <typename T, int kKeys>
struct Shape : AffineShape<kSlice, kKeys> {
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
  TokenView out;                  // y, W or Z
  void* checkpoints;              // null if `out` is y
  int stages, stage_bytes;
};

// Without K", k serves twice. The values of each slice come last.
template <typename T, int kKeys>
struct Stage {
  static constexpr int kVectorBytes = CeilDiv(sizeof(ChunkVectors<kKeys>), 1024) * 1024;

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

// The stages follow it.
struct alignas(1024) PipelineMemory {
  TokenIterator iterators[kOperands], out;
  uint64_t full[kMostStages], empty[kMostStages];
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

  __device__ Pipeline(const Pass& pass, const StateParams<T, kKeys>& params)
      : Base(pass),
        params(params),
        p(params.problem),
        shared(*reinterpret_cast<PipelineMemory*>(DynamicShared())),
        active_slices(this->ActiveSlices()),
        chunks(this->Chunks()),
        first_chunk_head_((pass.segments.spans.FirstSlot(span.sequence, kChunk) +
                           (span.begin - span.first) / kChunk) *
                              pass.heads +
                          head) {}

  // Returns false if the block has nothing to do. The whole block calls it.
  __device__ bool Start() const {
    if (active_slices <= 0) return false;
    if (threadIdx.x < kMostStages) {
      Full(threadIdx.x).Init(kWarpgroupSize);
      Empty(threadIdx.x).Init(active_slices * kWarpgroupSize);
    }
    if (const int operand = threadIdx.x; operand < kOperands) {
      const Coord start = this->CoordOf(0);
      shared.iterators[operand] =
          operand == kValues
              ? TokenIterator::Of(params.operands[operand], start, slice * kSlice, p.value_dim)
              : TokenIterator::Of(params.operands[operand], p.OfKeys(start), 0, p.key_dim);
    }
    if (threadIdx.x == 0)
      shared.out = TokenIterator::Of(params.out, this->CoordOf(0), slice * kSlice, p.value_dim);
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
  __device__ int64_t ChunkHead(int chunk) const {
    return first_chunk_head_ + int64_t{chunk} * pass.heads;
  }
  __device__ bool WritesY() const { return !pass.summarising && !params.checkpoints; }

  // The producer's mainloop. On Hopper, TMA loads the large matrices, unless tokens must become
  // zeros.
  __device__ __forceinline__ void Produce() const {
    const int key_head = p.OfKeys(this->CoordOf(0)).head;
    for (PipelineState at; at.step < chunks; at.Advance(params.stages)) {
      const int chunk = ChunkAt(at.step);
      const uint64_t skipped = p.mask.data ? params.scalars.chunks[ChunkHead(chunk)].skipped : 0;
      const bool uses_tma = kHasWgmma && !skipped && this->TokensIn(chunk) == kChunk;
      if (at.phase > 0) Empty(at.stage).Wait(at.phase - 1);
      LoadSmallParts(StageAt(at.stage), params.prepared.chunks[ChunkHead(chunk)]);
      if (!uses_tma) LoadWithCpAsync(StageAt(at.stage), chunk, Copy::KeptOf(skipped));
      if constexpr (kHasWgmma) {
        if (uses_tma && Thread() == 0) LoadWithTma(at.stage, chunk, key_head);
        CpAsyncWaitAll();
        FenceProxyAsync();
        Full(at.stage).Arrive();
      } else {
        Full(at.stage).ArriveAfterCpAsync();
      }
    }
  }

  const StateParams<T, kKeys>& params;
  const Problem& p;
  PipelineMemory& shared;
  const int active_slices, chunks;

 private:
  static constexpr int kKeyBytes = Matrix<T>::Bytes(kKeys), kColumns = Matrix<T>::kPanelColumns;

  __device__ static int Thread() { return threadIdx.x % kWarpgroupSize; }
  __device__ int FirstOperand() const { return pass.backward || WritesY() ? kQ : kK; }
  __device__ const char* PreparedOperands(int chunk) const {
    return params.prepared.operands + ChunkHead(chunk) * params.prepared.kOperandBytes;
  }

  __device__ static void CopyBytes(char* to, const void* from, int first, int end) {
#pragma unroll 1
    for (int at = first + 16 * Thread(); at < end; at += 16 * kWarpgroupSize)
      CpAsync(to + at, static_cast<const char*>(from) + at, true);
  }

  __device__ __forceinline__ void LoadSmallParts(const Stage<T, kKeys>& stage,
                                                 const PreparedChunk<T, kKeys>& from) const {
    constexpr int kUnused = sizeof(T) == 4 ? 0 : sizeof(from.vectors.decay_rests);
    CopyBytes(stage.memory, &from.vectors, 0, sizeof(from.vectors) - kUnused);
#pragma unroll 1
    for (int i = Thread(); i < LowerTriangle<T>::kVectors; i += kWarpgroupSize) {
      char* to = LowerTriangle<T>::PlaceIn(stage.Solver(), i);
      CpAsync(to, reinterpret_cast<const uint4*>(&from.solver) + i, true);
      if (FirstOperand() == kQ)
        CpAsync(to + Matrix<T>::Bytes(kChunk), reinterpret_cast<const uint4*>(&from.scores) + i,
                true);
    }
  }

  __device__ __forceinline__ void LoadWithCpAsync(const Stage<T, kKeys>& stage, int chunk,
                                                  uint32_t kept) const {
    if (p.per_channel)
      CopyBytes(stage.Queries().memory, PreparedOperands(chunk), FirstOperand() * kKeyBytes,
                3 * kKeyBytes);
#pragma unroll 1
    for (int operand = p.per_channel ? kValues : FirstOperand(); operand < kOperands; ++operand) {
      const Copy copy(shared.iterators[operand], chunk, this->length);
#pragma unroll 1
      for (int panel = 0; panel < PanelsOf(operand); ++panel)
        copy.Load(Copy::Own(MatrixOf(stage, operand).Panel(panel)), panel, kept);
    }
  }

  __device__ __forceinline__ void LoadWithTma(int index, int chunk, int key_head) const {
    const Stage<T, kKeys> stage = StageAt(index);
    if (const int first = FirstOperand() * kKeyBytes; p.per_channel) {
      Full(index).ExpectTx(3 * kKeyBytes - first);
      CpAsyncBulk(SharedAddress(stage.Queries().memory + first), PreparedOperands(chunk) + first,
                  3 * kKeyBytes - first, Full(index));
    }
#pragma unroll 1
    for (int operand = p.per_channel ? kValues : FirstOperand(); operand < kOperands; ++operand) {
      Coord start = this->CoordOf(chunk);
      if (operand != kValues) start.head = key_head;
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

  const int64_t first_chunk_head_;
};

}  // namespace seqfuse::gpu::gated_delta
