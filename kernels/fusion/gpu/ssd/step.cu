// One token of Mamba's scans, whose time is that of reading and writing the state.
//
// A block takes one head, since all its rows need the k_prev that it overwrites. A group of lanes
// holds a row, in vectors of four columns. The threads start the loads of their rows into shared
// memory first, and work out the token's vectors while those are in flight.
#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/decay.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/fusion/common/ssd/pairs.h"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 4;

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
  float scales[kRanks];  // of the norm
};

// Reads a token, and replaces the parts of the state other than S.
template <typename T, Form kForm, int kColumns>
struct Token {
  using Memory = StepMemory<kForm, kColumns>;
  static constexpr bool kIsMamba2 = kForm == Form::kMamba2, kIsMimo = kForm == Form::kMimo;

  const Problem& p;
  const Coord coord;
  const int64_t own;
  Memory& memory;

  // The first warps take a pair each, and the others the rows.
  __device__ __forceinline__ void Prepare(float dt, float decay) const {
    constexpr int kPairs = kColumns > 128 ? kColumns / 2 : 64;
    if (threadIdx.x < kPairs) {
      if (2 * threadIdx.x < p.key_dim) PreparePair(threadIdx.x, dt);
      return;
    }
    for (int row = threadIdx.x - kPairs; row < p.value_dim; row += kThreads - kPairs)
      PrepareRow(row, dt, decay);
  }

 private:
  __device__ T Read(const TokenView& view, const Coord& at, int i) const {
    return view.At<T>(at)[i * view.channel_stride];
  }

  __device__ float& At(const StateView& view, int i, int rank = 0) const {
    return view.At<float>(own, coord.head, rank, i);
  }

  __device__ __forceinline__ void PreparePair(int pair, float dt) const {
    const Inputs& in = p.in;
    const Coord group = p.InGroup(coord);
    const int columns[2] = {kIsMimo ? pair : 2 * pair,
                            kIsMimo ? pair + int(p.key_dim) / 2 : 2 * pair + 1};
    const bool rotates = !kIsMamba2 && pair < p.angles;
    const float angle = rotates ? in.angles.At<float>(coord)[pair * in.angles.channel_stride] : 0;
    const float before = rotates ? At(p.initial.theta, pair) : 0;
    float q[Memory::kRanks][2] = {}, k[Memory::kRanks][2] = {}, k_prev[Memory::kRanks][2] = {};
    const auto for_channels = [&](const auto& action) {
#pragma unroll
      for (int i = 0; i < 2 * Memory::kRanks; ++i) {
        if (!kIsMimo || i / 2 < p.ranks) action(i / 2, i % 2, columns[i % 2]);
      }
    };
    for_channels([&](int rank, int i, int column) {
      q[rank][i] = Read(in.q.Rank(rank), group, column);
      k[rank][i] = Read(in.k.Rank(rank), group, column);
      if (!kIsMamba2) k_prev[rank][i] = At(p.initial.k, column, rank);
    });
    for_channels([&](int rank, int i, int column) {
      if (kIsMamba2) return;
      q[rank][i] += in.q_bias.Rank(rank).Load<float>(coord, column);
      k[rank][i] += in.k_bias.Rank(rank).Load<float>(coord, column);
    });
    if (rotates) {
      const double theta = Wrapped(before + M_PI * tanhf(angle) * dt);
      const Rotation<float> rotation = RotationBy<float>(theta, false);
#pragma unroll
      for (int rank = 0; rank < Memory::kRanks; ++rank) {
        rotation.Apply(q[rank][0], q[rank][1]);
        rotation.Apply(k[rank][0], k[rank][1]);
      }
      At(p.last.theta, pair) = theta;
    }
    for_channels([&](int rank, int i, int column) {
      memory.q[rank][column] = q[rank][i];
      memory.k[rank][column] = k[rank][i];
      if (kIsMamba2) return;
      memory.k_prev[rank][column] = k_prev[rank][i];
      At(p.last.k, column, rank) = k[rank][i];
    });
  }

