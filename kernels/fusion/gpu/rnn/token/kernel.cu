// A decoding step is bound by reading the weights, so this kernel reads them once, in place.
//
// A block has four sums for each of a few units, and up to 64 rows of the batch. The inner
// dimension runs through x and then h, in stages that the warps share out. A GRU's third sum is W
// x's part of its last gate, and its fourth U h's.
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/funcs/ptx/mma.cuh"
#include "kernels/fusion/common/rnn/one_token.h"
#include "kernels/fusion/gpu/rnn/narrow/plan.h"
#include "kernels/fusion/gpu/rnn/token/kernel.h"

namespace seqfuse::gpu::token {
namespace {

constexpr int kWarps = 8;          // that multiply
constexpr int kProducerWarps = 4;  // more warps: one for each of a unit's sums
constexpr int kThreads = 32 * (kWarps + kProducerWarps);
constexpr int kStages = 3, kStageBytes = 512, kPitch = kStageBytes + 16;
constexpr int kRowTiles = 4, kMostUnits = 16;  // of a block; a tile has 16 rows
constexpr int kMostRows = 128;                 // with more, cuBLAS's products are quicker

constexpr int kMostSteps = 6, kMostRowsOfSteps = 32;  // with more, a persistent kernel is quicker
constexpr int kBiases = 2 * 4 * kMostUnits;

// x and its weights, or h and its. Sizes are in bytes.
struct Factors {
  const char *values, *weights;
  int64_t value_pitch, weight_pitch;
  int width;
};

// A stage is [4 * units + rows][kPitch]. The warps' sums then take the stages' place. After both
// come the biases, as [units][2][4].
struct Plan {
  Factors factors[2];
  int units, rows;  // of a block
  int stages;
  int restart;        // the stage after which the fourth sums go back to 0, if any
  bool follows_step;  // whether the kernel before is the step before, which writes only the state

