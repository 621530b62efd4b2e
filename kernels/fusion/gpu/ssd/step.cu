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

  // A task is one rank of a pair, or of a row. With one rank the first warps take the pairs, and
  // the others the rows.
  __device__ __forceinline__ void Prepare(float dt, float decay) const {
    constexpr int kForPairs = kIsMimo ? 0 : kColumns > 128 ? kColumns / 2 : 64;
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

  __device__ float& At(const StateView& view, int i, int rank = 0) const {
    return view.At<float>(own, coord.head, rank, i);
  }

  // Replaces a value that the threads of all ranks have read.
  __device__ void Replace(float& shared, int rank, float value) const {
    if (kIsMimo) __syncwarp(((1 << kRanks) - 1) << (threadIdx.x % kWarpSize - rank));
    if (rank == 0) shared = value;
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
    const float before = rotates ? At(p.initial.theta, pair) : 0;
    float q[2], k[2], k_prev[2] = {}, biases[2][2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      q[i] = Read(in.q.Rank(rank), group, columns[i]);
      k[i] = Read(in.k.Rank(rank), group, columns[i]);
      if (!kIsMamba2 && rank == slot) k_prev[i] = At(p.initial.k, columns[i], rank);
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
      Replace(At(p.last.theta, pair), slot, theta);
    }
#pragma unroll
    for (int i = 0; i < 2 && rank == slot; ++i) {
      memory.q[rank][columns[i]] = q[i];
      memory.k[rank][columns[i]] = k[i];
      if (kIsMamba2) continue;
      memory.k_prev[rank][columns[i]] = k_prev[i];
      At(p.last.k, columns[i], rank) = k[i];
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
    const float v_prev = kIsMamba2 ? 0 : At(p.initial.v, row);
    const Trapezoid<float> trapezoid =
        kIsMamba2 ? Trapezoid<float>(dt) : Trapezoid<float>(in.trap.Load<float>(coord, 0), dt);
    const float d = in.d.Load<float>(coord, row), gate = in.z ? Gate<float>(z * by_z).value : 1;
    memory.rows[slot][row] = {decay * trapezoid.ForEarlier() * v_prev * by,
                              trapezoid.Gamma() * v * by, d * v * by, gate * by_out * by_norm};
    if (!kIsMamba2) Replace(At(p.last.v, row), slot, v);
  }
};

// Sums each value over a group of kLanes. Lane i gets the sum of value number i % kCount.
template <int kLanes, int kCount>
__device__ __forceinline__ float SumEach(float (&values)[kCount]) {
#pragma unroll
  for (int distance = kCount / 2; distance > 0; distance /= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (i >= distance) continue;
      const float low = values[i], high = values[i + distance];
      values[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, distance);
    }
  }
#pragma unroll
  for (int distance = kCount; distance < kLanes; distance *= 2)
    values[0] += __shfl_xor_sync(~0u, values[0], distance);
  return values[0];
}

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
__global__ void __launch_bounds__(kThreads, kForm == Form::kMimo ? 3 : 5)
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
    float result = 0;  // of the lane's row, among the group's
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first + i * kGroups;
      float2 by[kRanks];
      float sums[kRanks] = {};
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank)  // a row past the end is not stored
        by[rank] = {memory.rows[rank][row].earlier, memory.rows[rank][row].own};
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
      const float sum = SumEach<kLanes>(sums);
      if (!kIsMimo && lane == i) result = sum;
      if (kIsMimo && lane < kRanks && row < rows) memory.rows[lane][row].out += sum;
    }
    const int row = first + lane * kGroups;
    if (!kIsMimo && lane < kRows && row < rows)
      y[row] = T((result + memory.rows[0][row].out) * memory.rows[0][row].gate);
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
