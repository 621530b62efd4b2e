// The state kernel's ring of stages in shared memory, and the producer warpgroups that take turns
// to fill it. They do all that does not depend on the state: they load, rotate q and k, and find M.
#pragma once

#include "kernels/funcs/ptx/mbarrier.cuh"
#include "kernels/fusion/gpu/scan/pipeline_state.cuh"
#include "kernels/fusion/gpu/scan/row_loader.cuh"
#include "kernels/fusion/gpu/scan/work_tile.cuh"
#include "kernels/fusion/gpu/ssd/params.cuh"
#include "kernels/fusion/gpu/ssd/rotation.cuh"

namespace seqfuse::gpu::ssd {

template <typename T, int kKeys>
struct Shape {
  static constexpr int kChunk = ssd::kChunk, kSliceRows = kSlice;
  static constexpr int kCheckpointVectors = CheckpointBytes(kKeys, sizeof(T)) / 16;

  // A segment takes the state to `decay state + X`. Its summary is each thread's X and the decay.
  static constexpr int kSummaryFloats = kSlice * kKeys + kWarpgroupSize;

  // A producer needs up to three times the consumer's time for a chunk. There is room for several
  // only where the consumer can take over their registers.
  static constexpr int kProducers = !kHasWgmma || sizeof(T) == 4 ? 1 : kKeys == 256 ? 2 : 3;
  static constexpr int kProducerRegisters = kProducers == 3 ? 104 : 136;
  static constexpr int kConsumerRegisters = kProducers == 3 ? 200 : 232;
};

template <typename T, int kKeys>
struct Stage {
  static constexpr int kBytes = Matrix<T>::Bytes(2 * kKeys + kSlice + kChunk);

  char* memory;
  StageVectors* vectors;

  __device__ Matrix<T> Of(int operand) const { return Matrix<T>{memory}.From(operand * kKeys); }
  __device__ Matrix<T> Scores() const { return Of(kValues).From(kSlice); }  // M, or backward M^T
};

// What all warpgroups know of the block's work. Shared memory holds the stages' matrices, then
// their vectors, and then the PipelineMemory.
template <typename T, int kKeys>
class Pipeline : public WorkTile<Shape<T, kKeys>> {
 public:
  using Base = WorkTile<Shape<T, kKeys>>;
  using Base::pass, Base::span, Base::head, Base::slice;
  using Copy = TokenCopy<kChunk, kWarpgroupSize, 8>;

  __device__ Pipeline(const Pass& pass, const StateParams& params)
      : Base(pass),
        params(params),
        layout(params.layout),
        shared(*reinterpret_cast<PipelineMemory*>(Vectors() + params.stages)),
        chunks(this->Chunks()),
        has_outputs(!pass.summarising && params.operands[kOut]),
        first_slot_(pass.segments.spans.FirstSlot(span.sequence, kChunk) +
                    (span.begin - span.first) / kChunk) {}

  // Returns false if the block has nothing to do. The whole block calls it.
  __device__ bool Start() const {
    if (!span.Exists()) return false;
    if (threadIdx.x < kMostStages) {
      Full(threadIdx.x).Init(kWarpgroupSize);
      Empty(threadIdx.x).Init(kWarpgroupSize);
    }
    if (const int operand = threadIdx.x; operand < kOperands) {
      Coord start = this->CoordOf(0);
      if (operand < kValues) start.head = head / layout.heads_per_group;
      shared.iterators[operand] =
          TokenIterator::Of(params.operands[operand], start, operand < kValues ? 0 : slice * kSlice,
                            operand < kValues ? layout.key_dim : layout.value_dim);
    }
    if (pass.checkpoints && !pass.summarising) this->ClearLastCheckpoint();
    __syncthreads();
    return true;
  }

  __device__ Mbarrier Full(int stage) const { return {SharedAddress(shared.full + stage)}; }
  __device__ Mbarrier Empty(int stage) const { return {SharedAddress(shared.empty + stage)}; }

  __device__ Stage<T, kKeys> StageAt(int stage) const {
    return {DynamicShared() + stage * Stage<T, kKeys>::kBytes, Vectors() + stage};
  }

  // The operands whose rows read the state, and whose rows write to it.
  __device__ int Readers() const { return pass.backward ? kK : kQ; }
  __device__ int Writers() const { return pass.backward ? kQ : kK; }

  __device__ int ChunkAt(int step) const { return pass.backward ? chunks - 1 - step : step; }
  __device__ int64_t SlotOf(int chunk) const { return first_slot_ + chunk; }
  __device__ int64_t ChunkHead(int chunk) const { return SlotOf(chunk) * pass.heads + head; }
  __device__ Copy CopyOf(int operand, int chunk) const {
    return {shared.iterators[operand], chunk, uint32_t(this->length)};
  }

  const StateParams& params;
  const Layout& layout;
  PipelineMemory& shared;
  const int chunks;
  const bool has_outputs;

 private:
  __device__ StageVectors* Vectors() const {
    return reinterpret_cast<StageVectors*>(DynamicShared() +
                                           params.stages * Stage<T, kKeys>::kBytes);
  }

  const int first_slot_;
};

template <typename T, int kKeys>
class Producer {
 public:
  __device__ explicit Producer(const Pipeline<T, kKeys>& pipeline)
      : pipeline_(pipeline), layout_(pipeline.layout) {}

