// Runs common/rwkv7/token_shift.h on the GPU. A thread stays with a few channels, so that it keeps
// their mu and the sums of its gradient, and takes every `rows`-th span. The forward pass of a
// dense batch is a filter of two taps, which runs in the convolution's kernels instead.
#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/fusion/common/rwkv7/token_shift.h"
#include "kernels/fusion/gpu/conv/pool_step.cuh"

namespace seqfuse::gpu {
namespace {

using rwkv7::kMostMixes;
using rwkv7::ShiftProblem;

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

// A filter for SlideWindow and StepPool, with an output for each mix.
template <typename T, bool kSeveralMixes>
struct ShiftFilter {
  using Problem = ShiftProblem;
  using Element = T;
  using Vector = WidestVector<T>;
  static constexpr bool kSeveral = kSeveralMixes;
  static constexpr int kWidth = kVectorWidth<T>, kHistory = 1;
  static constexpr int kSteps = kSeveral ? 2 : 4;  // with one mix, reading x twice would show

  const Vector mu;

  __device__ ShiftFilter(const Problem& p, int64_t channel, int mix)
      : mu(Vector::LoadInput(p.mus[mix].At<T>({}) + channel)) {}

  __device__ void Apply(const Problem&, const float (&window)[2][kWidth], float* mixed) const {
    const auto& [before, x] = window;
    mu.Widen(mixed);
    for (int c = 0; c < kWidth; ++c) mixed[c] = x[c] + (before[c] - x[c]) * mixed[c];
  }

  __device__ static const TokenView& Output(const Problem& p, int mix) { return p.mixed[mix]; }

  __device__ static void LoadInitial(const Problem& p, int64_t row, int64_t channel,
                                     Vector* history) {
    if (p.initial) *history = Vector::LoadInput(p.initial.At<T>({row, 0, 0}) + channel);
  }

  __device__ static void StoreFinal(const Problem& p, int64_t batch, int64_t channel,
                                    const Vector* history) {
    history->Store(p.final.At<T>({batch, 0, 0}) + channel);
  }
};

// Whether this is a forward pass whose mus are aligned and of x's dtype.
bool IsFilter(const ShiftProblem& p) {
  return !p.backward && std::all_of(p.mus, p.mus + p.mixes, [&](const TokenView& mu) {
    return mu && mu.values.dtype == p.dtype && mu.HasVectors(kWidestAccess);
  });
}

template <typename T>
bool LaunchFilter(const Context& context, const ShiftProblem& p) {
  return p.mixes > 1 ? LaunchSlideWindow<ShiftFilter<T, true>>(context, p, p.mixes)
                     : LaunchSlideWindow<ShiftFilter<T, false>>(context, p);
}

// With T as void it moves one channel of any dtype and layout.
template <typename T, int kCount>
struct Channels {
  using Acc = float;
  static constexpr int kWidth = kCount;
  using Raw = AlignedVector<std::conditional_t<std::is_void_v<T>, float, T>, kWidth>;

  int64_t first;

  __device__ Raw LoadRaw(const TokenView& view, const Coord& coord) const {
    if constexpr (std::is_void_v<T>) {
      return {BitCast<uint32_t>(view.Load<float>(coord, first))};
    } else {
      return view ? Raw::LoadInput(view.At<T>(coord) + first) : Raw::Zero();
    }
  }

  __device__ void Widen(const Raw& raw, float* to) const { raw.Widen(to); }

  __device__ void StoreRaw(const TokenView& view, const Coord& coord, const float* from) const {
    if constexpr (std::is_void_v<T>) {
      Store(view, coord, from);
    } else {
      Raw::Round(from).Store(view.At<T>(coord) + first);
    }
  }

  __device__ void Load(const TokenView& view, const Coord& coord, float* to) const {
    view.LoadSome<kWidth>(coord, first, to);
  }

  __device__ void Store(const TokenView& view, const Coord& coord, const float* from) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) view.Store(coord, first + i, from[i]);
  }
};

// A block takes a warp's width of columns, in one row for each of its warps.
struct Layout {
  int64_t span, rows;
  unsigned strips;  // blocks across the channels
  float* partials;  // [CeilDiv(rows, kWarps), kMixes, channels]
};

// Adds the warps' sums up into [kMixes, channels].
template <int kMixes, int kWidth>
__device__ void StoreSums(const float (&sums)[kMixes][kWidth], int64_t first_channel,
                          int64_t channels, float* to) {
  constexpr int kAcross = kWarpSize * kWidth;
  __shared__ float shared[kWarps][kAcross];
#pragma unroll
  for (int mix = 0; mix < kMixes; ++mix) {
    if (mix > 0) __syncthreads();
#pragma unroll
    for (int c = 0; c < kWidth; ++c)
      shared[threadIdx.x / kWarpSize][threadIdx.x % kWarpSize * kWidth + c] = sums[mix][c];
    __syncthreads();
    for (int i = threadIdx.x; i < kAcross && first_channel + i < channels; i += kThreads) {
      float sum = 0;
      for (const auto& row : shared) sum += row[i];
      to[mix * channels + first_channel + i] = sum;
    }
  }
}

