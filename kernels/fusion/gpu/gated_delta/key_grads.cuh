// The gradients of 16 key channels over a chunk, which a warp finds with the channels as rows.
// grads.cuh has the maths.
//
// The gradient of log d at a token is the sum over all paths that cross it. That is the sum over
// the paths from the chunk's start, less those that end at earlier tokens, plus those that start
// there. Both ends of a path use the same rounded operands, so paths that do not cross cancel to
// float32's precision. A token's path to itself crosses nothing, and is kept apart.
#pragma once

#include "kernels/fusion/gpu/gated_delta/grad_block.cuh"
#include "kernels/fusion/gpu/scan/decay_levels.cuh"

namespace seqfuse::gpu::gated_delta {

// They come in as S^T dY^T, S^T Z^T, G^T W^T, and S^T G.
struct StateProducts {
  WarpAccumulator<4> queries;
  WarpAccumulator<4> reads,
      writes;            // of the keys, where they read the state and where they add to it
  Accumulator crossing;  // its diagonal holds the paths through the whole chunk
};

// Q', K' and K" as they would be if 16 tokens were the whole chunk, and their decays.
template <typename T>
struct alignas(16) Part {
  Fragment<T> queries, reads, writes;
  float2 decays;
};

// What takes the channels' state through the chunk: S^T becomes `decays` S^T + `keys` W.
template <typename T>
struct Update {
  Fragments<T, 4> keys;  // the transpose of beta K"
  float2 decays;
};

template <typename T, int kKeys>
class KeyGrads {
 public:
  // `factor` takes a gradient to its true size.
  __device__ KeyGrads(const GradBlock<T, kKeys>& block, int tile, StateProducts& grads,
                      float factor)
      : block_(block),
        p_(block.p),
        scalars_(block.Scalars()),
        factors_(block.Factors()),
        tile_(tile),
        grads_(grads),
        factor_(factor) {}

  __device__ __forceinline__ Update<T> UpdatePerHead() const {
    const float decay = scalars_.FromStart(kChunk - 1);
    return {Fragments<T, 4>::From([&](int part) {
              Accumulator keys = Load(block_.Keys(), part);
              keys.ScaleColumns(factors_.of_writes + 16 * part);
              return Fragment<T>::Of(keys);
            }),
            {decay, decay}};
  }

  // It also finds the parts, which wait in local memory. The later parts' decays come from their
  // logarithms, since a product of the tokens' decays would add up their errors.
  __device__ __forceinline__ Update<T> UpdatePerChannel(Part<T> (&parts)[4]) const {
    Update<T> update{{}, {1, 1}};
    float bits[2] = {};  // of the lane's tokens in the later parts
#pragma unroll 1
    for (int part = 3; part >= 0; --part) {
      Accumulator decays;
      ForGates(part, [&](int i, const LogDecay<float>& log) {
        decays[i] = Exp2(float(M_LOG2E) * log.value);
        bits[i / 2 % 2] += float(M_LOG2E) * log.value;
      });
      DecayLevels<false> levels(decays);
#pragma unroll
      for (int level = 0; level < kLevels; ++level) levels.Next(level);
      const Accumulator k = Load(block_.Keys(), part),
                        total = Product(levels.FromStart(), levels.ToEnd());
      Accumulator writes = Product(k, levels.ToEnd());
      parts[part] = {Fragment<T>::Of(Product(Load(block_.Queries(), part), levels.FromStart())),
                     Fragment<T>::Of(Product(k, levels.FromStart())),
                     Fragment<T>::Of(writes),
                     {total[0], total[2]}};
      writes.ScaleColumns(scalars_.beta + 16 * part);
      writes.ScaleRows(update.decays);
#pragma unroll
      for (int i = 3; i > 0; --i) update.keys.of[i] = update.keys.of[i - 1];
      update.keys.of[0] = Fragment<T>::Of(writes);
      update.decays = {Exp2(GroupSum(bits[0], 4)), Exp2(GroupSum(bits[1], 4))};
    }
    return update;
  }

