// The kernel that takes the state, or its gradient, through a segment's chunks. prepare.cuh has the
// maths.
//
// A warpgroup holds a slice of the state as accumulators, and so works with transposes: the state,
// and all that follows from it, is a left operand in registers. The warps never wait for each
// other's results. The block's last warpgroup only loads.
#pragma once

#include "kernels/fusion/gpu/gated_delta/pipeline.cuh"

namespace seqfuse::gpu::gated_delta {

template <typename T, int kKeys>
class StateMainloop {
 public:
  __device__ explicit StateMainloop(const Pipeline<T, kKeys>& pipeline) : pipeline_(pipeline) {}

  __device__ __forceinline__ void Run() {
    const Problem& p = pipeline_.p;
    const bool backward = pipeline_.pass.backward;
    const int64_t sequence = pipeline_.span.sequence;
    const float of_states =
        kScales ? pipeline_.params.scalars.StateFactor(p, sequence, pipeline_.head) : 1;
    factor_ = backward ? 1 / pipeline_.params.scalars.unit : of_states;
    const auto slice_of = [&](const StateView& view) {
      return pipeline_.SliceOf(view, p.value_dim, p.key_dim);
    };
    if (backward && !pipeline_.pass.summarising && pipeline_.span.Starts()) {
      state_ = slice_of(p.initial).template Load<State>(of_states, 0);
      const Checkpoint<T, kKeys> initial =
          Checkpoint<T, kKeys>{pipeline_.params.initial_states} +
          ((sequence * p.heads + pipeline_.head) * pipeline_.pass.slices + pipeline_.slice +
           Slice());
#pragma unroll
      for (int i = 0; i < kKeyTiles; ++i)
        initial.At(i, Warp()) = Fragment<T>::Of(state_.tiles[i]).Transposed();
    }
    state_ = pipeline_.template LoadState<State>(slice_of(backward ? p.last : p.initial), factor_);
    if (backward) {
      ForChunks([&](int chunk) { Backward(chunk); });
    } else if (pipeline_.pass.summarising) {
      ForChunks([&](int chunk) { Forward<false, false>(chunk); });
    } else if (pipeline_.params.w) {
      ForChunks([&](int chunk) { Forward<true, true>(chunk); });
    } else {
      PipelineState at;
      do {
        ForChunks([&](int chunk) { Forward<true, false>(chunk); }, at, pipeline_.NextStop(at.step));
        if (pipeline_.TakesSnapshots()) {
          pipeline_.SnapshotAfter(at.step, p.snapshots, p.value_dim, p.key_dim)
              .Store(state_, 1 / factor_);
        }
      } while (at.step < pipeline_.chunks);
    }
    const StateView none;
    pipeline_.StoreState(state_,
                         slice_of(backward     ? p.initial_grad
                                  : p.backward ? none
                                               : p.last),
                         1 / factor_);
  }

 private:
  static constexpr int kKeyTiles = kKeys / 16;
  static constexpr int kAtOnce = sizeof(T) == 4 ? 2
                                 : kKeys == 256 || !kHasWgmma
                                     ? 4
                                     : kKeyTiles;  // tiles of the state as operands
  static constexpr bool kScales = std::is_same_v<T, Float16>;
  using State = WarpAccumulator<kKeyTiles>;
  using Tokens = WarpAccumulator<4>;  // the warp's 16 value channels, by the chunk's tokens
  using Batch = MmaBatch<T>;
  using Operand = Fragments<T, 4>;
  using Copy = typename Pipeline<T, kKeys>::Copy;

  __device__ static int Slice() { return threadIdx.x / kWarpgroupSize; }
  __device__ static int Warp() { return WarpIndex() % 4; }
  __device__ Matrix<T> Values() const { return stage_.Values(Slice()); }

  __device__ __forceinline__ static Operand Scaled(Tokens tokens, const float* factors) {
    tokens.ScaleColumns(factors);
    return Operand::Of(tokens.tiles);
  }

