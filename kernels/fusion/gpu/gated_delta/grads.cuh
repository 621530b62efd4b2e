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
    const GradTask& own = params_.tasks[int64_t{blockIdx.x} * p_.HeadsPerKey()];
    const int64_t first = own.tokens ? own.index : own.next;
    if (first < 0) return;
    block_.LoadTask(first, 0);
    if (const int64_t second = params_.tasks[first].next; second >= 0) block_.LoadTask(second, 1);
    CpAsyncWaitAll();
    __syncthreads();
    block_.LoadValues(block_.Task(), 0, params_.stages);
    Inputs inputs = LoadInputs(block_.Task());
    for (;; block_.Advance()) {
      // Phase 1: normalise q and k.
      const LoadedTask& task = block_.Task();
      LoadedTask& next = block_.Task(1);
      const bool has_next = task.next >= 0;
      const float bias = kPerChannel ? block_.LoadBias() : 0;
      float factor = params_.scalars.grad_unit;
      if (std::is_same_v<T, Float16>)
        factor /= params_.scalars.StateFactor(p_, task.sequence, task.start.head);
      __syncwarp();
      block_.Normalise(kQIn, inputs.queries);
      block_.Normalise(kKIn, inputs.keys);
      if (kPerChannel && threadIdx.x < kKeys) block_.vectors.biases[threadIdx.x] = bias;

#pragma unroll 1
      for (int tile = WarpIndex();; tile += kWarps) {
        // Phase 2: the sums over the value channels.
        const bool is_last = kKeyTiles == kWarps || tile >= kKeyTiles - kWarps;
        StateProducts products;
        WarpAccumulator<4> grams[kGrams];
        SumOverValues(tile, is_last, inputs.checkpoints, products, grams);
        __syncthreads();
        if (params_.stages == 2 && (!is_last || has_next))
          block_.LoadValues(is_last ? next : task, 0, 2);
        if (is_last && has_next) block_.Prefetch(next);
        if (is_last && has_next && next.next >= 0) block_.LoadTask(next.next, 2);
#pragma unroll
        for (int i = 0; i < kGrams; ++i) StoreGramGrads(i + WarpIndex() / 4, grams[i]);
        FenceProxyAsync();

        // Phase 3: the sums over the tokens.
        __syncthreads();
        KeyGrads<T, kKeys> grads(block_, tile, products, factor);
        kPerChannel ? grads.RunPerChannel() : grads.RunPerHead();
        if (is_last) break;
        inputs.checkpoints = block_.LoadCheckpoints(task, 0, tile + kWarps);
        __syncthreads();
        if (params_.stages == 1) block_.LoadValues(task, 0, 1);
      }

      // Phase 4: store.
      typename Block::Rows raw_queries{}, raw_keys{}, query_sums{}, key_sums{};
      if (task.is_last && p_.normalises) {
        raw_queries = block_.LoadRows(task, kQIn);
        raw_keys = block_.LoadRows(task, kKIn);
      }
      if (!task.is_first) {
        query_sums = block_.LoadRows(task, kQGrad);
        key_sums = block_.LoadRows(task, kKGrad);
      }
      __syncthreads();
      if (kPerChannel) block_.StoreGateGrads();
      if (params_.stages == 1 && has_next) block_.LoadValues(next, 0, 1);
      if (kLoadsEarly) inputs = has_next ? LoadInputs(next) : Inputs{};
      if (WarpIndex() == 0 && !kPerChannel) StoreHeadGateGrads(factor);
      if (const int t = threadIdx.x - kChunk; t >= 0 && t < task.tokens)
        p_.grads.beta.Store(CoordOf(t), 0,
                            factor * block_.vectors.beta_grads[t] * task.slopes.beta[t]);
      block_.StoreKeyGrads(kQIn, raw_queries, query_sums, factor);
      block_.StoreKeyGrads(kKIn, raw_keys, key_sums, factor);
      if (!has_next) return;
      if (!kLoadsEarly) inputs = LoadInputs(next);
    }
  }

 private:
  using Block = GradBlock<T, kKeys>;
  static constexpr int kWarps = Block::kWarps, kKeyTiles = kKeys / 16;
  static constexpr int kGrams = 8 / kWarps;            // how many of dM and dL a warpgroup finds
  static constexpr bool kLoadsEarly = sizeof(T) == 2;  // into registers, if there are enough
  static_assert(Block::kThreads >= 2 * kChunk);

  // What a task starts with in registers.
  struct Inputs {
    typename Block::Rows queries, keys;
    typename Block::Checkpoints checkpoints;
  };

  __device__ __forceinline__ Inputs LoadInputs(LoadedTask& task) const {
    block_.LoadGatesAndScalars(task);
    return {block_.LoadRows(task, kQIn), block_.LoadRows(task, kKIn),
            block_.LoadCheckpoints(task, 0, WarpIndex())};
  }

  __device__ Coord CoordOf(int t) const {
    const Coord& start = block_.Task().start;
    return {start.batch, start.step + t, start.head};
  }

  __device__ __forceinline__ void SumOverValues(int tile, bool stores,
                                                typename Block::Checkpoints next,
                                                StateProducts& products,
                                                WarpAccumulator<4> (&grams)[kGrams]) const {
#pragma unroll 1
    for (int slice = 0; slice < params_.slices; ++slice) {
      const bool has_next = slice + 1 < params_.slices;
      if (!kLoadsEarly && slice > 0) next = block_.LoadCheckpoints(block_.Task(), slice, tile);
      auto states = Fragments<T, 4>::From([&](int i) { return next.states.of[i].Transposed(); });
      auto grads = Fragments<T, 4>::From([&](int i) { return next.grads.of[i].Transposed(); });
      if (slice != 1 || params_.stages == 1) {
        CpAsyncWaitAll();
        FenceProxyAsync();
      }
      if (slice != 1 || params_.stages == 1 || has_next) __syncthreads();
      if (has_next && slice > 0 && params_.stages == 2)
        block_.LoadValues(block_.Task(), slice + 1, 1);
      if (kLoadsEarly && has_next) next = block_.LoadCheckpoints(block_.Task(), slice + 1, tile);
#pragma unroll
      for (int i = 0; i < 4; ++i) Mma(products.crossing, states.of[i], grads.of[i]);
      const Matrix<T> w = block_.ValuesOf(slice, kW);
      MmaBatch<T>::Arrive(products.queries, products.reads, products.writes, grams[0],
                          grams[kGrams - 1], states, grads);
      Mma<kPlain>(products.queries, states, block_.ValuesOf(slice, kYGrad));
      Mma<kPlain>(products.reads, states, block_.ValuesOf(slice, kZ));
      Mma<kPlain>(products.writes, grads, w);
#pragma unroll
      for (int i = 0; i < kGrams; ++i)
        LowerMma<kSlice>(grams[i], block_.ValuesOf(slice, i + WarpIndex() / 4 ? kZ : kYGrad), w);
      MmaBatch<T>::Commit();
      if (stores) block_.StoreValueGrads(slice);
      MmaBatch<T>::Wait(products.queries, products.reads, products.writes, grams[0],
                        grams[kGrams - 1]);
      if (has_next && params_.stages == 1) {
        __syncthreads();
        block_.LoadValues(block_.Task(), slice + 1, 1);
      }
    }
  }

  // Turns dY W^T into dM, or Z W^T into dL, below the diagonal, and keeps the diagonal apart.
  __device__ __forceinline__ void StoreGramGrads(bool of_keys,
                                                 const WarpAccumulator<4>& sums) const {
    const ChunkScalars& scalars = block_.Task().scalars;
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
    const LoadedTask& task = block_.Task();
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
      const float grad = factor * of_log * task.slopes.g[t];
      if (t < task.tokens) p_.grads.g.Store(CoordOf(t), 0, grad);
      bias_grad += grad;
      a_log_grad += factor * of_log * task.slopes.a_log[t];
      of_log -= drops[i];
    }
    bias_grad = GroupSum(bias_grad);
    a_log_grad = GroupSum(a_log_grad);
    if (LaneIndex() > 0) return;
    const int64_t own = task.index;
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
