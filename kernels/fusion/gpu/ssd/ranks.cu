// With r a rank, and n the RMS norm if there is a norm_weight:
//
//   v_r = v mimo_v[r],  y = sum of n(o_r) norm_weight silu(z mimo_z[r]) mimo_out[r]
#include "kernels/fusion/gpu/ssd/backend.cuh"
#include "kernels/fusion/gpu/ssd/ranks.cuh"

namespace seqfuse::gpu::ssd {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 8, kTokens = 4;  // a thread's channels, and its tokens

// A thread's channels of one token.
struct Floats {
  float of[kWidth] = {};

  __device__ float& operator[](int i) { return of[i]; }
  __device__ float operator[](int i) const { return of[i]; }
};

// The same as they lie in an aligned tensor.
template <typename T>
struct Packed {
  static constexpr int kPerVector = 16 / sizeof(T);
  using Vector = AlignedVector<T, kPerVector>;

  Vector of[kWidth / kPerVector] = {};

  __device__ static Packed Round(const Floats& channels) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kWidth / kPerVector; ++i)
      packed.of[i] = Vector::Round(channels.of + i * kPerVector);
    return packed;
  }

  __device__ Floats Widen() const {
    Floats channels;
#pragma unroll
    for (int i = 0; i < kWidth / kPerVector; ++i) of[i].Widen(channels.of + i * kPerVector);
    return channels;
  }
};

struct ScaleBounds {
  Spans spans;
  int rank_bits;
  int64_t* bounds;

  __device__ void operator()(int64_t index) const {
    bounds[index] = spans.bounds[index] << rank_bits;
  }
};

// A task is kWidth channels of a row.
template <typename T>
struct ArrangeKeys {
  RankedView keys;
  Layout layout;
  uint32_t groups, rows;
  Packed<T>* to;

  __device__ void operator()(int64_t index) const {
    const uint32_t vectors = layout.key_dim / kWidth;
    const int64_t batch = index / (int64_t{rows} * groups * vectors);
    const int64_t row = index / (groups * vectors) - batch * rows;
    const uint32_t within = index - (batch * rows + row) * (groups * vectors);
    Floats halves, pairs;
    if (const int rank = layout.RankOf(row); rank < layout.ranks) {
      const Coord coord{batch, row >> layout.rank_bits, within / vectors};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        keys.Rank(rank).LoadSome<kWidth / 2>(coord,
                                             layout.UserChannel(within % vectors * kWidth + half),
                                             halves.of + half * kWidth / 2);
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) pairs[i] = halves[i / 2 + i % 2 * kWidth / 2];
    to[index] = Packed<T>::Round(pairs);
  }
};

struct TileParams {
  Layout layout;
  Spans spans;
  Mask mask;
  int lanes, tiles;  // the threads that share a token, and the blocks along seq_len
  TokenView rows;
  TokenView from, z, to;  // with tokens, and 16-byte vectors
  RankedView mimo_v, mimo_z, mimo_out;
  TokenView norm_weight;
  float norm_eps;
  float* parts[3];  // [batch_size, tiles, heads, ranks, value_dim], but see StoreNormPart
};

// A block takes one head of some tokens, of type T. The grid is [batch_size, tiles, heads].
template <typename T, typename Row>
class TokenTile {
 public:
  template <typename Element>
  struct Tokens {
    Packed<Element> of[kTokens];
  };