  template <typename Body>
  __device__ __forceinline__ void ForChunks(const Body& body) {
    PipelineState at;
    ForChunks(body, at, pipeline_.chunks);
  }

  template <typename Body>
  __device__ __forceinline__ void ForChunks(const Body& body, PipelineState& at, int end) {
    const int stages = pipeline_.params.stages;
    for (; at.step < end; at.Advance(stages)) {
      stage_ = pipeline_.StageAt(at.stage);
      pipeline_.Full(at.stage).Wait(at.phase);
      body(pipeline_.ChunkAt(at.step));
      pipeline_.Empty(at.stage).Arrive();
    }
  }

  template <bool kWritesY, bool kSaves>
  __device__ __forceinline__ void Forward(int chunk) {
    const ChunkVectors<kKeys>& vectors = stage_.Vectors();

    // Phase 1: the products with the state.
    Tokens w, y;
    ReadState<kSaves>(chunk, w, stage_.Keys(), kWritesY ? &y : nullptr);

    // Phase 2: solve for W.
    w.ScaleColumns(vectors.key_factors);
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      const Accumulator v = Values().template Load<true>(tile, Warp()).Widen();
#pragma unroll
      for (int i = 0; i < 8; ++i) w.tiles[tile][i] += kScales ? factor_ * v[i] : v[i];
    }
    const int finite_tokens = kWritesY ? CutAtNonFinite(w) : kChunk;
    Operand rounded = Scaled(w, vectors.beta);
    Batch::Arrive(w, rounded);
    Mma<kLower>(w, rounded, stage_.Solver());
    Batch::Commit();
    if (kWritesY) y.ScaleColumns(vectors.query_factors);
    Batch::Wait(w, rounded);
    AddRests<false>(chunk, w, rounded);

    // Phase 3: update y and the state.
    if (kSaves) Values().StoreColumns(RoundWithNans(w, finite_tokens), Warp());
    w.ScaleColumns(vectors.beta);
    rounded = Operand::Of(w.tiles);
    Operand update = Scaled(w, vectors.update_factors);
    if constexpr (kWritesY) {
      Batch::Arrive(y, state_, rounded, update);
      Mma<kLower>(y, rounded, stage_.Scores());
      Batch::Commit();
      Mma<kTransposed>(state_, update, stage_.UpdateKeys());
      Batch::Commit();
      if (kSaves) SaveW(chunk);
      Batch::template Wait<1>(y);
      const float unit = pipeline_.params.scalars.unit / (kScales ? factor_ : 1);
#pragma unroll
      for (int i = 0; i < y.kValues; ++i) y[i] *= unit;
      Store(chunk, RoundWithNans(y, finite_tokens));
    } else {
      Batch::Arrive(state_, update);
      Mma<kTransposed>(state_, update, stage_.UpdateKeys());
      Batch::Commit();
    }
    Batch::Wait(state_);
    if (finite_tokens < kChunk) {
#pragma unroll
      for (int i = 0; i < state_.kValues; ++i) state_[i] = NAN;
    }
  }

