// One token of the gated delta rule, whose time is that of reading and writing the state.
//
// A block holds all the keys of some values in registers. It starts the loads of that tile first,
// and works out the token's operands while they are in flight, a thread for each channel. Both
// products are taken of the old state, so that one reduction serves them:
//
//   u = beta (v - (S d) k),  y = scale ((S d) q + u k.q),  S' = S d + u k^T
#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/fusion/common/gated_delta/recurrence.h"
#include "kernels/fusion/gpu/gated_delta/launch.h"

namespace seqfuse::gpu::gated_delta {
namespace {

constexpr int kThreads = 256;
constexpr int kVectors = 8;  // of a thread
constexpr int kWidth = 4;    // of a vector
constexpr int kTileSize = kThreads * kVectors * kWidth;

// Where element c of a thread's vector i lies in the tile. Vectors run along the state's inner
// axis. A thread has `kSums` values, and `Sum` says to which of them an element belongs.
template <int kKeys, bool kKeysInner>
struct Tile {
  static constexpr int kValues = kTileSize / kKeys;
  static constexpr int kLanes = kKeysInner ? 8 : kValues / kWidth;  // along the inner axis
  static constexpr int kAcross = kKeysInner ? kKeys / (kLanes * kWidth) : 1;  // vectors along it
  static constexpr int kSums = kKeysInner ? kVectors / kAcross : kWidth;
  static constexpr int kBlocksPerSm = kKeysInner ? 3 : 4;  // the most without spills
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

// A float32 or half element, or 0 if the type is unknown.
struct Element {
  uint16_t low, high;
  DType dtype;

  __device__ float Widen() const {
    const uint32_t bits = uint32_t{high} << 16 | (dtype == DType::kFloat32 ? low : 0);
    const float half = BitCast<Float16>(high);
    return dtype == DType::kUnknown ? 0 : dtype == DType::kFloat16 ? half : BitCast<float>(bits);
  }
};

// A TokenView in 16-bit words. Its loads do not branch, so that all can be in flight together.
struct Source {
  const uint16_t* data;
  int batch_stride, head_stride, channel_stride, wide;
  DType dtype;

  static bool Fits(const TokenView& view) {
    const int64_t strides[] = {view.batch_stride, view.head_stride, view.channel_stride};
    return (!view || view.values.dtype != DType::kFloat64) &&
           std::all_of(strides, strides + 3, [](int64_t x) { return std::abs(x) < (1 << 30); });
  }

  // An absent view reads a word of `other`.
  static Source Of(const TokenView& view, const TokenView& other) {
    if (!view)
      return {static_cast<const uint16_t*>(other.values.data), 0, 0, 0, 0, DType::kUnknown};
    const int words = SizeOf(view.values.dtype) / 2;
    return {static_cast<const uint16_t*>(view.values.data),
            int(view.batch_stride) * words,
            int(view.head_stride) * words,
            int(view.channel_stride) * words,
            words - 1,
            view.values.dtype};
  }