  __device__ explicit TokenTile(const TileParams& p)
      : p_(p),
        head_(blockIdx.x % p.layout.heads),
        batch_(blockIdx.x / p.layout.heads / p.tiles),
        channel_(threadIdx.x % p.lanes * kWidth),
        first_(
            (blockIdx.x / p.layout.heads % p.tiles * (kThreads / p.lanes) + threadIdx.x / p.lanes) *
            kTokens) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const bool exists = first_ + i < p.spans.seq_len && channel_ < p.layout.value_dim;
      exists_ |= exists << i;
      kept_ |= (exists && !p.spans.IsPadding(first_ + i) && p.mask.Keeps(batch_, first_ + i)) << i;
    }
  }

  __device__ bool Keeps(int i) const { return kept_ >> i & 1; }

  // What is masked or absent reads as zeros.
  __device__ Tokens<T> LoadTokens(const TokenView& view) const { return Load<T>(view, 0, 0); }
  __device__ Tokens<Row> LoadRank(int rank) const {
    return Load<Row>(p_.rows, p_.layout.rank_bits, rank);
  }

  // A masked token gets zeros, or NaN after bad bounds.
  __device__ void StoreToken(int i, Floats channels) const {
    const float blank = p_.spans.NanIfInvalid();
#pragma unroll
    for (int c = 0; c < kWidth; ++c) channels[c] = Keeps(i) ? channels[c] : blank;
    if (p_.to && exists_ >> i & 1) At<T>(p_.to, first_ + i) = Packed<T>::Round(channels);
  }

  __device__ void StoreRank(int i, int rank, const Floats& channels) const {
    if (exists_ >> i & 1)
      At<Row>(p_.rows, ((first_ + i) << p_.layout.rank_bits) + rank) = Packed<Row>::Round(channels);
  }

  __device__ void ClearOtherRanks() const {
    for (int rank = p_.layout.ranks; rank < 1 << p_.layout.rank_bits; ++rank) {
      for (int i = 0; i < kTokens; ++i) StoreRank(i, rank, {});
    }
  }

  // An absent weight reads as ones.
  __device__ Floats LoadWeights(const TokenView& view) const {
    Floats weights{{1, 1, 1, 1, 1, 1, 1, 1}};
    if (view && channel_ < p_.layout.value_dim)
      view.LoadSome<kWidth>({0, 0, head_}, channel_, weights.of);
    return weights;
  }

  // What the norm multiplies a row by.
  __device__ float InverseRms(const Floats& row) const {
    if (!p_.norm_weight) return 1;
    float squares = 0;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) squares += row[c] * row[c];
    return rsqrtf(Mean(squares) + p_.norm_eps);
  }

  // Of a row, from each thread's sum.
  __device__ float Mean(float sum) const {
    return Quotient(GroupSum(sum, p_.lanes), p_.layout.value_dim);
  }

  // Sums over the block's tokens. The whole block calls these.
  __device__ void StorePart(float* parts, int rank, const Floats& sums) const {
    StoreSums(parts, int64_t{blockIdx.x} * p_.layout.ranks + rank, sums);
  }

  // The norm's parts are [batch_size, tiles, ranks, heads, value_dim].
  __device__ void StoreNormPart(float* parts, int rank, const Floats& sums) const {
    const int64_t tile = blockIdx.x / p_.layout.heads;
    StoreSums(parts, (tile * p_.layout.ranks + rank) * p_.layout.heads + head_, sums);
  }

 private:
  template <typename Element>
  __device__ Packed<Element>& At(const TokenView& view, int step) const {
    return *reinterpret_cast<Packed<Element>*>(view.At<Element>({batch_, step, head_}) + channel_);
  }

  template <typename Element>
  __device__ Tokens<Element> Load(const TokenView& view, int bits, int rank) const {
    Tokens<Element> tokens;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (view && Keeps(i)) tokens.of[i] = At<Element>(view, ((first_ + i) << bits) + rank);
    }
    return tokens;
  }

  __device__ void StoreSums(float* parts, int64_t row, const Floats& sums) const {
    __shared__ float of_threads[kThreads * kWidth];
    if (!parts) return;
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kWidth; ++c) of_threads[threadIdx.x * kWidth + c] = sums[c];
    __syncthreads();
    for (int channel = threadIdx.x; channel < p_.layout.value_dim; channel += kThreads) {
      float sum = 0;
      for (int at = channel; at < kThreads * kWidth; at += p_.lanes * kWidth) sum += of_threads[at];
      parts[row * p_.layout.value_dim + channel] = sum;
    }
  }

  const TileParams& p_;
  const int head_, batch_, channel_, first_;
  uint32_t exists_ = 0, kept_ = 0;
};

template <typename T, typename Row>
__global__ void __launch_bounds__(kThreads) ExpandValues(const __grid_constant__ TileParams p) {
  const TokenTile<T, Row> tile(p);
  const auto v = tile.LoadTokens(p.from);
  for (int rank = 0; rank < p.layout.ranks; ++rank) {
    const Floats weights = tile.LoadWeights(p.mimo_v.Rank(rank));
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      Floats row = v.of[i].Widen();
#pragma unroll
      for (int c = 0; c < kWidth; ++c) row[c] *= weights[c];
      tile.StoreRank(i, rank, row);
    }
  }
  tile.ClearOtherRanks();
}

