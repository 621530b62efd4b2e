// The kernel that does the part of each chunk's work that does not depend on the state. With one
// token in each row, q and k normalised, and D[t, s] the decay after token s through token t,
//
//   L[t, s] = k[t].(D[t, s] k[s]) below the diagonal,  B = (I + L beta)^-1 L = L (I + beta L)^-1
//   M[t, s] = scale q[t].(D[t, s] k[s]) from the diagonal down
//
//   forward    W = (I - B beta) (V - K' S^T),  Y = scale Q' S^T + M beta W
//              S = S D[last, start] + (beta W)^T K"
//   backward   Z = (I - B^T beta) (K" G^T + M^T dY),  dV = beta Z
//              G = G D[last, start] + scale dY^T Q' - (beta Z)^T K'
//
// where Q' and K' have decayed since the chunk's start, and K" decays until its end. No factor
// exceeds 1 unless a decay does. A head's decay only scales rows, so then q and k themselves are
// the operands, and the heads that share them share their products.
//
// A warp has 16 tokens. A value that is not finite is kept from reaching earlier ones.
#pragma once

#include "kernels/fusion/gpu/gated_delta/workspace.cuh"
#include "kernels/fusion/gpu/scan/decay_levels.cuh"
#include "kernels/fusion/gpu/scan/token_copy.cuh"

namespace seqfuse::gpu::gated_delta {

template <typename T, int kKeys>
struct PrepareParams {
  Problem problem;
  Spans spans;
  const ChunkScalars* scalars;
  Prepared<T, kKeys> prepared;
  bool only_unsaved;  // the grid then has a sequence's last chunk in place of each slot
};

// q, k and any g follow it.
template <int kKeys>
struct alignas(1024) PrepareMemory {
  ChunkScalars scalars[2];  // of this head and the next
  float key_norms[kChunk];  // their reciprocals
  float biases[kKeys];
  float block_decays[4][kKeys], block_logs[4][kKeys];  // of each warp's tokens
};

template <typename T, int kKeys>
class Preparer {
 public:
  __device__ explicit Preparer(const PrepareParams<T, kKeys>& params)
      : params_(params),
        p_(params.problem),
        shared_(*reinterpret_cast<PrepareMemory<kKeys>*>(DynamicShared())) {}

  // A block takes a chunk of one key head.
  __device__ __forceinline__ void RunPerHead() {
    const int heads = p_.HeadsPerKey();
    if (!Load</*kPerChannel=*/false>(p_.key_heads, heads)) return;
    AwaitLoads();

    // Phase 1: the products of the tokens.
    WarpAccumulator<4> keys, queries;
    MmaBatch<T>::Arrive(keys, queries);
    LowerMma<kKeys>(keys, Keys(), Keys());
    LowerMma<kKeys>(queries, Queries(), Keys());
    MmaBatch<T>::Commit();
    MmaBatch<T>::Wait(keys, queries);
    float2 of_queries, of_keys;
    FindNorms(of_queries, of_keys);
    const int row = LaneIndex() % 2;
    if (LaneIndex() % 4 < 2) shared_.key_norms[Token(2 * row)] = row ? of_keys.y : of_keys.x;
    __syncthreads();
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      keys.tiles[column].ScaleRows(of_keys);
      queries.tiles[column].ScaleRows(of_queries);
    }
    keys.ScaleColumns(shared_.key_norms);
    queries.ScaleColumns(shared_.key_norms);

#pragma unroll 1
    for (int head = 0;; ++chunk_head_) {
      // Phase 2: a value head's decays.
      if (++head < heads) LoadScalars(chunk_head_ + 1);
      StoreFactors(of_queries, of_keys);
      for (int i = threadIdx.x; i < kKeys; i += kWarpgroupSize)
        StoreDecay(i, Scalars().high[kChunk - 1]);
#pragma unroll
      for (int column = 0; column < 4; ++column) {
        if (column > Warp()) break;
        const Accumulator decays = Accumulator::From([&](int i) {
          return Scalars().template Between<T>(16 * column + Accumulator::Column(i), Token(i));
        });
        StoreGrams(column,
                   {Product(keys.tiles[column], decays), Product(queries.tiles[column], decays)});
      }

      // Phase 3: B.
      const Accumulator on_diagonal = SolveDiagonalBlock();
      __syncthreads();
      SolveRow(on_diagonal);
      if (head == heads) break;
      result_ += result_stride_;
      AwaitLoads();
    }
  }

