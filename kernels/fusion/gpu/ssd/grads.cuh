// The kernel that finds the gradients of q, k and the tokens' scalars, for all chunks at once.
// workspace.cuh has the maths. The sums of dq and dk over a group's heads stay in registers.
//
// The scalars' gradients are sums over pairs of a row that writes and a later one that reads. W is
// one more writer, and G' one more reader. With E = (Q K^T) * (dO V^T) * exp(c[r] - c[s]) between
// different tokens, WarpSums holds
//
//   columns  each warp's sums of E's columns
//   within   at row t, the sum of E factor over the rows from t on in t's warp, and columns before
//   t gamma    the sums of (Q K^T) * (dO V^T) within a token read     q . from_start dO W written
//   k . to_end V G' states   each warp's sum of exp(c[last]) W G' crosses  each warp's part of the
//   sum of W * G at the chunk's start, and of its fall
//
// The terms within a token do not depend on the angles. They join dq and dk after the crosses have
// been taken, in which they would cancel only up to their rounding errors.
#pragma once

#include "kernels/fusion/gpu/ssd/grad_sums.cuh"

namespace seqfuse::gpu::ssd {

template <typename T, bool kRotates>
class GradMainloop {
 public:
  __device__ explicit GradMainloop(const GradBlock<T>& block)
      : block_(block), params_(block.params), layout_(block.layout), sums_(block) {}

  __device__ __forceinline__ void Run() {
    HeadSlice at{block_.first_head, 0, 0};
    block_.LoadKeys(block_.Skipped());
    block_.Load(at, block_.Skipped());
    for (; at.head < block_.end_head; at = at.Next(layout_.slices)) AddHeadSlice(at);
    StoreKeyGrads(params_.key_grads[0], q_sum_);
    StoreKeyGrads(params_.key_grads[1], k_sum_);
  }

 private:
  using Batch = MmaBatch<T>;
  using Operand = Fragments<T, 4>;
  static constexpr bool kCompact = GradBlock<T>::kCompact;

  // What a lane keeps of dS and E.
  struct ScoreGrads {
    Operand earlier;  // dS between different tokens
    Fragment<T> own;  // and within a token, all of which is in the warp's block on the diagonal
    float2 columns;
    float diagonal;  // one value of `within` or of `gamma`
  };

  __device__ __forceinline__ void AddHeadSlice(const HeadSlice& at) {
    const ChunkScalars& scalars = block_.Scalars(at.parity);
    const QueriesAndKeys<T> rotated = block_.Rotated();
    const HeadSlice next = at.Next(layout_.slices);
    const bool has_biases = kRotates || layout_.biases, has_next = next.head < block_.end_head;

    // Phase 1: the sums over the states, and q and k of this head.
    const float2 units = block_.Units(at);
    Thetas<T> thetas{};
    if (kRotates) thetas = block_.LoadThetas(at.head);
    Biases biases;
    if (has_biases) biases = Biases::Load(layout_, addresses_.biases.At<float>(at.head));
    CpAsyncWaitAll();
    FenceProxyAsync();
    __syncthreads();
    float crosses[16];  // the two of WarpSums, for each of the lane's pairs
    const float of_states = MultiplyStates(scalars.decay * units.x * units.y, crosses);
    if (params_.d_parts && block_.key_block == layout_.key_blocks - 1) StoreDGrads(at);
    if (has_biases) {
      AddBiasesAndRotate<kRotates>(biases, thetas, block_.Raw(), rotated);
      FenceProxyAsync();
      __syncthreads();
    }

    // Phase 2: dS and E.
    ScoreGrads score_grads = FindScoreGrads(scalars);
    if (!kCompact) block_.ScoreGrads().StoreColumns(score_grads.earlier, WarpInGroup());

    // Phase 3: the products with the states, after which the next iteration can load.
    Rows dq, dk;
    AddProducts(
        dq, [&] { return LoadRows(block_.OutGrads()); }, block_.State(),  //
        dk, [&] { return LoadRows(block_.Values()); }, block_.StateGrad());
    __syncthreads();
    if (kCompact) {
      block_.ScoreGrads().StoreColumns(score_grads.earlier, WarpInGroup());
      __syncthreads();
    } else if (has_next) {
      block_.Load(next, scalars.skipped);
    }
    if (kRotates && has_next) block_.PrefetchAngles(next.head);
    StoreWarpSums(score_grads, of_states);
    WeighStateTerms(scalars, units, dq, dk, crosses);

    // Phase 4: the products with dS.
    if (kRotates) thetas = block_.LoadThetas(at.head);
    AddProducts(
        dq, [&] { return score_grads.earlier; }, rotated.k,  //
        dk, [&] { return LoadRows(block_.ScoreGrads()); }, rotated.q);
    if (kRotates) StoreCrosses(dq, dk, crosses);
    const Fragment<T> own_transposed = score_grads.own.Transposed();
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      Mma(dq.tiles[tile], score_grads.own, rotated.k.template LoadB<true>(WarpInGroup(), tile));
      Mma(dk.tiles[tile], own_transposed, rotated.q.template LoadB<true>(WarpInGroup(), tile));
    }
    if (params_.last_key_grads && scalars.last && at.slice == 0) AddLastKeyGrads(at, dk);

