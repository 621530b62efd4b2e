// One token of Mamba-3's scan, whose time is that of reading and writing the state.
//
// A block takes one head, since all its rows need the k_prev that it overwrites. A group of lanes
// holds a row, four columns each. The threads start the loads of their rows into shared memory
// first, and work out the token's vectors while those are in flight.
#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/fusion/common/ssd/ends.h"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 4;
constexpr int kRowsAtOnce = 64;
constexpr int kMostColumns = kWarpSize * kWidth, kMostRows = 256;

struct alignas(16) StepMemory {
  float q[kMostColumns], k[kMostColumns], k_prev[kMostColumns];
  float4 rows[kMostRows];  // the weights of k_prev and k, d v, and the gate
};

// The first two warps take a pair each, and the others the rows.
template <typename T>
__device__ __forceinline__ void PrepareToken(const Problem& p, const Coord& coord, int64_t own,
                                             float decay, StepMemory& memory) {
  constexpr int kPairs = kMostColumns / 2;
  const Inputs& in = p.in;
  const auto token = [&](const TokenView& view, const Coord& at, int i) {
    return view.At<T>(at)[i * view.channel_stride];
  };
  const auto old = [&](const StateView& view, int i) {
    return view.At<float>(own, coord.head, 0, i);
  };
  const auto set = [&](const StateView& view, int i, float value) {
    view.At<float>(own, coord.head, 0, i) = value;
  };
  const float dt = *in.dt.At<float>(coord);
  if (const int pair = threadIdx.x; pair < kPairs) {
    if (2 * pair >= p.key_dim) return;
    const Coord group = p.InGroup(coord);
    const bool rotates = pair < p.angles;
    const float angle = rotates ? in.angles.At<float>(coord)[pair * in.angles.channel_stride] : 0;
    const float before = rotates ? old(p.initial.theta, pair) : 0;
    float q[2], k[2], k_prev[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      q[i] = token(in.q, group, 2 * pair + i);
      k[i] = token(in.k, group, 2 * pair + i);
      k_prev[i] = old(p.initial.k, 2 * pair + i);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      q[i] += in.q_bias.Load<float>(coord, 2 * pair + i);
      k[i] += in.k_bias.Load<float>(coord, 2 * pair + i);
    }
    if (rotates) {
      const double theta = Wrapped(before + M_PI * tanhf(angle) * dt);
      const Rotation<float> rotation = RotationBy<float>(theta, false);
      rotation.Apply(q[0], q[1]);
      rotation.Apply(k[0], k[1]);
      set(p.last.theta, pair, theta);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = 2 * pair + i;
      memory.q[column] = q[i];
      memory.k[column] = k[i];
      memory.k_prev[column] = k_prev[i];
      set(p.last.k, column, k[i]);
    }
    return;
  }
  for (int row = threadIdx.x - kPairs; row < p.value_dim; row += kThreads - kPairs) {
    const T v = token(in.v, coord, row), z = in.z ? token(in.z, coord, row) : v;
    const float v_prev = old(p.initial.v, row);
    const Trapezoid<float> trapezoid(in.trap.Load<float>(coord, 0), dt);
    memory.rows[row] = {decay * trapezoid.ForEarlier() * v_prev, trapezoid.Gamma() * v,
                        in.d.Load<float>(coord, 0) * v, in.z ? Gate<float>(z).value : 1};
    set(p.last.v, row, v);
  }
}

// The grid is [heads, batch_size].
template <typename T, int kLanes>
__global__ void __launch_bounds__(kThreads, 5) StepKernel(const __grid_constant__ Problem p) {
  using Vector = AlignedVector<float, kWidth>;
  constexpr int kGroups = kThreads / kLanes, kRows = kRowsAtOnce / kGroups;
  __shared__ StepMemory memory;
  const Coord coord{blockIdx.y, 0, blockIdx.x};
  int64_t own = p.pool[coord.batch];
  const int rows = p.value_dim, columns = p.key_dim, lane = threadIdx.x % kLanes;
  T* y = p.y.At<T>(coord);
  const bool active = lane * kWidth < columns;
  const int column = active ? lane * kWidth : 0;
  const float* from = &p.initial.s.At<float>(own, coord.head, 0, column);
  float* to = &p.last.s.At<float>(own, coord.head, 0, column);
  Vector* arrived = reinterpret_cast<Vector*>(DynamicShared()) + threadIdx.x;
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first + i * kGroups;
      CpAsync(arrived + i * kThreads, from + row * columns, active && row < rows);
    }
  };
  int first = threadIdx.x / kLanes;
  if (own >= 0) load(first);
  const float decay = __expf(*p.in.adt.At<float>(coord));
  own = p.pool.IfUnique(own, coord.batch, gridDim.y);
  if (own < 0) {
    for (int row = threadIdx.x; row < rows; row += kThreads)
      y[row] = T(own == PoolIndices::kBad ? NAN : 0);
    return CpAsyncWaitAll();
  }
  PrepareToken<T>(p, coord, own, decay, memory);
  __syncthreads();

  float q[kWidth], k[kWidth], k_prev[kWidth];
  Vector::Load(memory.q + column).Widen(q);
  Vector::Load(memory.k + column).Widen(k);
  Vector::Load(memory.k_prev + column).Widen(k_prev);
  for (int left = rows; left > 0; left -= kRowsAtOnce, first += kRowsAtOnce) {
    if (left < rows) load(first);
    CpAsyncWaitAll();
    float result = 0;  // of the lane's row, among the group's
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first + i * kGroups;
      const float4 by = memory.rows[min(row, rows - 1)];
      float state[kWidth], sum = 0;
      arrived[i * kThreads].Widen(state);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        state[c] = decay * state[c] + by.x * k_prev[c] + by.y * k[c];
        sum += state[c] * q[c];
      }
      if (active && row < rows) StoreGlobal(to + row * columns, BitCast<uint4>(state));
      sum = GroupSum(active ? sum : 0, kLanes);
      if (lane == i) result = (sum + by.z) * by.w;
    }
    if (const int row = first + lane * kGroups; lane < kRows && row < rows) y[row] = T(result);
  }
}

}  // namespace

bool RunStep(const Context& context, const Problem& p) {
  if (p.form != Form::kMamba3 || p.seq_len != 1 || p.backward || p.packed || p.saved) return false;
  for (const StateView& state : {p.initial.s, p.last.s}) {
    if (!state || !state.HasVectors() || state.row_stride != p.key_dim) return false;
  }
  if (p.key_dim % kWidth || p.key_dim > kMostColumns || p.value_dim > kMostRows) return false;
  if (p.batch_size == 0 || p.batch_size > 65535) return false;
  DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
    using T = decltype(type);
    const int lanes = p.key_dim <= 16 * kWidth ? 16 : 32;
    const size_t bytes = kRowsAtOnce * lanes * kWidth * sizeof(float);
    Launch(context, lanes == 16 ? StepKernel<T, 16> : StepKernel<T, 32>,
           {GridOf(p.heads, p.batch_size), dim3(kThreads), bytes}, p);
  });
  return true;
}

}  // namespace seqfuse::gpu::ssd
