// Runs common/rwkv7/token_shift.h on the GPU. A thread stays with a few channels, so that it keeps
// their mu and the sums of its gradient, and takes every `rows`-th span.
#include "kernels/funcs/aligned_vector.h"
#include "kernels/funcs/fast_divisor.h"
#include "kernels/funcs/reduce.cuh"
#include "kernels/fusion/common/rwkv7/token_shift.h"

namespace seqfuse::gpu {
namespace {

using rwkv7::kMostMixes;
using rwkv7::ShiftProblem;

constexpr int kThreads = 128;

// With T as void it moves one channel of any dtype and layout.
template <typename T, int kCount>
struct Channels {
  using Acc = float;
  static constexpr int kWidth = kCount;
  using Fetched = AlignedVector<std::conditional_t<std::is_void_v<T>, float, T>, kWidth>;

  int64_t first;

  __device__ Fetched Fetch(const TokenView& view, const Site& site) const {
    if constexpr (std::is_void_v<T>) {
      return {BitCast<uint32_t>(view.Load<float>(site, first))};
    } else {
      return view ? Fetched::LoadInput(view.At<T>(site) + first) : Fetched::Zero();
    }
  }

  __device__ void Widen(const Fetched& fetched, float* to) const { fetched.Widen(to); }

  __device__ void Put(const TokenView& view, const Site& site, const float* from) const {
    if constexpr (std::is_void_v<T>) {
      Store(view, site, from);
    } else {
      Fetched::Round(from).Store(view.At<T>(site) + first);
    }
  }

  __device__ void Load(const TokenView& view, const Site& site, float* to) const {
    view.LoadSome<kWidth>(site, first, to);
  }

  __device__ void Store(const TokenView& view, const Site& site, const float* from) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) view.Store(site, first + i, from[i]);
  }
};

struct Layout {
  Spans spans;
  int64_t span, rows;
  float* partials;  // [rows, kMixes, channels]
};

template <typename Mover, int kMixes, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    Shift(const __grid_constant__ ShiftProblem p, const __grid_constant__ Layout layout) {
  constexpr int kWidth = Mover::kWidth, kAhead = kBackward && kMixes > 1 ? 2 : 4;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x,
                columns = p.channels / kWidth;
  const int64_t row = thread / columns, slots = layout.spans.Slots(layout.span);
  if (row >= layout.rows) return;
  const Mover mover{thread % columns * kWidth};
  const rwkv7::Shifter<Mover, kMixes, kAhead> shifter(p, mover, layout.spans.Spoiled());
  float mu_grads[kMixes][kWidth] = {};
  for (int64_t slot = row; slot < slots; slot += layout.rows) {
    const Span span = layout.spans.AtSlot(slot, layout.span);
    if (span.Exists()) kBackward ? shifter.Backward(span, mu_grads) : shifter.Forward(span);
  }
  if constexpr (kBackward) {
#pragma unroll
    for (int i = 0; i < kMixes * kWidth; ++i) {
      layout.partials[(row * kMixes + i / kWidth) * p.channels + mover.first + i % kWidth] =
          mu_grads[i / kWidth][i % kWidth];
    }
  }
}

template <typename Mover, int kMixes>
void LaunchShift(Context& context, const ShiftProblem& p, const Spans& spans) {
  const auto kernel = p.backward ? Shift<Mover, kMixes, true> : Shift<Mover, kMixes, false>;
  LaunchShape shape{dim3(1), dim3(kThreads)};
  const int64_t columns = p.channels / Mover::kWidth;
  const int64_t most_rows =
      std::max<int64_t>(ResidentBlocks(context, kernel, shape) * kThreads / columns, 1);
  // Long spans read less twice, and short ones even the threads' work out.
  Layout layout{spans,
                std::clamp<int64_t>(p.batch_size * p.seq_len / most_rows / 8 / 4 * 4, 4, 32)};
  layout.rows = std::min(most_rows, spans.Slots(layout.span));
  if (!p.backward) {  // writes are faster from short-lived blocks, which stay close together
    layout.span = std::min<int64_t>(layout.span, 16), layout.rows = spans.Slots(layout.span);
  }
  if (p.backward) layout.partials = context.Workspace<float>(layout.rows * kMixes * p.channels);
  shape.grid = GridOf(CeilDiv(layout.rows * columns, kThreads));
  if (layout.rows > 0) Launch(context, kernel, shape, p, layout);
  if (!p.backward) return;
  SumTargets<kMixes> targets;
  std::copy_n(p.mu_grads, kMixes, targets.vectors);
  SumPartials(context, layout.partials, layout.rows, p.channels, targets);
}

