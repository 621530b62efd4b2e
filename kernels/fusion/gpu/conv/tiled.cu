// The causal convolution through tiles in shared memory, for any layout, mask and bounds. A block
// stays with a strip of channels and takes a span, or in the backward pass up to two. Once the tile
// is loaded, each warp slides a window over a run of its rows.
#include "kernels/funcs/core/fast_divisor.h"
#include "kernels/fusion/gpu/conv/launch.h"
#include "kernels/fusion/gpu/conv/tile.cuh"

namespace seqfuse::gpu {
namespace {

using namespace conv_tile;
using conv::Problem;

// Of the backward pass. Short-lived blocks stay close together in memory, but each leaves its sums.
constexpr int kSpansPerBlock = 2;

struct Layout {
  Order x_order, y_grad_order;
  FastDivisor strips;
  int64_t slots, bands;
  float *weight_partials, *bias_partials;  // [bands, channels, width] and [bands, channels]
};

// A thread's channels. kTaps is the width, except that kMostTaps serves any. A narrower filter
// takes its last taps. The others are skipped, since a weight of 0 would spread an infinity.
template <typename T, int kTaps>
class Lane {
 public:
  static constexpr int kCount = kLaneBytes / sizeof(T), kHalo = kTaps - 1;
  using Values = float[kCount];
  using Parameters = float[kTaps + 1][kStrip<T>];  // the bias comes last

  // The whole block calls this, and then synchronises.
  __device__ static void StageParameters(const Problem& p, int64_t first_channel, float nan,
                                         Parameters& staged) {
    if (threadIdx.x >= kStrip<T>) return;
    const int64_t channel = first_channel + threadIdx.x;
    float values[kTaps + 1] = {};
    const auto load = [&](auto type) {
      const auto* from = p.weight.At<decltype(type)>({}) + channel * p.weight.channel_stride;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int index = tap - (kTaps - p.width);
        values[tap] = from[(index < 0 ? 0 : index) * p.weight.step_stride];
      }
    };
    if (channel < p.channels) {
      const DType dtype = p.weight.values.dtype;
      if (dtype < DType::kFloat32) {
        dtype == DType::kBFloat16 ? load(BFloat16{}) : load(Float16{});
      } else {
        dtype == DType::kFloat32 ? load(float{}) : load(double{});
      }
      values[kTaps] = p.bias.Load<float>({}, channel);
    }
#pragma unroll
    for (int i = 0; i <= kTaps; ++i) staged[i][threadIdx.x] = values[i] + nan;
  }

  __device__ Lane(const Problem& p, int64_t first_channel, float nan)
      : p_(p),
        column_(threadIdx.x % kWarpSize * kCount),
        channel_(first_channel + column_),
        nan_(nan) {}