    // Phase 5: rotate dq and dk back, and add them to the sums.
    if (kRotates) {
#pragma unroll
      for (int tile = 0; tile < 4; ++tile)
        Rotate<true>(thetas, tile, dq.tiles[tile], dk.tiles[tile]);
    }
    if (has_biases) StoreBiasRows(dq, dk);
#pragma unroll
    for (int i = 0; i < Rows::kValues; ++i) {
      q_sum_[i] += dq[i];
      k_sum_[i] += dk[i];
    }

    // Phase 6: the sums across the warps.
    typename GradSums<T>::Angles angles{};
    if (kRotates) angles = sums_.LoadAngles(at);
    __syncthreads();
    sums_.template StoreScalarGrads<kRotates>(at);
    if (has_biases) sums_.StoreBiasGrads(at);
    if (kRotates) sums_.AddAngleGrads(at, angles);
    if (kCompact && has_next) {
      __syncthreads();
      if (has_biases) block_.LoadKeys(scalars.skipped);
      block_.Load(next, scalars.skipped);
    }
  }

  __device__ __forceinline__ static Operand LoadRows(Matrix<T> matrix) {
    return Operand::From([&](int tile) { return matrix.Load(WarpInGroup(), tile); });
  }

  // dq += for_q() q_right, and likewise dk. In float32 the registers hold one operand at a time.
  template <typename ForQ, typename ForK>
  __device__ __forceinline__ static void AddProducts(Rows& dq, const ForQ& for_q, Matrix<T> q_right,
                                                     Rows& dk, const ForK& for_k,
                                                     Matrix<T> k_right) {
    if constexpr (kHasWgmma && sizeof(T) == 2) {
      Operand q_left = for_q(), k_left = for_k();
      Batch::Arrive(dq, dk, q_left, k_left);
      Mma<kTransposed>(dq, q_left, q_right);
      Mma<kTransposed>(dk, k_left, k_right);
      Batch::Commit();
      Batch::Wait(dq, dk);
    } else {
      Mma<kTransposed>(dq, for_q(), q_right);
      Mma<kTransposed>(dk, for_k(), k_right);
    }
  }

