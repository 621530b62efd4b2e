// The chunked backward kernel, which takes the chunks from last to first. In chunk.cuh's terms,
// with G the gradient of W',
//
//   dM = L * (dO V^T),  dV = M^T dO + kept K G^T,  dW = exp(c[last]) G + dO^T (exp(c) Q)
//   dQ = dM K + exp(c) dO W,  dK = dM^T Q + kept V G
//
// common/mamba3/problem.h has the gradients of adt and theta. Both ends of a path within the chunk
// use the same rounded operands, so paths that do not cross a token cancel to float32's precision.
#pragma once

#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/funcs/ptx/wgmma.cuh"
#include "kernels/fusion/gpu/mamba3/chunk.cuh"

namespace seqfuse::gpu::mamba3 {

// The warps' parts of each token's terms.
struct alignas(16) TermParts {
  float falls[2][kChunk];             // of dadt to the next token, by half
  float factor[2 + kBlocks][kChunk];  // through W' by half, and through M by block
  float gamma[kChunk];
  float turn_dt[4 * kWarps][kChunk + 8];
  float adt[kWarps];  // at the chunk's start
  float d[kWarps];    // of all chunks
};

template <int kDim>
struct BackwardMemory {
  static constexpr int kCount = Strips<kDim>::kCount;

  struct Stage {
    Panel q[kCount], k[kCount];  // they give way to their gradients
    Panel state[kCount];         // then the angles' gradient
    Panel v;
    Panel out;  // dy, then dO
    Panel z;    // then dy silu'(z), then dz
  };

  Panel grad[kCount], angles[kCount], mixed, mixed_grad, v_grad;
  Weights weights[2];
  float theta[2][kThreads];
  Cursor cursors[kStreams];
  TermParts terms;
  Stage stages[2];  // the second only if pipelined
};

template <typename T, int kDim>
class Retreater {
 public:
  __device__ __forceinline__ Retreater(const ChunkedParams& params, const Block<T, kDim>& block,
                                       BackwardMemory<kDim>& shared)
      : params_(params),
        block_(block),
        w_(params.work),
        shared_(shared),
        turner_(block, shared.angles),
        direct_(w_.in.d.Load<float>(block.SiteOf(0), 0)) {}

  __device__ __forceinline__ void Run() {
    const int last = block_.Chunks() - 1;
    const bool whole = !params_.summarising;
    if (last >= 0) FetchValues(last), FetchKeys(last), turner_.Fetch(block_, last);
    Patch{}.Store<T>(shared_.mixed), Patch{}.Store<T>(shared_.mixed_grad);
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      const int pair = Strips<kDim>::PairIndex(strip);
      if (block_.slice > 0 || pair >= w_.angles) continue;
      final_turns_[strip] =
          w_.final_turns.template Load<float>(block_.span.sequence, block_.head, 0, pair);
    }
    for (int i = threadIdx.x; i < kBlocks * kChunk; i += kThreads)
      shared_.terms.factor[2 + i / kChunk][i % kChunk] = 0;
    block_.Enter(carry_);
    for (int chunk = last;; --chunk) {
      CpAsyncWaitAll();
      __syncthreads();
      // Stores come in two lots, since a burst of them stalls the warps.
      const bool flushes = whole && chunk < last,
                 fetches = kPipelined ? chunk > 0 : chunk < last && chunk >= 0;
      const auto swap_keys = [&] {
        if (flushes) FlushKeys(chunk + 1);
        if (fetches) FetchKeys(chunk - kPipelined);
      };
      if (flushes) FlushValues(chunk + 1);
      if (fetches) FetchValues(chunk - kPipelined);
      if (!kPipelined || chunk < 0) swap_keys();
      if (chunk < 0) break;
      if (!kPipelined && fetches) CpAsyncWaitAll(), __syncthreads();
      Stage& stage = StageOf(chunk);
      const Weights& weights = shared_.weights[chunk & 1];
      float theta[kCount], steps[kCount];
#pragma unroll
      for (int strip = 0; strip < kCount; ++strip)
        theta[strip] = block_.ThetaBefore(chunk, strip, shared_.theta[chunk & 1]);
      turner_.Run(theta, weights, stage.q, whole ? stage.k : nullptr, steps);
      if (w_.in.z) Ungate(stage);
      if (whole) carry_.state.template Store<T>(shared_.grad);
      if (whole && block_.StartsSequence(chunk))
        block_.LoadState(w_.entering).template Store<T>(stage.state);
      const auto retreat = [&] {
        if (kPipelined) swap_keys();
        if (chunk > 0) turner_.Fetch(block_, chunk - 1);
        const float decay = weights.Decay();
        carry_.decay *= decay, carry_.state.Scale([&](int) { return decay; });
        carry_.state.template AddProduct<T, true, false, true>(stage.out, stage.q,
                                                               weights.from_start);
      };

      FenceProxyAsync();
      __syncthreads();
      if (!whole) {
        retreat();
        continue;
      }
      Patch out, v_grad, scores, score_grads;
      Patch::Open(out, v_grad, scores, score_grads);
      scores.SetProduct<T, kCount>(stage.q, stage.k),
          score_grads.SetProduct<T, 1>(&stage.out, &stage.v);
      out.SetProduct<T, kCount>(stage.q, stage.state),
          v_grad.SetProduct<T, kCount>(stage.k, shared_.grad);
      WarpgroupCommitBatch();
      retreat();
      Patch::Wait(out, v_grad, scores, score_grads);
      if (!Patch::IsAboveDiagonal()) Mix(weights, scores, score_grads);

      FenceProxyAsync();
      __syncthreads();
      FinishValues(stage, weights, out, v_grad);
      FinishKeys(stage, weights);
    }
    block_.Leave(carry_);
    if (whole) WriteParameterGrads();
  }

