// A step of the generalized delta rule, whose time is that of reading and writing the states.
//
// A group of lanes holds a row, four columns each. A thread starts the loads of all its rows first,
// and works out its columns' inputs while they are in flight.
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/fusion/gpu/rwkv7/launch.h"
#include "kernels/fusion/gpu/scan/step_rows.cuh"

namespace seqfuse::gpu::rwkv7 {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 4;

// A thread's rows. It has more where a token's inputs are spread over fewer bytes.
template <typename S, bool kSaves>
constexpr int kRowsOf = sizeof(S) == 2 || kSaves ? 8 : 4;

// S is the state's type. The grid is [blocks of rows, heads, batch_size].
template <typename T, typename S, bool kSaves, int kLanes>
__global__ void __launch_bounds__(kThreads) StepKernel(const __grid_constant__ Problem p) {
  using Vector = AlignedVector<S, kWidth>;
  constexpr int kGroups = kThreads / kLanes, kRows = kRowsOf<S, kSaves>;
  StepRows<Problem> own(p, blockIdx.z, kSaves);
  const int head = blockIdx.y, lane = threadIdx.x % kLanes;
  const int first_row = blockIdx.x * kGroups * kRows + threadIdx.x / kLanes, rows = p.value_dim;
  // A thread past the edge reads what another one does, so that no branch comes between the loads.
  const bool active = lane * kWidth < p.key_dim;
  const int column = active ? lane * kWidth : 0;
  const int offset = first_row * int(p.key_dim) + column, jump = kGroups * int(p.key_dim);
  const auto row_of = [&](int i) { return min(first_row + i * kGroups, rows - 1); };
  const auto exists = [&](int i) { return active && first_row + i * kGroups < rows; };

  const S* from = &p.initial.At<S>(own.Source(), head, 0, 0) + offset;
  Vector loaded[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (exists(i) && own.Source() >= 0) loaded[i] = Vector::Load(from + i * jump);
  }
  float states[kRows][kWidth];
#pragma unroll
  for (int i = 0; kSaves && i < kRows; ++i) loaded[i].Widen(states[i]);

#pragma unroll 1
  for (int token = 0; token < own.Tokens(); ++token) {
    const Coord coord{blockIdx.z, token, head};
    AlignedVector<T, kWidth> read[kKeyInputs] = {};
    AlignedVector<float, kWidth> wide_w{};
    T values[kRows];
    const bool has_wide_w = sizeof(T) == 2 && p.inputs[kW].values.dtype == DType::kFloat32;
    if (has_wide_w) wide_w = wide_w.Load(p.inputs[kW].At<float>(coord) + column);
#pragma unroll
    for (int input = 0; input < kKeyInputs; ++input) {
      if (input != kW || !has_wide_w)
        read[input] = read[input].Load(p.inputs[input].At<T>(coord) + column);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) values[i] = p.inputs[kV].At<T>(coord)[row_of(i)];
    own.Check();
    const int64_t target = own.Target(token);

    float inputs[kKeyInputs][kWidth];
#pragma unroll
    for (int input = 0; input < kKeyInputs; ++input) read[input].Widen(inputs[input]);
    if (has_wide_w) wide_w.Widen(inputs[kW]);
    Decay<float> decays[kWidth];
#pragma unroll
    for (int c = 0; c < kWidth; ++c) decays[c] = DecayAt<float>(p.decay, inputs[kW][c]).Parts();
    const auto dot = [&](const float* state, int input) {
      float sum = 0;
#pragma unroll
      for (int c = 0; c < kWidth; ++c) sum += state[c] * inputs[input][c];
      return active ? sum : 0;
    };

    S* to = &p.last.At<S>(target, head, 0, 0) + offset;
    asm volatile("" : "+l"(to));  // or it would be worked out again for each row
    float sums[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float* state = states[i];
      if (!kSaves) loaded[i].Widen(state);
      const float u = GroupSum(dot(state, kA), kLanes);
#pragma unroll
      for (int c = 0; c < kWidth; ++c)
        state[c] = decays[c].MultiplyAdd(state[c], u * inputs[kB][c] + values[i] * inputs[kK][c]);
      if (exists(i) && target >= 0) StoreFour(to + i * jump, state);
      sums[i] = dot(state, kR);
    }
    const float y = own.OrBlank(float(p.scale) * SumEach<kLanes>(sums));
    if (const int row = first_row + lane * kGroups; lane < kRows && row < rows)
      p.y.At<T>(coord)[row] = T(y);
  }
}

}  // namespace

bool RunStep(Context& context, Problem& p, const Spans& spans) {
  if (!IsStep(p) || p.saved || p.inputs[kV].channel_stride != 1) return false;
  if (!HasDenseHeads(p.initial, p.key_dim) || !HasDenseHeads(p.last, p.key_dim)) return false;
  if (p.key_dim > kWarpSize * kWidth || p.value_dim > (1 << 20)) return false;
  for (int input = 0; input < kKeyInputs; ++input) {
    if (!p.inputs[input].HasVectors(kWidth * SizeOf(p.inputs[input].values.dtype))) return false;
  }
  const int lanes = p.key_dim <= 16 * kWidth ? 16 : 32;
  DispatchStep(context, p, spans, p.initial.dtype, [&](auto element, auto saves) {
    using S = decltype(element);
    constexpr bool kSaves = decltype(saves)::value;
    const dim3 grid(CeilDiv(p.value_dim, kThreads / lanes * kRowsOf<S, kSaves>), p.heads,
                    p.batch_size);
    DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
      using T = decltype(type);
      Launch(context, lanes == 16 ? StepKernel<T, S, kSaves, 16> : StepKernel<T, S, kSaves, 32>,
             {grid, dim3(kThreads)}, p);
    });
  });
  return true;
}

}  // namespace seqfuse::gpu::rwkv7