  __device__ __forceinline__ void Backward(int chunk) {
    const ChunkVectors<kKeys>& vectors = stage_.Vectors();

    // Phase 1: the product with the state's gradient.
    Tokens z;
    ReadState<true>(chunk, z, stage_.UpdateKeys(), nullptr);

    // Phase 2: what dy adds to that, and to the state's gradient.
    z.ScaleColumns(vectors.update_factors);
    Operand dy = Values().LoadColumns(Warp());
    Batch::Arrive(z, dy);
    Mma<kLowerTransposed>(z, dy, stage_.Scores());
    Batch::Commit();
    Operand update = Operand::From([&](int tile) {
      Accumulator values = Values().template Load<true>(tile, Warp()).Widen();
      values.ScaleColumns(vectors.query_factors + 16 * tile);
      return Fragment<T>::Of(values);
    });
    Batch::Wait(z);

    // Phase 3: solve for Z.
    Operand rounded = Scaled(z, vectors.beta);
    AddRests<true>(chunk, z, rounded);
    Batch::Arrive(z, state_, rounded, update);
    Mma<kLowerTransposed>(z, rounded, stage_.Solver());
    Batch::Commit();
    Mma<kTransposed>(state_, update, stage_.Queries());
    Batch::Commit();
    Batch::template Wait<1>(z);

    // Phase 4: take Z's part from the state's gradient.
    rounded = Operand::Of(z.tiles);
    z.ScaleColumns(vectors.beta);
    Operand correction = Scaled(z, vectors.key_factors);
    Batch::Arrive(correction);
    Mma<kTransposed>(state_, correction, stage_.Keys());
    Batch::Commit();
    if (!pipeline_.pass.summarising) Store(chunk, rounded);
    Batch::Wait(state_);
  }

  // Multiplies the state by `keys`, and for any `y` by the queries. It also saves any checkpoint,
  // and applies the chunk's decay.
  template <bool kSaves>
  __device__ __forceinline__ void ReadState(int chunk, Tokens& product, Matrix<T> keys, Tokens* y) {
    const ChunkVectors<kKeys>& vectors = stage_.Vectors();
#pragma unroll
    for (int first = 0; first < kKeyTiles; first += kAtOnce) {
      auto rounded = Fragments<T, kAtOnce>::Of(state_.tiles + first);
      const auto save = [&] {
        const Checkpoint<T, kKeys> checkpoint = pipeline_.CheckpointAt(chunk);
        if (!kSaves || !checkpoint.memory) return;
        __builtin_assume(__isGlobal(checkpoint.memory));
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          (checkpoint + Slice()).At(first + i, Warp()) = rounded.of[i].Transposed();
      };
      if (y) save();  // which leaves too few registers to do so during the products
#pragma unroll
      for (int tile = first; tile < first + kAtOnce; ++tile) {
        Accumulator& values = state_.tiles[tile];
        if constexpr (sizeof(T) == 4) {
          values = Accumulator::From([&](int i) {
            const int channel = 16 * tile + Accumulator::Column(i);
            return fmaf(values[i], vectors.decays[channel],
                        values[i] * vectors.decay_rests[channel]);
          });
        } else {
          values.ScaleColumns(vectors.decays + 16 * tile);
        }
      }
      y ? Batch::Arrive(product, *y, rounded) : Batch::Arrive(product, rounded);
      Mma<kPlain>(product, rounded, keys.From(16 * first));
      if (y) Mma<kPlain>(*y, rounded, stage_.Queries().From(16 * first));
      Batch::Commit();
      if (!y) save();
      y ? Batch::Wait(product, *y) : Batch::Wait(product);
    }
  }

