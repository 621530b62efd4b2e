// A tile of the convolution in shared memory, and the ways to fill it from each memory order.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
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

// A row's vectors, each of a group of channels, and the rows in which a block has a thread for
// each.
template <typename T>
inline constexpr int kGroups = kStrip<T> / kVectorWidth<T>;
template <typename T>
inline constexpr int kRowsAtOnce = kThreads / kGroups<T>;

// A tile of one tensor. With steps last it first holds a line for each channel, in groups that
// become one vector of each row. The groups lie an odd number of vectors apart, in different banks.
template <typename T, int kRows>
union alignas(kWidestAccess) TileMemory {
  static constexpr int kTurns = CeilDiv(kRows, kRowsAtOnce<T>);
  static constexpr int kLine = kTurns * kRowsAtOnce<T> + kVectorWidth<T>;

  Row<T> rows[kRows];
  T groups[kGroups<T>][kVectorWidth<T> * (kLine + 1)];

  __device__ T* Line(int group, int member) { return &groups[group][member * kLine]; }
};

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

  // Starts to fill the rows from `begin` to before `stop`. Transpose and then CpAsyncWaitAll
  // complete that.
  template <int kRows>
  __device__ void LoadTokens(const TokenView& view, Order order, int begin, int stop,
                             TileMemory<T, kRows>& memory) const {
    if (begin >= stop) return;
    const T* from = Start(view);
    Row<T>* const rows = memory.rows;
    if (order == Order::kChannelsLast) return CopyRows(from, view.step_stride, begin, stop, rows);
    if (NeedsTranspose(order)) return CopyLines(view, begin, stop, memory);
    const int channel = threadIdx.x % kStrip<T>;
    if (channel >= channels_) return;
    from += channel * view.channel_stride;
#pragma unroll 4
    for (int row = begin + threadIdx.x / kStrip<T>; row < stop; row += kThreads / kStrip<T>) {
      rows[row][channel] = view ? from[StepOf(row) * view.step_stride] : T{};
    }
  }

  // If LoadTokens left lines, turns them into rows, in place: registers hold the tile in between.
  template <int kRows>
  __device__ void Transpose(const TokenView& view, Order order, int begin, int stop,
                            TileMemory<T, kRows>& memory) const {
    using Memory = TileMemory<T, kRows>;
    if (begin >= stop || !NeedsTranspose(order)) return;
    // A warp takes eight groups and four rows, so that neither its loads nor its stores collide.
    static_assert(kGroups<T> == 16 && kRowsAtOnce<T> == 8);
    const int group = threadIdx.x % 8 + threadIdx.x / 64 * 8, first = threadIdx.x / 8 % 8;
    CpAsyncWaitAll();
    __syncthreads();
    uint4 vectors[Memory::kTurns];
    const T* lines[kWidth];
#pragma unroll
    for (int member = 0; member < kWidth; ++member)
      lines[member] = memory.Line(group, member) + Skew(view, member, begin) + first;
#pragma unroll
    for (int turn = 0; turn < Memory::kTurns; ++turn) {
      struct {
        T values[kWidth];
      } gathered;
#pragma unroll
      for (int member = 0; member < kWidth; ++member)
        gathered.values[member] = lines[member][turn * kRowsAtOnce<T>];
      vectors[turn] = BitCast<uint4>(gathered);
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < Memory::kTurns; ++turn) {
      const int row = begin + first + turn * kRowsAtOnce<T>;
      if (row < stop) reinterpret_cast<uint4*>(memory.rows[row])[group] = vectors[turn];
    }
  }

  // Fills the rows that precede the sequence. It follows Transpose.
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
  static constexpr int kWidth = kVectorWidth<T>;
  static_assert(kStrip<T> <= kThreads && kThreads % kStrip<T> == 0);

  __device__ void CopyRows(const T* from, int64_t step_stride, int begin, int stop,
                           Row<T>* rows) const {
    const int channel = threadIdx.x % kGroups<T> * kWidth;
    if (channel >= channels_) return;
    int row = begin + threadIdx.x / kGroups<T>;
    from += channel;
    if (has_gaps_) {
#pragma unroll 1
      for (; row < stop; row += kRowsAtOnce<T>)
        CpAsync(&rows[row][channel], from + StepOf(row) * step_stride, true);
      return;
    }
    from += (origin_ + row) * step_stride;
#pragma unroll 1
    for (; row < stop; row += kRowsAtOnce<T>, from += kRowsAtOnce<T> * step_stride)
      CpAsync(&rows[row][channel], from, true);
  }

  __device__ bool NeedsTranspose(Order order) const {
    return order == Order::kStepsLast && !has_gaps_;
  }

  __device__ const T* Start(const TokenView& view) const {
    return view.At<T>({batch_, 0, 0}) + first_channel_ * view.channel_stride;
  }

  // How far into its aligned vector a channel's step at `row` lies. It repeats from group to group.
  __device__ int Skew(const TokenView& view, int channel, int row) const {
    const T* step = Start(view) + channel * view.channel_stride + origin_ + row;
    return reinterpret_cast<uintptr_t>(step) / sizeof(T) % kWidth;
  }

  // Copies the aligned vectors that cover each channel's steps, so that seq_len may be odd. The
  // last is cut short, since the tensor's memory may end there.
  template <int kRows>
  __device__ void CopyLines(const TokenView& view, int begin, int stop,
                            TileMemory<T, kRows>& memory) const {
    constexpr int kAlong = kThreads / kWidth;
    const int member = threadIdx.x / kAlong, skew = Skew(view, member, begin);
#pragma unroll 1
    for (int at = threadIdx.x % kAlong * kWidth; at < skew + stop - begin; at += kThreads) {
      const int row = begin - skew + at, bytes = min(stop - row, kWidth) * sizeof(T);
      const T* from = Start(view) + member * view.channel_stride + origin_ + row;
#pragma unroll 4
      for (int group = 0; group * kWidth + member < channels_; ++group) {
        CpAsyncPrefix(memory.Line(group, member) + at, from, bytes);
        from += kWidth * view.channel_stride;
      }
    }
  }

  const conv::Problem& p_;
  const int64_t batch_, first_channel_;
  const int channels_;
  int64_t origin_;  // without gaps, the step of row 0
  bool has_gaps_ = false;
};

}  // namespace seqfuse::gpu::conv_tile
