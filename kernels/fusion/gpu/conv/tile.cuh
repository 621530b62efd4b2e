// A tile of the convolution in shared memory, and the ways to fill it from each memory order.
#pragma once

#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/fusion/common/conv/problem.h"
#include "kernels/fusion/common/conv/tile_rows.h"

namespace seqfuse::gpu::conv_tile {

inline constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
inline constexpr int kRun = 32;  // a warp's tokens
inline constexpr int kSpan = kWarps * kRun;
inline constexpr int kLaneBytes = 8;  // with 16 the backward pass would run out of registers

// A block's channels.
template <typename T>
inline constexpr int kStrip = kWarpSize * kLaneBytes / sizeof(T);

template <typename T>
using Row = T[kStrip<T>];

// Which axis of a tensor has 16-byte vectors.
enum class Order : uint8_t { kChannelsLast, kStepsLast, kOther };

inline Order OrderOf(const TokenView& view, int64_t channels) {
  if (!view) return Order::kOther;
  if (view.HasVectors(kWidestAccess) && channels * SizeOf(view.values.dtype) % kWidestAccess == 0)
    return Order::kChannelsLast;
  return view.step_stride == 1 ? Order::kStepsLast : Order::kOther;
}

// Where a block's tile lies in the batch. All the block's threads call the loads.
template <typename T>
class Tile : public conv::TileRows {
 public:
  __device__ Tile(const conv::Problem& p, const Span& span, int halo, int64_t first_channel)
      : TileRows(p.kept, span, halo),
        p_(p),
        batch_(span.batch),
        first_channel_(first_channel),
        channels_(p.channels - first_channel < kStrip<T> ? p.channels - first_channel : kStrip<T>),
        origin_(first_rank) {
    if (!p.kept.ranks || first_token == end) return;
    origin_ = p.kept.Step(batch_, first_rank + first_token) - first_token;
    has_gaps_ = p.kept.Step(batch_, first_rank + end - 1) != origin_ + end - 1;
  }

  __device__ bool HasGaps() const { return has_gaps_; }

  __device__ int64_t StepOf(int row) const {
    return has_gaps_ ? p_.kept.Step(batch_, first_rank + row) : origin_ + row;
  }

  // Starts to fill the rows from `begin` to before `stop`. CpAsyncWaitAll completes that.
  __device__ void LoadTokens(const TokenView& view, Order order, int begin, int stop,
                             Row<T>* rows) const {
    if (begin >= stop) return;
    const T* from = view.At<T>({batch_, 0, 0}) + first_channel_ * view.channel_stride;
    if (order == Order::kChannelsLast) return CopyRows(from, view.step_stride, begin, stop, rows);
    if (order == Order::kStepsLast && !has_gaps_) {
      return TransposeRows(from, view.channel_stride, origin_ + begin, stop - begin, rows + begin);
    }
    const int channel = threadIdx.x % kStrip<T>;
    if (channel >= channels_) return;
    from += channel * view.channel_stride;
#pragma unroll 4
    for (int row = begin + threadIdx.x / kStrip<T>; row < stop; row += kThreads / kStrip<T>) {
      rows[row][channel] = view ? from[StepOf(row) * view.step_stride] : T{};
    }
  }

  // Fills the rows that precede the sequence.
  __device__ void LoadInitial(int64_t sequence, Row<T>* rows) const {
    if (threadIdx.x >= channels_ || first_token == 0) return;
    const int64_t source = p_.SourceOf(sequence), channel = first_channel_ + threadIdx.x;
#pragma unroll 1
    for (int row = 0; row < first_token; ++row) {
      const int slot = InitialSlot(row, p_.width);
      const bool exists = source >= 0 && slot >= 0;
      rows[row][threadIdx.x] = T(exists ? p_.initial.Load<float>({source, slot, 0}, channel) : 0);
    }
  }

 private:
  static constexpr int kWidth = kWidestAccess / sizeof(T);
  static_assert(kStrip<T> <= kThreads && kThreads % kStrip<T> == 0);

  __device__ void CopyRows(const T* from, int64_t step_stride, int begin, int stop,
                           Row<T>* rows) const {
    constexpr int kAcross = kStrip<T> / kWidth;
    const int channel = threadIdx.x % kAcross * kWidth;
    if (channel >= channels_) return;
    constexpr int kJump = kThreads / kAcross;
    int row = begin + threadIdx.x / kAcross;
    from += channel;
    if (has_gaps_) {
#pragma unroll 1
      for (; row < stop; row += kJump)
        CpAsync(&rows[row][channel], from + StepOf(row) * step_stride, true);
      return;
    }
    from += (origin_ + row) * step_stride;
#pragma unroll 1
    for (; row < stop; row += kJump, from += kJump * step_stride)
      CpAsync(&rows[row][channel], from, true);
  }

  // kAlong lanes share a channel: more read longer pieces, but collide in the banks. They load the
  // aligned vectors that cover its steps, so that seq_len may be odd.
  __device__ void TransposeRows(const T* from, int64_t channel_stride, int64_t first_step,
                                int count, Row<T>* rows) const {
    using Vector = AlignedVector<T, kWidth>;
    constexpr int kAlong = 2;
    constexpr int kAhead = 9, kJump = kAlong * kWidth;  // all of a 16-bit channel is in flight
    // The rows that lie inside the tensor, as far as a vector can reach.
    const int lowest = first_step < kWidth ? -first_step : -kWidth;
    const int64_t steps_left = p_.seq_len - first_step;
    const int highest = steps_left < count + kWidth ? steps_left : count + kWidth;
    const auto is_whole = [&](int row) {
      return row < count && row >= lowest && row + kWidth <= highest;
    };
#pragma unroll 1
    for (int channel = threadIdx.x / kAlong; channel < channels_; channel += kThreads / kAlong) {
      const T* line = from + channel * channel_stride + first_step;
      const int skew = reinterpret_cast<uintptr_t>(line) / sizeof(T) % kWidth;
#pragma unroll 1
      for (int top = threadIdx.x % kAlong * kWidth - skew; top < count; top += kAhead * kJump) {
        Vector vectors[kAhead];
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          if (is_whole(top + i * kJump)) vectors[i] = Vector::LoadInput(line + top + i * kJump);
        }
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
          const int row = top + i * kJump;
          if (is_whole(row)) {
#pragma unroll
            for (int e = 0; e < kWidth; ++e) {
              if (unsigned(row + e) < count) rows[row + e][channel] = ElementOf(vectors[i], e);
            }
          } else {
#pragma unroll 1
            for (int at = row < 0 ? 0 : row; at < row + kWidth && at < count; ++at)
              rows[at][channel] = line[at];
          }
        }
      }
    }
  }

  __device__ static T ElementOf(const AlignedVector<T, kWidth>& vector, int index) {
    if constexpr (sizeof(T) == 2) {
      return BitCast<T>(uint16_t(vector.words[index / 2] >> index % 2 * 16));
    } else {
      return BitCast<T>(vector.words[index]);
    }
  }

  const conv::Problem& p_;
  const int64_t batch_, first_channel_;
  const int channels_;
  int64_t origin_;  // without gaps, the step of row 0
  bool has_gaps_ = false;
};

}  // namespace seqfuse::gpu::conv_tile
