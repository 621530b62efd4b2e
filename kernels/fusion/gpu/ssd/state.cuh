// The kernel that takes the state, or its gradient, through a segment's chunks. workspace.cuh has
// the maths.
//
// The consumer warpgroup holds a slice of the state as accumulators, and so works with transposes:
// the state and the values are left operands in registers, and a warp has 16 value channels.
#pragma once

#include "kernels/fusion/gpu/scan/driver.cuh"
#include "kernels/fusion/gpu/ssd/pipeline.cuh"

namespace seqfuse::gpu::ssd {

// One channel of each of a lane's pairs of the state, for StateMatrix.
template <int kKeys>
struct HalfOfPairs {
  static constexpr int kValues = kKeys / 4;

  float values[kValues] = {};

  __device__ static int2 Position(int i) { return {RowOf(2 * i % 8), i / 2 * 4 + LaneIndex() % 4}; }

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <typename T, int kKeys>
class Consumer {
 public:
  __device__ explicit Consumer(const Pipeline<T, kKeys>& pipeline)
      : pipeline_(pipeline), params_(pipeline.params), pass_(pipeline.pass) {}

  template <bool kSnapshots>
  __device__ __forceinline__ void Run() {
    const bool copies = pipeline_.CopiesPoolRow();
    if (!pass_.summarising && params_.first_checkpoints && pipeline_.span.Starts())
      SaveInitialState();
    if (pass_.summarising ? copies && pipeline_.IsFirst() : !copies) LoadState(params_.from);
    if (!pass_.summarising) {
      ChainSummaries(copies, pipeline_.slot);
    } else if (copies && pipeline_.IsFirst()) {
      StoreSummary(pipeline_.LastSlot());
      state_ = {};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channel = pipeline_.slice * kSlice + RowOf(2 * half);
      if (channel < params_.layout.value_dim)
        d_[half] = params_.d.template Load<float>({0, 0, pipeline_.head}, channel);
    }
    pipeline_.has_outputs ? Mainloop<true, kSnapshots>() : Mainloop<false, false>();
    if (pass_.summarising) {
      StoreSummary(pipeline_.slot);
    } else if (pipeline_.IsLast()) {
      StoreState(SliceOf(params_.to));
    }
  }

  // For the block of the last segment, once all have their summaries.
  __device__ __forceinline__ void ChainIntoOutputs() {
    LoadState(params_.from);
    ChainSummaries(/*copies=*/false, pipeline_.slot + (pass_.backward ? -1 : 1));
    StoreState(SliceOf(params_.to));
    if (!params_.transition || pipeline_.slice != 0 || threadIdx.x != 0) return;
    float decay = 1;
    for (int slot = pipeline_.FirstSlot(); slot <= pipeline_.slot; ++slot)
      decay *= pipeline_.Summary(slot)[State::kValues * kWarpgroupSize];
    params_.transition.template At<float>(pipeline_.span.sequence, pipeline_.head, 0, kWholeDecay) =
        decay;
  }

 private:
  static constexpr int kKeyTiles = kKeys / 16;
  // The tiles of the state that are operands at once, as the registers allow.
  static constexpr int kAtOnce = sizeof(T) == 4 ? 2 : kKeys == 256 || !kHasWgmma ? 4 : kKeyTiles;
  static constexpr bool kHasUnits = std::is_same_v<T, Float16>;
  static constexpr bool kLoadsGatesEarly = sizeof(T) == 2 && kKeys < 256;
  using State = WarpAccumulator<kKeyTiles>;
  using Half = HalfOfPairs<kKeys>;
  using Batch = MmaBatch<T>;
  using Values = Fragments<T, 4>;  // the warp's value channels, by the chunk's rows
  using Copy = typename Pipeline<T, kKeys>::Copy;

  struct Gates {
    typename Copy::Vectors z, y_grad;
  };

  template <bool kOutputs, bool kSnapshots>
  __device__ __forceinline__ void Mainloop() {
    const Layout& layout = params_.layout;
    PipelineState at;
    do {
      const int stop = kSnapshots ? pipeline_.NextStop(at.step) : pipeline_.chunks;
      for (; at.step < stop; at.Advance(params_.stages)) {
        stage_ = pipeline_.StageAt(at.stage);
        pipeline_.Full(at.stage).Wait(at.phase);
        kOutputs ? ReadAndUpdate(pipeline_.ChunkAt(at.step)) : Update(pipeline_.ChunkAt(at.step));
        pipeline_.Empty(at.stage).Arrive();
      }
      if (kSnapshots && pipeline_.TakesSnapshots()) {
        StoreState(pipeline_.SnapshotAfter(at.step, params_.snapshots, layout.value_dim,
                                           layout.key_dim / 2));
      }
    } while (at.step < pipeline_.chunks);
  }

