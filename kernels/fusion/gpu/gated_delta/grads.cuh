// The kernel that finds the inputs' gradients. With W, Z and the checkpoints from the state kernel,
// the chunks no longer depend on each other. In prepare.cuh's terms, with S before the chunk and G
// after it,
//
//   dQ' = scale dY S      dK' = -beta Z S      dK" = beta W G
//   dM = scale dY W^T beta      dL = -beta Z W^T beta      dbeta = the diagonal of Z W^T
//
// where dM and dL are by the products of two tokens' decayed keys or queries. S has a checkpoint
// only before every fourth chunk, from which a block carries it on with W.
#pragma once

#include "kernels/fusion/gpu/gated_delta/key_grads.cuh"

namespace seqfuse::gpu::gated_delta {

template <typename T, int kKeys, bool kPerChannel>
class GradMainloop {
 public:
  __device__ explicit GradMainloop(const GradParams& params)
      : block_(params), params_(params), p_(params.problem) {}

  __device__ __forceinline__ void Run() {
    const int64_t first = params_.list.firsts[blockIdx.x];
    if (first < 0) return;
    block_.LoadTask(first, 0);
    if (const int64_t second = params_.list.tasks[first].next; second >= 0)
      block_.LoadTask(second, 1);
    CpAsyncWaitAll();
    __syncthreads();
    block_.LoadValues(block_.Task(), 0, params_.stages);
    block_.LoadScalars(0);
    if (kPerChannel) block_.LoadGates(block_.Task());
    Fragments<T, 4> state_grads = block_.StateGrad(block_.Task(), 0).Load(WarpIndex());
    float bias = kPerChannel ? block_.LoadBias(block_.Task()) : 0;
    Normalise(LoadRows(block_.Task()));
    for (;; block_.Advance()) {
      const GradTask &task = block_.Task(), &next = block_.Task(1);
      const bool has_next = task.next >= 0;
      float factor = params_.scalars.unit;
      if (std::is_same_v<T, Float16>)
        factor /= params_.scalars.StateFactor(p_, task.sequence, task.start.head);
      if (kPerChannel && threadIdx.x < kKeys) block_.vectors.biases[threadIdx.x] = bias;
      Rows raw;
      const auto load_for_the_end = [&] {
        raw = task.is_last && p_.normalises ? LoadRows(task) : Rows{};
        state_grads = block_.StateGrad(has_next ? next : task, 0).Load(WarpIndex());
      };

#pragma unroll 1
      for (int tile = WarpIndex();; tile += kWarps) {
        // Phase 1: what takes the state through the chunk.
        const bool is_last = kKeyTiles == kWarps || tile >= kKeyTiles - kWarps;
        AwaitLoads();
        StateProducts products;
        KeyGrads<T, kKeys> grads(block_, tile, products, factor);
        Part<T> parts[4];
        const Update<T> update =
            kPerChannel ? grads.UpdatePerChannel(parts) : grads.UpdatePerHead();

        // Phase 2: the sums over the value channels.
        WarpAccumulator<4> grams[kGrams];
        SumOverValues(tile, is_last, update, state_grads, products, grams);
        __syncthreads();
        if (params_.stages == 2 && (!is_last || has_next))
          block_.LoadValues(is_last ? next : task, 0, 2);
        if (!kHasSpareRegisters && task.is_last && p_.normalises) block_.PrefetchRows(task);
        if (is_last && has_next) {
          block_.LoadScalars(1);
          block_.Prefetch(next);
          if (next.next >= 0) block_.LoadTask(next.next, 2);
        }
#pragma unroll
        for (int i = 0; i < kGrams; ++i) StoreGramGrads(i + WarpIndex() / 4, grams[i]);
        FenceProxyAsync();
        if (kHasSpareRegisters) load_for_the_end();

        // Phase 3: the sums over the tokens.
        __syncthreads();
        kPerChannel ? grads.RunPerChannel(parts) : grads.RunPerHead();
        if (is_last) break;
        state_grads = block_.StateGrad(task, 0).Load(tile + kWarps);
        if (params_.stages == 2) continue;
        __syncthreads();
        block_.LoadValues(task, 0, 1);
      }

      // Phase 4: store, and normalise the next q and k.
      if (!kHasSpareRegisters) load_for_the_end();
      Rows fresh = sizeof(T) == 2 && task.is_last && has_next ? LoadRows(next) : Rows{};
      __syncthreads();
      if (kPerChannel) block_.StoreGateGrads();
      if (kPerChannel && has_next) block_.LoadGates(next);
      if (params_.stages == 1 && has_next) block_.LoadValues(next, 0, 1);
      if (WarpIndex() == 0 && !kPerChannel) StoreHeadGateGrads(factor);
      if (const int t = threadIdx.x - kChunk; t >= 0 && t < task.tokens)
        p_.grads.beta.Store(
            CoordOf(t), 0, factor * block_.vectors.beta_grads[t] * block_.Factors().beta_slopes[t]);
      if (task.is_last) {
        block_.StoreKeyGrads(kQIn, raw.queries);
        block_.StoreKeyGrads(kKIn, raw.keys);
      }
      if (!has_next) return;
      if (kPerChannel) bias = block_.LoadBias(next);
      if (task.is_last) Normalise(sizeof(T) == 2 ? fresh : LoadRows(next));
    }
  }