  __device__ Element Load(int batch, int head, int channel) const {
    const uint16_t* from = data + (int64_t{batch} * batch_stride + int64_t{head} * head_stride +
                                   int64_t{channel} * channel_stride);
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

  __device__ void Load(const Problem& p, const Sources& in, int batch, int head, int first_value) {
    const int own = threadIdx.x;
    if (own >= kKeys && own >= kValues) return;
    const int key = min(own, int(p.key_dim) - 1);
    const int value = min(first_value + own % kValues, int(p.value_dim) - 1);
    const int key_head = uint32_t(head) / uint32_t(in.heads_per_key);
    const Element q_in = in.q.Load(batch, key_head, key), k_in = in.k.Load(batch, key_head, key);
    const Element v_in = in.v.Load(batch, head, value), beta_in = in.beta.Load(batch, head, 0);
    const Element g = in.g.Load(batch, head, key), bias = in.dt_bias.Load(0, head, key);
    const Element a_log = in.a_log.Load(0, head, 0);

    if (own < kValues) v[own] = v_in.Widen();
    if (own == 0) beta = Beta<float>(p.beta_reach, beta_in.Widen()).value;
    const LogDecay<float> log(p.gate, g.Widen() + bias.Widen(), expf(a_log.Widen()), p.lower_bound);
    const auto decay = Decay<float>::Of(log.value);
    const float own_q = own == key ? q_in.Widen() : 0, own_k = own == key ? k_in.Widen() : 0;
    if (own >= kKeys) return;
    decayed_q[own] = decay.Value() * own_q;
    decayed_k[own] = decay.Value() * own_k;
    k[own] = own_k;
    whole[own] = decay.whole;
    rest[own] = decay.rest;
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
template <int kKeys, bool kKeysInner>
__device__ void SumOverKeys(float* recalled, float* read) {
  using Layout = Tile<kKeys, kKeysInner>;
  if constexpr (kKeysInner) {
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

// The grid is [tiles, heads, batch_size].
template <int kKeys, bool kKeysInner>
__global__ void __launch_bounds__(kThreads, (Tile<kKeys, kKeysInner>::kBlocksPerSm))
    StepKernel(const __grid_constant__ Problem p, const __grid_constant__ Sources sources) {
  using Layout = Tile<kKeys, kKeysInner>;
  using Vector = AlignedVector<float, kWidth>;
  const Coord coord{blockIdx.z, 0, blockIdx.y};
  int64_t sequence = p.pool[coord.batch];
  const int first_value = blockIdx.x * Layout::kValues;
  const int keys = p.key_dim, values = int(p.value_dim) - first_value;
  const int pitch = kKeysInner ? p.key_dim : p.value_dim;
  const int start = Layout::Outer(0) * pitch + Layout::Inner(0);
  const auto offset = [&](int i) {
    return (Layout::Outer(i) - Layout::Outer(0)) * pitch + Layout::Inner(i) - Layout::Inner(0);
  };
  const auto exists = [&](int i) {
    return sequence >= 0 && Layout::Key(i, 0) < keys && Layout::Value(Layout::Sum(i, 0)) < values;
  };

  // Load.
  const float* from = &p.initial.At<float>(sequence, coord.head, first_value, 0) + start;
  Vector loaded[kVectors] = {};
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (exists(i)) loaded[i] = Vector::Load(from + offset(i));
  }
  __shared__ Operands<kKeys, Layout::kValues> token;
  token.Load(p, sources, blockIdx.z, blockIdx.y, first_value);
  sequence = p.pool.IfUnique(sequence, coord.batch, gridDim.z);
  __syncthreads();

  // Multiply the decayed state by k and q.
  float state[kVectors][kWidth], recalled[Layout::kSums] = {}, read[Layout::kSums] = {};
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    loaded[i].Widen(state[i]);
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      recalled[Layout::Sum(i, c)] += state[i][c] * token.decayed_k[Layout::Key(i, c)];
      read[Layout::Sum(i, c)] += state[i][c] * token.decayed_q[Layout::Key(i, c)];
    }
  }
  SumOverKeys<kKeys, kKeysInner>(recalled, read);

  // Update and store. Here u also takes k's norm.
  const float k_factor = NormFactor(p, Total(token.kk));
  float u[Layout::kSums];
#pragma unroll
  for (int s = 0; s < Layout::kSums; ++s) {
    u[s] = k_factor * token.beta * (token.v[Layout::Value(s)] - k_factor * recalled[s]);
  }
  float* to = &p.last.At<float>(sequence, coord.head, first_value, 0) + start;
  asm volatile("" : "+l"(to));  // or it would be worked out again for each vector
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      const int key = Layout::Key(i, c);
      const Decay<float> decay{token.whole[key], token.rest[key]};
      state[i][c] = decay.MultiplyAdd(state[i][c], u[Layout::Sum(i, c)] * token.k[key]);
    }
    if (exists(i)) StoreGlobal(to + offset(i), BitCast<uint4>(state[i]));
  }

  // Of the threads that share some values, each of the first stores one y.
  const int own = kKeysInner ? threadIdx.x % Layout::kLanes : threadIdx.x / Layout::kLanes;
  if (own >= Layout::kSums || Layout::Value(own) >= values) return;
  float y = 0;
#pragma unroll
  for (int s = 0; s < Layout::kSums; ++s) {
    if (s == own) y = read[s] + u[s] * Total(token.qk);
  }
  y *= float(p.scale) * NormFactor(p, Total(token.qq));
  if (sequence < 0) y = sequence == PoolIndices::kBad ? NAN : 0;
  p.y.Store(coord, first_value + Layout::Value(own), y);
}

template <int kKeys>
void LaunchStep(const Context& context, const Problem& p, bool keys_inner) {
  const dim3 grid(CeilDiv(p.value_dim, kTileSize / kKeys), p.heads, p.batch_size);
  const auto of = [&](const TokenView& view) { return Source::Of(view, p.in.q); };
  const Sources sources{of(p.in.q),    of(p.in.k),     of(p.in.v),       of(p.in.g),
                        of(p.in.beta), of(p.in.a_log), of(p.in.dt_bias), p.HeadsPerKey()};
  Launch(context, keys_inner ? StepKernel<kKeys, true> : StepKernel<kKeys, false>,
         {grid, dim3(kThreads)}, p, sources);
}

// Whether each head is dense, in whole vectors along the view's columns.
bool IsTiled(const StateView& state, int64_t columns) {
  return state && state.HasVectors() && state.row_stride == columns && columns % kWidth == 0;
}

}  // namespace

bool RunStep(const Context& context, const Problem& p) {
  if (p.seq_len != 1 || p.backward || p.packed || p.mask.data) return false;
  if (p.key_dim > 256 || p.value_dim > (1 << 20) || std::max(p.heads, p.batch_size) > 65535) {
    return false;
  }
  for (const TokenView& view :
       {p.in.q, p.in.k, p.in.v, p.in.g, p.in.beta, p.in.a_log, p.in.dt_bias}) {
    if (!Source::Fits(view)) return false;
  }
  const bool keys_inner = IsTiled(p.initial, p.key_dim) && IsTiled(p.last, p.key_dim);
  const bool values_inner =
      IsTiled(p.initial.Transposed(), p.value_dim) && IsTiled(p.last.Transposed(), p.value_dim);
  if (!keys_inner && !values_inner) return false;
  const auto launch = p.key_dim <= 64    ? LaunchStep<64>
                      : p.key_dim <= 128 ? LaunchStep<128>
                                         : LaunchStep<256>;
  launch(context, p, keys_inner);
  return true;
}

}  // namespace seqfuse::gpu::gated_delta
