// Strided views of a scan's tensors, which carry their element type.
#pragma once

#include <algorithm>

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/any_pointer.h"
#include "kernels/funcs/core/context.h"

namespace seqfuse {

// Where one head of one token lies.
struct Coord {
  int64_t batch, step, head;
};

// [batch_size, seq_len, heads, channels]
struct TokenView {
  FloatPointer values;
  int64_t batch_stride = 0, step_stride = 0, head_stride = 0, channel_stride = 0;

  // A tensor with three axes has no seq_len. `head_first` swaps the middle two of four.
  static TokenView Of(const Tensor& tensor, bool head_first = false) {
    return {FloatPointer::To(tensor), tensor.stride(0),
            tensor.rank == 4 ? tensor.stride(head_first ? 2 : 1) : 0,
            tensor.stride(head_first ? 1 : -2), tensor.stride(-1)};
  }

  // [batch_size, heads, seq_len], perhaps without seq_len. A channel is a step from the coord on.
  static TokenView OfScalars(const Tensor& tensor) {
    return {FloatPointer::To(tensor), tensor.stride(0), tensor.stride(2), tensor.stride(1),
            tensor.stride(2)};
  }

  // [heads, channels] or [heads], the same at every token.
  static TokenView OfParameters(const Tensor& tensor) {
    return {FloatPointer::To(tensor), 0, 0, tensor.stride(0), tensor.stride(1)};
  }

  static TokenView Dense(const FloatPointer& values, int64_t seq_len, int64_t heads,
                         int64_t channels) {
    return {values, seq_len * heads * channels, heads * channels, channels, 1};
  }

  SEQFUSE_HOST_DEVICE explicit operator bool() const { return values.data != nullptr; }

  SEQFUSE_HOST_DEVICE int64_t Offset(const Coord& coord) const {
    return coord.batch * batch_stride + coord.step * step_stride + coord.head * head_stride;
  }

  template <typename T>
  SEQFUSE_HOST_DEVICE T* At(const Coord& coord) const {
    return static_cast<T*>(values.data) + Offset(coord);
  }

  // An absent tensor reads as zeros.
  template <typename Acc>
  SEQFUSE_HOST_DEVICE Acc Load(const Coord& coord, int64_t channel) const {
    return values ? values.Load<Acc>(Offset(coord) + channel * channel_stride) : 0;
  }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE void Store(const Coord& coord, int64_t channel, Acc value) const {
    values.Store(Offset(coord) + channel * channel_stride, value);
  }

  // kCount channels from `first` on. With one branch for all, their loads are in flight together.
  template <int kCount>
  SEQFUSE_HOST_DEVICE void LoadSome(const Coord& coord, int64_t first, float* to) const {
    const auto load = [&](auto type) {
      const auto* from = At<decltype(type)>(coord) + first * channel_stride;
      if constexpr (sizeof(type) == 2 && kCount % 4 == 0) {
        using Vector = AlignedVector<decltype(type), kCount>;
        if (channel_stride == 1 && reinterpret_cast<uintptr_t>(from) % sizeof(Vector) == 0)
          return Vector::Load(from).Widen(to);
      }
      SEQFUSE_UNROLL
      for (int i = 0; i < kCount; ++i) to[i] = from[i * channel_stride];
    };
    if (!values) {
      for (int i = 0; i < kCount; ++i) to[i] = 0;
    } else if (values.dtype < DType::kFloat32) {
      values.dtype == DType::kBFloat16 ? load(BFloat16{}) : load(Float16{});
    } else {
      values.dtype == DType::kFloat32 ? load(float{}) : load(double{});
    }
  }

  // The same for `count` channels from `first` on, on the CPU.
  template <typename Acc>
  void LoadRow(const Coord& coord, int64_t first, int64_t count, Acc* to) const {
    if (!values) return void(std::fill_n(to, count, Acc(0)));
    DispatchFloating(values.dtype, [&](auto type) {
      const auto* from = At<decltype(type)>(coord) + first * channel_stride;
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<Acc>(from[i * channel_stride]);
    });
  }