  __device__ __forceinline__ void Update(int chunk) {
    if (char* checkpoint = CheckpointOf(chunk)) Save(checkpoint);
    const ChunkScalars& scalars = stage_.vectors->scalars;
    if (pass_.summarising) decay_ *= double{scalars.decay} + scalars.decay_rest;
    Values update = Weighted(stage_.Of(kValues).LoadColumns(WarpInGroup()));
    DecayState();
    Batch::Arrive(state_, update);
    Mma<kTransposed>(state_, update, stage_.Of(pipeline_.Writers()));
    Batch::Commit();
    Batch::Wait(state_);
  }

  __device__ __forceinline__ void ReadAndUpdate(int chunk) {
    // Phase 1: the product with the state, which decays meanwhile.
    char* checkpoint = CheckpointOf(chunk);
    const float unit = FindUnit(checkpoint);
    Rows out;
#pragma unroll
    for (int first = 0; first < kKeyTiles; first += kAtOnce) {
      if (first > 0) Batch::Wait(out);
      auto rounded = Rounded(first, unit, checkpoint);
      Batch::Arrive(out, rounded);
      Mma<kPlain>(out, rounded, stage_.Of(pipeline_.Readers()).From(16 * first));
      Batch::Commit();
    }
    DecayState();
    Values values = stage_.Of(kValues).LoadColumns(WarpInGroup());
    Batch::Wait(out);

    // Phase 2: the weights of that product, and the term with d.
    out.ScaleColumns(stage_.vectors->read_factors);
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      const Accumulator own = values.of[tile].Widen();
#pragma unroll
      for (int i = 0; i < 8; ++i)
        out.tiles[tile][i] = fmaf(d_[i / 2 % 2], own[i], out.tiles[tile][i] * unit);
    }
    Values update = Weighted(values);
    if (!pass_.backward) CutAtNonFinite(values, out);

    // Phase 3: the products with the values. The state's goes on while the output is stored.
    Batch::Arrive(out, state_, values, update);
    Mma<kPlain>(out, values, stage_.Scores());
    Batch::Commit();
    Mma<kTransposed>(state_, update, stage_.Of(pipeline_.Writers()));
    Batch::Commit();
    Batch::template Wait<1>(out);
    const Values rounded = Values::Of(out.tiles);
    const uint32_t kept = Copy::KeptOf(stage_.vectors->scalars.skipped);
    Gates gates;
    if (kLoadsGatesEarly) gates = LoadGates(chunk, 0, kept);
    SyncWarpgroup();
    stage_.Scores().StoreColumns(rounded, WarpInGroup());
    SyncWarpgroup();
    Batch::Wait(state_);

    // Phase 4: the output, which has passed through the place of M, takes the gate.
    float d_grad = 0;
#pragma unroll 1
    for (int panel = 0; panel < kSlice / Matrix<T>::kPanelColumns; ++panel)
      Store(chunk, panel, kept, kLoadsGatesEarly ? gates : LoadGates(chunk, panel, kept), d_grad);
    if (!params_.d_parts) return;
    d_grad = GroupSum(d_grad);
    const int64_t part =
        (pipeline_.SlotOf(chunk) * pass_.slices + pipeline_.slice) * 4 + WarpInGroup();
    if (LaneIndex() == 0) params_.d_parts[part * pass_.heads + pipeline_.head] = d_grad;
  }

  __device__ __forceinline__ Values Weighted(const Values& values) const {
    return Values::From([&](int tile) {
      Accumulator wide = values.of[tile].Widen();
      wide.ScaleColumns(stage_.vectors->write_factors + 16 * tile);
      return Fragment<T>::Of(wide);
    });
  }

  __device__ __forceinline__ void DecayState() {
    const float decay = stage_.vectors->scalars.decay, rest = stage_.vectors->scalars.decay_rest;
#pragma unroll
    for (int i = 0; i < State::kValues; ++i)
      state_[i] = sizeof(T) == 4 ? fmaf(state_[i], decay, state_[i] * rest) : state_[i] * decay;
  }

