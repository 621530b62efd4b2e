// A step of Mamba-2 or of single-input Mamba-3, whose time is that of reading and writing the
// states.
//
// A block takes one head, since all its rows need the k_prev that it overwrites. A group of lanes
// holds a row, in vectors of four columns. The threads start the loads of their rows into shared
// memory first, and work out the token's vectors while those are in flight. With `save_indices`
// the whole head stays there from token to token.
#include "kernels/funcs/core/decay.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/funcs/sequence/raw_float.cuh"
#include "kernels/fusion/common/ssd/pairs.h"
#include "kernels/fusion/gpu/scan/step_rows.cuh"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd {
namespace {

constexpr int kWidth = 4;

// The first two are one token on float32 states, and on a half s that stays packed in shared
// memory. The last is any call.
enum class Mode { kFloat, kHalf, kGeneral };

// With half the threads for a half state, each has as many bytes in flight.
template <Mode kMode>
constexpr int kThreadsOf = kMode == Mode::kHalf ? 128 : 256;

// The keys are padded to kColumns channels.
template <int kColumns>
struct StepMemory {
  static constexpr int kMostRows = 256;
  static constexpr int kRowsAtOnce = kColumns > 128 ? 32 : 64;
  static constexpr int kStateBytes = kRowsAtOnce * kColumns * sizeof(float);

  struct alignas(16) Row {
    float earlier, own;  // the weights of k_prev and k
    float direct;        // d v
    float gate;
  };

  alignas(16) float q[kColumns], k[kColumns], k_prev[kColumns];
  Row rows[kMostRows];
  float theta[kColumns / 2];
};

// Reads a token, and replaces the parts of the state other than S.
template <typename T, Form kForm, int kColumns, Mode kMode>
struct Token {
  static constexpr int kThreads = kThreadsOf<kMode>;
  static constexpr bool kIsMamba2 = kForm == Form::kMamba2;

  const Problem& p;
  const Coord coord;
  const int64_t source, target;  // rows of the states
  StepMemory<kColumns>& memory;

  // The first warps take the pairs, and the others the rows.
  __device__ __forceinline__ void Prepare(float dt, float decay) const {
    constexpr int kForPairs = kColumns / 2 == kThreads ? 0 : kColumns > 128 ? kColumns / 2 : 64;
    static_assert(kColumns / 2 <= kThreads);
    if (2 * threadIdx.x < p.key_dim) PreparePair(threadIdx.x, dt);
    if (int(threadIdx.x) < kForPairs) return;
    for (int row = threadIdx.x - kForPairs; row < p.value_dim; row += kThreads - kForPairs)
      PrepareRow(row, dt, decay);
  }

 private:
  __device__ T Read(const TokenView& view, const Coord& at, int i) const {
    return view.At<T>(at)[i * view.channel_stride];
  }

  // Only the first token has it from the initial state.
  __device__ auto Initial(const StateView& view, int i, bool wanted = !kIsMamba2) const {
    const FloatPointer values{view.data, kMode == Mode::kFloat ? DType::kFloat32 : view.dtype};
    return RawFloat::Load(values, view.Offset(source, coord.head, 0, i), wanted && coord.step == 0);
  }

  __device__ void Store(const StateView& view, int i, float value) const {
    if (kMode == Mode::kFloat) view.At<float>(target, coord.head, 0, i) = value;
    if (kMode != Mode::kFloat) view.Store(target, coord.head, 0, i, value);
  }

  __device__ __forceinline__ void PreparePair(int pair, float dt) const {
    const Inputs& in = p.in;
    const Coord group = p.InGroup(coord);
    const bool rotates = !kIsMamba2 && pair < p.angles;
    const float angle = rotates ? in.angles.At<float>(coord)[pair * in.angles.channel_stride] : 0;
    const RawFloat first_theta = Initial(p.initial.theta, pair, rotates);
    T raw_q[2], raw_k[2];
    RawFloat first_k[2], q_bias[2], k_bias[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      raw_q[i] = Read(in.q, group, 2 * pair + i);
      raw_k[i] = Read(in.k, group, 2 * pair + i);
      first_k[i] = Initial(p.initial.k, 2 * pair + i);
      q_bias[i] = RawFloat::Load(in.q_bias, {0, 0, coord.head}, 2 * pair + i, !kIsMamba2);
      k_bias[i] = RawFloat::Load(in.k_bias, {0, 0, coord.head}, 2 * pair + i, !kIsMamba2);
    }
    float q[2] = {raw_q[0], raw_q[1]}, k[2] = {raw_k[0], raw_k[1]};
#pragma unroll
    for (int i = 0; i < 2 && !kIsMamba2; ++i) {
      q[i] += q_bias[i].Widen();
      k[i] += k_bias[i].Widen();
    }
    if (rotates) {
      const float before = coord.step ? memory.theta[pair] : first_theta.Widen();
      const double theta = Wrapped(before + M_PI * tanhf(angle) * dt);
      const Rotation<float> rotation = RotationBy<float>(theta, false);
      rotation.Apply(q[0], q[1]);
      rotation.Apply(k[0], k[1]);
      Store(p.last.theta, pair, memory.theta[pair] = theta);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = 2 * pair + i;
      if (!kIsMamba2) memory.k_prev[column] = coord.step ? memory.k[column] : first_k[i].Widen();
      memory.q[column] = q[i];
      memory.k[column] = k[i];
      if (!kIsMamba2) Store(p.last.k, column, k[i]);
    }
  }

