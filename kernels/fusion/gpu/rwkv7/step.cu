// One token of the generalized delta rule, whose time is that of reading and writing the state.
//
// A group of lanes holds a row, four columns each. A thread starts the loads of all its rows first,
// and works out its columns' inputs while they are in flight.
#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/fusion/gpu/rwkv7/launch.h"

namespace seqfuse::gpu::rwkv7 {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;  // of a thread
constexpr int kWidth = 4;

// W is w's type. The grid is [blocks of rows, heads, batch_size].
template <typename T, typename W, int kLanes>
__global__ void __launch_bounds__(kThreads) StepKernel(const __grid_constant__ Problem p) {
  using Vector = AlignedVector<float, kWidth>;
  constexpr int kGroups = kThreads / kLanes;
  const Coord coord{blockIdx.z, 0, blockIdx.y};
  int64_t sequence = p.pool[coord.batch];
  const int first_row = blockIdx.x * kGroups * kRows + threadIdx.x / kLanes, rows = p.value_dim;
  const int lane = threadIdx.x % kLanes;
  // A thread past the edge reads what another one does, so that no branch comes between the loads.
  const bool active = lane * kWidth < p.key_dim;
  const int column = active ? lane * kWidth : 0;
  const int offset = first_row * int(p.key_dim) + column, jump = kGroups * int(p.key_dim);
  const auto row_of = [&](int i) { return min(first_row + i * kGroups, rows - 1); };

  const float* from = &p.initial.At<float>(sequence, coord.head, 0, 0) + offset;
  Vector states[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const bool wanted = active && sequence >= 0 && first_row + i * kGroups < rows;
    if (wanted) states[i] = Vector::Load(from + i * jump);
  }
  AlignedVector<T, kWidth> read[kKeyInputs];
  T values[kRows];
  const auto w = AlignedVector<W, kWidth>::Load(p.inputs[kW].At<W>(coord) + column);
#pragma unroll
  for (int input : {kR, kK, kA, kB})
    read[input] = read[input].Load(p.inputs[input].At<T>(coord) + column);
#pragma unroll
  for (int i = 0; i < kRows; ++i) values[i] = p.inputs[kV].At<T>(coord)[row_of(i)];
  sequence = p.pool.IfUnique(sequence, coord.batch, gridDim.z);

  float inputs[kKeyInputs][kWidth];
  w.Widen(inputs[kW]);
#pragma unroll
  for (int input : {kR, kK, kA, kB}) read[input].Widen(inputs[input]);
  Decay<float> decays[kWidth];
#pragma unroll
  for (int c = 0; c < kWidth; ++c) decays[c] = DecayAt<float>(p.decay, inputs[kW][c]).Parts();
  const auto dot = [&](const float* state, int input) {
    float sum = 0;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) sum += state[c] * inputs[input][c];
    return GroupSum(active ? sum : 0, kLanes);
  };

  float* to = &p.last.At<float>(sequence, coord.head, 0, 0) + offset;
  asm volatile("" : "+l"(to));  // or it would be worked out again for each row
  float y = 0;                  // of the lane's row, among the group's
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    float state[kWidth];
    states[i].Widen(state);
    const float u = dot(state, kA);
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      state[c] = decays[c].MultiplyAdd(state[c], u * inputs[kB][c] + values[i] * inputs[kK][c]);
    }
    const bool wanted = active && sequence >= 0 && first_row + i * kGroups < rows;
    if (wanted) StoreGlobal(to + i * jump, BitCast<uint4>(state));
    const float sum = dot(state, kR);
    if (lane == i) y = float(p.scale) * sum;
  }
  if (sequence < 0) y = sequence == PoolIndices::kBad ? NAN : 0;
  if (const int row = first_row + lane * kGroups; lane < kRows && row < rows)
    p.y.At<T>(coord)[row] = T(y);
}

}  // namespace

bool RunStep(const Context& context, const Problem& p) {
  if (p.seq_len != 1 || p.backward || p.packed || p.mask.data || p.saved) return false;
  for (const StateView& state : {p.initial, p.last}) {
    if (!state || !state.HasVectors() || state.row_stride != p.key_dim) return false;
  }
  if (p.inputs[kV].channel_stride != 1) return false;
  if (p.key_dim % kWidth || p.key_dim > kWarpSize * kWidth || p.value_dim > (1 << 20)) return false;
  if (std::max(p.heads, p.batch_size) > 65535) return false;
  for (int input = 0; input < kKeyInputs; ++input) {
    if (!p.inputs[input].HasVectors(kWidth * SizeOf(p.inputs[input].values.dtype))) return false;
  }
  const int lanes = p.key_dim <= 16 * kWidth ? 16 : 32;
  const dim3 grid(CeilDiv(p.value_dim, kThreads / lanes * kRows), p.heads, p.batch_size);
  DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
    using T = decltype(type);
    const auto float_w = lanes == 16 ? StepKernel<T, float, 16> : StepKernel<T, float, 32>;
    const auto same_w = lanes == 16 ? StepKernel<T, T, 16> : StepKernel<T, T, 32>;
    Launch(context, p.inputs[kW].values.dtype == DType::kFloat32 ? float_w : same_w,
           {grid, dim3(kThreads)}, p);
  });
  return true;
}

}  // namespace seqfuse::gpu::rwkv7