  // Returns the warp's sum of W G', and starts `crosses` with W * G'. Both are times `factor`.
  __device__ __forceinline__ float MultiplyStates(float factor, float (&crosses)[16]) const {
    const Operand states = LoadRows(block_.State()), grads = LoadRows(block_.StateGrad());
    float dots[4] = {};
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      const Accumulator state = states.of[tile].Widen(), grad = grads.of[tile].Widen();
#pragma unroll
      for (int i = 0; i < 8; ++i) dots[tile] = fmaf(state[i], grad[i], dots[tile]);
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        crosses[PairNumber(tile, i)] = factor * (PairAt(state, i).Cross(PairAt(grad, i)) +
                                                 PairAt(state, i + 2).Cross(PairAt(grad, i + 2)));
      }
    }
    return factor * GroupSum(dots[0] + dots[1] + (dots[2] + dots[3]));
  }

  // d's gradient is the diagonal of V^T dO. A warp takes 16 channels.
  __device__ __forceinline__ void StoreDGrads(const HeadSlice& at) const {
    Accumulator product;
#pragma unroll(sizeof(T) == 2 ? 4 : 1)
    for (int tile = 0; tile < 4; ++tile) {
      Mma(product, block_.Values().template Load<true>(tile, WarpInGroup()),
          block_.OutGrads().template LoadB<true>(tile, WarpInGroup()));
    }
    const int row = LaneIndex() / 4;
    const bool has_diagonal = row / 2 == LaneIndex() % 4;
    const float upper = row % 2 ? product[1] : product[0],
                lower = row % 2 ? product[7] : product[6];
    if (params_.has_wide_d) {
      const int channel = at.slice * kSlice + RowOf(0);
      float* to = addresses_.d_parts.At<float>(at.head) + channel;
      if (has_diagonal && channel < layout_.value_dim) to[0] = upper;
      if (has_diagonal && channel + 8 < layout_.value_dim) to[8] = lower;
      return;
    }
    const float sum = GroupSum(has_diagonal ? upper + lower : 0);
    const int part = at.slice * 4 + WarpInGroup();
    if (LaneIndex() == 0) *addresses_.d_parts.At<float>(part * layout_.heads + at.head) = sum;
  }

  __device__ __forceinline__ ScoreGrads FindScoreGrads(const ChunkScalars& scalars) const {
    Rows scores, grads;
    Batch::Arrive(scores, grads);
    LowerMma<kKeyBlock>(scores, block_.Rotated().q, block_.Rotated().k);
    LowerMma<kSlice>(grads, block_.OutGrads(), block_.Values());
    Batch::Commit();
    Batch::Wait(scores, grads);

    // The lane's columns, in the order that SumOverRows turns into two neighbours for each lane.
    const auto column_number = [](int i) { return i / 4 * 2 + i % 2; };
    const auto token_start = [&](int i) { return RowOf(i) - layout_.RankOf(RowOf(i)); };
    ScoreGrads result;
    float columns[16] = {}, left_of_diagonal[2] = {};
    Accumulator own_scores, own_grads, own_terms;
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      Accumulator weighted, terms;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int s = 16 * tile + Accumulator::Column(i);
        const float decayed = scalars.Between<T>(s, RowOf(i)) * grads.tiles[tile][i];
        const float grad = s < token_start(i) ? decayed : 0;
        columns[4 * tile + column_number(i)] += grad * scores.tiles[tile][i];
        weighted[i] = grad * scalars.factor[s];
        terms[i] = weighted[i] * scores.tiles[tile][i];
        if (tile < WarpInGroup()) left_of_diagonal[i / 2 % 2] += terms[i];
      }
      result.earlier.of[tile] = Fragment<T>::Of(weighted);
      if (tile == 0 || tile == WarpInGroup()) {
        own_scores = scores.tiles[tile];
        own_grads = grads.tiles[tile];
        own_terms = terms;
      }
    }
    SumOverRows(columns);
    result.columns = {columns[0], columns[1]};

    const RowScan scan(own_terms);
    const float left[] = {GroupSum(left_of_diagonal[0], 4), GroupSum(left_of_diagonal[1], 4)};
    float diagonal[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int r = Accumulator::Row(i), s = Accumulator::Column(i);
      const float grad = (r ^ s) >> layout_.rank_bits == 0 ? own_grads[i] : 0;
      diagonal[column_number(i)] += r >= s ? left[i / 2 % 2] + scan.before[i] : 0;
      diagonal[4 + column_number(i)] += grad * own_scores[i];
      own_grads[i] = grad * scalars.gamma[RowOf(i)];
    }
    SumOverRows(diagonal);
    result.diagonal = diagonal[0];
    result.own = Fragment<T>::Of(own_grads);
    return result;
  }

  __device__ __forceinline__ void StoreWarpSums(const ScoreGrads& grads, float of_states) const {
    WarpSums& sums = block_.Sums();
    const int number = LaneIndex() / 4 % 4;
    const int column = 16 * WarpInGroup() + Accumulator::Column(number / 2 * 4 + number % 2);
    reinterpret_cast<float2*>(sums.columns[WarpInGroup()])[LaneIndex()] = grads.columns;
    (LaneIndex() < 16 ? sums.within : sums.gamma)[column] = grads.diagonal;
    if (LaneIndex() == 0) sums.states[WarpInGroup()] = of_states;
  }

  // Turns dO W and V G' into their terms of dq and dk, and takes the sums over them.
  __device__ __forceinline__ void WeighStateTerms(const ChunkScalars& scalars, float2 units,
                                                  Rows& dq, Rows& dk, float (&crosses)[16]) const {
    const int rows[] = {RowOf(0), RowOf(2)};
    const float2 from_start{scalars.FromStart(rows[0]) * units.x,
                            scalars.FromStart(rows[1]) * units.x};
    const float to_end[] = {scalars.ToEnd(rows[0]) * units.y, scalars.ToEnd(rows[1]) * units.y};
    const float2 kept{to_end[0] * scalars.factor[rows[0]], to_end[1] * scalars.factor[rows[1]]};
    float read[2] = {}, written[2] = {};
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      const Accumulator q = block_.Rotated().q.Load(WarpInGroup(), tile).Widen();
      const Accumulator k = block_.Rotated().k.Load(WarpInGroup(), tile).Widen();
      dq.tiles[tile].ScaleRows(from_start);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        read[i / 2 % 2] += q[i] * dq.tiles[tile][i];
        written[i / 2 % 2] += k[i] * dk.tiles[tile][i];
        float& cross = crosses[PairNumber(tile, i)];
        cross = fmaf(i % 2 ? q[i] : -q[i], dq.tiles[tile][i ^ 1], cross);
      }
      dk.tiles[tile].ScaleRows(kept);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float of_q = GroupSum(read[half], 4), of_k = GroupSum(written[half], 4);
      if (LaneIndex() % 4 != 0) continue;
      block_.Sums().read[rows[half]] = of_q;
      block_.Sums().written[rows[half]] = of_k * to_end[half];
    }
  }

  __device__ __forceinline__ void StoreCrosses(const Rows& dq, const Rows& dk,
                                               float (&crosses)[16]) const {
    __syncwarp();  // the lanes have read their rows of dS^T
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      const Accumulator q = block_.Rotated().q.Load(WarpInGroup(), tile).Widen();
      const Accumulator k = block_.Rotated().k.Load(WarpInGroup(), tile).Widen();
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const int pair = PairNumber(tile, i);
        const float cross = PairAt(q, i).Cross(PairAt(dq.tiles[tile], i)) +
                            PairAt(k, i).Cross(PairAt(dk.tiles[tile], i));
        GradSums<T>::Cross(Accumulator::Row(i), 4 * pair + LaneIndex() % 4) = cross;
        crosses[8 + pair] = i % 4 == 0 ? cross : crosses[8 + pair] + cross;
      }
    }
    SumOverRows(crosses);
    float* to = block_.Sums().crosses[WarpInGroup()][LaneIndex() / 16];
    *reinterpret_cast<float2*>(to + PlaceOfPair(LaneIndex() % 4) + LaneIndex() / 4 % 4 * 2) = {
        crosses[0], crosses[1]};
  }

  // The final k_prev is the last token's rotated k. This is rare, so it keeps to a rolled loop, and
  // passes through the warp's rows of BiasRows.
  __device__ __forceinline__ void AddLastKeyGrads(const HeadSlice& at, Rows& dk) const {
    const Matrix<float> rows = block_.BiasRows();
#pragma unroll 1
    for (int i = 0; i < 32; ++i) {
      const int row = 16 * WarpInGroup() + i / 2, rank = layout_.RankOf(row);
      const int channel = block_.key_block * kKeyBlock + i % 2 * 32 + LaneIndex();
      const bool is_last = block_.Scalars(at.parity).last >> row & 1;
      rows.Panel(i % 2).At<float>(row, LaneIndex()) =
          is_last && rank < layout_.ranks && channel < layout_.key_dim
              ? params_.last_key_grads.At<float>(block_.sequence, at.head, rank,
                                                 layout_.UserChannel(channel))
              : 0;
    }
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      const Accumulator added = rows.Load(WarpInGroup(), tile).Widen();
#pragma unroll
      for (int i = 0; i < 8; ++i) dk.tiles[tile][i] += added[i];
    }
  }

  // A lane's two rows have the same rank, so only their sum goes to StoreBiasGrads.
  __device__ __forceinline__ void StoreBiasRows(const Rows& dq, const Rows& dk) const {
#pragma unroll
    for (int tile = 0; tile < 4; ++tile) {
      const Accumulator both = Accumulator::From([&](int i) {
        const Accumulator& grads = (i / 2 % 2 ? dk : dq).tiles[tile];
        return grads[i] + grads[i ^ 2];
      });
      block_.BiasRows().Store({both}, WarpInGroup(), tile);
    }
  }

  __device__ __forceinline__ void StoreKeyGrads(const TokenView& view, const Rows& sum) const {
    const auto store = [&](auto type) {
      using Part = decltype(type);
      const int first = block_.key_block * kKeyBlock + Accumulator::Column(0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = RowOf(2 * half),
                  columns = row < block_.length ? layout_.key_dim - first : 0;
        Part* to = view.At<Part>({block_.batch, block_.begin + row, block_.part}) + first;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float pair[] = {sum[4 * i + 2 * half], sum[4 * i + 2 * half + 1]};
          if (8 * i < columns) AlignedVector<Part, 2>::Round(pair).Store(to + 8 * i);
        }
      }
    };
    if (view) view.values.dtype == DType::kFloat32 ? store(float{}) : store(T{});
  }

  const GradBlock<T>& block_;
  const GradParams& params_;
  const Layout& layout_;
  const GradAddresses& addresses_ = GradBlock<T>::Addresses();
  GradSums<T> sums_;
  Rows q_sum_, k_sum_;
};

template <typename T>
__global__ void __launch_bounds__(kWarpgroupSize, 2)
    GradKernel(const __grid_constant__ GradParams params) {
  const GradBlock<T> block(params);
  if (!block.Start()) return;
  block.Rotates() ? GradMainloop<T, true>(block).Run() : GradMainloop<T, false>(block).Run();
}

template <typename T>
void RunGrads(const Context& context, const GradParams& params) {
  const int64_t blocks = (params.spans.Slots(kChunk) - params.first_slot) * params.groups *
                         params.splits * params.layout.key_blocks;
  Launch(context, GradKernel<T>,
         {GridOf(blocks), dim3(kWarpgroupSize), size_t(GradSharedBytes(sizeof(T)))}, params);
}

}  // namespace seqfuse::gpu::ssd