  // A block takes a chunk of one value head.
  __device__ __forceinline__ void RunPerChannel() {
    if (!Load</*kPerChannel=*/true>(p_.heads, 1)) return;
    const int head = blockIdx.x % unsigned(p_.heads);
    const GateOfHead gate(p_, head);
    for (int i = threadIdx.x; i < kKeys; i += kWarpgroupSize)
      shared_.biases[i] = i < p_.key_dim ? p_.in.dt_bias.Load<float>({0, 0, head}, i) : 0;
    AwaitLoads();

    // Phase 1: the pairs of the warp's own tokens.
    const Grams on_diagonal = FindDiagonalGrams(gate);

    // Phase 2: their pairs with earlier tokens.
    __syncthreads();
    Grams lower[3];
    if (Warp() > 0) FindLowerGrams(lower);
    StoreOperand(0);
    StoreOperand(1);
    __syncwarp();
#pragma unroll
    for (int distance = 0; distance < 4; ++distance) {
      if (distance <= Warp())
        StoreGrams(Warp() - distance, distance ? lower[distance - 1] : on_diagonal);
    }

    // Phase 3: B, and K".
    const Accumulator solved = SolveDiagonalBlock();
    __syncthreads();
    FinishDecays();
    StoreOperand(2);
    SolveRow(solved);
  }

 private:
  static constexpr int kKeyTiles = kKeys / 16, kKeyPanels = kKeys / Matrix<T>::kPanelColumns;
  using Copy = TokenCopy<kChunk, kWarpgroupSize, 8>;
  // The inverse amplifies errors where keys repeat, so its operands are more precise than T.
  using Precise = std::conditional_t<std::is_same_v<T, BFloat16>, Float16, float>;

  struct Grams {
    Accumulator keys, queries;  // a block of L, and of M without its scale
  };

  __device__ static int Warp() { return WarpIndex(); }
  __device__ static int Token(int i) { return 16 * Warp() + Accumulator::Row(i); }
  __device__ const ChunkScalars& Scalars() const { return shared_.scalars[chunk_head_ & 1]; }
  __device__ PreparedChunk<T, kKeys>& Result() const {
    return *reinterpret_cast<PreparedChunk<T, kKeys>*>(result_);
  }

  __device__ Matrix<T> Queries() const { return {reinterpret_cast<char*>(&shared_ + 1)}; }
  __device__ Matrix<T> Keys() const { return Queries().From(kKeys); }
  __device__ Matrix<T> UpdateKeys() const { return Keys().From(kKeys); }  // in g's place
  __device__ Matrix<Precise> Scratch() const { return {Queries().memory}; }

  __device__ void LoadScalars(int64_t chunk_head) const {
    LoadStruct(shared_.scalars[chunk_head & 1], params_.scalars[chunk_head]);
  }

  // A chunk has `blocks`, each with this many value heads. Returns false if it has no tokens.
  template <bool kPerChannel>
  __device__ __forceinline__ bool Load(unsigned blocks, int heads) {
    const Spans& spans = params_.spans;
    int64_t slot = blockIdx.x / blocks;
    if (params_.only_unsaved) {
      const Span whole = spans.Whole(slot);
      if ((whole.last - whole.first) % kChunk == 0) return false;
      slot = spans.FirstSlot(slot, kChunk) + (whole.last - whole.first) / kChunk;
    }
    const Span span = spans.AtSlot(slot, kChunk);
    if (span.begin >= span.end) return false;
    const Coord start{span.batch, span.begin, blockIdx.x % blocks * heads};
    chunk_head_ = slot * p_.heads + start.head;
    const int tokens = span.end - span.begin;
    const uint32_t kept = Copy::KeptOf(p_.mask.data      ? params_.scalars[chunk_head_].skipped
                                       : tokens < kChunk ? ~0ull << tokens
                                                         : 0);
    const auto load = [&](const TokenView& view, const Coord& at, Matrix<T> to, int first_panel) {
      const Copy copy(TokenIterator::Of(view, at, 0, p_.key_dim), 0, kChunk);
#pragma unroll
      for (int i = 0; i < kKeyPanels; ++i)
        copy.Load(Copy::Own(to.Panel(first_panel + i)), first_panel + i, kept);
    };
    const Coord of_keys{start.batch, start.step,
                        kPerChannel ? p_.OfKeys(start).head : blockIdx.x % blocks};
    load(p_.in.q, of_keys, Queries(), 0);
    load(p_.in.k, of_keys, Keys(), 0);
    if (kPerChannel) load(p_.in.g, start, UpdateKeys(), 0);
    if (kPerChannel && sizeof(T) == 2 && p_.in.g.values.dtype == DType::kFloat32)
      load(p_.in.g, start, UpdateKeys(), kKeyPanels);
    LoadScalars(chunk_head_);
    const auto result_of = [&](int i) {
      const Coord at{start.batch, start.step, start.head + i};
      return reinterpret_cast<char*>(&params_.prepared.At(p_, span, at, chunk_head_ + i));
    };
    result_ = result_of(0);
    result_stride_ = result_of(1) - result_;
    for (int i = 0; p_.saved && i < heads; ++i) {  // what may stay unset
      auto* result = reinterpret_cast<PreparedChunk<T, kKeys>*>(result_ + i * result_stride_);
      ClearVectors(result->triangles + kSolverRests, result + 1);
    }
    return true;
  }