template <typename Mover, int kMixes, bool kMasked, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    Shift(const __grid_constant__ ShiftProblem p, const __grid_constant__ Layout layout) {
  constexpr int kWidth = Mover::kWidth, kAhead = kBackward && kMixes > 1 ? 2 : 4;
  const int64_t band = blockIdx.x / layout.strips, row = band * kWarps + threadIdx.x / kWarpSize;
  const int64_t first_channel = int64_t{blockIdx.x % layout.strips} * kWarpSize * kWidth;
  const Mover mover{first_channel + threadIdx.x % kWarpSize * kWidth};
  float mu_grads[kMixes][kWidth] = {};
  if (row < layout.rows && mover.first < p.channels) {
    const rwkv7::Shifter<Mover, kMixes, kAhead, kMasked> shifter(p, mover);
    const int64_t slots = p.spans.Slots(layout.span);
    for (int64_t slot = row; slot < slots; slot += layout.rows) {
      const Span span = p.spans.AtSlot(slot, layout.span);
      if (span.Exists()) kBackward ? shifter.Backward(span, mu_grads) : shifter.Forward(span);
    }
  }
  if constexpr (kBackward) {
    LaunchDependents();
    StoreSums(mu_grads, first_channel, p.channels, layout.partials + band * kMixes * p.channels);
  }
}

template <typename Mover, int kMixes, bool kMasked>
void LaunchShift(Context& context, const ShiftProblem& p) {
  const auto kernel =
      p.backward ? Shift<Mover, kMixes, kMasked, true> : Shift<Mover, kMixes, kMasked, false>;
  LaunchShape shape{dim3(1), dim3(kThreads)};
  Layout layout{};
  layout.strips = CeilDiv(p.channels, kWarpSize * Mover::kWidth);
  const int64_t most_rows =
      std::max<int64_t>(ResidentBlocks(context, kernel, shape) / layout.strips, 1) * kWarps;
  // Long spans read less twice, and short ones even the threads' work out.
  const int longest = !p.backward ? 16 : kMixes == 1 ? 8 : 64;
  layout.span = std::clamp<int64_t>(p.batch_size * p.seq_len / most_rows / 8 / 4 * 4, 4, longest);
  // Writes are faster from short-lived blocks, which stay close together, but sums need room.
  const int64_t slots = p.spans.Slots(layout.span);
  layout.rows = p.backward ? std::min(slots, most_rows) : slots;
  const int64_t bands = CeilDiv(layout.rows, kWarps);
  shape.grid = GridOf(bands * layout.strips);
  if (p.backward) layout.partials = context.Workspace<float>(bands * kMixes * p.channels);
  if (bands > 0) Launch(context, kernel, shape, p, layout);
  if (!p.backward) return;
  SumTargets<kMixes> targets;
  std::copy_n(p.mu_grads, kMixes, targets.vectors);
  SumPartials(context, layout.partials, bands, p.channels, targets);
}

template <typename T, int kMixes, bool kMasked>
void LaunchFor(Context& context, const ShiftProblem& p) {
  constexpr int kWidth =
      kMixes > 1 ? 4 : kWidestAccess / sizeof(T);  // six mixes fill the registers
  bool vectorised = p.channels % kWidth == 0 && p.x.HasVectors(kWidth * sizeof(T));
  for (const TokenView& view : p.mixed) vectorised &= view.HasVectors(kWidth * sizeof(T));
  vectorised ? LaunchShift<Channels<T, kWidth>, kMixes, kMasked>(context, p)
             : LaunchShift<Channels<void, 1>, kMostMixes, kMasked>(context, p);
}

void RunShift(Context& context, ShiftProblem p) {
  RejectFloat64(p.dtype, "x");
  if (p.channels == 0) return;
  DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
    using T = decltype(type);
    OpenWindows(context, p);
    if (IsFilter(p) && LaunchStepPool<ShiftFilter<T, true>>(context, p, p.mixes)) return;
    if (!IsFilter(p) || !LaunchFilter<T>(context, p)) {
      const auto unmasked = p.mixes == 1 ? LaunchFor<T, 1, false> : LaunchFor<T, kMostMixes, false>;
      (p.mask.data ? LaunchFor<T, kMostMixes, true> : unmasked)(context, p);
    }
    CloseWindows(context, p, p.Outputs());
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedTokenShift, RunShift, rwkv7::Describe)

}  // namespace seqfuse::gpu