  __device__ __forceinline__ void PrepareRow(int row, float dt, float decay) const {
    const Inputs& in = p.in;
    const T raw_v = Read(in.v, coord, row), z = in.z ? Read(in.z, coord, row) : T{};
    const T last_v =
        coord.step && !kIsMamba2 ? Read(in.v, {coord.batch, coord.step - 1, coord.head}, row) : T{};
    const RawFloat first_v = Initial(p.initial.v, row);
    const RawFloat trap = RawFloat::Load(in.trap, coord, 0, !kIsMamba2);
    const RawFloat d = RawFloat::Load(in.d, {0, 0, coord.head}, row);
    const float v = raw_v, v_prev = coord.step ? float(last_v) : first_v.Widen();
    const Trapezoid<float> trapezoid =
        kIsMamba2 ? Trapezoid<float>(dt) : Trapezoid<float>(trap.Widen(), dt);
    memory.rows[row] = {decay * trapezoid.ForEarlier() * v_prev, trapezoid.Gamma() * v,
                        d.Widen() * v, in.z ? Gate<float>(z).value : 1};
    if (!kIsMamba2) Store(p.last.v, row, v);
  }
};

// The thread's vectors of some rows of the state, each in its own slot of shared memory.
template <int kColumns, int kRowsAtOnce, Mode kMode>
struct SharedRows {
  using Vector = AlignedVector<std::conditional_t<kMode == Mode::kHalf, Float16, float>, kWidth>;
  static constexpr Mode kOwnMode = kMode;
  static constexpr int kThreads = kThreadsOf<kMode>;
  static constexpr int kLanes = kColumns > 64 ? kWarpSize : 16;
  static constexpr int kVectors = kColumns / kLanes / kWidth;
  static constexpr int kGroups = kThreads / kLanes, kRows = kRowsAtOnce / kGroups;

  const Problem& p;
  int first;  // of all threads' rows
  Vector* own;

  __device__ static int Lane() { return threadIdx.x % kLanes; }
  __device__ static int Column(int vector) { return (vector * kLanes + Lane()) * kWidth; }
  __device__ int Row(int i) const { return first + threadIdx.x / kLanes + i * kGroups; }
  __device__ Vector& At(int i, int vector) const { return own[(i * kVectors + vector) * kThreads]; }
  __device__ int Offset(int i, int vector) const {
    return Row(i) * int(p.key_dim) + Column(vector);
  }

  __device__ bool Exists(int i, int vector) const {
    return Column(vector) < int(p.key_dim) && Row(i) < int(p.value_dim);
  }

  template <typename Word>
  __device__ __forceinline__ void LoadAs(int64_t row) const {
    const Word* from = &p.initial.s.At<Word>(row, blockIdx.x, 0, 0);
#pragma unroll
    for (int i = 0; i < kRows * kVectors; ++i) {
      CpAsync<kWidth * sizeof(Word)>(own + i * kThreads, from + Offset(i / kVectors, i % kVectors),
                                     Exists(i / kVectors, i % kVectors));
    }
  }

  __device__ __forceinline__ void Load(int64_t row) const {
    const bool is_half = kMode == Mode::kGeneral ? p.initial.s.IsHalf() : kMode == Mode::kHalf;
    is_half ? LoadAs<uint16_t>(row) : LoadAs<float>(row);
  }

  template <typename S>
  __device__ __forceinline__ void WidenAs() const {
#pragma unroll
    for (int i = 0; i < kRows * kVectors; ++i) {
      float wide[kWidth];
      AlignedVector<S, kWidth>::Load(reinterpret_cast<S*>(own + i * kThreads)).Widen(wide);
      own[i * kThreads] = Vector::Round(wide);
    }
  }

