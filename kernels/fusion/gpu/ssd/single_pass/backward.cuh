// The chunked backward kernel, which takes the chunks from last to first. In chunk.cuh's terms,
// with G the gradient of W',
//
//   dM = L * (dO V^T),  dV = M^T dO + kept K G^T,  dW = exp(c[last]) G + dO^T (exp(c) Q)
//   dQ = dM K + exp(c) dO W,  dK = dM^T Q + kept V G
//
// common/ssd/problem.h has the gradients of adt and theta. Both ends of a path within the chunk
// use the same rounded operands, so paths that do not cross a token cancel to float32's precision.
// A token's path to itself crosses nothing and may be far larger, so it is added afterwards.
#pragma once

#include "kernels/fusion/gpu/ssd/single_pass/chunk.cuh"

namespace seqfuse::gpu::ssd::single_pass {

// The warps' parts of each token's terms.
struct alignas(16) TermParts {
  float drops[2][kChunk];                    // of dadt to the next token, by half
  float factor[2 + Panel::kBlocks][kChunk];  // through W' by half, and through M by block
  float gamma[kChunk];
  float own_scores[kChunk], own_grads[kChunk];  // the diagonals of M and dM
  float angle_dt[4 * kWarps][kChunk + 8];
  float adt[kWarps];  // at the chunk's start
  float d[kWarps];    // of all chunks
};

template <int kDim>
struct BackwardMemory {
  static constexpr int kCount = StripAccumulator<kDim>::kCount;

  struct Stage {
    Panel q[kCount], k[kCount];  // they then hold their gradients
    Panel state[kCount];         // then the angles' gradient
    Panel v;
    Panel out;  // dy, then dO
    Panel z;    // then dy silu'(z), then dz
  };

  Panel grad[kCount], angles[kCount], masked, masked_grad, v_grad;
  ChunkScalars scalars[2];
  float theta[2][kThreads];
  Iterators iterators;
  TermParts terms;
  Stage stages[2];  // the second only if pipelined
};

template <typename T, int kDim>
class BackwardMainloop {
 public:
  __device__ __forceinline__ BackwardMainloop(const Block<T, kDim>& block,
                                              BackwardMemory<kDim>& shared)
      : block_(block),
        w_(block.w),
        shared_(shared),
        rotator_(block, shared.angles),
        direct_(w_.in.d.Load<float>(block.CoordOf(0), 0)) {}

  __device__ __forceinline__ void Run() {
    const int last = block_.Chunks() - 1;
    const bool whole = !block_.pass.summarising;
    if (last >= 0) {
      LoadValues(last);
      LoadKeys(last);
      rotator_.Load(block_, last);
    }
    PanelAccumulator{}.Store<T>(shared_.masked);
    PanelAccumulator{}.Store<T>(shared_.masked_grad);
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      const int pair = StripAccumulator<kDim>::PairIndex(strip);
      if (block_.slice > 0 || pair >= w_.angles) continue;
      final_theta_grads_[strip] =
          w_.final_theta_grads.template Load<float>(block_.span.sequence, block_.head, 0, pair);
    }
    for (int i = threadIdx.x; i < Panel::kBlocks * kChunk; i += kThreads)
      shared_.terms.factor[2 + i / kChunk][i % kChunk] = 0;
    block_.LoadCarry(carry_);
    for (int chunk = last;; --chunk) {
      // Phase 1: rotate q and k and find dO, while the next chunk loads.
      CpAsyncWaitAll();
      __syncthreads();
      // Stores come in two lots, since a burst of them stalls the warps.
      const bool stores = whole && chunk < last,
                 loads = kPipelined ? chunk > 0 : chunk < last && chunk >= 0;
      const auto swap_keys = [&] {
        if (stores) StoreKeys(chunk + 1);
        if (loads) LoadKeys(chunk - kPipelined);
      };
      if (stores) StoreValues(chunk + 1);
      if (loads) LoadValues(chunk - kPipelined);
      if (!kPipelined || chunk < 0) swap_keys();
      if (chunk < 0) break;
      if (!kPipelined && loads) {
        CpAsyncWaitAll();
        __syncthreads();
      }
      Stage& stage = StageOf(chunk);
      const ChunkScalars& scalars = shared_.scalars[chunk & 1];
      float theta[kCount], steps[kCount];
#pragma unroll
      for (int strip = 0; strip < kCount; ++strip)
        theta[strip] = block_.ThetaBefore(chunk, strip, shared_.theta[chunk & 1]);
      rotator_.Run(theta, scalars, stage.q, whole ? stage.k : nullptr, steps);
      if (w_.in.z) GateBackward(stage);
      if (whole) carry_.state.template Store<T>(shared_.grad);
      if (whole && block_.StartsSequence(chunk))
        block_.LoadState(w_.folded_initial).template Store<T>(stage.state);
      const auto update_grad = [&] {
        if (kPipelined) swap_keys();
        if (chunk > 0) rotator_.Load(block_, chunk - 1);
        const float decay = scalars.Decay();
        carry_.decay *= decay;
        carry_.state.Scale([&](int) { return decay; });
        carry_.state.template Mma<T, true, false, true>(stage.out, stage.q, scalars.from_start);
      };

      // Phase 2: M, dM and the products with the states. G is updated meanwhile.
      FenceProxyAsync();
      __syncthreads();
      if (!whole) {
        update_grad();
        continue;
      }
      PanelAccumulator out, v_grad, scores, score_grads;
      WarpgroupArrive(out, v_grad, scores, score_grads);
      scores.SetToProduct<T, kCount>(stage.q, stage.k);
      score_grads.SetToProduct<T, 1>(&stage.out, &stage.v);
      out.SetToProduct<T, kCount>(stage.q, stage.state);
      v_grad.SetToProduct<T, kCount>(stage.k, shared_.grad);
      WarpgroupCommitBatch();
      update_grad();
      WarpgroupWait(out, v_grad, scores, score_grads);
      if (!PanelAccumulator::IsAboveDiagonal()) ApplyMask(scalars, scores, score_grads);

      // Phase 3: the inputs' gradients.
      FenceProxyAsync();
      __syncthreads();
      FinishValues(stage, scalars, out, v_grad);
      FinishKeys(stage, scalars);
    }
    block_.StoreCarry(carry_);
    if (whole) WriteParameterGrads();
  }

