// Picks and launches the rotary kernel that suits a problem.
#include <algorithm>
#include <optional>

#include "kernels/funcs/sequence/token_view.h"
#include "kernels/fusion/common/rope/problem.h"
#include "kernels/fusion/gpu/rope/general.cuh"
#include "kernels/fusion/gpu/rope/small.cuh"
#include "kernels/fusion/gpu/rope/vectorised.cuh"

namespace seqfuse::gpu {
namespace {

using rope::kNormedParts;
using rope::Params;
using rope_vectorised::Mode;

struct FrequencyChunk {
  double values[rope::kInlineFrequencies];
};

__global__ void StoreFrequencies(double* to, const __grid_constant__ FrequencyChunk chunk) {
  to[threadIdx.x] = chunk.values[threadIdx.x];
}

// They travel as kernel parameters, which a CUDA graph keeps; a copy's source would be gone.
FloatPointer Upload(Context& context, const std::vector<double>& frequencies) {
  double* uploaded = context.Workspace<double>(frequencies.size());
  for (size_t begin = 0; begin < frequencies.size(); begin += rope::kInlineFrequencies) {
    const int count = std::min<size_t>(rope::kInlineFrequencies, frequencies.size() - begin);
    FrequencyChunk chunk;
    std::copy_n(&frequencies[begin], count, chunk.values);
    Launch(context, StoreFrequencies, {dim3(1), dim3(count)}, uploaded + begin, chunk);
  }
  return {uploaded, DType::kFloat64};
}

template <typename Acc>
void SumWeightGrads(const Context& context, const Params& params, const Acc* partials,
                    int64_t rows) {
  const SumTargets<kNormedParts> targets{{params.weight_grads[0], params.weight_grads[1]}};
  SumPartials(context, partials, rows, params.head_dim, targets);
}

constexpr int64_t kWaveElements = 1 << 20;  // what one wave of threads can load at once

int64_t Elements(const Params& params) {
  return params.Tokens() * params.Heads() * params.head_dim;
}

bool IsSmall(const Params& params) { return Elements(params) <= kWaveElements; }

// Whether the heads, tables and weights all split into aligned vectors, at most two for a lane.
template <typename T>
bool CanVectorise(const Params& params, bool narrow) {
  const int width = rope_vectorised::WidthOf<T>(narrow);
  const auto splits = [&](const void* data, int64_t channel_stride, int64_t other_strides) {
    return !data || (AlignedVector<float, 4>::IsAligned(data) && channel_stride == 1 &&
                     other_strides % width == 0);
  };
  const auto side_splits = [&](const FloatPointer& side, int64_t channel_stride, int64_t stride) {
    return !side || ((side.dtype == params.dtype || side.dtype == DType::kFloat32) &&
                     splits(side.data, channel_stride, stride));
  };
  if ((params.pairs | params.head_dim) % width) return false;
  if (params.head_dim > 2 * width * kWarpSize) return false;
  if (params.Tokens() * params.Heads() > (1 << 30)) return false;  // indices are 32-bit
  for (const rope::Part& part : params.parts) {
    if (!side_splits(part.weight, part.weight_stride, 0)) return false;
    for (const rope::HeadsView& view : {part.source, part.destination, part.input}) {
      const int64_t strides = view.batch_stride | view.step_stride | view.head_stride;
      if (!splits(view.data, view.channel_stride, strides)) return false;
    }
  }
  if (!params.has_tables) {
    return !params.inv_freq || params.inv_freq_stride == 1;
  }
  for (const rope::Table& table : {params.sin, params.cos}) {
    const int64_t strides = table.batch_stride | table.row_stride;
    if (!side_splits(table.values, table.channel_stride, strides)) return false;
  }
  return params.table_len > 0 && params.sin.values.dtype == params.cos.values.dtype;
}

template <typename T, Mode kMode, bool kNarrow>
void LaunchVectorised(Context& context, const Params& params) {
  using rope_vectorised::kThreads;
  constexpr int kWidth = rope_vectorised::WidthOf<T>(kNarrow);
  const auto kernel = params.interleaved ? rope_vectorised::Kernel<T, kMode, true, kNarrow>
                                         : rope_vectorised::Kernel<T, kMode, false, kNarrow>;
  const int lanes = NextPowerOfTwo(CeilDiv(params.head_dim, 2 * kWidth));
  // A group's heads share its rotation. With few, the groups in flight read neighbouring memory.
  const int most_heads = kNarrow ? 1 : kMode == Mode::kNormBackward ? 4 : 2;
  rope_vectorised::Plan plan{};
  plan.seq_len = FastDivisor(params.seq_len);
  for (int index = 0; index < rope::kParts; ++index) {
    const int heads = params.parts[index].heads, slots = CeilDiv(heads, most_heads);
    plan.slot_begins[index + 1] = plan.slot_begins[index] + slots;
    if (heads) plan.heads_per_slot = std::max<int>(plan.heads_per_slot, CeilDiv(heads, slots));
  }
  const int64_t token_threads = int64_t{plan.slot_begins[rope::kParts]} * lanes;
  plan.slots = FastDivisor(plan.slot_begins[rope::kParts]);
  plan.lanes_log2 = __builtin_ctz(lanes);
  plan.rotated_lanes = params.pairs / kWidth;

  LaunchShape shape{dim3(1), dim3(kThreads)};
  plan.rounds = 1;
  if (kMode == Mode::kNormBackward) {  // few blocks, so that there are few partial sums
    const int64_t resident = int64_t{ResidentBlocks(context, kernel, shape)} * kThreads;
    plan.rounds = CeilDiv(params.Tokens(), std::max<int64_t>(resident / token_threads, 1));
  }
  plan.token_step = CeilDiv(params.Tokens(), plan.rounds);
  shape.grid.x = CeilDiv(plan.token_step * token_threads, kThreads);
  float* partials = nullptr;
  if (kMode == Mode::kNormBackward) {
    partials = context.Workspace<float>(shape.grid.x * kNormedParts * params.head_dim);
  }
  Launch(context, kernel, shape, plan, partials, params);
  if (partials) SumWeightGrads(context, params, partials, shape.grid.x);
}

// The distance from each token to the next, if it is always the same.
std::optional<int64_t> TokenStride(const Params& params, const rope::HeadsView& view) {
  if (params.seq_len == 1) return view.batch_stride;
  if (params.batch_size == 1 || view.batch_stride == params.seq_len * view.step_stride)
    return view.step_stride;
  return {};
}

// What small.cuh asks of a problem that has narrow vectors.
bool SuitsSmallKernel(const Params& params) {
  const auto is_near = [](int64_t count, int64_t stride) {
    return std::abs(stride) < (1 << 29) / count;
  };
  if (!IsSmall(params) || params.HasNorm() || params.HasWeightGrads()) return false;
  if (2 * params.pairs != params.head_dim || params.parts[2].heads) return false;
  const rope::Positions& positions = params.positions;
  if (positions.sequences || positions.HasAxes() ||
      !is_near(params.batch_size, positions.batch_stride) ||
      !is_near(params.seq_len, positions.step_stride) ||
      !is_near(params.batch_size, positions.offsets_stride)) {
    return false;
  }
  for (const rope::Part& part : params.parts) {
    if (part.heads == 0) continue;
    const std::optional<int64_t> stride = TokenStride(params, part.source);
    if (!part.rotated || !part.source.data || !stride || !is_near(params.Tokens(), *stride))
      return false;
    if (part.heads >= (1 << 13) || uint64_t(part.source.head_stride) > UINT16_MAX) return false;
    if (params.Tokens() > 1 &&
        TokenStride(params, part.destination) != part.heads * params.head_dim)
      return false;
  }
  if (!params.has_tables) return params.ratio != 0;
  return params.sin.row_stride == params.cos.row_stride &&
         params.sin.batch_stride == params.cos.batch_stride &&
         is_near(params.table_len, params.sin.row_stride) &&
         is_near(params.batch_size, params.sin.batch_stride);
}

// Towards the end of the wave the memory accesses count, and in the half style a short head's
// narrow vectors are scattered. With tables, a slot of one head would double their loads.
bool PrefersWideSlots(const Params& params) {
  return !params.interleaved && !params.has_tables && Elements(params) > kWaveElements / 2;
}

template <typename T, typename Table, bool kInterleaved, bool kNarrow>
auto SmallKernelIn(const Params& params) {
  using rope_small::Kernel;
  const bool indexed = params.positions.ids || params.positions.offsets || params.sin.batch_stride;
  return indexed ? Kernel<T, Table, kInterleaved, true, kNarrow>
                 : Kernel<T, Table, kInterleaved, false, kNarrow>;
}

template <typename T, typename Table>
auto NarrowKernelFor(const Params& params) {
  return params.interleaved ? SmallKernelIn<T, Table, true, true>(params)
                            : SmallKernelIn<T, Table, false, true>(params);
}

template <typename T>
auto SmallKernelFor(const Params& params, bool narrow) {
  if (!narrow) return SmallKernelIn<T, void, false, false>(params);
  if (!params.has_tables) return NarrowKernelFor<T, void>(params);
  return params.sin.values.dtype == DType::kFloat32 ? NarrowKernelFor<T, float>(params)
                                                    : NarrowKernelFor<T, T>(params);
}

template <typename T>
void LaunchSmall(Context& context, const Params& params, bool can_be_wide) {
  using namespace rope_small;
  const bool narrow = !can_be_wide || !PrefersWideSlots(params);
  rope_small::Params small{};
  int slots = 0;
  const auto describe = [&](const rope::Part& part) -> Part {
    slots += CeilDiv(part.heads, SlotHeads(narrow));
    return {part.source.data, part.destination.data,
            int(TokenStride(params, part.source).value_or(0)), uint16_t(part.source.head_stride),
            uint16_t(part.heads)};
  };
  small.q = describe(params.parts[0]);
  small.k = describe(params.parts[1]);
  small.slots = FastDivisor(slots);
  small.seq_len = FastDivisor(params.seq_len);
  small.tokens = params.Tokens();
  small.pairs = params.pairs;
  small.backward = params.backward;
  const rope::Positions& positions = params.positions;
  small.offset = positions.offset;
  small.ids = positions.ids;
  small.offsets = positions.offsets;
  small.id_strides[0] = positions.batch_stride;
  small.id_strides[1] = positions.step_stride;
  small.offsets_stride = positions.offsets_stride;

  if (params.has_tables) {
    small.tables = {params.sin.values.data, params.cos.values.data, int(params.sin.row_stride),
                    int(params.table_len)};
    small.tables_batch_stride = params.sin.batch_stride;
  } else {
    small.series = {params.ratio, float(params.scale)};
  }
  const int lanes = params.pairs / rope_vectorised::WidthOf<T>(narrow), groups = kThreads / lanes;
  Launch(context, SmallKernelFor<T>(params, narrow),
         {dim3(CeilDiv(params.Tokens() * slots, groups)), dim3(lanes, groups)}, small);
}

template <typename T>
void LaunchGeneral(Context& context, const Params& params) {
  using Acc = AccumulatorOf<T>;
  using rope_general::kWarps;
  const auto kernel = rope_general::Kernel<T>;
  LaunchShape shape{dim3(1), dim3(kWarpSize, kWarps)};
  shape.grid.x = std::clamp<int64_t>(CeilDiv(params.Tokens() * params.Heads(), kWarps), 1,
                                     ResidentBlocks(context, kernel, shape));
  Acc* partials = nullptr;
  if (params.HasWeightGrads()) {
    const int64_t count = shape.grid.x * kWarps * kNormedParts * params.head_dim;
    partials = context.Workspace<Acc>(count);
    context.Fill(partials, 0, count * sizeof(Acc));
  }
  Launch(context, kernel, shape, partials, params);
  if (partials) SumWeightGrads(context, params, partials, shape.grid.x * kWarps);
}

template <typename T, bool kNarrow>
void LaunchForMode(Context& context, const Params& params) {
  if (params.has_tables) return LaunchVectorised<T, Mode::kTables, kNarrow>(context, params);
  if (params.HasWeightGrads()) {
    return LaunchVectorised<T, Mode::kNormBackward, kNarrow>(context, params);
  }
  if (params.HasNorm()) return LaunchVectorised<T, Mode::kNorm, kNarrow>(context, params);
  if (params.ratio != 0) return LaunchVectorised<T, Mode::kGeometric, kNarrow>(context, params);
  LaunchVectorised<T, Mode::kFrequencies, kNarrow>(context, params);
}

// The kernels differ in their last bits. This chooses by the heads' size alone, whatever the call's
// size and the sources' strides are.
template <typename T>
void RotateInvariantly(Context& context, Params params) {
  if ((params.pairs | params.head_dim) % rope_vectorised::WidthOf<T>(/*narrow=*/false) == 0) {
    for (rope::Part& part : params.parts) {
      auto& [data, batch, step, head, channel] = part.source;
      const TokenView view =
          WithVectors(context, {{data, params.dtype}, batch, step, head, channel},
                      params.batch_size, params.seq_len, part.heads, params.head_dim);
      part.source = {view.values.data, view.batch_stride, view.step_stride, view.head_stride,
                     view.channel_stride};
    }
  }
  CanVectorise<T>(params, /*narrow=*/false) ? LaunchForMode<T, false>(context, params)
                                            : LaunchGeneral<T>(context, params);
}

template <typename T>
void Rotate(Context& context, const Params& params) {
  if constexpr (!std::is_same_v<T, double>) {
    if (!params.backward && Options::Get().batch_invariant)
      return RotateInvariantly<T>(context, params);
    const bool wide = CanVectorise<T>(params, /*narrow=*/false);
    if ((!wide || IsSmall(params)) && CanVectorise<T>(params, /*narrow=*/true)) {
      return SuitsSmallKernel(params) ? LaunchSmall<T>(context, params, wide)
                                      : LaunchForMode<T, true>(context, params);
    }
    if (wide) return LaunchForMode<T, false>(context, params);
  }
  LaunchGeneral<T>(context, params);
}

void RunRope(Context& context, rope::Problem problem) {
  Params& params = problem.params;
  if (Elements(params) == 0) {
    for (const FloatPointer& grad : params.weight_grads) {
      if (grad) context.Fill(grad.data, 0, params.head_dim * SizeOf(grad.dtype));
    }
    return;
  }
  if (!problem.many_frequencies.empty())
    params.inv_freq = Upload(context, problem.many_frequencies);
  DispatchFloating(params.dtype, [&](auto type) { Rotate<decltype(type)>(context, params); });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedQkvRope, RunRope, rope::Describe)
SEQFUSE_DEFINE_KERNELS(FusedRope, RunRope, rope::Describe)
SEQFUSE_DEFINE_KERNELS(FusedRotaryPositionEmbedding, RunRope, rope::Describe)

}  // namespace seqfuse::gpu
