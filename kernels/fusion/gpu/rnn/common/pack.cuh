// What the kernels that lay the recurrent weights out share. `largest` is null but in TF32 mode,
// which scales.cuh explains.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/fusion/gpu/rnn/common/scales.cuh"

namespace seqfuse::gpu::persistent {

__device__ inline uint32_t PackWeightPair(Precision precision, float low, float high) {
  return precision == Precision::kBFloat16 ? PackPair<BFloat16>(low, high)
                                           : PackPair<Float16>(low, high);
}

// Sixteen bytes, whose word w holds `at(w, 0)` and `at(w, 1)`.
template <typename At>
__device__ uint4 PackWeightVector(Precision precision, const At& at) {
  const auto word = [&](int w) { return PackWeightPair(precision, at(w, 0), at(w, 1)); };
  return {word(0), word(1), word(2), word(3)};
}

// The view holds floats or T. With no branch on that, a thread's loads overlap.
template <typename T>
__device__ float LoadElementIf(bool present, const rnn::View& view, int64_t row, int column) {
  const int64_t at = row * view.row_stride + column * view.column_stride;
  const bool floats = std::is_same_v<T, float> || view.values.dtype == DType::kFloat32;
  const float wide = present & floats ? static_cast<const float*>(view.values.data)[at] : 0;
  const T narrow = present & !floats ? static_cast<const T*>(view.values.data)[at] : T{};
  return floats ? wide : float(narrow);
}

template <typename T>
struct WeightSlice {
  rnn::View weight;
  int hidden, gates, units;
  bool backward;

  // Zero outside the weights.
  __device__ float Weight(int gate, int unit, int column, bool wanted = true) const {
    return LoadElementIf<T>(wanted & (gate < gates) & (unit < hidden) & (column < hidden), weight,
                            gate * hidden + unit, column);
  }
};

}  // namespace seqfuse::gpu::persistent
