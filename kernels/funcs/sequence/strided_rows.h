// Up to three tensors of one shape, `[..., channels]`, as rows of channels with any strides.
#pragma once

#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse {

struct StridedRows {
  static constexpr int kTensors = 3;

  // An axis before the channels. Neighbours that every tensor steps through evenly are merged.
  struct Axis {
    int64_t size, strides[kTensors];
  };

  int64_t rows = 1, channels = 0;
  int rank = 0;
  Axis axes[Tensor::kMaxRank] = {};  // the innermost first
  TokenView inputs[kTensors];        // of row 0

  // The tensors have the shape of `like`, or are absent.
  StridedRows(const Tensor& like, const Tensor& first, const Tensor& second, const Tensor& third)
      : channels(like.dim(-1)), inputs{ChannelsOf(first), ChannelsOf(second), ChannelsOf(third)} {
    for (int axis = like.rank - 2; axis >= 0; --axis)
      Add({like.dim(axis), {first.stride(axis), second.stride(axis), third.stride(axis)}});
  }

  static TokenView ChannelsOf(const Tensor& tensor) {
    return {FloatPointer::To(tensor), 0, 0, 0, tensor.stride(-1)};
  }

  // In elements.
  SEQFUSE_HOST_DEVICE int64_t Offset(int input, int64_t row) const {
    int64_t offset = 0;
    for (int axis = 0; axis + 1 < rank; row /= axes[axis++].size)
      offset += row % axes[axis].size * axes[axis].strides[input];
    return rank ? offset + row * axes[rank - 1].strides[input] : 0;
  }

  // The view of an input's row, at the coord {}.
  SEQFUSE_HOST_DEVICE TokenView Row(int input, int64_t row) const {
    TokenView view = inputs[input];
    const DType dtype = view.values.dtype;
    const int bytes = dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
    if (view) view.values.data = static_cast<char*>(view.values.data) + Offset(input, row) * bytes;
    return view;
  }

  // Whether each row of each input starts on 16 bytes, and is whole vectors of `width` channels.
  bool HasVectors(int width) const {
    bool fits = channels % width == 0;
    for (int i = 0; i < kTensors; ++i) {
      fits &= inputs[i].HasVectors(kWidestAccess);
      for (const Axis& axis : axes) fits &= axis.strides[i] % width == 0;
    }
    return fits;
  }

 private:
  void Add(const Axis& axis) {
    rows *= axis.size;
    if (axis.size == 1) return;
    if (rank > 0) {
      Axis& inner = axes[rank - 1];
      bool merges = true;
      for (int i = 0; i < kTensors; ++i) merges &= axis.strides[i] == inner.size * inner.strides[i];
      if (merges) return void(inner.size *= axis.size);
    }
    axes[rank++] = axis;
  }
};

}  // namespace seqfuse