 private:
  using Stage = typename BackwardMemory<kDim>::Stage;
  static constexpr int kCount = StripAccumulator<kDim>::kCount;

  __device__ Stage& StageOf(int chunk) const { return shared_.stages[chunk & kPipelined]; }

  __device__ __forceinline__ void LoadValues(int chunk) const {
    Stage& stage = StageOf(chunk);
    block_.Load(kY, chunk, stage.out);
    block_.LoadScalars(chunk, shared_.scalars[chunk & 1]);
    if (w_.in.z) block_.Load(kZ, chunk, stage.z);
    if (!block_.pass.summarising) block_.Load(kV, chunk, stage.v);
    block_.LoadCheckpoint(chunk, block_.pass.summarising ? nullptr : stage.state,
                          shared_.theta[chunk & 1]);
  }

  __device__ __forceinline__ void LoadKeys(int chunk) const {
    block_.Load(kQ, chunk, StageOf(chunk).q);
    if (!block_.pass.summarising) block_.Load(kK, chunk, StageOf(chunk).k);
  }

  // d's gradient takes dO before it is rounded: it is one long sum, whose terms may nearly cancel.
  __device__ __forceinline__ void GateBackward(Stage& stage) {
    PanelAccumulator grads = PanelAccumulator::Load<T>(stage.out),
                     gates = PanelAccumulator::Load<T>(stage.z);
    const PanelAccumulator v = PanelAccumulator::Load<T>(stage.v);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const Gate<float> gate(gates[i]);
      gates[i] = grads[i] * gate.slope;
      grads[i] *= gate.value;
      d_grad_ += grads[i] * v[i];
    }
    grads.Store<T>(stage.out);
    gates.Store<T>(stage.z);
  }

  // Finds M and dM, and the gradients of L's factor and gamma.
  __device__ __forceinline__ void ApplyMask(const ChunkScalars& scalars, PanelAccumulator& scores,
                                            PanelAccumulator& score_grads) {
    const DecayMask mask(scalars);
    TermParts& terms = shared_.terms;
    float sums[8] = {};  // of the lane's columns
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float both = scores[i] * score_grads[i];
      sums[i / 4 * 2 + i % 2] += both * mask.decays[i];
      if (i / 2 % 2 != i / 4 % 2 || PanelAccumulator::Row(i) != PanelAccumulator::Column(i))
        continue;
      terms.gamma[PanelAccumulator::Row(i)] = both;
      terms.own_grads[PanelAccumulator::Row(i)] = mask.whole[i] * score_grads[i];
      if (!w_.in.z) d_grad_ += score_grads[i];
      terms.own_scores[PanelAccumulator::Row(i)] = fmaf(mask.whole[i], scores[i], direct_);
      scores[i] = score_grads[i] = 0;
    }
    mask.Of(scores, 0).template Store<T>(shared_.masked);
    mask.Of(score_grads, 0).template Store<T>(shared_.masked_grad);
    SumOverRows(sums);
    const int own = LaneIndex() / 4;
    terms.factor[2 + PanelAccumulator::Block()][PanelAccumulator::Column(own / 2 * 4 + own % 2)] =
        sums[0];
  }

  // `out` and `v_grad` come with their parts through the state, not yet weighted.
  __device__ __forceinline__ void FinishValues(Stage& stage, const ChunkScalars& scalars,
                                               PanelAccumulator& out,
                                               PanelAccumulator& v_grad) const {
    const PanelAccumulator v = PanelAccumulator::Load<T>(stage.v);
    out.ScaleRows(scalars.from_start);
    v_grad.ScaleRows(scalars.to_end);
    PanelAccumulator::StoreRows(v_grad.RowDots(v), shared_.terms.factor[PanelAccumulator::Half()]);
    v_grad.ScaleRows(scalars.factor);
    WarpgroupArrive(out, v_grad);
    out.Mma<T, false>(shared_.masked, stage.v);
    v_grad.Mma<T, true>(shared_.masked, stage.out);
    WarpgroupCommitBatch();
    const PanelAccumulator out_grad = PanelAccumulator::Load<T>(stage.out),
                           slopes = PanelAccumulator::Load<T>(stage.z);
    WarpgroupWait(out, v_grad);
    const float2 ending = out.RowDots(out_grad), starting = v_grad.RowDots(v);
    PanelAccumulator::StoreRows({ending.x - starting.x, ending.y - starting.y},
                                shared_.terms.drops[PanelAccumulator::Half()]);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float own = shared_.terms.own_scores[PanelAccumulator::Row(i)];
      out[i] = fmaf(own, v[i], out[i]);
      v_grad[i] = fmaf(own, out_grad[i], v_grad[i]);
    }
    v_grad.Store<T>(shared_.v_grad);
    if (!w_.in.z) return;

