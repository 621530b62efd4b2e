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

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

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

// A block takes a warp's width of columns, in one row for each of its warps.
struct Layout {
  Spans spans;
  int64_t span, rows;
  unsigned strips;  // blocks across the channels
  float* partials;  // [CeilDiv(rows, kWarps), kMixes, channels]
};

// Adds the warps' sums up, and stores them as row `band` of `partials`.
template <int kMixes, int kWidth>
__device__ void StoreSums(const float (&sums)[kMixes][kWidth], float* partials, int64_t band,
                          int64_t first_channel, int64_t channels) {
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
      partials[(band * kMixes + mix) * channels + first_channel + i] = sum;
    }
  }
}

template <typename Mover, int kMixes, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    Shift(const __grid_constant__ ShiftProblem p, const __grid_constant__ Layout layout) {
  constexpr int kWidth = Mover::kWidth, kAhead = kBackward && kMixes > 1 ? 2 : 4;
  const int64_t band = blockIdx.x / layout.strips, row = band * kWarps + threadIdx.x / kWarpSize;
  const int64_t first_channel = int64_t{blockIdx.x % layout.strips} * kWarpSize * kWidth;
  const Mover mover{first_channel + threadIdx.x % kWarpSize * kWidth};
  float mu_grads[kMixes][kWidth] = {};
  if (row < layout.rows && mover.first < p.channels) {
    const rwkv7::Shifter<Mover, kMixes, kAhead> shifter(p, mover, layout.spans.Spoiled());
    const int64_t slots = layout.spans.Slots(layout.span);
    for (int64_t slot = row; slot < slots; slot += layout.rows) {
      const Span span = layout.spans.AtSlot(slot, layout.span);
      if (span.Exists()) kBackward ? shifter.Backward(span, mu_grads) : shifter.Forward(span);
    }
  }
  if constexpr (kBackward) StoreSums(mu_grads, layout.partials, band, first_channel, p.channels);
}

template <typename Mover, int kMixes>
void LaunchShift(Context& context, const ShiftProblem& p, const Spans& spans) {
  const auto kernel = p.backward ? Shift<Mover, kMixes, true> : Shift<Mover, kMixes, false>;
  LaunchShape shape{dim3(1), dim3(kThreads)};
  Layout layout{spans};
  layout.strips = CeilDiv(p.channels, kWarpSize * Mover::kWidth);
  const int64_t most_rows =
      std::max<int64_t>(ResidentBlocks(context, kernel, shape) / layout.strips, 1) * kWarps;
  // Long spans read less twice, and short ones even the threads' work out.
  const int longest = !p.backward ? 16 : kMixes == 1 ? 8 : 64;
  layout.span = std::clamp<int64_t>(p.batch_size * p.seq_len / most_rows / 8 / 4 * 4, 4, longest);
  // Writes are faster from short-lived blocks, which stay close together, but sums need room.
  const int64_t slots = spans.Slots(layout.span);
  layout.rows = p.backward ? std::min(slots, most_rows) : slots;
  const int64_t bands = CeilDiv(layout.rows, kWarps);
  if (p.backward) layout.partials = context.Workspace<float>(bands * kMixes * p.channels);
  shape.grid = GridOf(bands * layout.strips);
  if (bands > 0) Launch(context, kernel, shape, p, layout);
  if (!p.backward) return;
  SumTargets<kMixes> targets;
  std::copy_n(p.mu_grads, kMixes, targets.vectors);
  SumPartials(context, layout.partials, bands, p.channels, targets);
}

// The tokens of a thread in ShiftPlainly. With one mix, reading x twice would show.
SEQFUSE_HOST_DEVICE constexpr int StepsOf(bool several_mixes) { return several_mixes ? 2 : 4; }

// The forward pass of a plain call, which has nothing to set up. A thread takes 16 bytes of each
// token in a run, for the mix `blockIdx.y`.
//
// Memory takes one stream of writes faster than several. So the mixes take turns on each stretch of
// x, `blockIdx.z`, which stays in L2 because their stores are marked to leave it first.
template <typename T, bool kSeveral>
__global__ void __launch_bounds__(kThreads)
    ShiftPlainly(const __grid_constant__ ShiftProblem p, FastDivisor columns, FastDivisor runs,
                 uint32_t count) {
  constexpr int kWidth = kWidestAccess / sizeof(T), kSteps = StepsOf(kSeveral);
  using Vector = AlignedVector<T, kWidth>;
  const int mix = kSeveral ? blockIdx.y : 0;
  const uint32_t at = (blockIdx.z * gridDim.x + blockIdx.x) * kThreads + threadIdx.x;
  if (at >= count) return;
  const auto [run, column] = columns.Divide(at);
  const auto [batch, index] = runs.Divide(run);
  const int step = index * kSteps, steps_left = int(p.seq_len) - step;
  const int64_t channel = int64_t{column} * kWidth;
  const T* from = p.x.At<T>({batch, step, 0}) + channel;
  Vector tokens[1 + kSteps] = {};  // from the token before the run on
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    if (i == 0 || i < steps_left) tokens[1 + i] = Vector::LoadInput(from + i * p.x.step_stride);
  }
  if (step > 0 || p.previous)
    tokens[0] = Vector::LoadInput(step > 0 ? from - p.x.step_stride
                                           : p.previous.At<T>({batch, 0, 0}) + channel);
  const Vector mu = Vector::LoadInput(p.mus[mix].At<T>({}) + channel);
  T* to = p.mixed[mix].At<T>({}) + p.mixed[0].Offset({batch, step, 0}) + channel;
#pragma unroll
  for (int i = 0; i < kSteps; ++i, to += p.channels) {
    float x[kWidth], before[kWidth], mixed[kWidth];
    tokens[1 + i].Widen(x), tokens[i].Widen(before), mu.Widen(mixed);
    for (int c = 0; c < kWidth; ++c) mixed[c] = x[c] + (before[c] - x[c]) * mixed[c];
    const Vector rounded = Vector::Round(mixed);
    kSeveral ? __stcs(reinterpret_cast<uint4*>(to), BitCast<uint4>(rounded)) : rounded.Store(to);
    if (i + 1 < steps_left) continue;
    if (mix == 0) tokens[1 + i].Store(p.last.At<T>({batch, 0, 0}) + channel);
    return;
  }
}

// A stretch of x takes a twelfth of L2. The floor keeps their number within a grid's z axis.
int BlocksInStretch(const Context& context) {
  const int bytes = DeviceAttribute(cudaDevAttrL2CacheSize, context.device.index) / 12;
  return std::max(bytes / (kThreads * StepsOf(true) * kWidestAccess), 256);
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
  if (!is_plain(p.x) || !is_plain(p.previous) || !std::all_of(p.mus, p.mus + kMostMixes, is_plain))
    return false;
  for (int mix = 0; mix < p.mixes; ++mix) {
    if (!p.mus[mix]) return false;
  }
  const bool several = p.mixes > 1;
  const int64_t columns = p.channels / kWidth, runs = CeilDiv(p.seq_len, StepsOf(several)),
                threads = p.batch_size * runs * columns, blocks = CeilDiv(threads, kThreads);
  const int64_t stretches = several ? CeilDiv(blocks, BlocksInStretch(context)) : 1;
  Launch(context, several ? ShiftPlainly<T, true> : ShiftPlainly<T, false>,
         {dim3(CeilDiv(blocks, stretches), p.mixes, stretches), dim3(kThreads)}, p,
         FastDivisor(columns), FastDivisor(runs), uint32_t(threads));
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