template <typename T, typename Row>
__global__ void __launch_bounds__(kThreads) SumValueGrads(const __grid_constant__ TileParams p) {
  const TokenTile<T, Row> tile(p);
  const auto v = tile.LoadTokens(p.from);
  Floats sums[kTokens];
  for (int rank = 0; rank < p.layout.ranks; ++rank) {
    const auto grads = tile.LoadRank(rank);
    const Floats weights = tile.LoadWeights(p.mimo_v.Rank(rank));
    Floats weight_grads;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const Floats grad = grads.of[i].Widen(), value = v.of[i].Widen();
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        sums[i][c] += grad[c] * weights[c];
        weight_grads[c] += grad[c] * value[c];
      }
    }
    tile.StorePart(p.parts[0], rank, weight_grads);
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) tile.StoreToken(i, sums[i]);
}

template <typename T, typename Row>
__global__ void __launch_bounds__(kThreads) GateAndSum(const __grid_constant__ TileParams p) {
  const TokenTile<T, Row> tile(p);
  const auto gates = tile.LoadTokens(p.z);
  Floats sums[kTokens];
  for (int rank = 0; rank < p.layout.ranks; ++rank) {
    const auto outs = tile.LoadRank(rank);
    const Floats by_z = tile.LoadWeights(p.mimo_z.Rank(rank));
    const Floats by_out = tile.LoadWeights(p.mimo_out.Rank(rank));
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const Floats out = outs.of[i].Widen(), z = gates.of[i].Widen();
      const float scale = tile.InverseRms(out);
#pragma unroll
      for (int c = 0; c < kWidth; ++c)
        sums[i][c] += out[c] * scale * by_out[c] * (p.z ? Gate<float>(z[c] * by_z[c]).value : 1);
    }
  }
  const Floats by_norm = tile.LoadWeights(p.norm_weight);
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) sums[i][c] *= by_norm[c];
    tile.StoreToken(i, sums[i]);
  }
}

// `from` is dy and `to` is dz. The parts are those of mimo_z, mimo_out and norm_weight.
template <typename T, typename Row>
__global__ void __launch_bounds__(kThreads) GateBackward(const __grid_constant__ TileParams p) {
  const TokenTile<T, Row> tile(p);
  const auto gates = tile.LoadTokens(p.z), y_grads = tile.LoadTokens(p.from);
  const Floats by_norm = tile.LoadWeights(p.norm_weight);
  Floats z_grads[kTokens];
  for (int rank = 0; rank < p.layout.ranks; ++rank) {
    const auto outs = tile.LoadRank(rank);
    const Floats by_z = tile.LoadWeights(p.mimo_z.Rank(rank));
    const Floats by_out = tile.LoadWeights(p.mimo_out.Rank(rank));
    Floats z_part, out_part, norm_part;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const Floats z = gates.of[i].Widen(), dy = y_grads.of[i].Widen();
      Floats out = outs.of[i].Widen(), grad;
      const float inverse = tile.InverseRms(out), scale = tile.Keeps(i) ? inverse : 0;
      float along = 0;
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        out[c] *= scale;
        const Gate<float> gate(z[c] * by_z[c]);
        const float weight = by_norm[c] * by_out[c], gated = p.z ? dy[c] * gate.value : dy[c];
        const float gate_grad = p.z ? dy[c] * out[c] * weight * gate.slope : 0;
        z_grads[i][c] += gate_grad * by_z[c];
        z_part[c] += gate_grad * z[c];
        out_part[c] += gated * out[c];
        grad[c] = gated * weight;
        along += grad[c] * out[c];
      }
      if (p.norm_weight) {
        along = tile.Mean(along);
#pragma unroll
        for (int c = 0; c < kWidth; ++c) grad[c] = scale * (grad[c] - along * out[c]);
      }
      tile.StoreRank(i, rank, grad);
    }
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      norm_part[c] = out_part[c] * by_out[c];
      out_part[c] *= by_norm[c];
    }
    tile.StorePart(p.parts[0], rank, z_part);
    tile.StorePart(p.parts[1], rank, out_part);
    tile.StoreNormPart(p.parts[2], rank, norm_part);
  }
  tile.ClearOtherRanks();
#pragma unroll
  for (int i = 0; i < kTokens; ++i) tile.StoreToken(i, z_grads[i]);
}

TileParams ParamsOf(const Work<float>& w, const Layout& layout, const TokenView& rows,
                    const TokenView& from, const TokenView& to) {
  const int lanes = NextPowerOfTwo(w.value_dim / kWidth);
  const int tiles = CeilDiv(w.seq_len, kThreads / lanes * kTokens);
  const Inputs& in = w.in;
  return {layout, w.spans, w.mask,    lanes,     tiles,       rows,           from,
          in.z,   to,      in.mimo_v, in.mimo_z, in.mimo_out, in.norm_weight, float(w.norm_eps)};
}

