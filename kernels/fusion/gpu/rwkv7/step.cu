// A step of the generalized delta rule, whose time is that of reading and writing the states.
//
// A group of lanes holds a row, four columns each. A thread starts the loads of all its rows first,
// and the block prepares the tokens in shared memory while they are in flight.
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

template <int kColumns, int kRows>
struct alignas(16) Token {
  float keys[kKeyInputs][kColumns], whole[kColumns];  // 0 past key_dim. d's rest is in w's place
  float v[kRows];
};

// A task is one channel of a token's keys, or of its values.
template <typename T, typename S, int kColumns, int kRows>
__device__ __forceinline__ void LoadTokens(const Problem& p, int count,
                                           Token<kColumns, kRows>* tokens) {
  constexpr int kTasks = kColumns > kRows ? kColumns : kRows;
  const int channel = threadIdx.x % kTasks;
  const int key = min(channel, int(p.key_dim) - 1);
  const int row = min(int(blockIdx.x) * kRows + channel % kRows, int(p.value_dim) - 1);
#pragma unroll 2
  for (int step = threadIdx.x / kTasks; step < count; step += kThreads / kTasks) {
    const Coord coord{blockIdx.z, step, blockIdx.y};
    T read[kInputs];
#pragma unroll
    for (const int input : {kR, kK, kA, kB, kV})
      read[input] = p.inputs[input].At<T>(coord)[input == kV ? row : key];
    const Decay<float> decay =
        ForState<S>(DecayAt<float>(p.decay, p.inputs[kW].Load<float>(coord, key)).Parts());
    auto& token = tokens[step];
    if (channel < kRows) token.v[channel] = read[kV];
    if (channel >= kColumns) continue;
#pragma unroll
    for (const int input : {kR, kK, kA, kB})
      token.keys[input][channel] = channel == key ? float(read[input]) : 0;
    token.keys[kW][channel] = decay.rest;
    token.whole[channel] = decay.whole;
  }
}

// S is the state's type. The grid is [blocks of rows, heads, batch_size].
template <typename T, typename S, bool kSaves, int kLanes>
__global__ void __launch_bounds__(kThreads, kSaves ? 5 : 8)
    StepKernel(const __grid_constant__ Problem p) {
  using Vector = AlignedVector<S, kWidth>;
  constexpr int kGroups = kThreads / kLanes, kRows = kRowsOf<S, kSaves>;
  StepRows<Problem> own(p, blockIdx.z, kSaves);
  const int head = blockIdx.y, lane = threadIdx.x % kLanes;
  const int first_row = blockIdx.x * kGroups * kRows + threadIdx.x / kLanes, rows = p.value_dim;
  const int column = lane * kWidth;
  const int offset = first_row * int(p.key_dim) + column, jump = kGroups * int(p.key_dim);
  const auto exists = [&](int i) {
    return column < int(p.key_dim) && first_row + i * kGroups < rows;
  };

  const S* from = &p.initial.At<S>(own.Source(), head, 0, 0) + offset;
  Vector loaded[kRows] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (exists(i) && p.initial && own.Source() >= 0) loaded[i] = Vector::Load(from + i * jump);
  }
  __shared__ Token<kLanes * kWidth, kGroups * kRows> tokens[kSaves ? kMostStepTokens : 1];
  LoadTokens<T, S>(p, own.Tokens(), tokens);
  own.PrefetchAhead<S>(p.initial);
  own.Check();
  __syncthreads();
  float states[kRows][kWidth];
#pragma unroll
  for (int i = 0; kSaves && i < kRows; ++i) loaded[i].Widen(states[i]);

#pragma unroll 1
  for (int step = 0; step < own.Tokens(); ++step) {
    const auto& token = tokens[step];
    const int64_t target = own.Target(step);
    float inputs[kKeyInputs][kWidth], whole[kWidth];
#pragma unroll
    for (int input = 0; input < kKeyInputs; ++input)
      AlignedVector<float, kWidth>::Load(token.keys[input] + column).Widen(inputs[input]);
    AlignedVector<float, kWidth>::Load(token.whole + column).Widen(whole);
    const auto dot = [&](const float* state, int input) {
      float sum = state[0] * inputs[input][0];
#pragma unroll
      for (int c = 1; c < kWidth; ++c) sum += state[c] * inputs[input][c];
      return sum;
    };

    S* to = &p.last.At<S>(target, head, 0, 0) + offset;
    FenceOperand(to);  // or it would be worked out again for each row
    float sums[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float* state = states[i];
      if (!kSaves) loaded[i].Widen(state);
      const float u = GroupSum(dot(state, kA), kLanes);
      const float v = token.v[threadIdx.x / kLanes + i * kGroups];
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        state[c] =
            Decayed<S>({whole[c], inputs[kW][c]}, state[c], u * inputs[kB][c] + v * inputs[kK][c]);
      }
      if (exists(i) && target >= 0) Vector::Round(state).Store(to + i * jump);
      sums[i] = dot(state, kR);
    }
    const float y = own.OrBlank(float(p.scale) * SumEach<kLanes>(sums));
    if (const int row = first_row + lane * kGroups; lane < kRows && row < rows)
      p.y.At<T>({blockIdx.z, step, head})[row] = T(y);
  }
}

}  // namespace

bool RunStep(Context& context, Problem& p, const Spans& spans) {
  if (!IsStep(p) || !HasDenseHeads(p.last, p.key_dim)) return false;
  if (p.initial && !HasDenseHeads(p.initial, p.key_dim)) return false;
  if (p.key_dim > kWarpSize * kWidth || p.value_dim > (1 << 20)) return false;
  for (const TokenView& input : p.inputs) {
    if (input.channel_stride != 1) return false;
  }
  const int lanes = p.key_dim <= 16 * kWidth ? 16 : 32;
  DispatchStep(context, p, spans, p.last.dtype, [&](auto element, auto saves) {
    using S = decltype(element);
    constexpr bool kSaves = decltype(saves)::value;
    const dim3 grid(CeilDiv(p.value_dim, kThreads / lanes * kRowsOf<S, kSaves>), p.heads,
                    p.batch_size);
    DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
      using T = decltype(type);
      LaunchDependent(context,
                      lanes == 16 ? StepKernel<T, S, kSaves, 16> : StepKernel<T, S, kSaves, 32>,
                      {grid, dim3(kThreads)}, p);
    });
  });
  p.ClearSaved(context);  // a sequence's first chunk has no checkpoint
  return true;
}

}  // namespace seqfuse::gpu::rwkv7
