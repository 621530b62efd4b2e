// The part of a chunk's work that does not depend on the state, which one warpgroup does ahead of
// the others. With one token in each row, q and k normalised, and D[t, s] the decay after token s
// through token t,
//
//   L[t, s] = k[t].(D[t, s] k[s]) below the diagonal      M[t, s] = scale q[t].(D[t, s] k[s]) from
//   it down forward    W = (I + L beta)^-1 (V - K' S^T)           Y = scale Q' S^T + M beta W
//              S = S D[last, start] + (beta W)^T K"
//   backward   Z = (I + beta L)^-T (K" G^T + M^T dY)      dV = beta Z
//              G = G D[last, start] + scale dY^T Q' - (beta Z)^T K'
//
// where Q' and K' have decayed since the chunk's start, and K" decays until its end. No factor
// exceeds 1 unless a decay does. A head's decay only scales rows, so then the operands stay as they
// were loaded, and the factors go to the stage's vectors.
//
// A warp has 16 tokens. A value that is not finite is kept from reaching earlier ones.
#pragma once
#ifndef VUNR
#define VUNR 1
#endif
constexpr int UNR=VUNR;

#include "kernels/fusion/gpu/gated_delta/pipeline.cuh"
#include "kernels/fusion/gpu/scan/decay_levels.cuh"

namespace seqfuse::gpu::gated_delta {

// A block of g, which is float32 or else T.
template <typename T, bool kTransposed>
__device__ __forceinline__ Accumulator LoadGates(char* gates, bool wide, int row, int column) {
  return sizeof(T) == 4 || wide ? Matrix<float>{gates}.Load<kTransposed>(row, column).Widen()
                                : Matrix<T>{gates}.template Load<kTransposed>(row, column).Widen();
}

template <typename T, int kKeys>
class Preparer {
 public:
  __device__ explicit Preparer(const Pipeline<T, kKeys>& pipeline)
      : pipeline_(pipeline), p_(pipeline.p), gate_(p_, pipeline.head), scale_(p_.scale) {}

  __device__ __forceinline__ void Run() {
    for (int i = Thread(); p_.per_channel && i < kKeys; i += kWarpgroupSize)
      pipeline_.shared.biases[i] =
          i < p_.key_dim ? p_.in.dt_bias.Load<float>({0, 0, pipeline_.head}, i) : 0;
    for (int index = 0; index < pipeline_.params.stages; ++index) {  // above the diagonals
      uint4* squares = reinterpret_cast<uint4*>(pipeline_.StageAt(index).Inverse().memory);
      for (int i = Thread(); i < Matrix<T>::Bytes(128) / 16; i += kWarpgroupSize) squares[i] = {};
    }
    SyncWarpgroup();
    for (PipelineState at; at.step < pipeline_.chunks; at.Advance(pipeline_.params.stages)) {
      stage_ = pipeline_.StageAt(at.stage);
      pipeline_.Loaded(at.stage).Wait(at.phase);
      if (Scalars().skipped) ClearSkippedTokens();

      // Phase 1: the Gram matrices.
      p_.per_channel ? FindGramsPerChannel() : FindGramsPerHead();

      // Phase 2: the inverse, first of the blocks on the diagonal.
      const Accumulator inverse = InvertDiagonalBlock();
      Scratch().Store(Fragment<Precise>::Of(inverse), Warp(), Warp());
      SyncWarpgroup();
      if (p_.per_channel) FinishDecays();
      FinishInverse(inverse);
      FenceProxyAsync();
      pipeline_.Prepared(at.stage).Arrive();
    }
  }

 private:
  static constexpr int kKeyTiles = kKeys / 16;
  // The inverse amplifies errors where keys repeat, so its operands have at least TF32's precision.
  using Precise = std::conditional_t<sizeof(T) == 4, float, Float16>;

  struct Grams {
    Accumulator keys, queries;  // a block of L, and of M without its scale
  };

