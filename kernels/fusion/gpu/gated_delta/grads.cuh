// The kernel that finds the inputs' gradients. With W, Z and the checkpoints from the state kernel,
// the chunks no longer depend on each other. In prepare.cuh's terms, with S before the chunk and G
// after it,
//
//   dQ' = scale dY S      dK' = -beta Z S      dK" = beta W G
//   dM = scale dY W^T beta      dL = -beta Z W^T beta      dbeta = the diagonal of Z W^T
//
// where dM and dL are by the products of two tokens' decayed keys or queries.
#pragma once

#include "kernels/fusion/gpu/gated_delta/key_grads.cuh"

namespace seqfuse::gpu::gated_delta {

template <typename T, int kKeys, bool kPerChannel>
class GradMainloop {
 public:
  __device__ explicit GradMainloop(const GradParams& params)
      : block_(params), params_(params), p_(params.problem) {}

  __device__ __forceinline__ void Run() {
    block_.FindNextTask(/*is_first=*/true);
    __syncthreads();
    while (block_.StartNextTask()) {
      // Phase 1: load, and normalise q and k.
      const GradTask& task = block_.Task();
      const auto queries = block_.LoadRows(kQIn), keys = block_.LoadRows(kKIn);
      block_.LoadValues(0);
      block_.LoadGatesAndScalars();
      block_.FindNextTask(/*is_first=*/false);
      block_.Normalise(kQIn, queries);
      block_.Normalise(kKIn, keys);
      const float factor = std::is_same_v<T, Float16>
                               ? 1 / params_.scalars.StateFactor(p_, task.sequence, task.start.head)
                               : 1;

#pragma unroll 1
      for (int tile = WarpIndex();; tile += kWarps) {
        // Phase 2: the sums over the value channels.
        const bool is_last = kKeyTiles == kWarps || tile >= kKeyTiles - kWarps;
        StateProducts products;
        WarpAccumulator<4> grams[kGrams];
        SumOverValues(tile, is_last, products, grams);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kGrams; ++i) StoreGramGrads(i + WarpIndex() / 4, grams[i]);
        FenceProxyAsync();
        if (is_last) block_.PrefetchCheckpoints();

        // Phase 3: the sums over the tokens.
        __syncthreads();
        KeyGrads<T, kKeys> grads(block_, tile, products, factor);
        kPerChannel ? grads.RunPerChannel() : grads.RunPerHead();
        if (is_last) break;
        __syncthreads();
        block_.LoadValues(0);
      }

      // Phase 4: store.
      const auto raw_queries = block_.LoadRows(kQIn, p_.normalises),
                 query_sums = block_.LoadRows(kQGrad, !task.is_first);
      const auto raw_keys = block_.LoadRows(kKIn, p_.normalises),
                 key_sums = block_.LoadRows(kKGrad, !task.is_first);
      __syncthreads();
      if (kPerChannel) block_.StoreGateGrads();
      if (WarpIndex() == 0 && !kPerChannel) StoreHeadGateGrads(factor);
      if (const int t = threadIdx.x - kChunk; t >= 0 && t < task.tokens) {
        p_.grads.beta.Store(CoordOf(t), 0,
                            factor * block_.vectors.beta_grads[t] * block_.vectors.slopes.beta[t]);
      }
      block_.StoreKeyGrads(kQIn, raw_queries, query_sums, factor);
      block_.StoreKeyGrads(kKIn, raw_keys, key_sums, factor);
      __syncthreads();
    }
  }

 private:
  using Block = GradBlock<T, kKeys>;
  static constexpr int kWarps = Block::kWarps, kKeyTiles = kKeys / 16;
  static constexpr int kGrams = 8 / kWarps;  // how many of dM and dL a warpgroup finds
  static_assert(Block::kThreads >= 2 * kChunk);

  __device__ Coord CoordOf(int t) const {
    const Coord& start = block_.Task().start;
    return {start.batch, start.step + t, start.head};
  }

