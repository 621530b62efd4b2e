// A step of multi-input Mamba-3, whose two products with each state take the tensor cores.
//
// A block takes one head, and a warp holds 16 of its rows as accumulators. With the ranks of this
// token and of the one before as the inner dimension, and then the keys,
//
//   S' = decay S + [own | earlier] [k ; k_prev],    o = S' q
//
// Lane 4 g + r has four neighbouring columns in each pair of tiles, and does all the scalar work of
// rank r in its rows g and g + 8. The first 128 threads also each rotate a pair of two ranks.
#include <array>

#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/mma.cuh"
#include "kernels/fusion/common/ssd/pairs.h"
#include "kernels/fusion/gpu/scan/step_rows.cuh"
#include "kernels/fusion/gpu/ssd/head_view.cuh"

namespace seqfuse::gpu::ssd {
namespace {

constexpr int kRanks = 4, kColumns = 128, kStrips = kColumns / 16;
constexpr int kBlocksAhead = 256;
constexpr int kWarpRows = 16, kMostWarps = 8, kKeyThreads = kColumns / 2 * kRanks / 2;

// A token's right operands, which are 0 past the ends. The pitches spread a warp over the banks.
struct alignas(16) Operands {
  float q[kRanks][kColumns + 16];
  float2 k[kRanks][kColumns + 4];  // with k_prev. Columns c and c + 2 are neighbours

  __device__ static int PlaceOf(int column) {
    return column & ~3 | column % 2 * 2 | column / 2 % 2;
  }
};

struct Views {
  HeadView q, k, v, z, adt, dt, trap, angles, y;
  HeadView q_bias, k_bias, mimo_v, mimo_z, mimo_out, d, norm_weight;
  HeadView first_theta, first_k, first_v, last_theta, last_k, last_v;
};

// With kExact a product has float32's accuracy, and else TF32's.
template <bool kExact>
__device__ __forceinline__ float AsOperand(float x) {
  return kExact ? x : __uint_as_float(RoundToTf32(__float_as_uint(x)));
}

template <bool kExact>
__device__ __forceinline__ void AddProduct(float (&c)[4], const float4& a, const float2& b) {
  const uint2 right = BitCast<uint2>(b);
  kExact ? MmaFloat32(&c, BitCast<uint4>(a), &right) : Mma<Tf32>(c, BitCast<uint4>(a), right);
}

// A thread's pair of two ranks of q and k, from token to token. Value i is channel i % 2 of it.
template <typename T, bool kExactUpdate>
class KeyPair {
 public:
  struct Token {
    T q[4], k[4];
    float angle;
  };

  __device__ __forceinline__ KeyPair(const Problem& p, const Views& views, int64_t source)
      : p_(p), views_(views), group_(p.InGroup({0, 0, blockIdx.x}).head) {
    const int head = blockIdx.x;
    raw_theta_ = views.first_theta.At(source, head).Load(0, 0, Pair(), Rotates());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      raw_[0][i] = views.first_k.At(source, head).Load(0, Rank(i), Column(i), Exists(i));
      raw_[1][i] = views.q_bias.At(0, head).Load(0, Rank(i), Column(i), Exists(i));
      raw_[2][i] = views.k_bias.At(0, head).Load(0, Rank(i), Column(i), Exists(i));
    }
  }

  // Waits for what the constructor has loaded.
  __device__ __forceinline__ void Start() {
    theta_ = raw_theta_.Widen();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      k_[i] = raw_[0][i].Widen();
      q_bias_[i] = raw_[1][i].Widen();
      k_bias_[i] = raw_[2][i].Widen();
    }
  }