  __device__ void LoadParameters(const Parameters& staged) {
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) weights_[tap][c] = staged[tap][column_ + c];
      bias_[c] = staged[kTaps][column_ + c];
    }
  }

  __device__ void Forward(const Span& span, const Tile<T>& tile, const Row<T>* x) const {
    if (channel_ >= p_.channels) return;
    IsPlain(tile) ? ForwardRun<true>(span, tile, x) : ForwardRun<false>(span, tile, x);
    if (!p_.final || !span.Ends()) return;
    for (int slot = threadIdx.x / kWarpSize; slot < p_.width - 1; slot += kWarps) {
      Values last;
      Widen(x[tile.end - (p_.width - 1) + slot], last);
      for (float& value : last) value += nan_;
      StoreState(p_.final, span.sequence, slot, last);
    }
  }

  __device__ void Backward(const Span& span, const Tile<T>& tile, const Row<T>* x,
                           const Row<T>* y_grad) {
    const int first = FirstRow(), stop = StopRow(tile);
    if (channel_ >= p_.channels || (first > kHalo && first >= stop)) return;
    const bool starts = first == kHalo && span.Starts() && p_.initial_grad;
    const bool ends = first + kRun + kHalo > tile.end;
    if (IsPlain(tile) && !starts && !ends) return BackwardRun<true>(span, tile, x, y_grad, first);
    BackwardRun<false>(span, tile, x, y_grad, starts ? kTaps - p_.width : first);
  }

  __device__ void ZeroMasked(const TokenView& view, const Span& span) const {
    if (channel_ >= p_.channels) return;
    Values zeros;
    for (float& value : zeros) value = nan_ + 0;
#pragma unroll 1
    for (int64_t step = span.begin + threadIdx.x / kWarpSize; step < span.end; step += kWarps) {
      if (!p_.kept.Keeps(span.batch, step))
        Store(zeros, view.At<T>({span.batch, step, 0}) + channel_);
    }
  }

  // Adds the warps' sums up. The whole block calls this, with shared memory that is free.
  __device__ void StoreSums(const Layout& layout, int64_t band, Parameters* shared) const {
#pragma unroll
    for (int i = 0; i <= kTaps; ++i) {
      for (int c = 0; c < kCount; ++c)
        shared[threadIdx.x / kWarpSize][i][column_ + c] = sums_[i][c];
    }
    __syncthreads();
    const int64_t channel = channel_ - column_ + threadIdx.x, at = band * p_.channels + channel;
    if (threadIdx.x >= kStrip<T> || channel >= p_.channels) return;
    for (int index = 0; index <= p_.width; ++index) {
      float sum = nan_ + 0;
      for (int warp = 0; warp < kWarps; ++warp)
        sum += shared[warp][kTaps - p_.width + index][threadIdx.x];
      (index < p_.width ? layout.weight_partials[at * p_.width + index]
                        : layout.bias_partials[at]) = sum;
    }
  }

 private:
  using Vector = AlignedVector<T, kCount>;

  __device__ static int FirstRow() { return kHalo + threadIdx.x / kWarpSize * kRun; }

  __device__ static int StopRow(const Tile<T>& tile) {
    return FirstRow() + kRun < kHalo + tile.own ? FirstRow() + kRun : kHalo + tile.own;
  }

  // A plain run stores whole vectors at consecutive steps, and in the backward pass lies inside its
  // sequence. Its loop is unrolled, so that the windows need not move.
  __device__ bool IsPlain(const Tile<T>& tile) const {
    return !tile.HasGaps() && p_.channels % kCount == 0;
  }

  template <bool kPlain>
  __device__ void ForwardRun(const Span& span, const Tile<T>& tile, const Row<T>* x) const {
    constexpr int kUnroll = kPlain ? kTaps : 1;
    const int first = FirstRow(), stop = StopRow(tile);
    T* const y = p_.y.At<T>({span.batch, 0, 0}) + channel_;
    T* next = kPlain ? y + tile.StepOf(first) * p_.channels : nullptr;
    Values window[kTaps];
    OpenWindow(x, first, window);
#pragma unroll kUnroll
    for (int row = first; row < first + kRun; ++row) {
      if (row >= stop) break;
      Values z;
      Slide(x[row], window);
      Convolve(window, z);
      if (p_.silu) {
        for (float& value : z) value = conv::Silu(value);
      }
      kPlain ? StoreNext(z, next) : Store(z, y + tile.StepOf(row) * p_.channels);
    }
  }

  // A token's gradient is complete kHalo rows later, so a warp goes that far past its run. It
  // stores the gradients from the row `first_done` on, which may be one of the initial state.
  template <bool kPlain>
  __device__ void BackwardRun(const Span& span, const Tile<T>& tile, const Row<T>* x,
                              const Row<T>* y_grad, int first_done) {
    constexpr int kUnroll = kPlain && kTaps <= 4 ? kRun + kHalo : 1;
    const int first = FirstRow(), stop = kPlain ? first + kRun : StopRow(tile);
    T* const x_grad = p_.x_grad.At<T>({span.batch, 0, 0}) + channel_;
    T* next = kPlain ? x_grad + tile.StepOf(first) * p_.channels : nullptr;
    Values window[kTaps], pending[kTaps] = {};
    OpenWindow(x, first, window);
#pragma unroll kUnroll
    for (int i = 0; i < kRun + kHalo; ++i) {
      const int row = first + i, done = row - kHalo;
      if (!kPlain && done >= stop) break;
      Slide(x[row], window);
      if (kPlain || row < tile.end) {
        Values z, z_grad;
        Widen(y_grad[row], z_grad);
        if (p_.silu) {
          Convolve(window, z);
          for (int c = 0; c < kCount; ++c) z_grad[c] *= conv::SiluSlope(z[c]);
        }
        ForTaps([&](int tap, int c) { pending[tap][c] += weights_[tap][c] * z_grad[c]; });
        if (kPlain ? i < kRun : row < stop) {
          ForTaps([&](int tap, int c) { sums_[tap][c] += window[tap][c] * z_grad[c]; });
          for (int c = 0; c < kCount; ++c) sums_[kTaps][c] += z_grad[c];
        }
      }
      if constexpr (kPlain) {
        if (i >= kHalo) StoreNext(pending[0], next);
      } else if (done >= first_done) {
        const int slot = tile.FinalSlot(done, p_.width);
        if (slot >= 0 && p_.final) AddFinalGrad(span.sequence, slot, pending[0]);
        if (done >= kHalo) {
          Store(pending[0], x_grad + tile.StepOf(done) * p_.channels);
        } else {
          for (float& value : pending[0]) value += nan_;
          StoreState(p_.initial_grad, span.sequence, tile.InitialSlot(done, p_.width), pending[0]);
        }
      }
      Shift(pending);
      for (float& value : pending[kHalo]) value = 0;
    }
  }

  __device__ static void Shift(Values (&rows)[kTaps]) {
#pragma unroll
    for (int tap = 0; tap < kHalo; ++tap) {
      for (int c = 0; c < kCount; ++c) rows[tap][c] = rows[tap + 1][c];
    }
  }

  template <typename Action>
  __device__ void ForTaps(const Action& action) const {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (kTaps == conv::kMostTaps && tap < kTaps - p_.width) continue;
#pragma unroll
      for (int c = 0; c < kCount; ++c) action(tap, c);
    }
  }

  __device__ void Widen(const Row<T>& row, float* to) const {
    Vector::Load(row + column_).Widen(to);
  }

  __device__ void OpenWindow(const Row<T>* x, int first, Values (&window)[kTaps]) const {
#pragma unroll
    for (int tap = 1; tap < kTaps; ++tap) Widen(x[first - kTaps + tap], window[tap]);
  }

  __device__ void Slide(const Row<T>& row, Values (&window)[kTaps]) const {
    Shift(window);
    Widen(row, window[kHalo]);
  }

  __device__ void Convolve(const Values (&window)[kTaps], Values& z) const {
    for (int c = 0; c < kCount; ++c) z[c] = bias_[c];
    ForTaps([&](int tap, int c) { z[c] = fmaf(weights_[tap][c], window[tap][c], z[c]); });
  }

  __device__ void StoreNext(const Values& values, T*& to) const {
    __stwb(reinterpret_cast<uint2*>(to), BitCast<uint2>(Vector::Round(values)));
    to += p_.channels;
  }

  __device__ void Store(const Values& values, T* to) const {
    if (p_.channels % kCount == 0) return StoreNext(values, to);
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      if (channel_ + c < p_.channels) to[c] = T(values[c]);
    }
  }

  __device__ void StoreState(const TokenView& view, int64_t sequence, int slot,
                             const Values& values) const {
    T* to = view.At<T>({sequence, slot, 0}) + channel_ * view.channel_stride;
#pragma unroll
    for (int c = 0; c < kCount; ++c, to += view.channel_stride) {
      if (channel_ + c < p_.channels) *to = T(values[c]);
    }
  }

  __device__ void AddFinalGrad(int64_t sequence, int slot, Values& values) const {
    const T* from = p_.final.At<T>({sequence, slot, 0}) + channel_ * p_.final.channel_stride;
#pragma unroll
    for (int c = 0; c < kCount; ++c, from += p_.final.channel_stride) {
      if (channel_ + c < p_.channels) values[c] += *from;
    }
  }

  const Problem& p_;
  const int column_;
  const int64_t channel_;
  const float nan_;  // if the bounds are bad, and else -0
  Values weights_[kTaps], bias_, sums_[kTaps + 1] = {};
};

