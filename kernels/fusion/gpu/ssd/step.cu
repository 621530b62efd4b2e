// A step of Mamba's scans, whose time is that of reading and writing the states.
//
// A block takes one head, since all its rows need the k_prev that it overwrites. A group of lanes
// holds a row, in vectors of four columns. The threads start the loads of their rows into shared
// memory first, and work out the token's vectors while those are in flight. With `save_indices`
// the whole head stays there from token to token.
#include "kernels/funcs/core/decay.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/cp_async.cuh"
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

// The keys are padded to kColumns channels, and the ranks to kRanks.
template <Form kForm, int kColumns>
struct StepMemory {
  static constexpr int kRanks = kForm == Form::kMimo ? 4 : 1;
  static constexpr int kMostRows = kForm == Form::kMimo ? 128 : 256;
  static constexpr int kRowsAtOnce = kColumns > 128 ? 32 : 64;
  static constexpr int kStateBytes = kRowsAtOnce * kColumns * sizeof(float);

  struct alignas(16) Row {
    float earlier, own;  // the weights of k_prev and k
    float out;           // d v, and in the multi-input form later all of o
    float gate;          // all that multiplies o, but for the norm's scale
  };

  alignas(16) float q[kRanks][kColumns], k[kRanks][kColumns], k_prev[kRanks][kColumns];
  Row rows[kRanks][kMostRows];
  float theta[kColumns / 2];
  float scales[kRanks];  // of the norm
};

// Reads a token, and replaces the parts of the state other than S.
template <typename T, Form kForm, int kColumns, Mode kMode>
struct Token {
  static constexpr int kThreads = kThreadsOf<kMode>;
  using Memory = StepMemory<kForm, kColumns>;
  static constexpr bool kIsMamba2 = kForm == Form::kMamba2, kIsMimo = kForm == Form::kMimo;

  const Problem& p;
  const Coord coord;
  const int64_t source, target;  // rows of the states
  Memory& memory;

  // A task is one rank of a pair, or of a row. With one rank the first warps take the pairs, and
  // the others the rows.
  __device__ __forceinline__ void Prepare(float dt, float decay) const {
    constexpr int kForPairs = kIsMimo || kColumns / 2 == kThreads ? 0
                              : kColumns > 128                    ? kColumns / 2
                                                                  : 64;
    static_assert(kColumns / 2 * kRanks <= kThreads);
    const int task = threadIdx.x / kRanks, rank = threadIdx.x % kRanks;
    if (2 * task < p.key_dim) PreparePair(task, rank, dt);
    if (task < kForPairs) return;
    for (int row = task - kForPairs; row < p.value_dim; row += kThreads / kRanks - kForPairs)
      PrepareRow(row, rank, dt, decay);
  }

 private:
  static constexpr int kRanks = Memory::kRanks;

  __device__ T Read(const TokenView& view, const Coord& at, int i) const {
    return view.At<T>(at)[i * view.channel_stride];
  }

  __device__ float Initial(const StateView& view, int i, int rank = 0) const {
    return kMode == Mode::kFloat ? view.At<float>(source, coord.head, rank, i)
                                 : view.Load<float>(source, coord.head, rank, i);
  }

  __device__ void Store(const StateView& view, int i, float value, int rank = 0) const {
    if (kMode == Mode::kFloat) view.At<float>(target, coord.head, rank, i) = value;
    if (kMode != Mode::kFloat) view.Store(target, coord.head, rank, i, value);
  }

  // Whether the thread replaces a value that the threads of all ranks have read.
  __device__ bool Replaces(int rank) const {
    if (kIsMimo) __syncwarp(((1 << kRanks) - 1) << (threadIdx.x % kWarpSize - rank));
    return rank == 0;
  }

  // A rank that does not exist repeats the last one, and the mainloop leaves it out.
  __device__ __forceinline__ void PreparePair(int pair, int slot, float dt) const {
    const Inputs& in = p.in;
    const Coord group = p.InGroup(coord);
    const int rank = kIsMimo ? min(slot, p.ranks - 1) : 0;
    const int columns[2] = {kIsMimo ? pair : 2 * pair,
                            kIsMimo ? pair + int(p.key_dim) / 2 : 2 * pair + 1};
    const bool rotates = !kIsMamba2 && pair < p.angles;
    const float angle = rotates ? in.angles.At<float>(coord)[pair * in.angles.channel_stride] : 0;
    const float before = !rotates     ? 0
                         : coord.step ? memory.theta[pair]
                                      : Initial(p.initial.theta, pair);
    float q[2], k[2], k_prev[2] = {}, biases[2][2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      q[i] = Read(in.q.Rank(rank), group, columns[i]);
      k[i] = Read(in.k.Rank(rank), group, columns[i]);
      if (kIsMamba2 || rank != slot) continue;
      k_prev[i] = coord.step ? memory.k[rank][columns[i]] : Initial(p.initial.k, columns[i], rank);
    }
#pragma unroll
    for (int i = 0; i < 2 && !kIsMamba2; ++i) {
      biases[0][i] = in.q_bias.Rank(rank).Load<float>(coord, columns[i]);
      biases[1][i] = in.k_bias.Rank(rank).Load<float>(coord, columns[i]);
    }
#pragma unroll
    for (int i = 0; i < 2 && !kIsMamba2; ++i) {
      q[i] += biases[0][i];
      k[i] += biases[1][i];
    }
    if (rotates) {
      const double theta = Wrapped(before + M_PI * tanhf(angle) * dt);
      const Rotation<float> rotation = RotationBy<float>(theta, false);
      rotation.Apply(q[0], q[1]);
      rotation.Apply(k[0], k[1]);
      if (Replaces(slot)) Store(p.last.theta, pair, memory.theta[pair] = theta);
    }
#pragma unroll
    for (int i = 0; i < 2 && rank == slot; ++i) {
      memory.q[rank][columns[i]] = q[i];
      memory.k[rank][columns[i]] = k[i];
      if (kIsMamba2) continue;
      memory.k_prev[rank][columns[i]] = k_prev[i];
      Store(p.last.k, columns[i], k[i], rank);
    }
  }