  __device__ static void AwaitLoads() {
    CpAsyncWaitAll();
    FenceProxyAsync();
    __syncthreads();
  }

  // The warp's rows of Q', K' or K".
  __device__ __forceinline__ void StoreOperand(int index) const {
    char* to = Result().Operands();
    const int first =
        index * Matrix<T>::Bytes(kKeys) + Warp() * Tile<64>::kBytes + 16 * LaneIndex();
    __syncwarp();
#pragma unroll 8
    for (int i = 0; i < 4 * kKeyPanels; ++i) {
      const int at = first + i / 4 * kPanelBytes + i % 4 * 16 * kWarpSize;
      *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(Queries().memory + at);
    }
  }

  // From the reciprocal norms of the lane's two tokens.
  __device__ __forceinline__ void StoreFactors(const float2& of_queries,
                                               const float2& of_keys) const {
    if (LaneIndex() % 4 >= 2) return;
    const int row = LaneIndex() % 2, t = Token(2 * row);
    const float of_key = row ? of_keys.y : of_keys.x, of_query = row ? of_queries.y : of_queries.x;
    ChunkVectors<kKeys>& vectors = Result().vectors;
    const float from_start = Scalars().FromStart(t);
    vectors.key_factors[t] = -of_key * from_start;
    vectors.query_factors[t] = float(p_.scale) * of_query * from_start;
    vectors.update_factors[t] = of_key * Scalars().template Between<T>(t, kChunk - 1);
    vectors.beta[t] = Scalars().beta[t];
  }

  // In float32 the rounding of a decay near 1 would add up over many chunks.
  __device__ __forceinline__ void StoreDecay(int channel, float bits) const {
    if constexpr (sizeof(T) == 4) {
      const double decay = exp2(double{bits});
      Result().vectors.decays[channel] = decay;
      Result().vectors.decay_rests[channel] = decay - float(decay);
    } else {
      Result().vectors.decays[channel] = Exp2(bits);
    }
  }