  // The decays between the tokens are in dM and dL already.
  __device__ __forceinline__ void RunPerHead() {
    ApplyFactors();
    Fragments<T, 4> q = block_.Queries().LoadColumns(tile_), k = block_.Keys().LoadColumns(tile_);
    const float2 crossing = Diagonal();
    float starts[4] = {scalars_.FromStart(kChunk - 1) * (crossing.x + crossing.y)};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      starts[i % 2] = fmaf(q.of[i / 8].Widen()[i % 8], grads_.queries[i], starts[i % 2]);
      starts[2 + i % 2] = fmaf(k.of[i / 8].Widen()[i % 8], grads_.reads[i], starts[2 + i % 2]);
    }

    MmaBatch<T>::Arrive(grads_.queries, grads_.reads, grads_.writes, q, k);
    Mma<kLower>(grads_.queries, k, block_.ScoreGrads());
    Mma<kLower>(grads_.reads, k, block_.GramGrads());
    Mma<kLowerTransposed>(grads_.writes, q, block_.ScoreGrads());
    Mma<kLowerTransposed>(grads_.writes, k, block_.GramGrads());
    MmaBatch<T>::Commit();
    const float start = GroupSum(starts[0] + starts[1] + starts[2] + starts[3]);
    if (LaneIndex() == 0) block_.vectors.starts[tile_] = start;
    MmaBatch<T>::Wait(grads_.queries, grads_.reads, grads_.writes, q, k);

