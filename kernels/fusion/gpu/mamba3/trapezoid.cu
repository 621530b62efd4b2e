// Mamba-3's trapezoid weights on the GPU. common/mamba3/trapezoid.h has the maths.
//
// Dense tensors are taken as one long row, so that a thread has aligned vectors at any length. It
// reads its neighbour's one value from the cache.
#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/sequence/spans.h"
#include "kernels/fusion/common/mamba3/trapezoid.h"

namespace seqfuse::gpu {
namespace {

using namespace seqfuse::mamba3;

constexpr int kThreads = 256;
constexpr int kWidth = 4;
constexpr int kNearPadding = -1;

// No product is fused into the sum, so that a token has the same bits in either kernel.
__device__ float Factor(const Trapezoid<float>& own, float later) {
  return __fadd_rn(own.Gamma(), later);
}

// One token in any layout and dtypes.
__device__ __noinline__ void RunToken(const TrapezoidProblem& p, const Spans& spans,
                                      int64_t index) {
  const int64_t row = index / p.seq_len;
  const Coord coord{row / p.heads, index % p.seq_len, row % p.heads};
  if (spans.IsPadding(coord.step)) {
    for (const TokenView& output : p.outputs) output.Store(coord, 0, 0.0f);
    return;
  }
  const Span span = spans.Around(coord.batch, coord.step);
  const auto at = [&](int offset) {
    return Trapezoid<float>(p.trap.Load<float>(coord, offset) + spans.NanIfInvalid(),
                            p.dt.Load<float>(coord, offset));
  };
  const Trapezoid<float> own = at(0);
  if (p.backward) {
    const float g = p.dfactor.Load<float>(coord, 0) + p.dgamma.Load<float>(coord, 0);
    const float earlier = coord.step > span.first ? p.dfactor.Load<float>(coord, -1) : 0;
    p.outputs[0].Store(coord, 0, own.DtGrad(g, earlier));
    p.outputs[1].Store(coord, 0, own.TrapGrad(g, earlier));
  } else {
    p.outputs[0].Store(coord, 0, Factor(own, coord.step + 1 < span.last ? at(1).ForEarlier() : 0));
    p.outputs[1].Store(coord, 0, own.Gamma());
  }
}

__global__ void __launch_bounds__(kThreads)
    RunTokens(const __grid_constant__ TrapezoidProblem p, const __grid_constant__ Spans spans,
              int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) RunToken(p, spans, index);
}

// Bit i says whether a sequence starts at the thread's token i, for i up to kWidth. If any of
// these tokens is padding, it returns kNearPadding.
__device__ __forceinline__ int FindStarts(const Spans& spans, int64_t index, int64_t count) {
  int64_t step =
      count <= UINT32_MAX ? uint32_t(index) % uint32_t(spans.seq_len) : index % spans.seq_len;
  Span span = spans.Around(0, step);
  int starts = step == span.first;
  if (span.last - step > kWidth) return starts;
  if (spans.IsPadding(min(step + kWidth, spans.seq_len - 1))) return kNearPadding;
  for (int i = 1; i <= kWidth; ++i) {
    if (++step < span.last) continue;
    if (step == spans.seq_len) step = 0;
    span = spans.Around(0, step);
    starts |= 1 << i;
  }
  return starts;
}

// Trap is the type of trap and its gradient, and T that of the others.
template <typename Trap, typename T, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    RunVectors(const __grid_constant__ TrapezoidProblem p, const __grid_constant__ Spans spans,
               int64_t count) {
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kWidth;
  if (index + kWidth > count) {
    for (int64_t rest = index; rest < count; ++rest) RunToken(p, spans, rest);
    return;
  }
  using Vector = AlignedVector<T, kWidth>;
  const auto pointer = [&](const TokenView& view) {
    return static_cast<T*>(view.values.data) + index;
  };
  const Trap* traps = static_cast<const Trap*>(p.trap.values.data) + index;
  float trap[kWidth + 1], dt[kWidth + 1], dfactor[kWidth + 1], dgamma[kWidth], outputs[2][kWidth];
  const auto trap_vector = AlignedVector<Trap, kWidth>::LoadInput(traps);
  const Vector dt_vector = Vector::LoadInput(pointer(p.dt));
  if constexpr (kBackward) {
    const Vector dfactor_vector = Vector::LoadInput(pointer(p.dfactor)),
                 dgamma_vector = Vector::LoadInput(pointer(p.dgamma));
    dfactor[0] = pointer(p.dfactor)[index > 0 ? -1 : 0];
    dfactor_vector.Widen(dfactor + 1);
    dgamma_vector.Widen(dgamma);
  } else {
    const int next = index + kWidth < count ? kWidth : 0;
    trap[kWidth] = traps[next];
    dt[kWidth] = pointer(p.dt)[next];
  }
  const int starts = FindStarts(spans, index, count);
  if (starts == kNearPadding) {
    for (int i = 0; i < kWidth; ++i) RunToken(p, spans, index + i);
    return;
  }
  const float nan_if_invalid = spans.NanIfInvalid();
  trap_vector.Widen(trap);
  dt_vector.Widen(dt);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const Trapezoid<float> own(trap[i] + nan_if_invalid, dt[i]);
    if constexpr (kBackward) {
      const float g = dfactor[i + 1] + dgamma[i], earlier = starts >> i & 1 ? 0 : dfactor[i];
      outputs[0][i] = own.DtGrad(g, earlier);
      outputs[1][i] = own.TrapGrad(g, earlier);
    } else {
      const float later = Trapezoid<float>(trap[i + 1], dt[i + 1]).ForEarlier();
      outputs[0][i] = Factor(own, starts >> i & 2 ? 0 : later);
      outputs[1][i] = own.Gamma();
    }
  }
  using Second = std::conditional_t<kBackward, Trap, T>;
  Vector::Round(outputs[0]).Store(pointer(p.outputs[0]));
  AlignedVector<Second, kWidth>::Round(outputs[1])
      .Store(static_cast<Second*>(p.outputs[1].values.data) + index);
}