  __device__ __forceinline__ void Run(int index) const {
    // With more producers than stages, one could be two phases ahead of an mbarrier.
    const int stages = pipeline_.params.stages;
    const int producers = min(Shape<T, kKeys>::kProducers, stages);
    if (index >= producers) return;
    for (PipelineState at{index, index}; at.step < pipeline_.chunks;
         at.Advance(stages, producers)) {
      Load(at);
      const Thetas<T> thetas = LoadThetas(at.step, 0);
      CpAsyncWaitAll();
      const Stage<T, kKeys> stage = pipeline_.StageAt(at.stage);
      if (layout_.biases) {
        SyncWarpgroup();
        PrepareKeys(stage, at.step, thetas);
      }
      FenceProxyAsync();
      SyncWarpgroup();
      FindFactors(*stage.vectors);
      if (pipeline_.has_outputs) FindScores(stage);
      pipeline_.Full(at.stage).Arrive();
    }
  }

 private:
  using Batch = MmaBatch<T>;

  __device__ __forceinline__ void Load(const PipelineState& at) const {
    const int chunk = pipeline_.ChunkAt(at.step);
    const Stage<T, kKeys> stage = pipeline_.StageAt(at.stage);
    const RowLoader rows(chunk, pipeline_.length, layout_.Skipped(pipeline_.ChunkHead(chunk)));
    const TokenIterator* iterators = pipeline_.shared.iterators;
    if (at.phase > 0) pipeline_.Empty(at.stage).Wait(at.phase - 1);
    LoadStruct(stage.vectors->scalars, layout_.scalars[pipeline_.ChunkHead(chunk)],
               ThreadInGroup());
    rows.Load<kKeys>(stage.Of(pipeline_.Writers()), iterators[pipeline_.Writers()]);
    rows.Load<kSlice>(stage.Of(kValues), iterators[kValues]);
    if (!pipeline_.has_outputs) return;
    rows.Load<kKeys>(stage.Of(pipeline_.Readers()), iterators[pipeline_.Readers()]);

    // The consumer reads z and dy straight into its registers.
    const TokenIterator& gates = iterators[kZ + ThreadInGroup() / kChunk];
    const uint32_t row = chunk * kChunk + threadIdx.x % kChunk;
#pragma unroll
    for (int panel = 0; panel < kSlice / Matrix<T>::kPanelColumns; ++panel) {
      if (gates.vectors > 8 * panel && row < pipeline_.length)
        PrefetchToL2(gates.base + uint64_t{row} * gates.stride + 128 * panel);
    }
  }

  __device__ __forceinline__ Thetas<T> LoadThetas(int step, int block) const {
    if (block >= layout_.angle_blocks) return {};
    const int64_t chunk_head = pipeline_.ChunkHead(pipeline_.ChunkAt(step));
    return Thetas<T>::Load(layout_.FirstThetasOf(chunk_head, block),
                           layout_.ThetasOf<Turns<T>>(chunk_head, block), layout_.rank_bits);
  }

  // Without outputs the readers' matrix is unset, and no one reads what becomes of it.
  __device__ __forceinline__ void PrepareKeys(const Stage<T, kKeys>& stage, int step,
                                              Thetas<T> thetas) const {
#pragma unroll 1
    for (int block = 0; block < layout_.key_blocks; ++block) {
      const QueriesAndKeys<T> both{stage.Of(kQ).From(block * kKeyBlock),
                                   stage.Of(kK).From(block * kKeyBlock)};
      const Biases biases = Biases::Load(layout_, layout_.BiasesOf(pipeline_.head, block));
      if (block < layout_.angle_blocks) {
        AddBiasesAndRotate<true>(biases, thetas, both, both);
        thetas = LoadThetas(step, block + 1);
      } else {
        AddBiasesAndRotate<false>(biases, thetas, both, both);
      }
    }
  }

  __device__ __forceinline__ void FindFactors(StageVectors& vectors) const {
    static_assert(kWarpgroupSize == 2 * kChunk);
    const ChunkScalars& scalars = vectors.scalars;
    const int row = threadIdx.x % kChunk;
    const bool of_keys = ThreadInGroup() >= kChunk;
    (of_keys == pipeline_.pass.backward ? vectors.read_factors : vectors.write_factors)[row] =
        of_keys ? scalars.ToEnd(row) * scalars.factor[row] : scalars.FromStart(row);
  }

  __device__ __forceinline__ void FindScores(const Stage<T, kKeys>& stage) const {
    const ChunkScalars& scalars = stage.vectors->scalars;
    Rows scores;
    Batch::Arrive(scores);
    LowerMma<kKeys>(scores, stage.Of(kQ), stage.Of(kK));
    Batch::Commit();
    Batch::Wait(scores);
#pragma unroll
    for (int i = 0; i < Rows::kValues; ++i) {
      const int r = RowOf(i % 8), s = i / 8 * 16 + Accumulator::Column(i % 8);
      const int token_start = r - layout_.RankOf(r);
      const float earlier = scalars.Between<T>(s, r) * scalars.factor[s], own = scalars.gamma[r];
      const float weighted = scores[i] * (s < token_start ? earlier : own);
      // A later key that is not finite must give 0 too.
      scores[i] = s < token_start + (1 << layout_.rank_bits) ? weighted : 0;
    }
    const auto rounded = Fragments<T, 4>::Of(scores.tiles);
    if (pipeline_.pass.backward) {
      stage.Scores().StoreColumns(rounded, WarpInGroup());
    } else {
#pragma unroll
      for (int tile = 0; tile < 4; ++tile)
        stage.Scores().Store(rounded.of[tile], WarpInGroup(), tile);
    }
    FenceProxyAsync();
  }

  const Pipeline<T, kKeys>& pipeline_;
  const Layout& layout_;
};

}  // namespace seqfuse::gpu::ssd