template <typename T, int kTaps, bool kBackward>
struct SharedMemory {
  using Parameters = typename Lane<T, kTaps>::Parameters;

  union {
    // Of x, and in the backward pass of y's gradient.
    TileMemory<T, kSpan + (1 + kBackward) * (kTaps - 1)> tiles[1 + kBackward];
    Parameters sums[kBackward ? kWarps : 1];
  };
  Parameters parameters;

  __device__ static SharedMemory& OfBlock() {
    return *reinterpret_cast<SharedMemory*>(DynamicShared());
  }
};

// A block takes one span.
template <typename T, int kTaps>
__global__ void __launch_bounds__(kThreads, 5)
    ConvolveTile(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  using Own = Lane<T, kTaps>;
  auto& shared = SharedMemory<T, kTaps, false>::OfBlock();
  auto& x = shared.tiles[0];
  const auto [slot, strip] = layout.strips.Divide(blockIdx.x);
  const int64_t first_channel = int64_t{strip} * kStrip<T>;
  const Span span = p.spans.AtSlot(slot, kSpan);
  if (!span.Exists()) return;
  const float nan = p.NanIfInvalid();

  const Tile<T> tile(p, span, Own::kHalo, first_channel);
  tile.LoadTokens(p.x, layout.x_order, tile.first_token, Own::kHalo + tile.own, x);
  Own::StageParameters(p, first_channel, nan, shared.parameters);
  tile.Transpose(p.x, layout.x_order, tile.first_token, Own::kHalo + tile.own, x);
  tile.LoadInitial(span.sequence, x.rows);
  CpAsyncWaitAll();
  __syncthreads();

  Own lane(p, first_channel, nan);
  lane.LoadParameters(shared.parameters);
  lane.Forward(span, tile, x.rows);
  if (tile.own < span.end - span.begin) lane.ZeroMasked(p.y, span);
}