  // Outputs have dense channels.
  template <typename Acc>
  void StoreRow(const Coord& coord, int64_t first, int64_t count, const Acc* from) const {
    DispatchFloating(values.dtype, [&](auto type) {
      using T = decltype(type);
      T* to = At<T>(coord) + first;
      for (int64_t i = 0; i < count; ++i) to[i] = T(from[i]);
    });
  }

  // Whether each head splits into aligned vectors of this many bytes, if its size does.
  bool HasVectors(int bytes) const {
    const int64_t strides = (batch_stride | step_stride | head_stride) * SizeOf(values.dtype);
    return !values || (channel_stride == 1 &&
                       (reinterpret_cast<uintptr_t>(values.data) | strides) % bytes == 0);
  }
};

// [sequences, heads, rows, columns]. One sequence broadcasts. Only a pool has another type than
// the one that the op accumulates in.
struct StateView {
  void* data = nullptr;
  int64_t sequence_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;
  DType dtype = DType::kUnknown;  // which stands for that type
  const int64_t* rows = nullptr;  // as in StateRows: each sequence's place along the first axis

  // A tensor with three axes has no rows.
  static StateView Of(const Tensor& tensor) {
    return {tensor.data,       tensor.stride(0),
            tensor.stride(1),  tensor.rank == 4 ? tensor.stride(2) : 0,
            tensor.stride(-1), tensor.dtype};
  }

  static StateView Dense(void* data, int64_t heads, int64_t rows, int64_t columns) {
    return {data, heads * rows * columns, rows * columns, columns, 1};
  }

  StateView Transposed() const {
    return {data, sequence_stride, head_stride, column_stride, row_stride, dtype, rows};
  }

  SEQFUSE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  SEQFUSE_HOST_DEVICE bool IsHalf() const {
    return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
  }

  // Negative if the sequence has none.
  SEQFUSE_HOST_DEVICE int64_t PlaceOf(int64_t sequence) const {
    return !data ? -1 : rows && sequence >= 0 ? rows[sequence] : sequence;
  }

  SEQFUSE_HOST_DEVICE int64_t Offset(int64_t place, int64_t head, int64_t row,
                                     int64_t column) const {
    return place * sequence_stride + head * head_stride + row * row_stride + column * column_stride;
  }

  // It knows nothing of `rows` and `dtype`.
  template <typename T>
  SEQFUSE_HOST_DEVICE T& At(int64_t place, int64_t head, int64_t row, int64_t column) const {
    return static_cast<T*>(data)[Offset(place, head, row, column)];
  }

  // A state that has no place reads as zeros, and is not written.
  template <typename Acc>
  SEQFUSE_HOST_DEVICE Acc Load(int64_t sequence, int64_t head, int64_t row, int64_t column) const {
    const int64_t place = PlaceOf(sequence);
    if (place < 0) return 0;
    if (!IsHalf()) return At<Acc>(place, head, row, column);
    return dtype == DType::kFloat16 ? Acc(At<Float16>(place, head, row, column))
                                    : Acc(At<BFloat16>(place, head, row, column));
  }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE void Store(int64_t sequence, int64_t head, int64_t row, int64_t column,
                                 Acc value) const {
    const int64_t place = PlaceOf(sequence);
    if (place < 0) return;
    if (!IsHalf()) At<Acc>(place, head, row, column) = value;
    if (dtype == DType::kFloat16) At<Float16>(place, head, row, column) = Float16(value);
    if (dtype == DType::kBFloat16) At<BFloat16>(place, head, row, column) = BFloat16(value);
  }

  // Whether its rows split into aligned vectors of 16 bytes, if their length does.
  bool HasVectors() const {
    const int64_t strides = (sequence_stride | head_stride | row_stride) * (IsHalf() ? 2 : 4);
    return !data || (column_stride == 1 && (reinterpret_cast<uintptr_t>(data) | strides) % 16 == 0);
  }
};

namespace gpu {

// The view itself if it has 16-byte vectors, no negative stride and tokens less than 2 GiB apart,
// and else a dense copy. Rows must be whole vectors.
TokenView WithVectors(Context& context, const TokenView& view, int64_t batch_size, int64_t seq_len,
                      int64_t heads, int64_t channels);

}  // namespace gpu
}  // namespace seqfuse