  __device__ __forceinline__ Token Load(int step) const {
    Token token;
    token.angle = views_.angles.At(blockIdx.y, blockIdx.x).Read<float>(step, 0, Pair(), Rotates());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      token.q[i] = views_.q.At(blockIdx.y, group_).Read<T>(step, Rank(i), Column(i), Exists(i));
      token.k[i] = views_.k.At(blockIdx.y, group_).Read<T>(step, Rank(i), Column(i), Exists(i));
    }
    return token;
  }

  // The caller must synchronise the block before it reads the operands, or calls Store.
  __device__ __forceinline__ void Advance(const Token& token, float dt, Operands& operands) {
    float q[4], k_prev[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      k_prev[i] = k_[i];
      q[i] = token.q[i] + q_bias_[i];
      k_[i] = token.k[i] + k_bias_[i];
    }
    if (Rotates()) {
      const double theta = Wrapped(theta_ + M_PI * tanhf(token.angle) * dt);
      const Rotation<float> rotation = RotationBy<float>(theta, false);
      theta_ = theta;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        rotation.Apply(q[i], q[i + 1]);
        rotation.Apply(k_[i], k_[i + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 && threadIdx.x < kKeyThreads; ++i) {
      operands.q[Rank(i)][Column(i)] = AsOperand<sizeof(T) == 4>(q[i]);
      operands.k[Rank(i)][Operands::PlaceOf(Column(i))] = {AsOperand<kExactUpdate>(k_[i]),
                                                           AsOperand<kExactUpdate>(k_prev[i])};
    }
  }

  __device__ __forceinline__ void Store(int64_t target) const {
    views_.last_theta.At(target, blockIdx.x).Store(0, Pair(), theta_, Rotates() && Rank(0) == 0);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      views_.last_k.At(target, blockIdx.x).Store(Rank(i), Column(i), k_[i], Exists(i));
  }

 private:
  // The pairs past the end clear the columns there.
  __device__ static int Pair() { return threadIdx.x % (kColumns / 2); }
  __device__ static int Rank(int i) { return threadIdx.x / (kColumns / 2) * 2 + i / 2; }
  __device__ bool HasPair() const { return 2 * Pair() < int(p_.key_dim); }
  __device__ int Column(int i) const {
    return HasPair() ? Pair() + i % 2 * int(p_.key_dim) / 2 : 2 * Pair() + i % 2;
  }
  __device__ bool Exists(int i) const { return HasPair() && Rank(i) < p_.ranks; }
  __device__ bool Rotates() const { return Pair() < int(p_.angles); }

  const Problem& p_;
  const Views& views_;
  const int group_;
  RawFloat raw_theta_, raw_[3][4];
  float theta_, k_[4], q_bias_[4], k_bias_[4];
};

// Each rank's factor of the norm, from the lanes' sums of squares. The whole block calls it.
__device__ __forceinline__ float NormScale(const Problem& p, float sum) {
  __shared__ float squares[kMostWarps][kRanks];
  const int rank = threadIdx.x % kRanks;
#pragma unroll
  for (int distance = kRanks; distance < kWarpSize; distance *= 2)
    sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % kWarpSize < kRanks) squares[threadIdx.x / kWarpSize][rank] = sum;
  __syncthreads();
  sum = 0;
#pragma unroll 1
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) sum += squares[warp][rank];
  return rsqrtf(sum / int(p.value_dim) + float(p.norm_eps));
}

