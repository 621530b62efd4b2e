// The chunked backward kernel, which takes the chunks from last to first. In chunk.cuh's terms,
// with G the gradient of W',
//
//   dM = L * (dO V^T),  dV = M^T dO + kept K G^T,  dW = exp(c[last]) G + dO^T (exp(c) Q)
//   dQ = dM K + exp(c) dO W,  dK = dM^T Q + kept V G
//
// common/mamba3/problem.h has the gradients of adt and theta. Both ends of a path within the chunk
// use the same rounded operands, so paths that do not cross a token cancel to float32's precision.
#pragma once

#include "kernels/fusion/gpu/mamba3/chunk.cuh"

namespace seqfuse::gpu::mamba3 {

// The warps' parts of each token's terms.
struct alignas(16) TermParts {
  float falls[2][kChunk];               // of dadt to the next token, by half
  float factor[2 + kBlocks][kChunk];    // through W' by half, and through M by block
  float gamma[kChunk], direct[kChunk];  // the latter for d
  float turn_dt[4 * kWarps][kChunk + 8];
  float adt[kWarps];  // at the chunk's start
};

template <int kDim>
struct BackwardMemory {
  struct Stage {
    char q[kMatrixBytes<kDim>], k[kMatrixBytes<kDim>];  // they give way to their gradients
    char state[kMatrixBytes<kDim>];                     // then the angles' gradient
    char v[kMatrixBytes<64>];
    char out[kMatrixBytes<64>];  // dy, then dO
    char z[kMatrixBytes<64>];    // then dy silu'(z), then dz
  };

  char grad[kMatrixBytes<kDim>], mixed[kMatrixBytes<64>], mixed_grad[kMatrixBytes<64>],
      v_grad[kMatrixBytes<64>];
  char angles[kMatrixBytes<kDim>];
  Weights weights[2];
  Cursor cursors[kStreams];
  TermParts terms;
  alignas(128) Stage stages[2];  // the second only if pipelined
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
    if (last >= 0) Fetch(last), FetchTurns(last);
    if (weigher_.IsOwn()) weigher_.Fetch(block_, last), Weigh(last);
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
      AwaitCopies();
      __syncthreads();
      if (whole && chunk < last) Flush(chunk + 1);
      if (chunk < 0) break;
      if (params_.pipelined ? chunk > 0 : chunk < last) Fetch(chunk - params_.pipelined);
      if (!params_.pipelined && chunk < last) AwaitCopies(), __syncthreads();
      Stage& stage = StageOf(chunk);
      const Weights& weights = shared_.weights[chunk & 1];
      float steps[kCount];
      turner_.Run(theta_, weights, {stage.q}, {whole ? stage.k : nullptr}, steps);
      if (w_.in.z) Ungate(stage);
      if (whole) carry_.state.template Store<T>({shared_.grad});
      if (whole && block_.StartsSequence(chunk))
        block_.LoadState(w_.entering).template Store<T>({stage.state});

      __syncthreads();
      if (chunk > 0) FetchTurns(chunk - 1);
      Patch out, v_grad;
      if (whole) {
        out = Patch::Product<T, kDim>({stage.q}, {stage.state}), out.ScaleRows(weights.from_start);
        v_grad = Patch::Product<T, kDim>({stage.k}, {shared_.grad}),
        v_grad.ScaleRows(weights.to_end);
        if (!Patch::IsAboveDiagonal()) Mix(stage, weights);
      }
      if (weigher_.IsOwn()) Weigh(chunk - 1);
      const float decay = weights.Decay();
      carry_.decay *= decay, carry_.state.Scale([&](int) { return decay; });
      carry_.state.template AddProduct<T, true, false, true>({stage.out}, {stage.q},
                                                             weights.from_start);
      if (!whole) continue;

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

  __device__ Stage& StageOf(int chunk) const { return shared_.stages[chunk & params_.pipelined]; }

  __device__ __forceinline__ void Fetch(int chunk) const {
    Stage& stage = StageOf(chunk);
    block_.Fetch(kQ, chunk, Tile<kDim>{stage.q}), block_.Fetch(kY, chunk, Tile<64>{stage.out});
    if (w_.in.z) block_.Fetch(kZ, chunk, Tile<64>{stage.z});
    if (params_.summarising) return;
    block_.Fetch(kK, chunk, Tile<kDim>{stage.k}), block_.Fetch(kV, chunk, Tile<64>{stage.v});
    if (!block_.StartsSequence(chunk)) block_.FetchCheckpoint(chunk, {stage.state});
  }

  __device__ __forceinline__ void FetchTurns(int chunk) {
    turner_.Fetch(block_, chunk);
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) theta_[strip] = block_.ThetaBefore(chunk, strip);
  }

  __device__ __forceinline__ void Weigh(int chunk) {
    weigher_.Publish(block_, shared_.weights[chunk & 1]), weigher_.Fetch(block_, chunk - 1);
  }