  // M's zeros would spread a value that is not finite to earlier rows. From the warp's first such
  // row on, this zeroes the values and makes the output NaN.
  __device__ __forceinline__ static void CutAtNonFinite(Values& values, Rows& out) {
    bool found = false;
#pragma unroll
    for (const Fragment<T>& fragment : values.of) {
      if constexpr (sizeof(T) == 4) {
        found |= HasNonFinite<T>(fragment.values);
      } else {
        found |= HasNonFinite<T>(fragment.words);
      }
    }
    if (!__any_sync(~0u, found)) return;
    const auto row = [](int i) { return Rows::Position(i).y; };
    int finite = kChunk;
#pragma unroll
    for (int i = 0; i < Rows::kValues; ++i) {
      if (!(fabsf(values.of[i / 8].Widen()[i % 8]) < INFINITY)) finite = min(finite, row(i));
    }
    finite = __reduce_min_sync(~0u, finite);
#pragma unroll
    for (int i = 0; i < Rows::kValues; ++i) out[i] = row(i) < finite ? out[i] : NAN;
    values = Values::From([&](int tile) {
      return values.of[tile].Where([&](int i) { return row(8 * tile + i) < finite; });
    });
  }

  __device__ __forceinline__ Gates LoadGates(int chunk, int panel, uint32_t kept) const {
    Gates gates{};
    if (params_.operands[kZ]) gates.z = pipeline_.CopyOf(kZ, chunk).Load(panel, kept);
    if (params_.finds_gate_grads) gates.y_grad = pipeline_.CopyOf(kYGrad, chunk).Load(panel, kept);
    return gates;
  }