  __device__ __forceinline__ void PrepareRow(int row, float dt, float decay) const {
    const Inputs& in = p.in;
    const float v = Read(in.v, coord, row), z = in.z ? float(Read(in.z, coord, row)) : 0;
    const float v_prev = kIsMamba2 ? 0 : At(p.initial.v, row);
    const Trapezoid<float> trapezoid =
        kIsMamba2 ? Trapezoid<float>(dt) : Trapezoid<float>(in.trap.Load<float>(coord, 0), dt);
    const float d = in.d.Load<float>(coord, row);
    for (int rank = 0; rank < (kIsMimo ? p.ranks : 1); ++rank) {
      const auto weight = [&](const TokenView& view) {
        return kIsMimo && view ? view.Load<float>(coord, row) : 1;
      };
      const float by = weight(in.mimo_v.Rank(rank));
      const float gate = in.z ? Gate<float>(z * weight(in.mimo_z.Rank(rank))).value : 1;
      memory.rows[rank][row] = {decay * trapezoid.ForEarlier() * v_prev * by,
                                trapezoid.Gamma() * v * by, d * v * by,
                                gate * weight(in.mimo_out.Rank(rank)) * weight(in.norm_weight)};
    }
    if (!kIsMamba2) At(p.last.v, row) = v;
  }
};

// Normalises each rank's o, and sums over the ranks. The whole block calls it.
template <typename T, typename Memory>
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

// The grid is [heads, batch_size].
template <typename T, Form kForm, int kColumns>
__global__ void __launch_bounds__(kThreads, kForm == Form::kMimo ? 2 : 5)
    StepKernel(const __grid_constant__ Problem p) {
  using Vector = AlignedVector<float, kWidth>;
  using Memory = StepMemory<kForm, kColumns>;
  constexpr bool kIsMamba2 = kForm == Form::kMamba2, kIsMimo = kForm == Form::kMimo;
  constexpr int kLanes = kColumns > 64 ? kWarpSize : 16, kVectors = kColumns / kLanes / kWidth;
  constexpr int kGroups = kThreads / kLanes, kRows = Memory::kRowsAtOnce / kGroups;
  constexpr int kRanks = Memory::kRanks;
  static_assert(sizeof(Memory) + Memory::kStateBytes <= 48 << 10, "any kernel may have that much");
  __shared__ Memory memory;
  const Coord coord{blockIdx.y, 0, blockIdx.x};
  int64_t own = p.pool[coord.batch];
  const int rows = p.value_dim, columns = p.key_dim, lane = threadIdx.x % kLanes;
  const int ranks = kIsMimo ? p.ranks : 1;
  T* y = p.y.At<T>(coord);
  const auto column_of = [&](int vector) { return (vector * kLanes + lane) * kWidth; };

  // Phase 1: start to load the first rows, and prepare the token.
  const float* from = &p.initial.s.At<float>(own, coord.head, 0, 0);
  float* to = &p.last.s.At<float>(own, coord.head, 0, 0);
  Vector* arrived = reinterpret_cast<Vector*>(DynamicShared()) + threadIdx.x;
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int row = first + i / kVectors * kGroups, column = column_of(i % kVectors);
      CpAsync(arrived + i * kThreads, from + row * columns + column,
              column < columns && row < rows);
    }
  };
  int first = threadIdx.x / kLanes;
  if (own >= 0) load(first);
  const float dt = kIsMamba2 ? p.StepSizeAt<float>(coord).value : *p.in.dt.At<float>(coord);
  const auto decay =
      Decay<float>::Of(kIsMamba2 ? dt * p.in.a.Load<float>(coord, 0) : *p.in.adt.At<float>(coord));
  own = p.pool.IfUnique(own, coord.batch, gridDim.y);
  if (own < 0) {
    for (int row = threadIdx.x; row < rows; row += kThreads)
      y[row] = T(own == PoolIndices::kBad ? NAN : 0);
    return CpAsyncWaitAll();
  }
  Token<T, kForm, kColumns>{p, coord, own, memory}.Prepare(dt, decay.Value());
  __syncthreads();

  // Phase 2: update the rows, and multiply them by q. Past the ends the vectors are zeros.
  float q[kRanks][kVectors][kWidth] = {}, k[kRanks][kVectors][kWidth] = {};
  float k_prev[kRanks][kVectors][kWidth] = {};
