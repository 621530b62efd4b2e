// A step of the gated delta rule, whose time is that of reading and writing the states.
//
// A block holds all the keys of some values in registers. It starts the loads of that tile first,
// and works out the token's operands while they are in flight, a thread for each channel. Both
// products are taken of the old state, so that one reduction serves them:
//
//   u = beta (v - (S d) k),  y = scale ((S d) q + u k.q),  S' = S d + u k^T
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/sequence/raw_float.cuh"
#include "kernels/fusion/common/gated_delta/recurrence.h"
#include "kernels/fusion/gpu/gated_delta/launch.h"
#include "kernels/fusion/gpu/scan/step_rows.cuh"

namespace seqfuse::gpu::gated_delta {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 4;  // of a vector

// Where element c of a thread's vector i lies in the tile. Vectors run along the state's inner
// axis. A thread has `kSums` values, and `Sum` says to which of them an element belongs.
template <typename S, bool kSaves, int kKeyDim, bool kInner>
struct Tile {
  static constexpr int kKeys = kKeyDim;
  static constexpr bool kKeysInner = kInner;
  static constexpr int kVectors = 8;  // of a thread
  static constexpr int kValues = kThreads * kVectors * kWidth / kKeys;
  static constexpr int kLanes = kKeysInner ? 8 : kValues / kWidth;  // along the inner axis
  static constexpr int kAcross = kKeysInner ? kKeys / (kLanes * kWidth) : 1;  // vectors along it
  static constexpr int kSums = kKeysInner ? kVectors / kAcross : kWidth;
  // The most that the registers allow. For one token a half state stays packed.
  static constexpr int kBlocksPerSm = sizeof(S) == 2         ? 5 - kSaves - kKeysInner
                                      : kKeysInner || kSaves ? 3
                                                             : 4;
  static_assert(kLanes <= kWarpSize && kVectors % kAcross == 0);
  static_assert(kKeys <= kThreads && kValues <= kThreads);

  __device__ static int Inner(int i) {
    return (i % kAcross * kLanes + threadIdx.x % kLanes) * kWidth;
  }
  __device__ static int Outer(int i) {
    return i / kAcross * (kThreads / kLanes) + threadIdx.x / kLanes;
  }
  __device__ static int Key(int i, int c) { return kKeysInner ? Inner(i) + c : Outer(i); }
  __device__ static int Sum(int i, int c) { return kKeysInner ? i / kAcross : c; }
  __device__ static int Value(int sum) {
    return kKeysInner ? Outer(sum * kAcross) : Inner(0) + sum;
  }
};

// A TokenView in 16-bit words. Its loads do not branch, so that all can be in flight together.
struct Source {
  const uint16_t* data;
  int batch_stride, step_stride, head_stride, channel_stride, wide;
  DType dtype;

  static bool Fits(const TokenView& view) {
    const int64_t strides[] = {view.batch_stride, view.step_stride, view.head_stride,
                               view.channel_stride};
    return (!view || view.values.dtype != DType::kFloat64) &&
           std::all_of(strides, strides + 4, [](int64_t x) { return std::abs(x) < (1 << 30); });
  }

  // An absent view reads a word of `other`.
  static Source Of(const TokenView& view, const TokenView& other) {
    if (!view)
      return {static_cast<const uint16_t*>(other.values.data), 0, 0, 0, 0, 0, DType::kUnknown};
    const int words = SizeOf(view.values.dtype) / 2;
    return {static_cast<const uint16_t*>(view.values.data),
            int(view.batch_stride) * words,
            int(view.step_stride) * words,
            int(view.head_stride) * words,
            int(view.channel_stride) * words,
            words - 1,
            view.values.dtype};
  }

  __device__ RawFloat Load(int batch, int step, int head, int channel) const {
    const uint16_t* from = data + (int64_t{batch} * batch_stride + int64_t{step} * step_stride +
                                   int64_t{head} * head_stride + int64_t{channel} * channel_stride);
    return {from[0], from[wide], dtype};
  }
};

struct Sources {
  Source q, k, v, g, beta, a_log, dt_bias;
  int heads_per_key;
};

// The token in shared memory. q and k are not normalised, and are 0 past key_dim.
template <int kKeys, int kValues>
struct alignas(16) Operands {
  float decayed_q[kKeys], decayed_k[kKeys], k[kKeys], whole[kKeys], rest[kKeys];
  float v[kValues];
  float qq[kKeys / kWarpSize], kk[kKeys / kWarpSize], qk[kKeys / kWarpSize];  // by warp
  float beta;

  static constexpr int kLoaders = kKeys > kValues ? kKeys : kValues;  // threads