  __device__ __forceinline__ void Store(int chunk, int panel, uint32_t kept, Gates gates,
                                        float& d_grad) const {
    constexpr int kWidth = 16 / sizeof(T);
    using Vector = AlignedVector<T, kWidth>;
    auto out = Copy::Read(Copy::Own(stage_.Scores().Panel(panel)));
    if (params_.layout.masks) {
      const uint32_t blank = pass_.segments.spans.IsInvalid() ? ~0u : 0;  // NaN in every type
#pragma unroll
      for (int row = 0; row < Copy::kCount; ++row) {
        if (!(kept >> row & 1)) out.of[row] = {blank, blank, blank, blank};
      }
    }
    if (params_.finds_gate_grads) {
      const auto values = Copy::Read(Copy::Own(stage_.Of(kValues).Panel(panel)));
#pragma unroll
      for (int row = 0; row < Copy::kCount; ++row) {
        float o[kWidth], z[kWidth], dy[kWidth], v[kWidth], z_grad[kWidth], out_grad[kWidth];
        BitCast<Vector>(out.of[row]).Widen(o);
        BitCast<Vector>(gates.z.of[row]).Widen(z);
        BitCast<Vector>(gates.y_grad.of[row]).Widen(dy);
        BitCast<Vector>(values.of[row]).Widen(v);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const Gate<float> gate(z[i]);
          z_grad[i] = dy[i] * gate.slope * o[i];
          out_grad[i] = dy[i] * gate.value;
          d_grad = fmaf(out_grad[i], v[i], d_grad);
        }
        out.of[row] = BitCast<uint4>(Vector::Round(out_grad));
        gates.z.of[row] = BitCast<uint4>(Vector::Round(z_grad));
      }
      pipeline_.CopyOf(kZGrad, chunk).Store(gates.z, panel);
    } else if (params_.operands[kZ]) {
#pragma unroll
      for (int row = 0; row < Copy::kCount; ++row) {
        float o[kWidth], z[kWidth];
        BitCast<Vector>(out.of[row]).Widen(o);
        BitCast<Vector>(gates.z.of[row]).Widen(z);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) o[i] *= Gate<float>(z[i]).value;
        out.of[row] = BitCast<uint4>(Vector::Round(o));
      }
    }
    pipeline_.CopyOf(kOut, chunk).Store(out, panel);
  }

  // Null if the chunk's checkpoint is not wanted.
  __device__ __forceinline__ char* CheckpointOf(int chunk) const {
    if (pass_.summarising) return nullptr;
    if (params_.checkpoints) return CheckpointAt(params_.checkpoints, pipeline_.ChunkHead(chunk));
    if (!pass_.checkpoints || pipeline_.StartsSequence(chunk)) return nullptr;
    return reinterpret_cast<char*>(pipeline_.Checkpoint(chunk));
  }

  __device__ char* CheckpointAt(char* checkpoints, int64_t index) const {
    return checkpoints + (index * pass_.slices + pipeline_.slice) * params_.checkpoint_bytes;
  }

  // The power of two by which the state is divided as it is rounded, so that it fills float16's
  // range. It goes to the tail of any checkpoint.
  __device__ __forceinline__ float FindUnit(char* checkpoint) {
    constexpr int kLargestExponent = 14;
    float unit = 1;
    if constexpr (kHasUnits) {
      float largest[4] = {};
#pragma unroll
      for (int i = 0; i < State::kValues; ++i)
        largest[i % 4] = fmaxf(largest[i % 4], fabsf(state_[i]));
      const auto of_four = [](const float* x) {
        return fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3]));
      };
      float* of_warps = pipeline_.shared.largest[parity_ ^= 1];
      const int of_warp = __reduce_max_sync(~0u, __float_as_int(of_four(largest)));
      if (LaneIndex() == 0) of_warps[WarpInGroup()] = __int_as_float(of_warp);
      SyncWarpgroup();
      const int exponent = __float_as_int(of_four(of_warps)) >> 23;  // with its bias of 127
      unit = __int_as_float(max(exponent - kLargestExponent, 127 - 64) << 23);
    }
    static_assert(kTailBytes == kWarpgroupSize * sizeof(float2));
    if (checkpoint && params_.checkpoint_bytes > Matrix<T>::Bytes(kKeys))
      reinterpret_cast<float2*>(checkpoint + Matrix<T>::Bytes(kKeys))[ThreadInGroup()] = {unit,
                                                                                          unit};
    return unit;
  }

  // Some tiles of the state as an operand, which also go to any checkpoint.
  __device__ __forceinline__ Fragments<T, kAtOnce> Rounded(int first, float unit,
                                                           char* checkpoint) const {
    const float inverse = kHasUnits ? __int_as_float((254 << 23) - __float_as_int(unit)) : 1;
    const auto rounded = Fragments<T, kAtOnce>::From([&](int tile) {
      return Fragment<T>::Of(
          Accumulator::From([&](int i) { return state_.tiles[first + tile][i] * inverse; }));
    });
    if (checkpoint) {
      using Two = AlignedVector<T, 2>;
      struct Quarters {
        Two of[4];
      };
      Two* own = reinterpret_cast<Two*>(checkpoint) + 4 * kWarpSize * WarpInGroup() + LaneIndex();
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        own[(first + i / 4) * 4 * kWarpgroupSize + i % 4 * kWarpSize] =
            BitCast<Quarters>(rounded.of[i / 4]).of[i % 4];
      }
    }
    return rounded;
  }

  __device__ __forceinline__ void Save(char* checkpoint) {
    const float unit = FindUnit(checkpoint);
#pragma unroll
    for (int first = 0; first < kKeyTiles; first += kAtOnce) Rounded(first, unit, checkpoint);
  }

  __device__ __forceinline__ void SaveInitialState() {
    if constexpr (sizeof(T) == 2 && kKeys < 256) {  // no other call has `saved`
      LoadState(params_.initial);
      Save(CheckpointAt(params_.first_checkpoints,
                        pipeline_.span.sequence * pass_.heads + pipeline_.head));
    }
  }

  // The block's slice of a user's state, with a column for each pair.
  __device__ StateMatrix SliceOf(const StateView& view) const {
    return pipeline_.SliceOf(view, params_.layout.value_dim, params_.layout.key_dim / 2);
  }

  // The first or the second channels of its pairs.
  __device__ StateMatrix HalfOf(const StateMatrix& slice, int half) const {
    StateMatrix matrix = slice.MovedBy(params_.layout.UserChannel(half) * slice.column_stride);
    matrix.column_stride *= params_.layout.UserChannel(2);
    return matrix;
  }

  __device__ __forceinline__ void LoadState(const StateView& view) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Half loaded =
          HalfOf(SliceOf(view), half).template Load<Half>(1, pipeline_.NanIfInvalid());
#pragma unroll
      for (int i = 0; i < Half::kValues; ++i) state_[2 * i + half] = loaded[i];
    }
  }

  __device__ __forceinline__ void StoreState(const StateMatrix& slice) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Half stored;