 private:
  using Block = GradBlock<T, kKeys>;
  static constexpr int kWarps = Block::kWarps, kKeyTiles = kKeys / 16;
  static constexpr int kGrams = 8 / kWarps;  // how many of dM and dL a warpgroup finds
  static constexpr bool kHasSpareRegisters = sizeof(T) == 2 && !kPerChannel && kKeyTiles == kWarps;
  static_assert(Block::kThreads >= 2 * kChunk);

  struct Rows {
    typename Block::Rows queries, keys;
  };

  __device__ __forceinline__ Rows LoadRows(const GradTask& task) const {
    return {block_.LoadRows(task, kQIn), block_.LoadRows(task, kKIn)};
  }

  __device__ __forceinline__ void Normalise(const Rows& rows) const {
    __syncwarp();
    block_.Normalise(kQIn, rows.queries);
    block_.Normalise(kKIn, rows.keys);
  }

  __device__ static void AwaitLoads() {
    CpAsyncWaitAll();
    FenceProxyAsync();
    __syncthreads();
  }

  __device__ Coord CoordOf(int t) const {
    const Coord& start = block_.Task().start;
    return {start.batch, start.step + t, start.head};
  }

  // `next` holds the first slice of G.
  __device__ __forceinline__ void SumOverValues(int tile, bool stores, const Update<T>& update,
                                                Fragments<T, 4> next, StateProducts& products,
                                                WarpAccumulator<4> (&grams)[kGrams]) const {
    using Batch = MmaBatch<T>;
    const GradTask& task = block_.Task();
#pragma unroll 1
    for (int slice = 0; slice < params_.slices; ++slice) {
      const bool has_next = slice + 1 < params_.slices;
      Fragments<T, 4> states = block_.State(task, slice).Load(tile), keys = update.keys;
      Fragments<T, 4> grads =
          sizeof(T) == 2 || slice == 0 ? next : block_.StateGrad(task, slice).Load(tile);
      if (slice >= params_.stages || (slice > 0 && has_next)) AwaitLoads();
      if (has_next && slice > 0 && params_.stages == 2) block_.LoadValues(task, slice + 1, 1);
      const Matrix<T> w = block_.ValuesOf(slice, kW);

      if (task.carries) {
        WarpAccumulator<4> carried;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          carried.tiles[i] = states.of[i].Widen();
          carried.tiles[i].ScaleRows(update.decays);
        }
        Batch::Arrive(carried, keys);
        Mma<kTransposed>(carried, keys, w);
        Batch::Commit();
        Batch::Wait(carried);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          block_.Carried(task, slice).At(tile, i) = Fragment<T>::Of(carried.tiles[i]);
      }

      if (sizeof(T) == 2 && has_next) next = block_.StateGrad(task, slice + 1).Load(tile);
#pragma unroll
      for (int i = 0; i < 4; ++i) Mma(products.crossing, states.of[i], grads.of[i]);
      Batch::Arrive(products.queries, products.reads, products.writes, grams[0], grams[kGrams - 1],
                    states, grads);
      Mma<kPlain>(products.queries, states, block_.ValuesOf(slice, kYGrad));
      Mma<kPlain>(products.reads, states, block_.ValuesOf(slice, kZ));
      Mma<kPlain>(products.writes, grads, w);
#pragma unroll
      for (int i = 0; i < kGrams; ++i)
        LowerMma<kSlice>(grams[i], block_.ValuesOf(slice, i + WarpIndex() / 4 ? kZ : kYGrad), w);
      Batch::Commit();
      if (stores) block_.StoreValueGrads(slice);
      Batch::Wait(products.queries, products.reads, products.writes, grams[0], grams[kGrams - 1]);
      if (has_next && params_.stages == 1) {
        __syncthreads();
        block_.LoadValues(task, slice + 1, 1);
      }
    }
  }

  // Turns dY W^T into dM, or Z W^T into dL, below the diagonal, and keeps the diagonal apart.
  __device__ __forceinline__ void StoreGramGrads(bool of_keys,
                                                 const WarpAccumulator<4>& sums) const {
    const ChunkScalars& scalars = block_.Scalars();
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
      const float grad = factor * of_log * block_.Factors().g_slopes[t];
      if (t < task.tokens) p_.grads.g.Store(CoordOf(t), 0, grad);
      bias_grad += grad;
      a_log_grad += factor * of_log * block_.Factors().a_log_slopes[t];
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