  __device__ __forceinline__ void PrepareRow(int row, int slot, float dt, float decay) const {
    const Inputs& in = p.in;
    const int rank = kIsMimo ? min(slot, p.ranks - 1) : 0;
    const auto weight = [&](const TokenView& view) {
      return kIsMimo && view ? view.Load<float>(coord, row) : 1;
    };
    const float by = weight(in.mimo_v.Rank(rank)), by_z = weight(in.mimo_z.Rank(rank));
    const float by_out = weight(in.mimo_out.Rank(rank)), by_norm = weight(in.norm_weight);
    const float v = Read(in.v, coord, row), z = in.z ? float(Read(in.z, coord, row)) : 0;
    const float v_prev = kIsMamba2 ? 0
                         : coord.step
                             ? float(Read(in.v, {coord.batch, coord.step - 1, coord.head}, row))
                             : Initial(p.initial.v, row);
    const Trapezoid<float> trapezoid =
        kIsMamba2 ? Trapezoid<float>(dt) : Trapezoid<float>(in.trap.Load<float>(coord, 0), dt);
    const float d = in.d.Load<float>(coord, row), gate = in.z ? Gate<float>(z * by_z).value : 1;
    memory.rows[slot][row] = {decay * trapezoid.ForEarlier() * v_prev * by,
                              trapezoid.Gamma() * v * by, d * v * by, gate * by_out * by_norm};
    if (!kIsMamba2 && Replaces(slot)) Store(p.last.v, row, v);
  }
};