  __device__ __forceinline__ void SumOverValues(int tile, bool stores, StateProducts& products,
                                                WarpAccumulator<4> (&grams)[kGrams]) const {
    Fragments<T, 4> next_states = block_.LoadCheckpoint(params_.states, 0, tile),
                    next_grads = block_.LoadCheckpoint(params_.state_grads, 0, tile);
#pragma unroll 1
    for (int slice = 0; slice < params_.slices; ++slice) {
      const bool has_next = slice + 1 < params_.slices;
      CpAsyncWaitAll();
      FenceProxyAsync();
      __syncthreads();
      if (has_next && params_.stages == 2) block_.LoadValues(slice + 1);
      if (stores && !has_next) block_.PrefetchTokens();
      auto states = Fragments<T, 4>::From([&](int i) { return next_states.of[i].Transposed(); });
      auto grads = Fragments<T, 4>::From([&](int i) { return next_grads.of[i].Transposed(); });
      if (has_next) {
        next_states = block_.LoadCheckpoint(params_.states, slice + 1, tile);
        next_grads = block_.LoadCheckpoint(params_.state_grads, slice + 1, tile);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) Mma(products.crossing, states.of[i], grads.of[i]);
      const Matrix<T> w = block_.ValuesOf(slice, kW);
      WarpgroupArrive(products.queries, products.reads, products.writes, grams[0],
                      grams[kGrams - 1], states, grads);
      Mma<kPlain>(products.queries, states, block_.ValuesOf(slice, kYGrad));
      Mma<kPlain>(products.reads, states, block_.ValuesOf(slice, kZ));
      Mma<kPlain>(products.writes, grads, w);
#pragma unroll
      for (int i = 0; i < kGrams; ++i)
        LowerMma<kSlice>(grams[i], block_.ValuesOf(slice, i + WarpIndex() / 4 ? kZ : kYGrad), w);
      WarpgroupCommitBatch();
      if (stores) block_.StoreValueGrads(slice);
      WarpgroupWait(products.queries, products.reads, products.writes, grams[0], grams[kGrams - 1]);
      if (has_next && params_.stages == 1) {
        __syncthreads();
        block_.LoadValues(slice + 1);
      }
    }
  }

  // Turns dY W^T into dM, or Z W^T into dL, below the diagonal, and keeps the diagonal apart.
  __device__ __forceinline__ void StoreGramGrads(bool of_keys,
                                                 const WarpAccumulator<4>& sums) const {
    const ChunkScalars& scalars = block_.vectors.scalars;
    const int row = WarpIndex() % 4;
    const auto token = [&](int i) { return 16 * row + Accumulator::Row(i); };
    const auto factor = [&](int i) { return of_keys ? -scalars.beta[token(i)] : float(p_.scale); };
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      Accumulator grads;
      if (column <= row) {
        grads = sums.tiles[column];
        grads.ScaleColumns(scalars.beta + 16 * column);
        grads.ScaleRows({factor(0), factor(2)});
        if (!kPerChannel) {
#pragma unroll
          for (int i = 0; i < 8; ++i)
            grads[i] *= scalars.Between<T>(16 * column + Accumulator::Column(i), token(i));
        }
      }
      if (column == row) {
#pragma unroll
        for (int i : {0, 1, 6, 7}) {
          if (Accumulator::Row(i) != Accumulator::Column(i)) continue;
          (of_keys ? block_.vectors.beta_grads : block_.vectors.own_scores)[token(i)] =
              of_keys ? sums.tiles[column][i] : grads[i];
        }
        grads = grads.Lower(1);
      }
      (of_keys ? block_.GramGrads() : block_.ScoreGrads())
          .Store(Fragment<T>::Of(grads), row, column);
    }
  }

  // A warp adds up the key tiles' parts, two tokens in each lane.
  __device__ __forceinline__ void StoreHeadGateGrads(float factor) const {
    const GradVectors<kKeys>& vectors = block_.vectors;
    const GradTask& task = block_.Task();
    float of_log = 0, drops[2] = {}, bias_grad = 0, a_log_grad = 0;
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      of_log += vectors.starts[tile];
      drops[0] += vectors.drops[tile][2 * LaneIndex()];
      drops[1] += vectors.drops[tile][2 * LaneIndex() + 1];
    }
    of_log -= SumOfEarlierLanes(drops[0] + drops[1]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int t = 2 * LaneIndex() + i;
      const float grad = factor * of_log * vectors.slopes.g[t];
      if (t < task.tokens) p_.grads.g.Store(CoordOf(t), 0, grad);
      bias_grad += grad;
      a_log_grad += factor * of_log * vectors.slopes.a_log[t];
      of_log -= drops[i];
    }
    bias_grad = GroupSum(bias_grad);
    a_log_grad = GroupSum(a_log_grad);
    if (LaneIndex() > 0) return;
    const int64_t own = task.slot * p_.heads + task.start.head;
    if (params_.bias_parts) params_.bias_parts[own] = bias_grad;
    if (params_.a_log_parts) params_.a_log_parts[own] = a_log_grad;
  }

  Block block_;
  const GradParams& params_;
  const Problem& p_;
};

template <typename T, int kKeys, bool kPerChannel>
__global__ void __launch_bounds__(GradBlock<T, kKeys>::kThreads, 1)
    GradKernel(const __grid_constant__ GradParams params) {
  GradMainloop<T, kKeys, kPerChannel>(params).Run();
}

}  // namespace seqfuse::gpu::gated_delta