  template <typename S>
  __device__ void Load(const Problem& p, const Sources& in, int batch, int step, int head,
                       int first_value) {
    const int own = threadIdx.x % kLoaders;
    const int key = min(own, int(p.key_dim) - 1);
    const int value = min(first_value + own % kValues, int(p.value_dim) - 1);
    const int key_head = uint32_t(head) / uint32_t(in.heads_per_key);
    const RawFloat q_in = in.q.Load(batch, step, key_head, key),
                   k_in = in.k.Load(batch, step, key_head, key);
    const RawFloat v_in = in.v.Load(batch, step, head, value),
                   beta_in = in.beta.Load(batch, step, head, 0);
    const RawFloat g = in.g.Load(batch, step, head, key), bias = in.dt_bias.Load(0, 0, head, key);
    const RawFloat a_log = in.a_log.Load(0, 0, head, 0);

    if (own < kValues) v[own] = v_in.Widen();
    if (own == 0) beta = Beta<float>(p.beta_reach, beta_in.Widen()).value;
    const LogDecay<float> log(p.gate, g.Widen() + bias.Widen(), expf(a_log.Widen()), p.lower_bound);
    const auto decay = Decay<float>::Of(log.value);
    const float own_q = own == key ? q_in.Widen() : 0, own_k = own == key ? k_in.Widen() : 0;
    if (own >= kKeys) return;
    decayed_q[own] = decay.Value() * own_q;
    decayed_k[own] = decay.Value() * own_k;
    k[own] = own_k;
    whole[own] = ForState<S>(decay).whole;
    rest[own] = ForState<S>(decay).rest;
    const float sums[] = {GroupSum(own_q * own_q), GroupSum(own_k * own_k),
                          GroupSum(own_q * own_k)};
    if (own % kWarpSize > 0) return;
    qq[own / kWarpSize] = sums[0];
    kk[own / kWarpSize] = sums[1];
    qk[own / kWarpSize] = sums[2];
  }
};

template <int kCount>
__device__ float Total(const float (&terms)[kCount]) {
  float sum = terms[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) sum += terms[i];
  return sum;
}

// Completes each thread's sums over the keys.
template <typename Layout>
__device__ void SumOverKeys(float* recalled, float* read) {
  if constexpr (Layout::kKeysInner) {
#pragma unroll
    for (int s = 0; s < Layout::kSums; ++s) {
      recalled[s] = GroupSum(recalled[s], Layout::kLanes);
      read[s] = GroupSum(read[s], Layout::kLanes);
    }
  } else {
    using Vector = AlignedVector<float, kWidth>;
    __shared__ Vector partials[2][kThreads];
    partials[0][threadIdx.x] = Vector::Round(recalled);
    partials[1][threadIdx.x] = Vector::Round(read);
    __syncthreads();
    // A thread for each of the two sums and each value.
    __shared__ Vector totals[2][Layout::kLanes];
    static_assert(2 * Layout::kValues <= kThreads);
    if (threadIdx.x < 2 * Layout::kValues) {
      const int which = threadIdx.x / Layout::kValues, value = threadIdx.x % Layout::kValues;
      float sum = 0;
#pragma unroll
      for (int at = 0; at < kThreads; at += Layout::kLanes) {
        sum += BitCast<float>(partials[which][at + value / kWidth].words[value % kWidth]);
      }
      totals[which][value / kWidth].words[value % kWidth] = BitCast<uint32_t>(sum);
    }
    __syncthreads();
    totals[0][threadIdx.x % Layout::kLanes].Widen(recalled);
    totals[1][threadIdx.x % Layout::kLanes].Widen(read);
  }
}

// S is the state's type. The grid is [tiles, heads, batch_size].
template <typename S, bool kSaves, int kKeys, bool kKeysInner>
__global__ void __launch_bounds__(kThreads, (Tile<S, kSaves, kKeys, kKeysInner>::kBlocksPerSm))
    StepKernel(const __grid_constant__ Problem p, const __grid_constant__ Sources sources) {
  using Layout = Tile<S, kSaves, kKeys, kKeysInner>;
  using Vector = AlignedVector<S, kWidth>;
  constexpr int kVectors = Layout::kVectors;
  StepRows<Problem> own(p, blockIdx.z, kSaves);
  const int head = blockIdx.y, first_value = blockIdx.x * Layout::kValues;
  const int keys = p.key_dim, values = int(p.value_dim) - first_value;
  const int pitch = kKeysInner ? p.key_dim : p.value_dim;
  const int start = Layout::Outer(0) * pitch + Layout::Inner(0);
  const auto offset = [&](int i) {
    return (Layout::Outer(i) - Layout::Outer(0)) * pitch + Layout::Inner(i) - Layout::Inner(0);
  };
  const auto exists = [&](int i) {
    return Layout::Key(i, 0) < keys && Layout::Value(Layout::Sum(i, 0)) < values;
  };

  // Load.
  const S* from = &p.initial.At<S>(own.Source(), head, first_value, 0) + start;
  Vector loaded[kVectors] = {};
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (exists(i) && own.Source() >= 0) loaded[i] = Vector::Load(from + offset(i));
  }
  constexpr int kLoaders = Operands<kKeys, Layout::kValues>::kLoaders;
  auto* tokens = reinterpret_cast<Operands<kKeys, Layout::kValues>*>(DynamicShared());
#pragma unroll 1
  for (int step = threadIdx.x / kLoaders; step < own.Tokens(); step += kThreads / kLoaders)
    tokens[step].template Load<S>(p, sources, blockIdx.z, step, head, first_value);
  own.PrefetchAhead<S>(p.initial);
  own.Check();
  __syncthreads();
  float state[kVectors][kWidth];
#pragma unroll
  for (int i = 0; kSaves && i < kVectors; ++i) loaded[i].Widen(state[i]);

#pragma unroll 1
  for (int step = 0; step < own.Tokens(); ++step) {
    // Multiply the decayed state by k and q.
    const auto& token = tokens[step];
    const int64_t target = own.Target(step);
    float recalled[Layout::kSums] = {}, read[Layout::kSums] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (!kSaves) loaded[i].Widen(state[i]);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        recalled[Layout::Sum(i, c)] += state[i][c] * token.decayed_k[Layout::Key(i, c)];
        read[Layout::Sum(i, c)] += state[i][c] * token.decayed_q[Layout::Key(i, c)];
      }
    }
    SumOverKeys<Layout>(recalled, read);

    // Update and store. Here u also takes k's norm.
    const float k_factor = NormFactor(p, Total(token.kk));
    float u[Layout::kSums];