// Normalises each rank's o, and sums over the ranks. The whole block calls it.
template <int kThreads, typename T, typename Memory>
__device__ __forceinline__ void JoinRanks(const Problem& p, Memory& memory, T* y) {
  static_assert(Memory::kRanks <= kThreads / kWarpSize && Memory::kMostRows <= kThreads);
  const int rows = p.value_dim;
  __syncthreads();
  if (const int rank = threadIdx.x / kWarpSize; rank < p.ranks) {
    float squares = 0;
    for (int row = threadIdx.x % kWarpSize; row < rows; row += kWarpSize)
      squares += memory.rows[rank][row].out * memory.rows[rank][row].out;
    squares = GroupSum(squares);
    if (threadIdx.x % kWarpSize == 0)
      memory.scales[rank] = p.in.norm_weight ? rsqrtf(squares / rows + float(p.norm_eps)) : 1;
  }
  __syncthreads();
  if (threadIdx.x >= rows) return;
  float sum = 0;
  for (int rank = 0; rank < p.ranks; ++rank) {
    const auto& row = memory.rows[rank][threadIdx.x];
    sum += row.out * memory.scales[rank] * row.gate;
  }
  y[threadIdx.x] = T(sum);
}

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
template <typename T, typename S, Form kForm, int kColumns, typename Rows>
__device__ __forceinline__ void UpdateRows(StepMemory<kForm, kColumns>& memory, const Rows& rows,
                                           Decay<float> decay, S* to, T* y) {
  using Vector = AlignedVector<float, kWidth>;
  using Slot = std::conditional_t<Rows::kOwnMode == Mode::kHalf, AlignedVector<S, kWidth>, Vector>;
  constexpr bool kIsMamba2 = kForm == Form::kMamba2, kIsMimo = kForm == Form::kMimo;
  constexpr int kRanks = StepMemory<kForm, kColumns>::kRanks, kVectors = Rows::kVectors;
  const int ranks = kIsMimo ? rows.p.ranks : 1, count = rows.p.value_dim, lane = rows.Lane();

  // Past the ends the vectors are zeros.
  float q[kRanks][kVectors][kWidth] = {}, k[kRanks][kVectors][kWidth] = {};
  float k_prev[kRanks][kVectors][kWidth] = {};
#pragma unroll
  for (int i = 0; i < kRanks * kVectors; ++i) {
    const int rank = i / kVectors, vector = i % kVectors, column = rows.Column(vector);
    if (rank >= ranks || column >= int(rows.p.key_dim)) continue;
    Vector::Load(memory.q[rank] + column).Widen(q[rank][vector]);
    Vector::Load(memory.k[rank] + column).Widen(k[rank][vector]);
    if (!kIsMamba2) Vector::Load(memory.k_prev[rank] + column).Widen(k_prev[rank][vector]);
  }
  float results[Rows::kRows];
#pragma unroll
  for (int i = 0; i < Rows::kRows; ++i) {
    const int row = rows.Row(i);
    float2 by[kRanks];
    float sums[kRanks] = {};
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank)  // a row past the end is not stored
      by[rank] = {memory.rows[rank][row].earlier, memory.rows[rank][row].own};
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      float state[kWidth];
      BitCast<Slot>(rows.At(i, vector)).Widen(state);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        float added = 0;
#pragma unroll
        for (int rank = 0; rank < kRanks; ++rank) {
          added = rank ? fmaf(by[rank].y, k[rank][vector][c], added) : by[0].y * k[0][vector][c];
          if (!kIsMamba2) added = fmaf(by[rank].x, k_prev[rank][vector][c], added);
        }
        state[c] = Decayed<S>(decay, state[c], added);
#pragma unroll
        for (int rank = 0; rank < kRanks; ++rank) sums[rank] += state[c] * q[rank][vector][c];
      }
      if constexpr (Rows::kOwnMode == Mode::kGeneral) rows.At(i, vector) = Vector::Round(state);
      if ((Rows::kOwnMode != Mode::kGeneral || to) && rows.Exists(i, vector))
        StoreFour(to + rows.Offset(i, vector), state);
    }
    results[i] = kIsMimo ? SumEach<Rows::kLanes>(sums) : sums[0];
    if (kIsMimo && lane < kRanks && row < count) memory.rows[lane][row].out += results[i];
  }
  if (kIsMimo) return;
  const float result = SumEach<Rows::kLanes>(results);
  if (const int row = rows.Row(lane); lane < Rows::kRows && row < count)
    y[row] = T((result + memory.rows[0][row].out) * memory.rows[0][row].gate);
}

// The grid is [heads, batch_size].
template <typename T, Form kForm, int kColumns, Mode kMode>
__global__ void __launch_bounds__(kThreadsOf<kMode>, kForm == Form::kMimo    ? 3
                                                     : kMode == Mode::kHalf  ? 8
                                                     : kMode == Mode::kFloat ? 5
                                                                             : 4)
    StepKernel(const __grid_constant__ Problem p) {
  using Memory = StepMemory<kForm, kColumns>;
  using Rows = SharedRows<kColumns, Memory::kRowsAtOnce, kMode>;
  constexpr int kThreads = kThreadsOf<kMode>;
  constexpr bool kIsMamba2 = kForm == Form::kMamba2;
  __shared__ Memory memory;
  const bool saves = kMode == Mode::kGeneral && p.rows.saves;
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
        UpdateRows(memory, rows, ForState<decltype(element)>(decay), target < 0 ? nullptr : to, y);
      };
      if constexpr (kMode != Mode::kHalf) {
        if (kMode == Mode::kFloat || !p.last.s.IsHalf()) update(float{});
      }
      if constexpr (kMode != Mode::kFloat) {
        if (p.last.s.dtype == DType::kBFloat16) update(BFloat16{});
        if (p.last.s.dtype == DType::kFloat16) update(Float16{});
      }
    }

    // Phase 3.
    if constexpr (kForm == Form::kMimo) JoinRanks<kThreads>(p, memory, y);
  }
}

template <Form kForm, int kColumns>
bool LaunchStep(Context& context, Problem& p, const Spans& spans) {
  using Memory = StepMemory<kForm, kColumns>;
  static_assert(sizeof(Memory) <= 16 << 10 && Memory::kStateBytes <= 32 << 10, "it fits any GPU");
  if (p.key_dim > kColumns || p.value_dim > Memory::kMostRows || p.ranks > Memory::kRanks)
    return false;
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
      Launch(context, StepKernel<T, kForm, kColumns, kMode>,
             {GridOf(p.heads, p.batch_size), dim3(kThreadsOf<kMode>), shared_bytes}, p);
    };
    // The multi-input form is bound by its arithmetic, and float32 tokens are rare.
    if constexpr (kForm != Form::kMimo && sizeof(T) == 2) {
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
  return LaunchAnyStep<Form::kMamba2, 64, 128, 256>(context, p, spans) ||
         LaunchAnyStep<Form::kMamba3, 64, 128, 256>(context, p, spans) ||
         LaunchAnyStep<Form::kMimo, 64, 128>(context, p, spans);
}

}  // namespace seqfuse::gpu::ssd