  __device__ static int Thread() { return threadIdx.x % kWarpgroupSize; }
  __device__ static int Warp() { return WarpIndex() % 4; }
  __device__ static int Token(int i) { return 16 * Warp() + Accumulator::Row(i); }
  __device__ const ChunkScalars& Scalars() const { return stage_.Vectors().scalars; }
  __device__ Matrix<Precise> Scratch() const { return {stage_.Inverse().memory}; }

  __device__ __forceinline__ void ClearSkippedTokens() const {
    const auto clear = [&](Matrix<T> matrix, int columns) {
      if (!Scalars().Skips(Thread() / 2)) return;
      for (int panel = 0; panel < columns / matrix.kPanelColumns; ++panel) {
        for (int i = 0; i < 4; ++i)
          *reinterpret_cast<uint4*>(
              matrix.Panel(panel).Vector(Thread() / 2, Thread() % 2 * 4 + i)) = {};
      }
    };
    clear(stage_.Queries(), 2 * kKeys);  // and the keys after them
    clear(stage_.Values(0), kSlice * pipeline_.active_slices);
    FenceProxyAsync();
    SyncWarpgroup();
  }

  // The reciprocal norms of the lane's two queries and two keys.
  __device__ __forceinline__ void FindNorms(float2& of_queries, float2& of_keys) const {
    of_queries = of_keys = {1, 1};
    if (!p_.normalises) return;
    Accumulator squares[2];
#pragma unroll(sizeof(T) == 2 ? 8 : 1)
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      const Fragment<T> q = stage_.Queries().Load(Warp(), tile),
                        k = stage_.Keys().Load(Warp(), tile);
      Mma(squares[0], q, q);
      Mma(squares[1], k, k);
    }
    const auto from_diagonal = [](const Accumulator& block, int i) {
      const int row = LaneIndex() / 4;
      return rsqrtf(__shfl_sync(~0u, row % 2 ? block[i + 1] : block[i], 4 * row + row / 2) +
                    float(kNormEpsilon));
    };
    of_queries = {from_diagonal(squares[0], 0), from_diagonal(squares[0], 6)};
    of_keys = {from_diagonal(squares[1], 0), from_diagonal(squares[1], 6)};
  }

  // What multiplies a token's row of each operand. A beta that is not finite shows in the first.
  __device__ __forceinline__ void SetFactors(int t, float of_key, float of_query,
                                             float of_update) const {
    StageVectors<kKeys>& vectors = stage_.Vectors();
    const float beta = Scalars().beta[t];
    vectors.key_factors[t] = pipeline_.pass.backward ? -beta * of_key : fmaf(beta, 0, -of_key);
    vectors.query_factors[t] = scale_ * of_query;
    vectors.update_factors[t] = pipeline_.pass.backward ? of_update : beta * of_update;
  }

  // In float32 the rounding of a decay near 1 would add up over many chunks.
  __device__ __forceinline__ void SetDecay(int channel, float bits) const {
    if constexpr (sizeof(T) == 4) {
      const double decay = exp2(double{bits});
      stage_.Vectors().decays[channel] = decay;
      stage_.Vectors().decay_rests[channel] = decay - float(decay);
    } else {
      stage_.Vectors().decays[channel] = Exp2(bits);
    }
  }

  // Stores the warp's blocks of M and of -L, with their betas. It keeps -L's on the diagonal.
  __device__ __forceinline__ void StoreGrams(int column, Grams grams) {
    const float* beta = Scalars().beta;
    if (pipeline_.pass.backward) {
      grams.keys.ScaleRows({beta[Token(0)], beta[Token(2)]});
    } else {
      grams.keys.ScaleColumns(beta + 16 * column);
      grams.queries.ScaleColumns(beta + 16 * column);
    }
    const int shift = 16 * (Warp() - column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int distance = shift + Accumulator::Row(i) - Accumulator::Column(i);
      grams.keys[i] = distance > 0 && fabsf(grams.keys[i]) < INFINITY ? -grams.keys[i] : 0;
      grams.queries[i] = distance >= 0 ? scale_ * grams.queries[i] : 0;
    }
    stage_.Scores().Store(Fragment<T>::Of(grams.queries), Warp(), column);
    if (shift == 0) {
      diagonal_ = grams.keys;
    } else {
      Scratch().Store(Fragment<Precise>::Of(grams.keys), Warp(), column);
    }
  }