// `kernel_of(T{}, Row{})` is the kernel for these types of the tokens and of the rows.
template <typename KernelOf>
void LaunchTiles(const Context& context, const Work<float>& w, const TileParams& params,
                 const KernelOf& kernel_of) {
  DispatchFloating</*kWithDouble=*/false>(w.dtype, [&](auto type) {
    const bool has_wide_rows = params.layout.dtype == DType::kFloat32;
    Launch(context, has_wide_rows ? kernel_of(type, float{}) : kernel_of(type, type),
           {GridOf(w.batch_size * params.tiles * w.heads), dim3(kThreads)}, params);
  });
}

}  // namespace

Spans Ranks::RowSpans() const {
  Spans rows{nullptr, w_.spans.count, w_.seq_len << layout_.rank_bits};
  if (!w_.spans.bounds) return rows;
  int64_t* bounds = context_.Workspace<int64_t>(rows.count + 2);
  Backend{context_}.ForEach(rows.count + 2, ScaleBounds{w_.spans, layout_.rank_bits, bounds});
  rows.bounds = bounds;
  return rows;
}

TokenView Ranks::KeyRows(const RankedView& keys) const {
  const int64_t rows = w_.seq_len << layout_.rank_bits;
  const int64_t count = w_.batch_size * rows * w_.groups * w_.key_dim / kWidth;
  void* data = context_.Workspace<char>(count * kWidth * SizeOf(layout_.dtype));
  DispatchFloating</*kWithDouble=*/false>(layout_.dtype, [&](auto type) {
    using T = decltype(type);
    Backend{context_}.ForEach(count, ArrangeKeys<T>{keys, layout_, uint32_t(w_.groups),
                                                    uint32_t(rows), static_cast<Packed<T>*>(data)});
  });
  return TokenView::Dense({data, layout_.dtype}, rows, w_.groups, w_.key_dim);
}

TokenView Ranks::NewValueRows() const {
  const int64_t rows = w_.seq_len << layout_.rank_bits;
  void* data = context_.Workspace<char>(w_.batch_size * rows * w_.heads * w_.value_dim *
                                        SizeOf(layout_.dtype));
  return TokenView::Dense({data, layout_.dtype}, rows, w_.heads, w_.value_dim);
}

void Ranks::StoreValueRows(const TokenView& rows) const {
  LaunchTiles(context_, w_, ParamsOf(w_, layout_, rows, w_.in.v, {}),
              [](auto token, auto row) { return ExpandValues<decltype(token), decltype(row)>; });
}

void Ranks::StoreY(const TokenView& out) const {
  LaunchTiles(context_, w_, ParamsOf(w_, layout_, out, {}, w_.y),
              [](auto token, auto row) { return GateAndSum<decltype(token), decltype(row)>; });
}

void Ranks::FindOutGrads(const TokenView& out) const {
  const Context::Scope scope(context_);
  const TokenView grads[] = {w_.grads.mimo_z, w_.grads.mimo_out, w_.grads.norm_weight};
  const int64_t width = w_.heads * w_.ranks * w_.value_dim;
  TileParams params = ParamsOf(w_, layout_, out, w_.y, w_.grads.z);
  for (int i = 0; i < 3; ++i) {
    if (grads[i]) params.parts[i] = context_.Workspace<float>(Parts() * width);
  }
  LaunchTiles(context_, w_, params,
              [](auto token, auto row) { return GateBackward<decltype(token), decltype(row)>; });
  for (int i = 0; i < 3; ++i) {
    const int summed_ranks = i == 2 ? w_.ranks : 1;
    SumInto(context_, params.parts[i], Parts() * summed_ranks, width / summed_ranks, grads[i]);
  }
}

void Ranks::StoreValueGrads(const TokenView& row_grads, float* parts) const {
  TileParams params = ParamsOf(w_, layout_, row_grads, w_.in.v, w_.grads.v);
  params.parts[0] = parts;
  LaunchTiles(context_, w_, params,
              [](auto token, auto row) { return SumValueGrads<decltype(token), decltype(row)>; });
}

int64_t Ranks::Parts() const { return w_.batch_size * ParamsOf(w_, layout_, {}, {}, {}).tiles; }

}  // namespace seqfuse::gpu::ssd