  SEQFUSE_HOST_DEVICE int StageBytes() const { return (4 * units + rows) * kPitch; }
  SEQFUSE_HOST_DEVICE int SumPitch() const { return 4 * units | 8; }
  SEQFUSE_HOST_DEVICE int BiasOffset() const {
    const int stages = kStages * StageBytes(), sums = kWarps * rows * SumPitch() * sizeof(float);
    return stages > sums ? stages : sums;
  }
  size_t SharedBytes() const { return BiasOffset() + kBiases * sizeof(float); }
};

// The two kinds of warps come here from different places.
__device__ __forceinline__ void BarrierSync() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Copies a stage of every fourth row. `bytes` of each are left, and zeros follow them.
template <int kBytes>
__device__ __forceinline__ void LoadRows(char* to, const char* from, int64_t step, int rows,
                                         int bytes) {
  const int own = threadIdx.x % 32 * kBytes;
  to += own;
  from += own;
  bytes -= own;
#pragma unroll 2
  for (; rows > 0; --rows, to += kProducerWarps * kPitch, from += step) {
#pragma unroll
    for (int i = 0; i < kStageBytes; i += 32 * kBytes) CpAsync<kBytes>(to + i, from + i, i < bytes);
  }
}

// Rows past the last unit or the batch's end are left as they are, since nothing reads their sums.
template <int kBytes>
__device__ __forceinline__ void Produce(const rnn::Sizes& sizes, const Plan& plan) {
  const int sum = threadIdx.x / 32 - kWarps;
  const bool gated = sizes.cell == rnn::Cell::kGru && sum >= 2;
  const int unit = blockIdx.x * plan.units, batch = blockIdx.y * plan.rows;
  const int units = min(plan.units, int(sizes.hidden) - unit);
  const int rows =
      (min(plan.rows, int(sizes.batch_size) - batch) - sum + kProducerWarps - 1) / kProducerWarps;
  int stage = 0;
  const auto commit_stage = [&] {
    CpAsyncCommitGroup();
    if (++stage < kStages - 1) return;
    CpAsyncWaitGroup<kStages - 2>();
    BarrierSync();
  };
#pragma unroll
  for (int recurrent = 0; recurrent < 2; ++recurrent) {
    if (recurrent) {
      GridDependencySync();
      LaunchDependents();
    }
    const Factors& factors = plan.factors[recurrent];
    const char* weights =
        factors.weights + ((gated ? 2 : sum) * sizes.hidden + unit) * factors.weight_pitch;
    const char* values = factors.values + (batch + sum) * factors.value_pitch;
#pragma unroll 1
    for (int byte = 0; byte < factors.width; byte += kStageBytes) {
      char* const to = DynamicShared() + stage % kStages * plan.StageBytes() + sum * kPitch;
      const int left = factors.width - byte;
      LoadRows<kBytes>(to, weights + byte, factors.weight_pitch, units,
                       gated && sum % 2 != recurrent ? 0 : left);
      LoadRows<kBytes>(to + 4 * plan.units * kPitch, values + byte,
                       kProducerWarps * factors.value_pitch, rows, left);
      commit_stage();
    }
  }
  while (stage < plan.stages + kStages - 2) commit_stage();
}

template <typename Operand>
__device__ __forceinline__ uint4 LoadOperand(const char* row) {
  uint4 words = Ldmatrix<false>(row);
  if constexpr (std::is_same_v<Operand, Tf32>) {
    for (uint32_t* word : {&words.x, &words.y, &words.z, &words.w}) *word = RoundToTf32(*word);
  }
  return words;
}

// Operands of type float keep float32's accuracy. An infinity has no high and low parts, so it gets
// a product of its own, and saturates the gates as it does in the other modes.
template <typename Operand>
__device__ __forceinline__ void MultiplyPair(float (*sums)[4], const uint4& left,
                                             const uint4& pair) {
  const uint2 right[] = {{pair.x, pair.y}, {pair.z, pair.w}};
  if constexpr (std::is_same_v<Operand, float>) {
    const auto finite = [](uint32_t bits) { return isfinite(__uint_as_float(bits)) ? bits : 0; };
    const uint4 part{finite(left.x), finite(left.y), finite(left.z), finite(left.w)};
    const uint4 rest{left.x ^ part.x, left.y ^ part.y, left.z ^ part.z, left.w ^ part.w};
    MmaFloat32<2>(sums, part, right);
    if (__any_sync(~0u, rest.x | rest.y | rest.z | rest.w)) MultiplyPair<Tf32>(sums, rest, pair);
  } else {
    Mma<Operand>(sums[0], left, right[0]);
    Mma<Operand>(sums[1], left, right[1]);
  }
}

// Leaves the warp's partial sums where the stages were.
template <typename Operand, int kPairs>
__device__ __forceinline__ void Multiply(const Plan& plan) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const char* weights =
      DynamicShared() + warp * 32 + (lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 16;
  const char* values =
      DynamicShared() + warp * 32 + (4 * plan.units + lane % 16) * kPitch + lane / 16 * 16;
  constexpr int kUnroll = std::is_same_v<Operand, float> ? 1 : 2;  // its parts need the registers
  float sums[kRowTiles][2 * kPairs][4] = {};
#pragma unroll 1
  for (int stage = 0; stage < plan.stages; ++stage) {
    BarrierSync();
#pragma unroll kUnroll
    for (int byte = 0; byte < kStageBytes; byte += 32 * kWarps) {
      const int offset = stage % kStages * plan.StageBytes() + byte;
      uint4 pairs[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        pairs[i] = LoadOperand<Operand>(weights + offset + 16 * i * kPitch);
#pragma unroll
      for (int row = 0; row < kRowTiles; ++row) {
        if (row > 0 && 16 * row >= plan.rows) break;
        const uint4 left = LoadOperand<Operand>(values + offset + 16 * row * kPitch);
#pragma unroll
        for (int i = 0; i < kPairs; ++i) MultiplyPair<Operand>(sums[row] + 2 * i, left, pairs[i]);
      }
    }
    // A GRU's have met only zeros for weights so far, which an infinite x would make NaN.
    if (stage != plan.restart || lane % 2 == 0) continue;
#pragma unroll
    for (int i = 0; i < kRowTiles * 2 * kPairs; ++i) {
      float (&tile)[4] = sums[i % kRowTiles][i / kRowTiles];
      tile[1] = tile[3] = 0;
    }
  }

  BarrierSync();
  const int pitch = plan.SumPitch();
  float* const own = reinterpret_cast<float*>(DynamicShared()) +
                     (warp * plan.rows + lane / 4) * pitch + lane % 4 * 2;
#pragma unroll
  for (int row = 0; row < 2 * kRowTiles; ++row) {
    if (8 * row >= plan.rows) break;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      const float* pair = sums[row / 2][i] + row % 2 * 2;
      *reinterpret_cast<float2*>(own + 8 * row * pitch + 8 * i) = {pair[0], pair[1]};
    }
  }
}

// The grid is [blocks of units, blocks of rows].
template <typename Operand>
__global__ void __launch_bounds__(kThreads)
    Kernel(const __grid_constant__ rnn::Problem p, const __grid_constant__ Plan plan, int access) {
  float* const biases = reinterpret_cast<float*>(DynamicShared() + plan.BiasOffset());
  if (!plan.follows_step) GridDependencySync();
  if (threadIdx.x >= 32 * kWarps) {
    // Producer warps: cp.async fills the stages.
    access == 16  ? Produce<16>(p.sizes, plan)
    : access == 8 ? Produce<8>(p.sizes, plan)
                  : Produce<4>(p.sizes, plan);
    BarrierSync();
  } else {
    // MMA warps: the biases, while the first stage loads, and then the mainloop.
    static_assert(kBiases <= 32 * kWarps);
    const int gate = threadIdx.x % 4, place = threadIdx.x / 8,
              unit = blockIdx.x * plan.units + place;
    if (place < plan.units) {
      const bool exists = gate < rnn::GatesOf(p.sizes.cell) && unit < p.sizes.hidden;
      const rnn::View& bias = threadIdx.x / 4 % 2 ? p.bias_hh : p.bias_ih;
      biases[threadIdx.x] = exists ? bias.At<float>(0, gate * p.sizes.hidden + unit) : 0;
    }
    static_assert(kMostUnits == 16 && kStageBytes % (32 * kWarps) == 0);
    plan.units == 4    ? Multiply<Operand, 1>(plan)
    : plan.units == 8  ? Multiply<Operand, 2>(plan)
    : plan.units == 12 ? Multiply<Operand, 3>(plan)
                       : Multiply<Operand, 4>(plan);
  }
  BarrierSync();

  // Epilogue: add up the warps' partial sums, and run the cell.
  GridDependencySync();
  const float* const parts = reinterpret_cast<float*>(DynamicShared());
  const int pitch = plan.SumPitch();
  for (int at = threadIdx.x; at < plan.rows * plan.units; at += kThreads) {
    const int row = at / plan.units, place = at % plan.units;
    const int batch = blockIdx.y * plan.rows + row, unit = blockIdx.x * plan.units + place;
    if (batch >= p.sizes.batch_size || unit >= p.sizes.hidden) continue;
    float totals[2][4];
    memcpy(totals, biases + 8 * place, sizeof(totals));
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float4 part =
          *reinterpret_cast<const float4*>(parts + (warp * plan.rows + row) * pitch + 4 * place);
      totals[0][0] += part.x;
      totals[0][1] += part.y;
      totals[0][2] += part.z;
      totals[0][3] += part.w;
    }
    if (p.sizes.cell == rnn::Cell::kGru) totals[1][2] += totals[0][3];
    rnn::FinishOneToken(p, batch, unit, totals);
  }
}

// `is_first` holds for the call's first launch.
bool RunStep(const Context& context, const rnn::Problem& p, bool follows_step, bool is_first) {
  const rnn::Sizes& sizes = p.sizes;
  if (p.precision == rnn::Precision::kBFloat16 && p.dtype == DType::kFloat32) return false;
  if (sizes.batch_size < 1 || sizes.batch_size > kMostRows) return false;
  if (std::max(sizes.hidden, p.input_size) > (1 << 24)) return false;

  Plan plan{};
  plan.follows_step = follows_step;
  const int size = SizeOf(p.dtype);
  uintptr_t offsets = 16;
  const auto describe = [&](Factors& factors, const rnn::View& values, const rnn::View& weights,
                            int width) {
    factors = {static_cast<char*>(values.values.data), static_cast<char*>(weights.values.data),
               values.row_stride * size, weights.row_stride * size, width * size};
    offsets |= reinterpret_cast<uintptr_t>(factors.values) | factors.value_pitch |
               reinterpret_cast<uintptr_t>(factors.weights) | factors.weight_pitch | factors.width;
    return values.values.dtype == p.dtype && values.column_stride == 1 &&
           weights.values.dtype == p.dtype && weights.column_stride == 1;
  };
  if (!describe(plan.factors[0], p.x, p.weight_ih, p.input_size)) return false;
  if (p.initial_h && !describe(plan.factors[1], p.initial_h, p.weight_hh, sizes.hidden))
    return false;
  const int access = offsets & -offsets;
  if (access < 4) return false;

  const int groups = CeilDiv(sizes.batch_size, 16 * kRowTiles);
  int processors = DeviceAttribute(cudaDevAttrMultiProcessorCount, context.device.index);
  // The next step multiplies its x meanwhile, on the other half.
  if (sizes.seq_len > 1 && sizes.hidden <= processors / 2 * kMostUnits) processors /= 2;
  const int64_t waves = CeilDiv(CeilDiv(sizes.hidden, kMostUnits) * groups, processors);
  if (waves > 1 && sizes.batch_size > 32 && access == 16) return false;  // x is read too often
  plan.units = 4 * CeilDiv(CeilDiv(sizes.hidden, 4) * groups, waves * processors);
  plan.rows = 16 * CeilDiv(sizes.batch_size, 16 * groups);
  for (const Factors& factors : plan.factors) plan.stages += CeilDiv(factors.width, kStageBytes);
  plan.restart =
      sizes.cell == rnn::Cell::kGru ? CeilDiv(plan.factors[0].width, kStageBytes) - 1 : -1;
  if (plan.SharedBytes() > size_t(SharedLimit(context.device.index))) return false;
  const auto kernel = p.precision == rnn::Precision::kTf32 ? Kernel<Tf32>
                      : p.dtype == DType::kFloat32         ? Kernel<float>
                      : p.dtype == DType::kFloat16         ? Kernel<Float16>
                                                           : Kernel<BFloat16>;
  const dim3 grid(CeilDiv(sizes.hidden, plan.units), groups);
  const LaunchShape shape{grid, dim3(kThreads), plan.SharedBytes()};
  is_first ? Launch(context, kernel, shape, p, plan, access)
           : LaunchDependent(context, kernel, shape, p, plan, access);
  return true;
}

// h passes from step to step in y, and the state in `state`.
rnn::Problem ProblemOfStep(rnn::Problem p, int64_t step, const rnn::View& state) {
  const int64_t steps = p.sizes.seq_len, time = p.sizes.TimeOf(step, steps);
  if (step > 0) {
    p.initial_h = p.y + p.sizes.TimeOf(step - 1, steps) * p.y.time_stride;
    p.initial_c = state;
  }
  if (step < steps - 1) {
    p.final_h = {};
    p.final_c = state.values;
  }
  for (rnn::View* view : {&p.x, &p.y, &p.saved, &p.cells}) *view = *view + time * view->time_stride;
  return p;
}

}  // namespace

bool Run(Context& context, const rnn::Stack& stack) {
  const rnn::Problem& first = stack.problems[0];
  const rnn::Sizes& sizes = first.sizes;
  if (first.backward || first.projects || first.lengths || sizes.seq_len == 0) return false;
  const Context::Scope scope(context);
  rnn::View state;
  if (sizes.seq_len > 1) {
    if (sizes.seq_len > kMostSteps || sizes.batch_size > kMostRowsOfSteps || sizes.packed_rows)
      return false;
    if (sizes.seq_len > 2 && persistent::narrow::MakePlan(first.precision, sizes.hidden))
      return false;
    state = rnn::ViewOf(rnn::NewMatrix<float>(context, sizes.batch_size, sizes.hidden));
  }
  for (const rnn::Problem& p : stack.problems) {
    for (int64_t step = 0; step < sizes.seq_len; ++step) {
      if (!RunStep(context, ProblemOfStep(p, step, state), step > 0, &p == &first && step == 0))
        return false;
    }
  }
  return true;
}

}  // namespace seqfuse::gpu::token