#pragma unroll
    for (int s = 0; s < Layout::kSums; ++s) {
      u[s] = k_factor * token.beta * (token.v[Layout::Value(s)] - k_factor * recalled[s]);
    }
    S* to = &p.last.At<S>(target, head, first_value, 0) + start;
    FenceOperand(to);  // or it would be worked out again for each vector
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (sizeof(S) == 2 && !kSaves) {  // or the wide values would be kept
        asm volatile("" : "+r"(loaded[i].words[0]), "+r"(loaded[i].words[1]));
        loaded[i].Widen(state[i]);
      }
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        const int key = Layout::Key(i, c);
        const Decay<float> decay{token.whole[key], token.rest[key]};
        state[i][c] = Decayed<S>(decay, state[i][c], u[Layout::Sum(i, c)] * token.k[key]);
      }
      if (exists(i) && target >= 0) Vector::Round(state[i]).Store(to + offset(i));
    }

    // Of the threads that share some values, each of the first stores one y.
    const int sum = kKeysInner ? threadIdx.x % Layout::kLanes : threadIdx.x / Layout::kLanes;
    if (sum >= Layout::kSums || Layout::Value(sum) >= values) continue;
    float y = 0;
#pragma unroll
    for (int s = 0; s < Layout::kSums; ++s) {
      if (s == sum) y = read[s] + u[s] * Total(token.qk);
    }
    y *= float(p.scale) * NormFactor(p, Total(token.qq));
    p.y.Store({blockIdx.z, step, head}, first_value + Layout::Value(sum), own.OrBlank(y));
  }
}

template <int kKeys, bool kKeysInner>
void LaunchStep(Context& context, Problem& p, const Spans& spans) {
  const auto of = [&](const TokenView& view) { return Source::Of(view, p.in.q); };
  const Sources sources{of(p.in.q),    of(p.in.k),     of(p.in.v),       of(p.in.g),
                        of(p.in.beta), of(p.in.a_log), of(p.in.dt_bias), p.HeadsPerKey()};
  DispatchStep(context, p, spans, p.initial.dtype, [&](auto element, auto saves) {
    using S = decltype(element);
    constexpr bool kSaves = decltype(saves)::value;
    constexpr int kValues = Tile<S, kSaves, kKeys, kKeysInner>::kValues;
    const dim3 grid(CeilDiv(p.value_dim, kValues), p.heads, p.batch_size);
    LaunchDependent(context, StepKernel<S, kSaves, kKeys, kKeysInner>,
                    {grid, dim3(kThreads), p.seq_len * sizeof(Operands<kKeys, kValues>)}, p,
                    sources);
  });
}

template <bool kKeysInner>
bool RunInLayout(Context& context, Problem& p, const Spans& spans) {
  for (const StateView& state : {p.initial, p.last}) {
    if (kKeysInner ? !HasDenseHeads(state, p.key_dim)
                   : !HasDenseHeads(state.Transposed(), p.value_dim))
      return false;
  }
  (p.key_dim <= 64    ? LaunchStep<64, kKeysInner>
   : p.key_dim <= 128 ? LaunchStep<128, kKeysInner>
                      : LaunchStep<256, kKeysInner>)(context, p, spans);
  return true;
}

}  // namespace

bool RunStep(Context& context, Problem& p, const Spans& spans) {
  if (!IsStep(p) || p.key_dim > 256 || p.value_dim > (1 << 20)) return false;
  for (const TokenView& view :
       {p.in.q, p.in.k, p.in.v, p.in.g, p.in.beta, p.in.a_log, p.in.dt_bias}) {
    if (!Source::Fits(view)) return false;
  }
  return RunInLayout<true>(context, p, spans) || RunInLayout<false>(context, p, spans);
}

}  // namespace seqfuse::gpu::gated_delta