// S is the state's type. The grid is [heads, batch_size].
template <typename T, typename S>
__global__ void __maxnreg__(sizeof(T) == 4 ? 255 : 168)
    MimoStepKernel(const __grid_constant__ Problem p, const __grid_constant__ Views views) {
  using Vector = AlignedVector<S, 4>;
  constexpr bool kExactUpdate = sizeof(T) == 4 || sizeof(S) == 4;
  __shared__ Operands tokens[2];
  const int head = blockIdx.x, batch = blockIdx.y;
  const int g = threadIdx.x % kWarpSize / 4, rank = threadIdx.x % 4, keys = p.key_dim;
  const auto row = [&](int half) -> int {
    return threadIdx.x / kWarpSize * kWarpRows + g + 8 * half;
  };
  const auto has_row = [&](int half) { return row(half) < int(p.value_dim); };
  const auto exists = [&](int strip, int half) {
    return has_row(half) && 16 * strip + 4 * rank < keys;
  };
  StepRows<Problem> own(p, batch, p.rows.saves);

  // Load the state and the parameters. Without a row, the results go unused.
  const int64_t source = max(own.Source(), int64_t{0});
  Vector loaded[kStrips][2] = {};
  RawFloat raw[5][2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const bool has_rank = has_row(half) && rank < p.ranks;
    const S* from = &p.initial.s.At<S>(source, head, 0, 0) + (row(half) * keys + 4 * rank);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (exists(strip, half)) loaded[strip][half] = Vector::Load(from + 16 * strip);
    }
    raw[0][half] = views.first_v.At(source, head).Load(0, 0, row(half), has_row(half));
    raw[1][half] = views.mimo_v.At(0, head).Load(0, rank, row(half), has_rank);
    raw[2][half] = views.mimo_z.At(0, head).Load(0, rank, row(half), has_rank);
    raw[3][half] = views.mimo_out.At(0, head).Load(0, rank, row(half), has_rank);
    raw[4][half] = views.norm_weight.At(0, head).Load(0, 0, row(half), has_rank);
  }
  const RawFloat raw_d = views.d.At(0, head).Load(0, 0, 0, true);
  KeyPair<T, kExactUpdate> pair(p, views, source);
  struct Token {
    typename decltype(pair)::Token keys;
    T v[2], z[2];
    float dt, adt;
    RawFloat trap;
  };
  const auto load_token = [&](int step) {
    Token token{pair.Load(step)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      token.v[half] = views.v.At(batch, head).Read<T>(step, 0, row(half), has_row(half));
      token.z[half] = views.z.At(batch, head).Read<T>(step, 0, row(half), has_row(half) && p.in.z);
    }
    token.dt = views.dt.At(batch, head).Read<float>(step, 0, 0, true);
    token.adt = views.adt.At(batch, head).Read<float>(step, 0, 0, true);
    token.trap = views.trap.At(batch, head).Load(step, 0, 0, true);
    return token;
  };
  Token token = load_token(0);
  const float d = raw_d.Widen();
  float v_prev[2], by_v[2], by_z[2], by_out[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    v_prev[half] = raw[0][half].Widen();
    by_v[half] = raw[1][half].Widen();
    by_z[half] = raw[2][half].Widen();
    by_out[half] = raw[3][half].Widen() * (p.in.norm_weight ? raw[4][half].Widen() : 1);
  }
  pair.Start();
  own.Check();
  // Few blocks fit a multiprocessor, so memory would idle while they compute.
  if (const int64_t later = own.RowAhead(kBlocksAhead, gridDim.x); later >= 0 && threadIdx.x == 0)
    BulkPrefetchToL2(&p.initial.s.At<S>(later, head, 0, 0), keys * int(p.value_dim) * sizeof(S));
  float state[kStrips][2][4];
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) loaded[i / 2][i % 2].Widen(state[i / 2][i % 2]);