bool HasVectors(const TrapezoidProblem& p) {
  const auto fits = [&](const TokenView& view, DType dtype) {
    const TokenView& dense = p.outputs[0];
    return view.values.dtype == dtype && view.batch_stride == dense.batch_stride &&
           view.head_stride == dense.head_stride && view.step_stride == dense.step_stride &&
           reinterpret_cast<uintptr_t>(view.values.data) % (kWidth * SizeOf(dtype)) == 0;
  };
  const DType trap = p.trap.values.dtype, dtype = p.dt.values.dtype;
  return (dtype == trap || dtype == DType::kFloat32) && fits(p.trap, trap) && fits(p.dt, dtype) &&
         (!p.backward || (fits(p.dfactor, dtype) && fits(p.dgamma, dtype)));
}

void RunTrapezoid(Context& context, const TrapezoidProblem& p) {
  for (const TokenView& view : {p.trap, p.dt})
    RejectFloat64(view.values.dtype, "trap and dt", "one is");
  const Spans spans = SpansOf(context, p.packed, p.batch_size, p.seq_len);
  const int64_t count = p.batch_size * p.heads * p.seq_len;
  if (count == 0) return;
  if (!HasVectors(p))
    return Launch(context, RunTokens, {GridOf(CeilDiv(count, kThreads)), dim3(kThreads)}, p, spans,
                  count);
  DispatchFloating</*kWithDouble=*/false>(p.trap.values.dtype, [&](auto type) {
    using Trap = decltype(type);
    const auto wide = p.backward ? RunVectors<Trap, float, true> : RunVectors<Trap, float, false>;
    const auto same = p.backward ? RunVectors<Trap, Trap, true> : RunVectors<Trap, Trap, false>;
    Launch(context, p.dt.values.dtype == DType::kFloat32 ? wide : same,
           {GridOf(CeilDiv(count, kThreads * kWidth)), dim3(kThreads)}, p, spans, count);
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedTrapezoidWeights, RunTrapezoid, mamba3::Describe)
SEQFUSE_DEFINE_KERNEL(BwdDtrapDdt, RunTrapezoid, mamba3::Describe)

}  // namespace seqfuse::gpu