  __device__ __forceinline__ void Wait() const {
    CpAsyncWaitAll();
    if constexpr (kMode == Mode::kGeneral) {
      if (p.initial.s.dtype == DType::kBFloat16) WidenAs<BFloat16>();
      if (p.initial.s.dtype == DType::kFloat16) WidenAs<Float16>();
    }
  }
};

// Updates the rows, stores them as S unless `to` is null, and multiplies them by q.
template <Form kForm, typename T, typename S, int kColumns, typename Rows>
__device__ __forceinline__ void UpdateRows(const StepMemory<kColumns>& memory, const Rows& rows,
                                           Decay<float> decay, S* to, T* y) {
  using Vector = AlignedVector<float, kWidth>;
  using Slot = std::conditional_t<Rows::kOwnMode == Mode::kHalf, AlignedVector<S, kWidth>, Vector>;
  constexpr bool kIsMamba2 = kForm == Form::kMamba2;
  constexpr int kVectors = Rows::kVectors;

  // Past the ends the vectors are zeros.
  float q[kVectors][kWidth] = {}, k[kVectors][kWidth] = {}, k_prev[kVectors][kWidth] = {};
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    const int column = rows.Column(vector);
    if (column >= int(rows.p.key_dim)) continue;
    Vector::Load(memory.q + column).Widen(q[vector]);
    Vector::Load(memory.k + column).Widen(k[vector]);
    if (!kIsMamba2) Vector::Load(memory.k_prev + column).Widen(k_prev[vector]);
  }
  float sums[Rows::kRows] = {};
#pragma unroll
  for (int i = 0; i < Rows::kRows; ++i) {
    const auto& row = memory.rows[rows.Row(i)];  // one past the end is not stored
    const float earlier = row.earlier, own = row.own;
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      float state[kWidth];
      BitCast<Slot>(rows.At(i, vector)).Widen(state);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        float added = own * k[vector][c];
        if (!kIsMamba2) added = fmaf(earlier, k_prev[vector][c], added);
        state[c] = Decayed<S>(decay, state[c], added);
        sums[i] += state[c] * q[vector][c];
      }
      if constexpr (Rows::kOwnMode == Mode::kGeneral) rows.At(i, vector) = Vector::Round(state);
      if ((Rows::kOwnMode != Mode::kGeneral || to) && rows.Exists(i, vector))
        AlignedVector<S, kWidth>::Round(state).Store(to + rows.Offset(i, vector));
    }
  }
  const float sum = SumEach<Rows::kLanes>(sums);
  if (const int row = rows.Row(rows.Lane());
      rows.Lane() < Rows::kRows && row < int(rows.p.value_dim))
    y[row] = T((sum + memory.rows[row].direct) * memory.rows[row].gate);
}

// The grid is [heads, batch_size].
template <typename T, Form kForm, int kColumns, Mode kMode>
__global__ void __launch_bounds__(kThreadsOf<kMode>, kMode == Mode::kHalf    ? 8
                                                     : kMode == Mode::kFloat ? 5
                                                                             : 4)
    StepKernel(const __grid_constant__ Problem p) {
  using Memory = StepMemory<kColumns>;
  using Rows = SharedRows<kColumns, Memory::kRowsAtOnce, kMode>;
  constexpr int kThreads = kThreadsOf<kMode>;
  constexpr bool kIsMamba2 = kForm == Form::kMamba2;
  __shared__ Memory memory;
  const bool saves = kMode == Mode::kGeneral && p.rows.saves;
  if (!kIsMamba2 && blockIdx.y == 0 && threadIdx.x < p.key_dim) {
    PrefetchParameter(p.in.q_bias, blockIdx.x, threadIdx.x);
    PrefetchParameter(p.in.k_bias, blockIdx.x, threadIdx.x);
  }
  StepRows<Problem> own(p, blockIdx.y, saves);
  const auto rows_from = [&](int first) {
    const int place = (saves ? first : 0) * (kColumns / kWidth) + threadIdx.x;
    return Rows{p, first, reinterpret_cast<typename Rows::Vector*>(DynamicShared()) + place};
  };
  if (own.Source() >= 0) rows_from(0).Load(own.Source());

#pragma unroll 1
  for (int token = 0; token < own.Tokens(); ++token) {
    // Phase 1: prepare the token, while the first rows load.
    const Coord coord{blockIdx.y, token, blockIdx.x};
    T* y = p.y.At<T>(coord);
    const float dt = kIsMamba2 ? p.StepSizeAt<float>(coord).value : *p.in.dt.At<float>(coord);
    const auto decay = Decay<float>::Of(kIsMamba2 ? dt * p.in.a.Load<float>(coord, 0)
                                                  : *p.in.adt.At<float>(coord));
    own.Check();
    if (own.Source() < 0) {
      for (int row = threadIdx.x; row < p.value_dim; row += kThreads) y[row] = T(own.OrBlank(0));
      CpAsyncWaitAll();
      continue;
    }
    const int64_t target = own.Target(token);
    if (token > 0) __syncthreads();
    Token<T, kForm, kColumns, kMode>{p, coord, own.Source(), target, memory}.Prepare(dt,
                                                                                     decay.Value());
    __syncthreads();

    // Phase 2.
#pragma unroll 1
    for (int first = 0; first < p.value_dim; first += Memory::kRowsAtOnce) {
      const Rows rows = rows_from(first);
      if (token == 0 && first > 0) rows.Load(own.Source());
      if (token == 0) rows.Wait();
      const auto update = [&](auto element) {
        auto* to = &p.last.s.At<decltype(element)>(target, coord.head, 0, 0);
        UpdateRows<kForm>(memory, rows, ForState<decltype(element)>(decay),
                          target < 0 ? nullptr : to, y);
      };
      if constexpr (kMode != Mode::kHalf) {
        if (kMode == Mode::kFloat || !p.last.s.IsHalf()) update(float{});
      }
      if constexpr (kMode != Mode::kFloat) {
        if (p.last.s.dtype == DType::kBFloat16) update(BFloat16{});
        if (p.last.s.dtype == DType::kFloat16) update(Float16{});
      }
    }
  }
}