// The forward pass of a plain call, with a thread for each 16 bytes of x. It has nothing to set up.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    ShiftPlainly(const __grid_constant__ ShiftProblem p, FastDivisor columns, FastDivisor steps,
                 uint32_t count) {
  constexpr int kWidth = kWidestAccess / sizeof(T);
  using Vector = AlignedVector<T, kWidth>;
  const uint32_t at = blockIdx.x * kThreads + threadIdx.x;
  if (at >= count) return;
  const auto [token, column] = columns.Divide(at);
  const auto [batch, step] = steps.Divide(token);
  const T* from = p.x.At<T>({batch, step, 0}) + column * kWidth;
  const Vector own = Vector::LoadInput(from);
  Vector earlier = Vector::Zero(), mus[kMostMixes];
  if (step > 0 || p.previous)
    earlier = Vector::LoadInput(step > 0 ? from - p.x.step_stride
                                         : p.previous.At<T>({batch, 0, 0}) + column * kWidth);
#pragma unroll
  for (int mix = 0; mix < kMostMixes; ++mix) {
    if (mix < p.mixes) mus[mix] = Vector::LoadInput(p.mus[mix].At<T>({}) + column * kWidth);
  }
  float x[kWidth], before[kWidth], mixed[kWidth];
  own.Widen(x), earlier.Widen(before);
#pragma unroll
  for (int mix = 0; mix < kMostMixes; ++mix) {
    if (mix == p.mixes) break;
    mus[mix].Widen(mixed);
    for (int c = 0; c < kWidth; ++c) mixed[c] = x[c] + (before[c] - x[c]) * mixed[c];
    Vector::Round(mixed).Store(p.mixed[mix].At<T>({}) + uint64_t{at} * kWidth);
  }
  if (step == p.seq_len - 1) own.Store(p.last.At<T>({batch, 0, 0}) + column * kWidth);
}

// Returns false if the call is not plain.
template <typename T>
bool LaunchPlainly(const Context& context, const ShiftProblem& p) {
  constexpr int kWidth = kWidestAccess / sizeof(T);
  const auto is_plain = [&](const TokenView& view) {
    return !view || (view.values.dtype == p.dtype && view.HasVectors(kWidestAccess));
  };
  const int64_t count = p.batch_size * p.seq_len * p.channels / kWidth;
  if (p.backward || p.packed || p.channels % kWidth || count == 0 || count > (1 << 30))
    return false;
  // With one mix, reading x twice costs a large call more than the set-up does.
  if (p.mixes == 1 && count > (1 << 19)) return false;
  if (!is_plain(p.x) || !is_plain(p.previous) || !std::all_of(p.mus, p.mus + kMostMixes, is_plain))
    return false;
  for (int mix = 0; mix < p.mixes; ++mix) {
    if (!p.mus[mix]) return false;
  }
  Launch(context, ShiftPlainly<T>, {dim3(CeilDiv(count, kThreads)), dim3(kThreads)}, p,
         FastDivisor(p.channels / kWidth), FastDivisor(p.seq_len), uint32_t(count));
  return true;
}

template <typename T, int kMixes>
void LaunchFor(Context& context, const ShiftProblem& p, const Spans& spans) {
  constexpr int kWidth =
      kMixes > 1 ? 4 : kWidestAccess / sizeof(T);  // six mixes fill the registers
  bool vectorised = p.channels % kWidth == 0 && p.x.HasVectors(kWidth * sizeof(T));
  for (const TokenView& view : p.mixed) vectorised &= view.HasVectors(kWidth * sizeof(T));
  vectorised ? LaunchShift<Channels<T, kWidth>, kMixes>(context, p, spans)
             : LaunchShift<Channels<void, 1>, kMostMixes>(context, p, spans);
}

void RunShift(Context& context, const ShiftProblem& p) {
  DispatchFloating(p.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (std::is_same_v<T, double>) {
      throw TypeError("x must be float32, float16 or bfloat16 on the GPU, but is float64");
    } else if (p.channels > 0 && !LaunchPlainly<T>(context, p)) {
      const Spans spans = SpansOf(context, p.packed, p.batch_size, p.seq_len);
      (p.mixes == 1 ? LaunchFor<T, 1> : LaunchFor<T, kMostMixes>)(context, p, spans);
    }
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNEL(FusedTokenShift, RunShift, rwkv7::Describe)
SEQFUSE_DEFINE_KERNEL(FusedTokenShiftGrad, RunShift, rwkv7::Describe)

}  // namespace seqfuse::gpu