    float drops[kValues / 2] = {};  // of the lane's columns
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const Accumulator queries = q.of[part].Widen(), keys = k.of[part].Widen();
      const Accumulator &reads = grads_.reads.tiles[part], &writes = grads_.writes.tiles[part];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& drop = drops[4 * part + i / 4 * 2 + i % 2];
        drop = fmaf(queries[i], grads_.queries.tiles[part][i],
                    fmaf(keys[i], reads[i] - writes[i], drop));
      }
      Store(part, queries, keys, grads_.queries.tiles[part],
            Accumulator::From([&](int i) { return reads[i] + writes[i]; }));
    }
    SumOverRows(drops);
    reinterpret_cast<float2*>(block_.vectors.drops[tile_])[LaneIndex()] = {drops[0], drops[1]};
  }

  __device__ __forceinline__ void RunPerChannel(const Part<T> (&parts)[4]) {
    // Phase 1: the paths between the four parts of 16 tokens, and to and from the states.
    const GradTask& task = block_.Task();
    ApplyFactors();
    WarpAccumulator<4> drops;  // what the gradient of log d falls by after each token
    float2 running = AddPathsBetweenParts(parts, drops);

    // Phase 2: the paths within each part.
    float2 bias_grads{};
    float a_log_grad = 0;
#pragma unroll 1
    for (int part = 0; part < 4; ++part) {
      Accumulator decays, slopes, rate_slopes;
      ForGates(part, [&](int i, const LogDecay<float>& log) {
        decays[i] = Exp2(float(M_LOG2E) * log.value);
        slopes[i] = log.slope;
        rate_slopes[i] = log.rate_slope;
      });
      const RowScan scan(AddPathsWithin(part, drops.tiles[0], DecayLevels<false>(decays)));
      MoveToFront(drops.tiles);
      MoveToFront(grads_.queries.tiles);
      MoveToFront(grads_.reads.tiles);
      MoveToFront(grads_.writes.tiles);
      const Accumulator grads = Accumulator::From([&](int i) {
        const float of_log = factor_ * ((i / 2 % 2 ? running.y : running.x) - scan.before[i]);
        a_log_grad += of_log * rate_slopes[i];
        (i / 2 % 2 ? bias_grads.y : bias_grads.x) += of_log * slopes[i];
        return of_log * slopes[i];
      });
      running = {running.x - scan.totals[0], running.y - scan.totals[1]};
      if (sizeof(T) == 4 || block_.HasWideGates()) {
        Matrix<float>{block_.Gates()}.Store<true>({grads}, part, tile_);
      } else {
        Matrix<T>{block_.Gates()}.template Store<true>(Fragment<T>::Of(grads), part, tile_);
      }
    }
    const GradParams& params = block_.params;
    const int row = LaneIndex() % 4;
    bias_grads = {GroupSum(bias_grads.x, 4), GroupSum(bias_grads.y, 4)};
    a_log_grad = GroupSum(a_log_grad);
    if (params.bias_parts && row < 2 && Channel(row) < p_.key_dim) {
      params.bias_parts[task.index * p_.key_dim + Channel(row)] = row ? bias_grads.y : bias_grads.x;
    }
    if (params.a_log_parts && LaneIndex() == 0)
      params.a_log_parts[(task.slot * (kKeys / 16) + tile_) * p_.heads + task.start.head] =
          a_log_grad;
  }

 private:
  static constexpr int kValues = WarpAccumulator<4>::kValues;

  template <typename Visit>
  __device__ __forceinline__ void ForGates(int part, const Visit& visit) const {
    Accumulator x = LoadGates<T, true>(block_.Gates(), block_.HasWideGates(), part, tile_);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      x[i] += block_.vectors.biases[Channel(i / 2 % 2)] +
              scalars_.gate_offsets[16 * part + Accumulator::Column(i)];
    block_.Task().gate.ForEach(x, visit);
  }

  __device__ __forceinline__ void ApplyFactors() {
    grads_.queries.ScaleColumns(factors_.of_queries);
    grads_.reads.ScaleColumns(factors_.of_reads);
    grads_.writes.ScaleColumns(factors_.of_writes);
  }

  __device__ int Channel(int row) const { return 16 * tile_ + Accumulator::Row(2 * row); }
  __device__ Accumulator Load(Matrix<T> matrix, int part) const {
    return matrix.template Load<true>(part, tile_).Widen();
  }

  // Of `crossing`, in the lanes that hold it.
  __device__ float2 Diagonal() const {
    const auto at = [&](int i) {
      return Accumulator::Row(i) == Accumulator::Column(i) ? grads_.crossing[i] : 0;
    };
    return {at(0) + at(1), at(6) + at(7)};
  }

  // Leaves the gradients of the parts' operands, and returns the sums of the paths from the chunk's
  // start. The decay of a part that a path passes multiplies the sums so far.
  __device__ __forceinline__ float2 AddPathsBetweenParts(const Part<T> (&parts)[4],
                                                         WarpAccumulator<4>& drops) {
    const Matrix<T> scores = block_.ScoreGrads(), grams = block_.GramGrads();
    float2 start = Diagonal();
#pragma unroll
    for (int part = 3; part >= 0; --part) {
      Accumulator &queries = grads_.queries.tiles[part], &reads = grads_.reads.tiles[part],
                  &writes = grads_.writes.tiles[part];
      start = {start.x * parts[part].decays.x, start.y * parts[part].decays.y};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = i / 2 % 2 ? start.y : start.x;
        sum = fmaf(parts[part].queries.Widen()[i], queries[i],
                   fmaf(parts[part].reads.Widen()[i], reads[i], sum));
      }
#pragma unroll
      for (int earlier = 0; earlier < part; ++earlier) {
        queries.ScaleRows(parts[earlier].decays);
        reads.ScaleRows(parts[earlier].decays);
        Mma(queries, parts[earlier].writes, scores.LoadB(part, earlier));
        Mma(reads, parts[earlier].writes, grams.LoadB(part, earlier));
      }
#pragma unroll
      for (int later = 3; later > part; --later) {
        writes.ScaleRows(parts[later].decays);
        Mma(writes, parts[later].queries, scores.template LoadB<true>(later, part));
        Mma(writes, parts[later].reads, grams.template LoadB<true>(later, part));
      }
      drops.tiles[part] = Accumulator::From([&](int i) {
        return parts[part].queries.Widen()[i] * queries[i] +
               parts[part].reads.Widen()[i] * reads[i] - parts[part].writes.Widen()[i] * writes[i];
      });
    }
    return {GroupSum(start.x, 4), GroupSum(start.y, 4)};
  }

  // Stores a part's gradients of q and k, and completes its drops.
  __device__ __forceinline__ Accumulator AddPathsWithin(int part, Accumulator drops,
                                                        DecayLevels<false> levels) const {
    const Accumulator &queries = grads_.queries.tiles[0], &reads = grads_.reads.tiles[0],
                      &writes = grads_.writes.tiles[0];
    const Accumulator q = Load(block_.Queries(), part), k = Load(block_.Keys(), part);
    const Matrix<T> scores = block_.ScoreGrads(), grams = block_.GramGrads();
    const Fragment<T> blocks[] = {scores.LoadB(part, part), grams.LoadB(part, part),
                                  scores.template LoadB<true>(part, part),
                                  grams.template LoadB<true>(part, part)};
    Accumulator q_grads, k_grads;
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Accumulator factors = levels.Next(level);
      const Fragment<T> scaled_q = Fragment<T>::Of(Product(q, factors)),
                        scaled_k = Fragment<T>::Of(Product(k, factors));
      const auto block = [&](int which) {
        return blocks[which].Where([&](int i) { return IsAtLevel(level, i); });
      };
      Accumulator of_q, of_k;  // at a level a key only reads, or only writes
      Mma(of_q, scaled_k, block(0));
      Mma(of_k, scaled_k, block(1));
      Mma(of_k, scaled_q, block(2));
      Mma(of_k, scaled_k, block(3));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        q_grads[i] += factors[i] * of_q[i];
        k_grads[i] += factors[i] * of_k[i];
        if (levels.IsLater(level, i)) {
          drops[i] =
              fmaf(scaled_q.Widen()[i], of_q[i], fmaf(scaled_k.Widen()[i], of_k[i], drops[i]));
        } else {
          drops[i] -= scaled_k.Widen()[i] * of_k[i];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      q_grads[i] += levels.FromStart()[i] * queries[i];
      k_grads[i] =
          fmaf(levels.FromStart()[i], reads[i], fmaf(levels.ToEnd()[i], writes[i], k_grads[i]));
    }
    Store(part, q, k, q_grads, k_grads);
    return drops;
  }

  // It adds each token's path to itself, and the gradients from the earlier value heads.
  __device__ __forceinline__ void Store(int part, const Accumulator& q, const Accumulator& k,
                                        Accumulator q_grads, Accumulator k_grads) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float own = block_.vectors.own_scores[16 * part + Accumulator::Column(i)];
      q_grads[i] += own * k[i];
      k_grads[i] += own * q[i];
    }
    const GradTask& task = block_.Task();
#pragma unroll
    for (const int operand : {kQIn, kKIn}) {
      Accumulator& grads = operand == kQIn ? q_grads : k_grads;
      grads.ScaleRows({factor_, factor_});
      Fragment<T>& sums = block_.Sums(operand).At(tile_, part);
      if (!task.is_first) {
        const Accumulator earlier = Fragment<T>(sums).Widen();
        grads = Accumulator::From([&](int i) { return grads[i] + earlier[i]; });
      }
      if (task.is_last) {
        block_.Queries()
            .From(operand * kKeys)
            .template Store<true>(Fragment<T>::Of(grads), part, tile_);
      } else {
        sums = Fragment<T>::Of(grads);
      }
    }
  }

  const GradBlock<T, kKeys>& block_;
  const Problem& p_;
  const ChunkScalars& scalars_;
  const GradScalars& factors_;
  const int tile_;
  StateProducts& grads_;
  const float factor_;
};

}  // namespace seqfuse::gpu::gated_delta