  __device__ __forceinline__ static void Ungate(Stage& stage) {
    Patch grads = Patch::Load<T>({stage.out}), gates = Patch::Load<T>({stage.z});
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const Gate<float> gate(gates[i]);
      gates[i] = grads[i] * gate.slope, grads[i] *= gate.value;
    }
    grads.Store<T>({stage.out}), gates.Store<T>({stage.z});
  }

  // Finds M and dM, and the gradients of L's factor and gamma.
  __device__ __forceinline__ void Mix(Stage& stage, const Weights& weights) const {
    const Patch scores = Patch::Product<T, kDim>({stage.q}, {stage.k});
    const Patch score_grads = Patch::Product<T, 64>({stage.out}, {stage.v});
    const Mixing mixing(weights);
    mixing.Of(scores, direct_).template Store<T>({shared_.mixed});
    mixing.Of(score_grads, 0).template Store<T>({shared_.mixed_grad});
    TermParts& terms = shared_.terms;
    float sums[8] = {};  // of the lane's columns
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float both = scores[i] * score_grads[i];
      sums[i / 4 * 2 + i % 2] += both * mixing.decays[i];
      if (i / 2 % 2 != i / 4 % 2 || Patch::Row(i) != Patch::Column(i)) continue;
      terms.gamma[Patch::Row(i)] = both, terms.direct[Patch::Row(i)] = score_grads[i];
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

  // `out` and `v_grad` come with their parts through the state, the latter without factor.
  __device__ __forceinline__ void FinishValues(Stage& stage, const Weights& weights, Patch& out,
                                               Patch& v_grad) const {
    const Patch v = Patch::Load<T>({stage.v});
    Patch::StoreRows(v_grad.RowDots(v), shared_.terms.factor[Patch::Half()]);
    v_grad.ScaleRows(weights.factor);
    out.AddProduct<T, false>({shared_.mixed}, {stage.v});
    v_grad.AddProduct<T, true>({shared_.mixed}, {stage.out});
    v_grad.Store<T>({shared_.v_grad});
    const float2 ending = out.RowDots(Patch::Load<T>({stage.out})), starting = v_grad.RowDots(v);
    Patch::StoreRows({ending.x - starting.x, ending.y - starting.y},
                     shared_.terms.falls[Patch::Half()]);
    if (!w_.in.z) return;
    const Patch slopes = Patch::Load<T>({stage.z});
#pragma unroll
    for (int i = 0; i < 16; ++i) out[i] *= slopes[i];
    out.Store<T>({stage.z});
  }

  // A warp reads only its own strips of q, k and W here, so it may overwrite them.
  __device__ __forceinline__ void FinishKeys(Stage& stage, const Weights& weights) {
    const Tile<kDim> tiles[] = {{stage.q}, {stage.k}};
    Strips<kDim> grads[2];
    grads[0].template AddProduct<T, false, false>({stage.out}, {stage.state});
    grads[1].template AddProduct<T, false, false>({stage.v}, {shared_.grad});
    grads[0].Scale([&](int i) { return weights.from_start[Strips<kDim>::Row(i)]; });
    grads[1].Scale([&](int i) { return weights.kept[Strips<kDim>::Row(i)]; });
    grads[0].template AddProduct<T, false, true>({shared_.mixed_grad}, tiles[1]);
    grads[1].template AddProduct<T, true, true>({shared_.mixed_grad}, tiles[0]);

    float along = 0, turn_dt[8] = {};
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      const int piece = Strips<kDim>::Piece(strip);
      const StripWords state = StripWords::Load<false>(Tile<kDim>{stage.state}, piece);
#pragma unroll
      for (int i = 0; i < 8; ++i) along += state.At<T>(i).Dot(carry_.state.At(strip, i));
      if (!turner_.Turns(strip)) continue;
      float across = 0, falls[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) across += state.At<T>(i).Cross(carry_.state.At(strip, i));
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const StripWords turned = StripWords::Load<false>(tiles[which], piece);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          Pair<float> grad = grads[which].At(strip, i);
          falls[i] += turned.At<T>(i).Cross(grad);
          turner_.Apply(strip, i, grad, true);
          grads[which].Set(strip, i, grad);
        }
      }
      AngleGrads(strip, weights, final_turns_[strip] - ColumnSum(across), falls, turn_dt)
          .Store(Tile<kDim>{stage.state}, piece);
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      grads[which].template Store<T>(tiles[which]);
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

  __device__ __forceinline__ void Flush(int chunk) {
    Stage& stage = StageOf(chunk);
    block_.Flush(kQGrad, chunk, Tile<kDim>{stage.q}),
        block_.Flush(kKGrad, chunk, Tile<kDim>{stage.k});
    block_.Flush(kAnglesGrad, chunk, Tile<kDim>{stage.state});
    block_.Flush(kVGrad, chunk, Tile<64>{shared_.v_grad});
    if (w_.in.z) block_.Flush(kZGrad, chunk, Tile<64>{stage.z});
    if (WarpIndex() <= kTerms) FlushTerm(chunk, WarpIndex());
  }

  // A warp adds up one term, two tokens in each lane. The one after the terms is d's.
  __device__ __forceinline__ void FlushTerm(int chunk, int term) {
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
      add(term == kGamma ? terms.gamma : terms.direct);
    }
    if (term == kTerms) return void(d_grad_ += sum.x + sum.y);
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
    const float d_grad = GroupSum(d_grad_);
    if (threadIdx.x == 32 * kTerms) w_.d_parts[row] = d_grad;
  }

  const ChunkedParams& params_;
  const Block<T, kDim>& block_;
  const Work<float>& w_;
  BackwardMemory<kDim>& shared_;
  Turner<T, kDim> turner_;
  Weigher<T, kDim> weigher_;
  Carry<kDim> carry_;
  const float direct_;
  float theta_[kCount] = {}, final_turns_[kCount] = {}, d_grad_ = 0;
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