#pragma unroll
    for (int i = 0; i < 16; ++i) out[i] *= slopes[i];
    out.Store<T>(stage.z);
  }

  // A warp reads only its own strips of q, k and W here, so it may overwrite them.
  __device__ __forceinline__ void FinishKeys(Stage& stage, const ChunkScalars& scalars) {
    Panel* const panels[] = {stage.q, stage.k};
    StripAccumulator<kDim> grads[2];
    grads[0].template Mma<T, false, false>(stage.out, stage.state);
    grads[1].template Mma<T, false, false>(stage.v, shared_.grad);
    grads[0].Scale([&](int i) { return scalars.from_start[StripAccumulator<kDim>::Row(i)]; });
    grads[1].Scale([&](int i) { return scalars.kept[StripAccumulator<kDim>::Row(i)]; });
    grads[0].template Mma<T, false, true>(shared_.masked_grad, panels[1]);
    grads[1].template Mma<T, true, true>(shared_.masked_grad, panels[0]);

    float along = 0, angle_dt[8] = {};
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      const StripFragment state = StripFragment::Load<false>(stage.state[strip]);
#pragma unroll
      for (int i = 0; i < 8; ++i) along += state.At<T>(i).Dot(carry_.state.At(strip, i));
      const bool rotates = rotator_.Rotates(strip);
      if (rotates) {
        float across = 0, drops[8] = {};
#pragma unroll
        for (int i = 0; i < 8; ++i) across += state.At<T>(i).Cross(carry_.state.At(strip, i));
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          const StripFragment rotated = StripFragment::Load<false>(panels[which][strip]);
#pragma unroll
          for (int i = 0; i < 8; ++i) drops[i] += rotated.At<T>(i).Cross(grads[which].At(strip, i));
        }
        AngleGrads(strip, scalars, final_theta_grads_[strip] - ColumnSum(across), drops, angle_dt)
            .Store(stage.state[strip]);
      }
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const StripFragment other = StripFragment::Load<false>(panels[1 - which][strip]);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float own = shared_.terms.own_grads[StripAccumulator<kDim>::Row(i)];
          const Pair<float> by = other.At<T>(i), sum = grads[which].At(strip, i);
          grads[which].Set(strip, i, {fmaf(own, by.a, sum.a), fmaf(own, by.b, sum.b)});
        }
      }