 private:
  using Stage = typename BackwardMemory<kDim>::Stage;
  static constexpr int kCount = Strips<kDim>::kCount;

  __device__ Stage& StageOf(int chunk) const { return shared_.stages[chunk & kPipelined]; }

  __device__ __forceinline__ void FetchValues(int chunk) const {
    Stage& stage = StageOf(chunk);
    block_.Fetch(kY, chunk, stage.out), block_.FetchWeights(chunk, shared_.weights[chunk & 1]);
    if (w_.in.z) block_.Fetch(kZ, chunk, stage.z);
    if (!params_.summarising) block_.Fetch(kV, chunk, stage.v);
    block_.FetchCheckpoint(chunk, params_.summarising ? nullptr : stage.state,
                           shared_.theta[chunk & 1]);
  }

  __device__ __forceinline__ void FetchKeys(int chunk) const {
    block_.Fetch(kQ, chunk, StageOf(chunk).q);
    if (!params_.summarising) block_.Fetch(kK, chunk, StageOf(chunk).k);
  }

  // d's gradient takes dO before it is rounded: it is one long sum, whose terms may nearly cancel.
  __device__ __forceinline__ void Ungate(Stage& stage) {
    Patch grads = Patch::Load<T>(stage.out), gates = Patch::Load<T>(stage.z);
    const Patch v = Patch::Load<T>(stage.v);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const Gate<float> gate(gates[i]);
      gates[i] = grads[i] * gate.slope, grads[i] *= gate.value;
      d_grad_ += grads[i] * v[i];
    }
    grads.Store<T>(stage.out), gates.Store<T>(stage.z);
  }

  // Finds M and dM, and the gradients of L's factor and gamma.
  __device__ __forceinline__ void Mix(const Weights& weights, const Patch& scores,
                                      const Patch& score_grads) {
    const Mixing mixing(weights);
    mixing.Of(scores, direct_).template Store<T>(shared_.mixed);
    mixing.Of(score_grads, 0).template Store<T>(shared_.mixed_grad);
    TermParts& terms = shared_.terms;
    float sums[8] = {};  // of the lane's columns
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float both = scores[i] * score_grads[i];
      sums[i / 4 * 2 + i % 2] += both * mixing.decays[i];
      if (i / 2 % 2 != i / 4 % 2 || Patch::Row(i) != Patch::Column(i)) continue;
      terms.gamma[Patch::Row(i)] = both;
      if (!w_.in.z) d_grad_ += score_grads[i];
    }
    // Each round halves what a lane has to add up, until it is left with one column.