template <Form kForm, int kColumns>
bool LaunchStep(Context& context, Problem& p, const Spans& spans) {
  using Memory = StepMemory<kColumns>;
  static_assert(sizeof(Memory) <= 16 << 10 && Memory::kStateBytes <= 32 << 10, "it fits any GPU");
  if (p.key_dim > kColumns || p.value_dim > Memory::kMostRows) return false;
  size_t bytes = Memory::kStateBytes;
  if (p.serving.saves) {
    bytes *= CeilDiv(p.value_dim, Memory::kRowsAtOnce);
    if (sizeof(Memory) + bytes > size_t(SharedLimit(context.device.index))) return false;
    p.rows = RowsOf(context, p.serving, spans);
  }
  const State& state = p.initial;
  const bool is_float =
      !(state.theta.IsHalf() || state.s.IsHalf() || state.k.IsHalf() || state.v.IsHalf());
  DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
    using T = decltype(type);
    const auto launch = [&](auto mode, size_t shared_bytes) {
      constexpr Mode kMode = decltype(mode)::value;
      LaunchDependent(context, StepKernel<T, kForm, kColumns, kMode>,
                      {GridOf(p.heads, p.batch_size), dim3(kThreadsOf<kMode>), shared_bytes}, p);
    };
    if constexpr (sizeof(T) == 2) {  // float32 tokens are rare
      if (!p.serving.saves && state.s.IsHalf())
        return launch(std::integral_constant<Mode, Mode::kHalf>{}, bytes / 2);
    }
    is_float && !p.serving.saves ? launch(std::integral_constant<Mode, Mode::kFloat>{}, bytes)
                                 : launch(std::integral_constant<Mode, Mode::kGeneral>{}, bytes);
  });
  return true;
}

// It takes the first of the sizes that fits.
template <Form kForm, int... kColumns>
bool LaunchAnyStep(Context& context, Problem& p, const Spans& spans) {
  return p.form == kForm && (LaunchStep<kForm, kColumns>(context, p, spans) || ...);
}

}  // namespace

bool RunStep(Context& context, Problem& p, const Spans& spans) {
  if (!IsStep(p) || p.saved) return false;
  if (!HasDenseHeads(p.initial.s, p.key_dim) || !HasDenseHeads(p.last.s, p.key_dim)) return false;
  const Inputs& in = p.in;
  for (const TokenView& view :
       std::initializer_list<TokenView>{in.trap, in.q_bias, in.k_bias, in.d, in.mimo_v, in.mimo_z,
                                        in.mimo_out, in.norm_weight}) {
    if (view && view.values.dtype == DType::kFloat64) return false;  // which RawFloat lacks
  }
  return LaunchAnyStep<Form::kMamba2, 64, 128, 256>(context, p, spans) ||
         LaunchAnyStep<Form::kMamba3, 64, 128, 256>(context, p, spans) ||
         (p.form == Form::kMimo && RunMimoStep(context, p, spans));
}

}  // namespace seqfuse::gpu::ssd