template <typename T, int kTaps>
__global__ void __launch_bounds__(kThreads, kTaps <= 4 ? 3 : 2)
    ConvolveTilesBackward(const __grid_constant__ Problem p,
                          const __grid_constant__ Layout layout) {
  using Own = Lane<T, kTaps>;
  auto& shared = SharedMemory<T, kTaps, true>::OfBlock();
  const auto [band, strip] = layout.strips.Divide(blockIdx.x);
  const int64_t first_channel = int64_t{strip} * kStrip<T>;
  const float nan = p.NanIfInvalid();
  Own::StageParameters(p, first_channel, nan, shared.parameters);
  Own lane(p, first_channel, nan);

  const int64_t first_slot = int64_t{band} * kSpansPerBlock;
#pragma unroll 1
  for (int64_t slot = first_slot; slot < min(first_slot + kSpansPerBlock, layout.slots); ++slot) {
    const Span span = p.spans.AtSlot(slot, kSpan);
    if (!span.Exists()) continue;
    const Tile<T> tile(p, span, Own::kHalo, first_channel);
    const auto for_both = [&](const auto& action) {  // a loop halves the code
#pragma unroll 1
      for (int is_grad = 0; is_grad < 2; ++is_grad) {
        action(is_grad ? p.y : p.x, is_grad ? layout.y_grad_order : layout.x_order,
               is_grad ? kTaps - 1 : tile.first_token, tile.end, shared.tiles[is_grad]);
      }
    };
    for_both([&](auto&&... arguments) { tile.LoadTokens(arguments...); });
    for_both([&](auto&&... arguments) { tile.Transpose(arguments...); });
    tile.LoadInitial(span.sequence, shared.tiles[0].rows);
    CpAsyncWaitAll();
    __syncthreads();

    lane.LoadParameters(shared.parameters);  // each time, which leaves their registers to the loads
    lane.Backward(span, tile, shared.tiles[0].rows, shared.tiles[1].rows);
    if (tile.own < span.end - span.begin) lane.ZeroMasked(p.x_grad, span);
    __syncthreads();
  }
  LaunchDependents();
  lane.StoreSums(layout, band, shared.sums);
}

template <typename T, int kTaps>
void LaunchTiles(Context& context, const Problem& p) {
  Layout layout{};
  const int64_t strips = CeilDiv(p.channels, kStrip<T>);
  layout.x_order = OrderOf(p.x, p.channels);
  layout.y_grad_order = OrderOf(p.y, p.channels);
  layout.strips = FastDivisor(strips);
  layout.bands = layout.slots = p.spans.Slots(kSpan);

  const auto kernel = p.backward ? ConvolveTilesBackward<T, kTaps> : ConvolveTile<T, kTaps>;
  LaunchShape shape{
      dim3(1), dim3(kThreads),
      p.backward ? sizeof(SharedMemory<T, kTaps, true>) : sizeof(SharedMemory<T, kTaps, false>)};
  const int64_t weights = p.channels * p.width;
  if (p.backward) {
    layout.bands = CeilDiv(layout.slots, kSpansPerBlock);
    layout.weight_partials = context.Workspace<float>(layout.bands * (weights + p.channels));
    layout.bias_partials = layout.weight_partials + layout.bands * weights;
  }
  shape.grid = GridOf(layout.bands * strips);
  if (layout.bands > 0) Launch(context, kernel, shape, p, layout);
  if (!p.backward) return;
  SumPartials(context, layout.weight_partials, layout.bands, weights, SumTargets<1>{p.weight_grad});
  if (!p.bias_grad) return;
  SumPartials(context, layout.bias_partials, layout.bands, p.channels, SumTargets<1>{p.bias_grad});
}

}  // namespace

void LaunchTiledConv(Context& context, const Problem& p) {
  DispatchTokens(p, [&](auto type) {
    using T = decltype(type);
    if (p.width == 2) return LaunchTiles<T, 2>(context, p);
    if (p.width == 3) return LaunchTiles<T, 3>(context, p);
    (p.width == 4 ? LaunchTiles<T, 4> : LaunchTiles<T, conv::kMostTaps>)(context, p);
  });
}

}  // namespace seqfuse::gpu