#pragma unroll
    for (int count = 4; count > 0; count /= 2) {
      const bool upper = LaneIndex() & 4 * count;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const float given = upper ? sums[i] : sums[i + count],
                    kept = upper ? sums[i + count] : sums[i];
        sums[i] = kept + __shfl_xor_sync(~0u, given, 4 * count);
      }
    }
    const int own = LaneIndex() / 4;
    terms.factor[2 + Patch::Block()][Patch::Column(own / 2 * 4 + own % 2)] = sums[0];
  }

  // `out` and `v_grad` come with their parts through the state, not yet weighted.
  __device__ __forceinline__ void FinishValues(Stage& stage, const Weights& weights, Patch& out,
                                               Patch& v_grad) const {
    const Patch v = Patch::Load<T>(stage.v);
    out.ScaleRows(weights.from_start), v_grad.ScaleRows(weights.to_end);
    Patch::StoreRows(v_grad.RowDots(v), shared_.terms.factor[Patch::Half()]);
    v_grad.ScaleRows(weights.factor);
    Patch::Open(out, v_grad);
    out.AddProduct<T, false>(shared_.mixed, stage.v);
    v_grad.AddProduct<T, true>(shared_.mixed, stage.out);
    WarpgroupCommitBatch();
    const Patch out_grad = Patch::Load<T>(stage.out), slopes = Patch::Load<T>(stage.z);
    Patch::Wait(out, v_grad);
    v_grad.Store<T>(shared_.v_grad);
    const float2 ending = out.RowDots(out_grad), starting = v_grad.RowDots(v);
    Patch::StoreRows({ending.x - starting.x, ending.y - starting.y},
                     shared_.terms.falls[Patch::Half()]);
    if (!w_.in.z) return;

#pragma unroll
    for (int i = 0; i < 16; ++i) out[i] *= slopes[i];
    out.Store<T>(stage.z);
  }

  // A warp reads only its own strips of q, k and W here, so it may overwrite them.
  __device__ __forceinline__ void FinishKeys(Stage& stage, const Weights& weights) {
    Panel* const panels[] = {stage.q, stage.k};
    Strips<kDim> grads[2];
    grads[0].template AddProduct<T, false, false>(stage.out, stage.state);
    grads[1].template AddProduct<T, false, false>(stage.v, shared_.grad);
    grads[0].Scale([&](int i) { return weights.from_start[Strips<kDim>::Row(i)]; });
    grads[1].Scale([&](int i) { return weights.kept[Strips<kDim>::Row(i)]; });
    grads[0].template AddProduct<T, false, true>(shared_.mixed_grad, panels[1]);
    grads[1].template AddProduct<T, true, true>(shared_.mixed_grad, panels[0]);

    float along = 0, turn_dt[8] = {};
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      const StripWords state = StripWords::Load<false>(stage.state[strip]);
#pragma unroll
      for (int i = 0; i < 8; ++i) along += state.At<T>(i).Dot(carry_.state.At(strip, i));
      if (!turner_.Turns(strip)) continue;
      float across = 0, falls[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) across += state.At<T>(i).Cross(carry_.state.At(strip, i));
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const StripWords turned = StripWords::Load<false>(panels[which][strip]);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          Pair<float> grad = grads[which].At(strip, i);
          falls[i] += turned.At<T>(i).Cross(grad);
          turner_.Apply(strip, i, grad, true);
          grads[which].Set(strip, i, grad);
        }
      }
      AngleGrads(strip, weights, final_turns_[strip] - ColumnSum(across), falls, turn_dt)
          .Store(stage.state[strip]);
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      grads[which].template Store<T>(panels[which]);
#pragma unroll
      for (int i = 0; i < 8 * kCount; ++i) {
        const Pair<float> grad = grads[which].At(i / 8, i % 8);
        bias_grads_[which][i / 8].a += grad.a, bias_grads_[which][i / 8].b += grad.b;
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      shared_.terms.turn_dt[4 * WarpIndex() + LaneIndex() % 4][Strips<kDim>::Row(i)] = turn_dt[i];
    along = GroupSum(along);
    if (LaneIndex() == 0) shared_.terms.adt[WarpIndex()] = along;
  }

  // `first` is the gradient of the first token's step of theta.
  __device__ __forceinline__ StripWords AngleGrads(int strip, const Weights& weights, float first,
                                                   const float (&falls)[8],
                                                   float (&turn_dt)[8]) const {
    const StripScan scan(falls);
    StripWords grads;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float grad = float(M_PI) * (first - (scan.through[i] - falls[i])),
                  rate = turner_.rates[strip][i];
      turn_dt[i] += grad * rate;
      grads.words[i] =
          BitCast<uint32_t>(grad * weights.dt[Strips<kDim>::Row(i)] * (1 - rate * rate));
    }
    return grads;
  }

  __device__ __forceinline__ void FlushKeys(int chunk) const {
    block_.Flush(kQGrad, chunk, StageOf(chunk).q), block_.Flush(kKGrad, chunk, StageOf(chunk).k);
  }

  __device__ __forceinline__ void FlushValues(int chunk) const {
    Stage& stage = StageOf(chunk);
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      if (4 * kWarps * strip < w_.angles)
        block_.Flush(kAnglesGrad, chunk, stage.state[strip], strip);
    }
    block_.Flush(kVGrad, chunk, shared_.v_grad);
    if (w_.in.z) block_.Flush(kZGrad, chunk, stage.z);
    if (WarpIndex() < kTerms) FlushTerm(chunk, WarpIndex());
  }

  // A warp adds up one term, two tokens in each lane.
  __device__ __forceinline__ void FlushTerm(int chunk, int term) const {
    const TermParts& terms = shared_.terms;
    const int t = 2 * LaneIndex();
    float2 sum{};
    const auto add = [&](const float* row) {
      const float2 part = *reinterpret_cast<const float2*>(row + t);
      sum.x += part.x, sum.y += part.y;
    };
    const auto add_rows = [&](const auto& rows) {
#pragma unroll
      for (const auto& row : rows) add(row);
    };
    if (term == kAdt) {
      add_rows(terms.falls);
      float first = -SumOfEarlierLanes(sum.x + sum.y);
#pragma unroll
      for (const float part : terms.adt) first += part;
      sum = {first, first - sum.x};
    } else if (term == kFactor) {
      add_rows(terms.factor);
    } else if (term == kTurnDt) {
      add_rows(terms.turn_dt);
    } else {
      add(terms.gamma);
    }
    float* to = &w_.TermAt(block_.slice, term, block_.SiteOf(chunk, t));
    if (t < block_.TokensIn(chunk)) to[0] = sum.x;
    if (t + 1 < block_.TokensIn(chunk)) to[1] = sum.y;
  }

  __device__ __forceinline__ void WriteParameterGrads() const {
    const int64_t row = w_.PartRow(block_.slot, block_.slice, block_.head);
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const Pair<float> own = bias_grads_[i % 2][i / 2], sum{ColumnSum(own.a), ColumnSum(own.b)};
      const int column = 2 * Strips<kDim>::PairIndex(i / 2);
      float* to = (i % 2 ? w_.k_bias_parts : w_.q_bias_parts) + row * w_.key_dim + column;
      if (LaneIndex() < 4 && column < w_.key_dim) to[0] = sum.a, to[1] = sum.b;
    }
    const float of_warp = GroupSum(d_grad_);
    if (LaneIndex() == 0) shared_.terms.d[WarpIndex()] = of_warp;
    __syncthreads();
    const float d_grad = GroupSum(LaneIndex() < kWarps ? shared_.terms.d[LaneIndex()] : 0);
    if (threadIdx.x == 0) w_.d_parts[row] = d_grad;
  }

  const ChunkedParams& params_;
  const Block<T, kDim>& block_;
  const Work<float>& w_;
  BackwardMemory<kDim>& shared_;
  Turner<T, kDim> turner_;

  Carry<kDim> carry_;
  const float direct_;
  float final_turns_[kCount] = {}, d_grad_ = 0;
  Pair<float> bias_grads_[2][kCount] = {};
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    BackwardKernel(const __grid_constant__ ChunkedParams params) {
  auto& shared = *reinterpret_cast<BackwardMemory<kDim>*>(DynamicShared());
  const Block<T, kDim> block(params, shared.cursors);
  if (block.Start()) Retreater<T, kDim>(params, block, shared).Run();
}

}  // namespace seqfuse::gpu::mamba3