  __device__ __forceinline__ void FindGramsPerHead() {
    constexpr bool kNormalisesInPlace =
        std::is_same_v<T, Float16>;  // or its factors could overflow
    float2 of_queries, of_keys;
    if (kNormalisesInPlace && p_.normalises) {
      FindNorms(of_queries, of_keys);
#pragma unroll 4
      for (int tile = 0; tile < 2 * kKeyTiles; ++tile) {
        Accumulator values = stage_.Queries().Load(Warp(), tile).Widen();
        values.ScaleRows(tile < kKeyTiles ? of_queries : of_keys);
        stage_.Queries().Store(Fragment<T>::Of(values), Warp(), tile);
      }
      FenceProxyAsync();
      SyncWarpgroup();
    }
    WarpAccumulator<4> keys, queries;
    WarpgroupArrive(keys, queries);
    LowerMma<kKeys>(keys, stage_.Keys(), stage_.Keys());
    LowerMma<kKeys>(queries, stage_.Queries(), stage_.Keys());
    WarpgroupCommitBatch();
    of_queries = of_keys = {1, 1};
    if (!kNormalisesInPlace) FindNorms(of_queries, of_keys);
    const ChunkScalars& scalars = Scalars();
    if (const int row = LaneIndex() % 4; row < 2) {
      const int t = Token(2 * row);
      const float of_key = row ? of_keys.y : of_keys.x, from_start = scalars.FromStart(t);
      stage_.Vectors().key_norms[t] = of_key;
      SetFactors(t, of_key * from_start, (row ? of_queries.y : of_queries.x) * from_start,
                 of_key * scalars.Between<T>(t, kChunk - 1));
    }
    for (int i = Thread(); i < kKeys; i += kWarpgroupSize) SetDecay(i, scalars.high[kChunk - 1]);
    SyncWarpgroup();
    WarpgroupWait(keys, queries);
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      if (column > Warp()) break;
      Accumulator decays = Accumulator::From([&](int i) {
        return scalars.Between<T>(16 * column + Accumulator::Column(i), Token(i));
      });
      decays.ScaleColumns(stage_.Vectors().key_norms + 16 * column);
      Grams grams{Product(keys.tiles[column], decays), Product(queries.tiles[column], decays)};
      grams.keys.ScaleRows(of_keys);
      grams.queries.ScaleRows(of_queries);
      StoreGrams(column, grams);
    }
  }

  __device__ __forceinline__ void FindGramsPerChannel() {
    if (Thread() < kChunk) SetFactors(Thread(), 1, 1, 1);
    StoreGrams(Warp(), FindDiagonalGrams());
    SyncWarpgroup();
    if (Warp() == 1) FindLowerGrams<1>();
    if (Warp() == 2) FindLowerGrams<2>();
    if (Warp() == 3) FindLowerGrams<3>();
  }

  // It also stores Q', K' and K" as they would be if the warp's tokens were the whole chunk.
  __device__ __forceinline__ Grams FindDiagonalGrams() const {
    float2 of_queries, of_keys;
    FindNorms(of_queries, of_keys);
    const bool skips[] = {Scalars().Skips(Token(0)), Scalars().Skips(Token(2))};
    // Up to level 2 no pair leaves its eight tokens. Their keys above their queries make one
    // operand, and half of its product with itself is both blocks. The last sums are of a token
    // with itself.
    Accumulator within[kLevels][2], across;
    const auto stack = [](const Accumulator& top, int top_row, const Accumulator& bottom,
                          int bottom_row) {
      return Fragment<T>::Of(Accumulator::From([&](int i) {
        return i / 2 % 2 ? bottom[i - 2 + 2 * bottom_row] : top[i + 2 * top_row];
      }));
    };
    const auto add_within = [&](Accumulator(&sums)[2], const Accumulator& k, const Accumulator& q) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        Mma(sums[half], stack(k, half, q, half), stack(k, half, q, half));
    };
