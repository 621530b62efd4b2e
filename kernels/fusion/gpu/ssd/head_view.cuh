// A tensor as a block of a step sees it, which stays with one head of one sequence. Offsets within
// that have 32 bits, or working them out would take most of the step's instructions.
#pragma once

#include "kernels/funcs/sequence/raw_float.cuh"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd {

struct HeadView {
  // Of the block's head. The strides count elements.
  struct Own {
    FloatPointer values;
    const HeadView& view;

    __device__ int Offset(int step, int rank, int channel) const {
      return step * view.step_stride + rank * view.rank_stride + channel * view.channel_stride;
    }

    // What is not wanted is 0. It loads the head's first value instead, and so needs no branch.
    template <typename T>
    __device__ T Read(int step, int rank, int channel, bool wanted) const {
      const T value = static_cast<const T*>(values.data)[wanted * Offset(step, rank, channel)];
      return wanted ? value : T{};
    }

    __device__ RawFloat Load(int step, int rank, int channel, bool wanted) const {
      const int wide = values.dtype == DType::kFloat32;
      const auto* from = static_cast<const uint16_t*>(values.data) +
                         (wanted * Offset(step, rank, channel) << wide);
      return {from[0], from[wide], wanted ? values.dtype : DType::kUnknown};
    }

    __device__ void Store(int rank, int channel, float value, bool wanted) const {
      const int at = Offset(0, rank, channel);
      const uint16_t half =
          values.dtype == DType::kFloat16 ? Float16(value).bits : BFloat16(value).bits;
      if (wanted && values.dtype == DType::kFloat32) static_cast<float*>(values.data)[at] = value;
      if (wanted && values.dtype != DType::kFloat32) static_cast<uint16_t*>(values.data)[at] = half;
    }
  };

  FloatPointer values;
  int64_t batch_bytes, head_bytes;
  int step_stride, rank_stride, channel_stride;
  bool fits;  // for up to 8 steps or ranks, and 128 channels

  HeadView() = default;

  HeadView(const FloatPointer& values, int64_t batch, int64_t head, int64_t step, int64_t rank,
           int64_t channel)
      : values(values),
        batch_bytes(batch * SizeOf(values.dtype)),
        head_bytes(head * SizeOf(values.dtype)),
        step_stride(step),
        rank_stride(rank),
        channel_stride(channel),
        fits(8 * (std::abs(step) + std::abs(rank)) + 128 * std::abs(channel) < 1 << 30) {}

  HeadView(const TokenView& view, int64_t rank_stride = 0)
      : HeadView(view.values, view.batch_stride, view.head_stride, view.step_stride, rank_stride,
                 view.channel_stride) {}

  HeadView(const RankedView& view)
      : HeadView(view, view ? view.rank_bytes / SizeOf(view.values.dtype) : 0) {}

  // Its rows are the ranks.
  HeadView(const StateView& view)
      : HeadView({view.data, view.dtype}, view.sequence_stride, view.head_stride, 0,
                 view.row_stride, view.column_stride) {}

  // An absent tensor gets an address to load from.
  void StandIn(void* any) {
    if (!values) *this = {{any, DType::kUnknown}, 0, 0, 0, 0, 0};
  }

  __device__ Own At(int64_t batch, int head) const {
    char* own = static_cast<char*>(values.data) + batch * batch_bytes + head * head_bytes;
    return {{own, values.dtype}, *this};
  }
};

}  // namespace seqfuse::gpu::ssd