  // The rare part of a product with B, straight from global memory.
  template <bool kTransposed>
  __device__ __forceinline__ void AddRests(int chunk, Tokens& sum, const Operand& operand) const {
    if constexpr (sizeof(T) == 2) {
      const uint32_t (&rows)[4] = stage_.Vectors().has_rests;
      if (!__any_sync(~0u, rows[LaneIndex() % 4])) return;
      const LowerTriangle<T>& rests = pipeline_.PreparedAt(chunk).triangles[kSolverRests];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int row = i / 4, column = i % 4;
        if (column > row || !(rows[row] >> column & 1)) continue;
        const Fragment<T> block = rests.Load(row, column);
        kTransposed ? Mma(sum.tiles[column], operand.of[row], block.Transposed())
                    : Mma(sum.tiles[row], operand.of[column], block);
      }
    }
  }

  // The products would spread a value that is not finite to earlier tokens. This zeroes all from
  // the warp's first such token on, and returns the number before it.
  __device__ __forceinline__ static int CutAtNonFinite(Tokens& values) {
    float zeros[4] = {};
#pragma unroll
    for (int i = 0; i < values.kValues; ++i) zeros[i % 4] = fmaf(values[i], 0, zeros[i % 4]);
    if (!__any_sync(~0u, zeros[0] + zeros[1] + zeros[2] + zeros[3] != 0)) return kChunk;
    int finite = kChunk;
#pragma unroll
    for (int i = 0; i < values.kValues; ++i) {
      if (!(fabsf(values[i]) < INFINITY)) finite = min(finite, values.Position(i).y);
    }
    finite = __reduce_min_sync(~0u, finite);
#pragma unroll
    for (int i = 0; i < values.kValues; ++i)
      values[i] = values.Position(i).y < finite ? values[i] : 0;
    return finite;
  }

  // Rounds the tokens' values, and puts NaN back where CutAtNonFinite took it away.
  __device__ __forceinline__ static Operand RoundWithNans(const Tokens& values, int finite_tokens) {
    if (finite_tokens == kChunk) return Operand::Of(values.tiles);
    Tokens with_nans;
#pragma unroll
    for (int i = 0; i < values.kValues; ++i)
      with_nans[i] = values.Position(i).y < finite_tokens ? values[i] : NAN;
    return Operand::Of(with_nans.tiles);
  }

  // The outputs pass through the place of the values.
  __device__ __forceinline__ void Store(int chunk, const Operand& out) const {
    constexpr int kPanels = kSlice / Matrix<T>::kPanelColumns;
    Values().StoreColumns(out, Warp());
    SyncWarpgroup();
    const Copy copy(pipeline_.shared.out, chunk, pipeline_.length);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      copy.Store(Copy::Read(Copy::Own(Values().Panel(panel))), Slice() * kPanels + panel);
  }

  // A warp copies its own 16 channels from there, which needs no barrier before y follows.
  __device__ __forceinline__ void SaveW(int chunk) const {
    constexpr int kAcross = sizeof(T), kRows = kWarpSize / kAcross;  // vectors, and tokens at once
    const TokenIterator to = pipeline_.shared.w;
    const int row = LaneIndex() / kAcross, vector = kAcross * Warp() + LaneIndex() % kAcross;
    const int column = 4 * kAcross * Slice() + vector;
    const int tokens = column < to.vectors ? pipeline_.TokensIn(chunk) : 0;
    char* first = to.base + uint64_t(chunk * kChunk + row) * to.stride + 16 * column;
    __syncwarp();
#pragma unroll
    for (int t = 0; t < kChunk; t += kRows) {
      const uint4 words =
          *reinterpret_cast<uint4*>(Values().Panel(vector / 8).Vector(row + t, vector % 8));
      if (row + t < tokens) StoreGlobal(first + uint64_t(t) * to.stride, words);
    }
    __syncwarp();
  }

  const Pipeline<T, kKeys>& pipeline_;
  Stage<T, kKeys> stage_;
  State state_;
  float factor_ = 1;
};

template <typename T, int kKeys>
__global__ void __launch_bounds__((Shape<T, kKeys>::kMostSlices + 1) * kWarpgroupSize, 1)
    StateKernel(const __grid_constant__ Pass pass,
                const __grid_constant__ StateParams<T, kKeys> params) {
  constexpr bool kSharesRegisters = Shape<T, kKeys>::kMostSlices == 2;
  // Each branch has a pipeline of its own, since values that pass a change of registers are
  // spilled.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup == pass.slices_per_block) {
    if constexpr (kSharesRegisters) SetMaxRegisters<72, false>();
    const Pipeline<T, kKeys> pipeline(pass, params);
    if (pipeline.Start()) pipeline.Produce();
  } else {
    if constexpr (kSharesRegisters) SetMaxRegisters<216, true>();
    const Pipeline<T, kKeys> pipeline(pass, params);
    if (pipeline.Start() && warpgroup < pipeline.active_slices)
      StateMainloop<T, kKeys>(pipeline).Run();
  }
}

}  // namespace seqfuse::gpu::gated_delta