#pragma unroll UNR
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Accumulator q = stage_.Queries().Load(Warp(), tile).Widen(),
                  k = stage_.Keys().Load(Warp(), tile).Widen();
      q.ScaleRows(of_queries);
      k.ScaleRows(of_keys);
      Accumulator bits =
          LoadGates<T, false>(stage_.Gates(), pipeline_.HasWideGates(), Warp(), tile);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        bits[i] += pipeline_.shared.biases[16 * tile + Accumulator::Column(i)];
      gate_.ForEach(bits, [&](int i, const LogDecay<float>& log) { bits[i] = log.value; });
#pragma unroll
      for (int i = 0; i < 8; ++i) bits[i] = skips[i / 2 % 2] ? 0 : float(M_LOG2E) * bits[i];
      DecayLevels<true> levels(Accumulator::From([&](int i) { return Exp2(bits[i]); }));
      add_within(within[3], k, q);
#pragma unroll
      for (int level = 0; level < kLevels; ++level) {
        const Accumulator factors = levels.Next(level), keys = Product(k, factors),
                          queries = Product(q, factors);
        if (level < 3) add_within(within[level], keys, queries);
        if (level == 3) Mma(across, stack(keys, 1, queries, 1), stack(keys, 0, keys, 0));
      }
      stage_.Queries().Store(Fragment<T>::Of(Product(q, levels.prefix)), Warp(), tile);
      stage_.Keys().Store(Fragment<T>::Of(Product(k, levels.prefix)), Warp(), tile);
      Matrix<T>{stage_.Gates()}.Store(Fragment<T>::Of(Product(k, levels.suffix)), Warp(), tile);
      float sums[] = {bits[0] + bits[2], bits[1] + bits[3], bits[4] + bits[6], bits[5] + bits[7]};
      SumOverRows(sums);
      const int own = LaneIndex() / 8,
                channel = 16 * tile + Accumulator::Column(own % 2 + own / 2 * 4);
      const bool upper = LaneIndex() & 4;
      (upper ? pipeline_.shared.block_decays : pipeline_.shared.block_logs)[Warp()][channel] =
          upper ? Exp2(sums[0]) : sums[0];
    }
    const auto gather = [&](int at) {
      return Accumulator::From([&](int i) {
        const int half = i / 2 % 2, own = at + i % 2;
        if (half != i / 4) return across[own];
        return IsAtLevel(2, i)   ? within[2][half][own]
               : IsAtLevel(1, i) ? within[1][half][own]
               : IsAtLevel(0, i) ? within[0][half][own]
                                 : within[3][half][own];
      });
    };
    return {gather(0), gather(2)};
  }

  // The blocks of warp kRow, from the diagonal leftwards. Its Q' and K' gain each block's decay on
  // the way.
  template <int kRow>
  __device__ __forceinline__ void FindLowerGrams() {
    Grams grams[kRow];
#pragma unroll 2
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Fragment<T> queries = stage_.Queries().Load(kRow, tile),
                  keys = stage_.Keys().Load(kRow, tile);
      Accumulator q = queries.Widen(), k = keys.Widen();
#pragma unroll
      for (int column = kRow - 1; column >= 0; --column) {
        const Fragment<T> earlier = Matrix<T>{stage_.Gates()}.LoadB(column, tile);
        Mma(grams[column].keys, keys, earlier);
        Mma(grams[column].queries, queries, earlier);
        q.ScaleColumns(pipeline_.shared.block_decays[column] + 16 * tile);
        k.ScaleColumns(pipeline_.shared.block_decays[column] + 16 * tile);
        queries = Fragment<T>::Of(q);
        keys = Fragment<T>::Of(k);
      }
      stage_.Queries().Store(queries, kRow, tile);
      stage_.Keys().Store(keys, kRow, tile);
    }
    __builtin_assume(Warp() == kRow);