#pragma unroll
      for (int i = 0; i < Half::kValues; ++i) stored[i] = state_[2 * i + half];
      HalfOf(slice, half).Store(stored, 1);
    }
  }

  // Takes the state through the segments before slot `end`. With `copies` it is still zero,
  // and the initial state is one more summary.
  __device__ __forceinline__ void ChainSummaries(bool copies, int end) {
    const int first = pipeline_.FirstSlot(), last = pipeline_.LastSlot();
#pragma unroll 1
    for (int slot = pass_.backward ? last : first - copies; slot != end;
         slot += pass_.backward ? -1 : 1) {
      const float* summary = pipeline_.Summary(slot < first ? last : slot) + ThreadInGroup();
      const float decay = summary[State::kValues * kWarpgroupSize];
#pragma unroll
      for (int i = 0; i < State::kValues; ++i)
        state_[i] = fmaf(state_[i], decay, summary[i * kWarpgroupSize]);
    }
  }

  __device__ __forceinline__ void StoreSummary(int slot) const {
    float* summary = pipeline_.Summary(slot) + ThreadInGroup();
#pragma unroll
    for (int i = 0; i < State::kValues; ++i) summary[i * kWarpgroupSize] = state_[i];
    summary[State::kValues * kWarpgroupSize] = decay_;
  }

  const Pipeline<T, kKeys>& pipeline_;
  const StateParams& params_;
  const Pass& pass_;
  Stage<T, kKeys> stage_;
  State state_;
  float d_[2] = {};   // of the lane's two channels
  double decay_ = 1;  // of a summary's chunks so far
  int parity_ = 0;
};

template <typename T, int kKeys, bool kSnapshots>
__global__ void __launch_bounds__((Shape<T, kKeys>::kProducers + 1) * kWarpgroupSize, 1)
    StateKernel(const __grid_constant__ Pass pass, const __grid_constant__ StateParams params) {
  static_assert(StateSharedBytes(kKeys, sizeof(T), 1) ==
                Stage<T, kKeys>::kBytes + sizeof(StageVectors) + sizeof(PipelineMemory));
  using S = Shape<T, kKeys>;
  // Each branch has a pipeline of its own, since values that pass a change of registers are
  // spilled.
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup < S::kProducers) {
    if constexpr (S::kProducers > 1) SetMaxRegisters<S::kProducerRegisters, false>();
    const Pipeline<T, kKeys> pipeline(pass, params);
    if (pipeline.Start()) Producer<T, kKeys>(pipeline).Run(warpgroup);
  } else {
    if constexpr (S::kProducers > 1) SetMaxRegisters<S::kConsumerRegisters, true>();
    const Pipeline<T, kKeys> pipeline(pass, params);
    if (pipeline.Start()) Consumer<T, kKeys>(pipeline).template Run<kSnapshots>();
  }
}

template <typename T, int kKeys>
__global__ void __launch_bounds__(kWarpgroupSize)
    ChainKernel(const __grid_constant__ Pass pass, const __grid_constant__ StateParams params) {
  const Pipeline<T, kKeys> pipeline(pass, params);
  Consumer<T, kKeys>(pipeline).ChainIntoOutputs();
}

template <typename T, int kKeys>
void RunPaddedStates(Context& context, const Spans& spans, bool backward,
                     const StateParams& params) {
  // Beside the widest state, the code for snapshots would make every call's mainloop spill.
  const auto kernel = params.rows.snapshot_every ? StateKernel<T, kKeys, true>
                                                 : StateKernel<T, kKeys, (kKeys < 256)>;
  const Layout& layout = params.layout;
  const LaunchShape shape{dim3(1), dim3(AttributesOf(kernel).maxThreadsPerBlock),
                          size_t(StateSharedBytes(kKeys, sizeof(T), params.stages))};
  // In a short call, two segments would not pay for one more launch.
  const double least = params.only_summaries ? 1 : spans.seq_len < 32 * kChunk ? 3 : 1.7;
  Pass pass{Segments::Plan(spans, layout.heads * layout.slices, kChunk,
                           ResidentBlocks(context, kernel, shape), {least}),
            layout.heads, layout.slices, layout.slices, backward};
  pass.checkpoints = reinterpret_cast<uint4*>(params.saved);
  pass.rows = params.rows;
  pass.segments.first_sequence = params.first_sequence;
  pass.only_summaries = params.only_summaries;
  LaunchPass<Shape<T, kKeys>>(context, kernel, shape, pass, params, [&](const Pass& summarised) {
    if (!pass.only_summaries) return;  // each block of the main pass chains for itself
    LaunchTasks(context, ChainKernel<T, kKeys>, {dim3(1), dim3(kWarpgroupSize)}, summarised, params,
                0, pass.segments.Sequences());
  });
}

template <typename T>
void RunStates(Context& context, const Spans& spans, bool backward, const StateParams& params) {
  const int keys = PaddedKeys(params.layout.key_dim);
  (keys == 64    ? RunPaddedStates<T, 64>
   : keys == 128 ? RunPaddedStates<T, 128>
                 : RunPaddedStates<T, 256>)(context, spans, backward, params);
}

}  // namespace seqfuse::gpu::ssd