  // Stores the warp's block of M, and puts that of -L in the scratch, or keeps it if on the
  // diagonal.
  __device__ __forceinline__ void StoreGrams(int column, Grams grams) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      grams.keys[i] = fabsf(grams.keys[i]) < INFINITY ? -grams.keys[i] : 0;
      grams.queries[i] *= float(p_.scale);
    }
    if (column == Warp()) {
      diagonal_ = grams.keys.Lower(1);
      Result().triangles[kScores].Store(grams.queries.Lower(0), Warp(), column);
    } else {
      Scratch().Store(Fragment<Precise>::Of(grams.keys), Warp(), column);
      Result().triangles[kScores].Store(grams.queries, Warp(), column);
    }
  }

  // The reciprocal norms of the lane's two queries and two keys.
  __device__ __forceinline__ void FindNorms(float2& of_queries, float2& of_keys) const {
    of_queries = of_keys = {1, 1};
    if (!p_.normalises) return;
    Accumulator squares[2];
#pragma unroll(sizeof(T) == 2 ? 8 : 1)
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Mma(squares[0], Queries().Load(Warp(), tile), Queries().LoadB(Warp(), tile));
      Mma(squares[1], Keys().Load(Warp(), tile), Keys().LoadB(Warp(), tile));
    }
    const auto from_diagonal = [](const Accumulator& block, int i) {
      const int row = LaneIndex() / 4;
      const float sum = __shfl_sync(~0u, row % 2 ? block[i + 1] : block[i], 4 * row + row / 2);
      return sum == 0
                 ? 0
                 : rsqrtf(sum + float(kNormEpsilon));  // so that a row of zeros scales nothing up
    };
    of_queries = {from_diagonal(squares[0], 0), from_diagonal(squares[0], 6)};
    of_keys = {from_diagonal(squares[1], 0), from_diagonal(squares[1], 6)};
  }

  // It also stores Q', K' and K" as they would be if the warp's tokens were the whole chunk.
  __device__ __forceinline__ Grams FindDiagonalGrams(const GateOfHead& gate) const {
    float2 of_queries, of_keys;
    FindNorms(of_queries, of_keys);
    StoreFactors({1, 1}, {1, 1});
    const float offsets[] = {Scalars().gate_offsets[Token(0)], Scalars().gate_offsets[Token(2)]};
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
#pragma unroll 1
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Accumulator q = Queries().Load(Warp(), tile).Widen(), k = Keys().Load(Warp(), tile).Widen();
      q.ScaleRows(of_queries);
      k.ScaleRows(of_keys);
      Accumulator bits = LoadGates<T, false>(UpdateKeys().memory,
                                             p_.in.g.values.dtype == DType::kFloat32, Warp(), tile);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        bits[i] += shared_.biases[16 * tile + Accumulator::Column(i)] + offsets[i / 2 % 2];
      gate.ForEach(
          bits, [&](int i, const LogDecay<float>& log) { bits[i] = float(M_LOG2E) * log.value; });
      DecayLevels<true> levels(Accumulator::From([&](int i) { return Exp2(bits[i]); }));
      add_within(within[3], k, q);
#pragma unroll
      for (int level = 0; level < kLevels; ++level) {
        const Accumulator factors = levels.Next(level), keys = Product(k, factors),
                          queries = Product(q, factors);
        if (level < 3) add_within(within[level], keys, queries);
        if (level == 3) Mma(across, stack(keys, 1, queries, 1), stack(keys, 0, keys, 0));
      }
      Queries().Store(Fragment<T>::Of(Product(q, levels.FromStart())), Warp(), tile);
      Keys().Store(Fragment<T>::Of(Product(k, levels.FromStart())), Warp(), tile);
      UpdateKeys().Store(Fragment<T>::Of(Product(k, levels.ToEnd())), Warp(), tile);
      float sums[] = {bits[0] + bits[2], bits[1] + bits[3], bits[4] + bits[6], bits[5] + bits[7]};
      SumOverRows(sums);
      const int own = LaneIndex() / 8,
                channel = 16 * tile + Accumulator::Column(own % 2 + own / 2 * 4);
      const bool upper = LaneIndex() & 4;
      (upper ? shared_.block_decays : shared_.block_logs)[Warp()][channel] =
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

  // The warp's blocks from the diagonal leftwards. Its Q' and K' gain each block's decay on the
  // way.
  __device__ __forceinline__ void FindLowerGrams(Grams (&grams)[3]) const {
#pragma unroll 1
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Fragment<T> queries = Queries().Load(Warp(), tile), keys = Keys().Load(Warp(), tile);
      Accumulator q = queries.Widen(), k = keys.Widen();
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        const int column = Warp() - 1 - i;
        if (i > 0 && column < 0) break;
        const Fragment<T> earlier = UpdateKeys().LoadB(column, tile);
        Mma(grams[i].keys, keys, earlier);
        Mma(grams[i].queries, queries, earlier);
        q.ScaleColumns(shared_.block_decays[column] + 16 * tile);
        k.ScaleColumns(shared_.block_decays[column] + 16 * tile);
        queries = Fragment<T>::Of(q);
        keys = Fragment<T>::Of(k);
      }
      Queries().Store(queries, Warp(), tile);
      Keys().Store(keys, Warp(), tile);
    }
  }

  // K" gains the decays of the later blocks. The last warp has none, and the most of B.
  __device__ __forceinline__ void FinishDecays() const {
    if (Warp() == 3) return;
    const auto& logs = shared_.block_logs;
    for (int i = threadIdx.x; i < kKeys; i += 3 * kWarpSize)
      StoreDecay(i, logs[0][i] + logs[1][i] + logs[2][i] + logs[3][i]);
#pragma unroll 2
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Accumulator k = UpdateKeys().Load(Warp(), tile).Widen();
#pragma unroll
      for (int later = 1; later < 4; ++later) {
        if (later > Warp()) k.ScaleColumns(shared_.block_decays[later] + 16 * tile);
      }
      UpdateKeys().Store(Fragment<T>::Of(k), Warp(), tile);
    }
  }

  // Returns the block of -B, and puts that of (I + beta L)^-1 in the scratch. With X the inverse
  // for groups of tokens, and C the part of -beta L between each two neighbouring groups, X + X C X
  // is the inverse for groups of twice the size.
  __device__ __forceinline__ Accumulator SolveDiagonalBlock() const {
    Accumulator weighted = diagonal_;
    weighted.ScaleRows({Scalars().beta[Token(0)], Scalars().beta[Token(2)]});
    const Fragment<Precise> lower = Fragment<Precise>::Of(weighted);
    Accumulator inverse = Accumulator::From([&](int i) {
      return Accumulator::Row(i) == Accumulator::Column(i) ? 1 : IsAtLevel(0, i) ? weighted[i] : 0;
    });
#pragma unroll
    for (int level = 1; level < kLevels; ++level) {
      const Fragment<Precise> x = Fragment<Precise>::Of(inverse);
      Accumulator right;  // (C X)^T
      Mma(right, x.Transposed(), lower.Where([&](int i) { return IsAtLevel(level, i); }));
      Mma(inverse, x, Fragment<Precise>::Of(right));
    }
    const Fragment<Precise> rounded = Fragment<Precise>::Of(inverse);
    Scratch().Store(rounded, Warp(), Warp());
    Accumulator solved;
    Mma(solved, Fragment<Precise>::Of(diagonal_), rounded.Transposed());
    return solved;
  }

  // Of a block of B beta. Equal keys with a beta of 1 give a lane a sum of at most 2.
  __device__ static bool IsLarge(const Accumulator& block) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += block[i] * block[i];
    return __any_sync(~0u, squares > 4);
  }

  // A warp finds its row of blocks by substitution, from the diagonal leftwards.
  __device__ __forceinline__ void SolveRow(Accumulator block) const {
    Fragment<Precise> inverse[3];  // of I + L beta
    uint32_t has_rests = 0;
#pragma unroll
    for (int distance = 0; distance < 4; ++distance) {
      const int column = Warp() - distance;
      const Accumulator exact = block;
      Result().triangles[kSolver].Store(exact, Warp(), column);
      block.ScaleColumns(Scalars().beta + 16 * column);
      if constexpr (sizeof(T) == 2) {
        if (IsLarge(block)) {
          const Accumulator rounded = Fragment<T>::Of(exact).Widen();
          Result().triangles[kSolverRests].Store(
              Accumulator::From([&](int i) { return exact[i] - rounded[i]; }), Warp(), column);
          has_rests |= 1 << column;
        }
      }
      if (distance == 3 || column == 0) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (distance == 0 && Accumulator::Row(i) == Accumulator::Column(i)) block[i] = 1;
      }
      inverse[distance] = Fragment<Precise>::Of(block);
      Accumulator sum;
#pragma unroll
      for (int i = 0; i <= distance; ++i)
        Mma(sum, inverse[i], Scratch().template LoadB<true>(Warp() - i, column - 1));
      block = {};
      Mma(block, Fragment<Precise>::Of(sum),
          Scratch().template LoadB<true>(column - 1, column - 1));
    }
    if (sizeof(T) == 2 && LaneIndex() == 0) Result().vectors.has_rests[Warp()] = has_rests;
  }

  const PrepareParams<T, kKeys>& params_;
  const Problem& p_;
  PrepareMemory<kKeys>& shared_;
  int64_t chunk_head_;
  char* result_;
  int64_t result_stride_;  // from one head to the next
  Accumulator diagonal_;
};

template <typename T, int kKeys, bool kPerChannel>
__global__ void __launch_bounds__(kWarpgroupSize, sizeof(T) * kKeys <= 256 ? 4 : 2)
    PrepareKernel(const __grid_constant__ PrepareParams<T, kKeys> params) {
  Preparer<T, kKeys> preparer(params);
  kPerChannel ? preparer.RunPerChannel() : preparer.RunPerHead();
}

}  // namespace seqfuse::gpu::gated_delta