#pragma unroll
    for (int column = 0; column < kRow; ++column) StoreGrams(column, grams[column]);
  }

  // K" gains the decays of the later blocks. The last warp has none, and the most of the inverse.
  __device__ __forceinline__ void FinishDecays() const {
    const BlockMemory<kKeys>& shared = pipeline_.shared;
    if (Warp() == 3) return;
    for (int i = Thread(); i < kKeys; i += 3 * kWarpSize)
      SetDecay(i, shared.block_logs[0][i] + shared.block_logs[1][i] + shared.block_logs[2][i] +
                      shared.block_logs[3][i]);
    const Matrix<T> keys{stage_.Gates()};
#pragma unroll 4
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Accumulator k = keys.Load(Warp(), tile).Widen();
#pragma unroll
      for (int later = 1; later < 4; ++later) {
        if (later > Warp()) k.ScaleColumns(shared.block_decays[later] + 16 * tile);
      }
      keys.Store(Fragment<T>::Of(k), Warp(), tile);
    }
  }

  // With X the inverse for groups of tokens, and C the part of -L between each two neighbouring
  // groups, X + X C X is the inverse for groups of twice the size.
  __device__ __forceinline__ Accumulator InvertDiagonalBlock() const {
    const Fragment<Precise> lower = Fragment<Precise>::Of(diagonal_);
    Accumulator inverse = Accumulator::From([&](int i) {
      return Accumulator::Row(i) == Accumulator::Column(i) ? 1 : IsAtLevel(0, i) ? diagonal_[i] : 0;
    });
#pragma unroll
    for (int level = 1; level < kLevels; ++level) {
      const Fragment<Precise> x = Fragment<Precise>::Of(inverse);
      Accumulator right;  // (C X)^T
      Mma(right, x.Transposed(), lower.Where([&](int i) { return IsAtLevel(level, i); }));
      Mma(inverse, x, Fragment<Precise>::Of(right));
    }
    return inverse;
  }

  // A warp finds its row of blocks by substitution, from the diagonal leftwards.
  __device__ __forceinline__ void FinishInverse(const Accumulator& on_diagonal) const {
    Fragment<Precise> row[4] = {Fragment<Precise>::Of(on_diagonal)};
    Fragment<T> rounded[4] = {Fragment<T>::Of(on_diagonal)};
#pragma unroll
    for (int distance = 1; distance < 4; ++distance) {
      const int column = Warp() - distance;
      if (column < 0) break;
      Accumulator sum, block;
#pragma unroll
      for (int i = 0; i < distance; ++i)
        Mma(sum, row[i], Scratch().template LoadB<true>(Warp() - i, column));
      Mma(block, Fragment<Precise>::Of(sum), Scratch().template LoadB<true>(column, column));
      row[distance] = Fragment<Precise>::Of(block);
      rounded[distance] = Fragment<T>::Of(block);
    }
    SyncWarpgroup();
#pragma unroll
    for (int distance = 0; distance < 4; ++distance) {
      if (distance <= Warp()) stage_.Inverse().Store(rounded[distance], Warp(), Warp() - distance);
    }
  }

  const Pipeline<T, kKeys>& pipeline_;
  const Problem& p_;
  const GateOfHead gate_;
  const float scale_;
  Stage<T, kKeys> stage_;
  Accumulator diagonal_;
};

}  // namespace seqfuse::gpu::gated_delta
