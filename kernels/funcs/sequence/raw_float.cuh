// Loads of single values whose dtype is known only at run time. FloatPointer's loads branch, and so
// wait for each other. These can all be in flight together.
#pragma once

#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::gpu {

// A float32 or half value, or 0 if the type is unknown.
struct RawFloat {
  uint16_t low, high;
  DType dtype;

  // It is 0 unless it is wanted and the pointer is set.
  __device__ static RawFloat Load(const FloatPointer& values, int64_t at, bool wanted = true) {
    const int wide = values.dtype == DType::kFloat32;
    const uint16_t* from = static_cast<const uint16_t*>(values.data) + (at << wide);
    RawFloat raw{0, 0, values.dtype};
    if (wanted && values) raw = {from[0], from[wide], values.dtype};
    return raw;
  }

  __device__ static RawFloat Load(const TokenView& view, const Coord& coord, int64_t channel,
                                  bool wanted = true) {
    return Load(view.values, view.Offset(coord) + channel * view.channel_stride, wanted);
  }

  __device__ float Widen() const {
    const uint32_t bits = uint32_t{high} << 16 | (dtype == DType::kFloat32 ? low : 0);
    const float half = BitCast<Float16>(high);
    return dtype == DType::kUnknown ? 0 : dtype == DType::kFloat16 ? half : BitCast<float>(bits);
  }
};

// Has L2 fetch a parameter, which a kernel may do before GridDependencySync. In decoding all
// parameters come from memory, and one load would wait for the other.
__device__ __forceinline__ void PrefetchParameter(const TokenView& view, int64_t head,
                                                  int64_t channel) {
  const DType dtype = view.values.dtype;
  const int bytes = dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
  const int64_t at = head * view.head_stride + channel * view.channel_stride;
  if (view) PrefetchToL2(static_cast<const char*>(view.values.data) + at * bytes);
}

}  // namespace seqfuse::gpu