#pragma unroll
  for (int i = 0; i < kRanks * kVectors; ++i) {
    const int rank = i / kVectors, vector = i % kVectors, column = column_of(vector);
    if (rank >= ranks || column >= columns) continue;
    Vector::Load(memory.q[rank] + column).Widen(q[rank][vector]);
    Vector::Load(memory.k[rank] + column).Widen(k[rank][vector]);
    if (!kIsMamba2) Vector::Load(memory.k_prev[rank] + column).Widen(k_prev[rank][vector]);
  }
  for (int left = rows; left > 0; left -= Memory::kRowsAtOnce, first += Memory::kRowsAtOnce) {
    if (left < rows) load(first);
    CpAsyncWaitAll();
    float results[kRanks] = {};  // of the lane's row, among the group's
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first + i * kGroups;
      float2 by[kRanks] = {};
      float sums[kRanks] = {};
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank) {
        if (rank < ranks && row < rows)
          by[rank] = {memory.rows[rank][row].earlier, memory.rows[rank][row].own};
      }
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        float state[kWidth];
        arrived[(i * kVectors + vector) * kThreads].Widen(state);
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          float added = 0;
#pragma unroll
          for (int rank = 0; rank < kRanks; ++rank) {
            added = rank ? fmaf(by[rank].y, k[rank][vector][c], added) : by[0].y * k[0][vector][c];
            if (!kIsMamba2) added = fmaf(by[rank].x, k_prev[rank][vector][c], added);
          }
          state[c] = decay.MultiplyAdd(state[c], added);
#pragma unroll
          for (int rank = 0; rank < kRanks; ++rank) sums[rank] += state[c] * q[rank][vector][c];
        }
        if (const int column = column_of(vector); column < columns && row < rows)
          StoreGlobal(to + row * columns + column, BitCast<uint4>(state));
      }
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank) {
        const float sum = GroupSum(sums[rank], kLanes);
        if (lane == i) results[rank] = sum;
      }
    }
    const int row = first + lane * kGroups;
    if (lane >= kRows || row >= rows) continue;
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      auto& held = memory.rows[rank][row];
      if (!kIsMimo) y[row] = T((results[rank] + held.out) * held.gate);
      if (kIsMimo && rank < ranks) held.out += results[rank];
    }
  }

  // Phase 3.
  if constexpr (kIsMimo) JoinRanks(p, memory, y);
}

template <Form kForm, int kColumns>
bool LaunchStep(const Context& context, const Problem& p) {
  using Memory = StepMemory<kForm, kColumns>;
  if (p.key_dim > kColumns || p.value_dim > Memory::kMostRows || p.ranks > Memory::kRanks)
    return false;
  DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
    Launch(context, StepKernel<decltype(type), kForm, kColumns>,
           {GridOf(p.heads, p.batch_size), dim3(kThreads), Memory::kStateBytes}, p);
  });
  return true;
}

// It takes the first of the sizes that fits.
template <Form kForm, int... kColumns>
bool LaunchAnyStep(const Context& context, const Problem& p) {
  return p.form == kForm && (LaunchStep<kForm, kColumns>(context, p) || ...);
}

}  // namespace

bool RunStep(const Context& context, const Problem& p) {
  if (p.seq_len != 1 || p.backward || p.packed || p.mask.data || p.saved) return false;
  for (const StateView& state : {p.initial.s, p.last.s}) {
    if (!state || !state.HasVectors() || state.row_stride != p.key_dim) return false;
  }
  if (p.key_dim % kWidth || p.batch_size == 0 || p.batch_size > 65535) return false;
  return LaunchAnyStep<Form::kMamba2, 64, 128, 256>(context, p) ||
         LaunchAnyStep<Form::kMamba3, 64, 128, 256>(context, p) ||
         LaunchAnyStep<Form::kMimo, 64, 128>(context, p);
}

}  // namespace seqfuse::gpu::ssd