#pragma unroll
      for (int i = 0; rotates && i < 16; ++i) {
        Pair<float> pair = grads[i % 2].At(strip, i / 2);
        rotator_.Apply(strip, i / 2, pair, true);
        grads[i % 2].Set(strip, i / 2, pair);
      }
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      grads[which].template Store<T>(panels[which]);
#pragma unroll
      for (int i = 0; i < 8 * kCount; ++i) {
        const Pair<float> grad = grads[which].At(i / 8, i % 8);
        bias_grads_[which][i / 8].a += grad.a;
        bias_grads_[which][i / 8].b += grad.b;
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      shared_.terms.angle_dt[4 * WarpIndex() + LaneIndex() % 4][StripAccumulator<kDim>::Row(i)] =
          angle_dt[i];
    along = GroupSum(along);
    if (LaneIndex() == 0) shared_.terms.adt[WarpIndex()] = along;
  }

  // `first` is the gradient of the first token's step of theta.
  __device__ __forceinline__ StripFragment AngleGrads(int strip, const ChunkScalars& scalars,
                                                      float first, const float (&drops)[8],
                                                      float (&angle_dt)[8]) const {
    const StripScan scan(drops);
    StripFragment grads;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float grad = float(M_PI) * (first - (scan.through[i] - drops[i])),
                  rate = rotator_.rates[strip][i];
      angle_dt[i] += grad * rate;
      grads.words[i] =
          BitCast<uint32_t>(grad * scalars.dt[StripAccumulator<kDim>::Row(i)] * (1 - rate * rate));
    }
    return grads;
  }

  __device__ __forceinline__ void StoreKeys(int chunk) const {
    block_.Store(kQGrad, chunk, StageOf(chunk).q);
    block_.Store(kKGrad, chunk, StageOf(chunk).k);
  }

  __device__ __forceinline__ void StoreValues(int chunk) const {
    Stage& stage = StageOf(chunk);
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      if (4 * kWarps * strip < w_.angles)
        block_.Store(kAnglesGrad, chunk, stage.state[strip], strip);
    }
    block_.Store(kVGrad, chunk, shared_.v_grad);
    if (w_.in.z) block_.Store(kZGrad, chunk, stage.z);
    static_assert(kTerms <= kWarps);
    if (WarpIndex() < kTerms) StoreTerm(chunk, WarpIndex());
  }

  // A warp adds up one term, two tokens in each lane.
  __device__ __forceinline__ void StoreTerm(int chunk, int term) const {
    const TermParts& terms = shared_.terms;
    const int t = 2 * LaneIndex();
    float2 sum{};
    const auto add = [&](const float* row) {
      const float2 part = *reinterpret_cast<const float2*>(row + t);
      sum.x += part.x;
      sum.y += part.y;
    };
    const auto add_rows = [&](const auto& rows) {
#pragma unroll
      for (const auto& row : rows) add(row);
    };
    if (term == kAdt) {
      add_rows(terms.drops);
      float first = -SumOfEarlierLanes(sum.x + sum.y);
#pragma unroll
      for (const float part : terms.adt) first += part;
      sum = {first, first - sum.x};
    } else if (term == kFactor) {
      add_rows(terms.factor);
    } else if (term == kAngleDt) {
      add_rows(terms.angle_dt);
    } else {
      add(terms.gamma);
    }
    float* to = block_.TermsOf(term, chunk) + t;
    if (t < block_.TokensIn(chunk)) to[0] = sum.x;
    if (t + 1 < block_.TokensIn(chunk)) to[1] = sum.y;
  }

  // The parts have a row for each of the spans' slots, which are at least as many as the tasks.
  __device__ __forceinline__ void WriteParameterGrads() const {
    const auto part = [&](Parameter parameter) {
      return w_.PartOf(parameter, block_.Task(), block_.slice, block_.head);
    };
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const Pair<float> own = bias_grads_[i % 2][i / 2], sum{ColumnSum(own.a), ColumnSum(own.b)};
      const int column = 2 * StripAccumulator<kDim>::PairIndex(i / 2);
      float* to = part(i % 2 ? kKBias : kQBias) + column;
      if (LaneIndex() < 4 && column < w_.key_dim) {
        to[0] = sum.a;
        to[1] = sum.b;
      }
    }
    const float of_warp = GroupSum(d_grad_);
    if (LaneIndex() == 0) shared_.terms.d[WarpIndex()] = of_warp;
    __syncthreads();
    const float d_grad = GroupSum(LaneIndex() < kWarps ? shared_.terms.d[LaneIndex()] : 0);
    if (threadIdx.x == 0) *part(kD) = d_grad;
  }

  const Block<T, kDim>& block_;
  const Work<float>& w_;
  BackwardMemory<kDim>& shared_;
  Rotator<T, kDim> rotator_;

  Carry<kDim> carry_;
  const float direct_;
  float final_theta_grads_[kCount] = {}, d_grad_ = 0;
  Pair<float> bias_grads_[2][kCount] = {};
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    BackwardKernel(const __grid_constant__ Pass pass, const __grid_constant__ Params params) {
  auto& shared = *reinterpret_cast<BackwardMemory<kDim>*>(DynamicShared());
  const Block<T, kDim> block(pass, params, shared.iterators);
  if (block.Start()) BackwardMainloop<T, kDim>(block, shared).Run();
}

}  // namespace seqfuse::gpu::ssd::single_pass