#pragma unroll 1
  for (int step = 0; step < own.Tokens(); ++step) {
    // Phase 1: the token's operands, and the rest of the state. Then the next token loads.
    const int64_t target = own.Target(step);
    Operands& operands = tokens[step % 2];
    pair.Advance(token.keys, token.dt, operands);
    const Decay<float> decay = Decay<float>::Of(token.adt), state_decay = ForState<S>(decay);
    const Trapezoid<float> trapezoid(token.trap.Widen(), token.dt);
    // An accumulator's columns 2 r and 2 r + 1 both become rank r of o.
    float values[4], out[4] = {}, gates[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float v = token.v[half], earlier = decay.Value() * trapezoid.ForEarlier();
      values[half] = AsOperand<kExactUpdate>(trapezoid.Gamma() * v * by_v[half]);
      values[2 + half] = AsOperand<kExactUpdate>(earlier * v_prev[half] * by_v[half]);
      out[2 * half] = d * v * by_v[half];
      gates[half] = by_out[half] * (p.in.z ? Gate<float>(token.z[half] * by_z[half]).value : 1);
      v_prev[half] = v;
    }
    if (step + 1 < own.Tokens()) token = load_token(step + 1);
    __syncthreads();
    if (target >= 0) {
      pair.Store(target);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        views.last_v.At(target, head).Store(0, row(half), v_prev[half], has_row(half) && rank == 0);
    }

    // Phase 2: update the state, store it, and multiply it by q.
    S* to = &p.last.s.At<S>(target, head, 0, 0) + (row(0) * keys + 4 * rank);
    S* lower_to = to + 8 * keys;
    asm volatile("" : "+l"(to), "+l"(lower_to));  // or they would be worked out for each strip
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto k = *reinterpret_cast<const float4*>(&operands.k[rank][16 * strip + 2 * g]);
      const auto q = *reinterpret_cast<const float4*>(&operands.q[g / 2][16 * strip + 4 * rank]);
      auto& [upper, lower] = state[strip];
#pragma unroll
      for (int c = 0; c < 4; c += 2) {
        float added[4] = {};
        AddProduct<kExactUpdate>(added, BitCast<float4>(values),
                                 c ? float2{k.z, k.w} : float2{k.x, k.y});
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          upper[c + i] = Decayed<S>(state_decay, upper[c + i], added[i]);
          lower[c + i] = Decayed<S>(state_decay, lower[c + i], added[2 + i]);
        }
        AddProduct<sizeof(T) == 4>(out, {upper[c], lower[c], upper[c + 1], lower[c + 1]},
                                   c ? float2{q.z, q.w} : float2{q.x, q.y});
      }
      if (target >= 0 && exists(strip, 0)) Vector::Round(upper).Store(to + 16 * strip);
      if (target >= 0 && exists(strip, 1)) Vector::Round(lower).Store(lower_to + 16 * strip);
    }

    // Phase 3: normalise each rank's o, which is 0 past the ends, and sum over the ranks.
    const float scale = p.in.norm_weight ? NormScale(p, out[0] * out[0] + out[2] * out[2]) : 1;
    const HeadView::Own y = views.y.At(batch, head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = GroupSum(rank < p.ranks ? out[2 * half] * scale * gates[half] : 0, kRanks);
      if (has_row(half) && rank == 0)
        static_cast<T*>(y.values.data)[y.Offset(step, 0, row(half))] = T(own.OrBlank(sum));
    }
  }
}

}  // namespace

bool RunMimoStep(Context& context, Problem& p, const Spans& spans) {
  if (p.key_dim > kColumns || p.value_dim > kMostWarps * kWarpRows || p.ranks > kRanks)
    return false;
  const Inputs& in = p.in;
  const Views given{
      in.q,        in.k,         in.v,     in.z,           in.adt,          in.dt,
      in.trap,     in.angles,    p.y,      in.q_bias,      in.k_bias,       in.mimo_v,
      in.mimo_z,   in.mimo_out,  in.d,     in.norm_weight, p.initial.theta, p.initial.k,
      p.initial.v, p.last.theta, p.last.k, p.last.v};
  auto views = BitCast<std::array<HeadView, sizeof(Views) / sizeof(HeadView)>>(given);
  for (HeadView& view : views) {
    if (!view.fits) return false;
    view.StandIn(p.initial.s.data);
  }
  if (p.serving.saves) p.rows = RowsOf(context, p.serving, spans);
  const int threads = std::max<int>(CeilDiv(p.value_dim, kWarpRows) * kWarpSize, kKeyThreads);
  DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
    DispatchFloating</*kWithDouble=*/false>(p.initial.s.dtype, [&](auto element) {
      LaunchDependent(context, MimoStepKernel<decltype(type), decltype(element)>,
                      {GridOf(p.heads, p.batch_size), dim3(threads)}, p, BitCast<Views>(views));
    });
  });
  return true;
}

}  // namespace seqfuse::gpu::ssd
