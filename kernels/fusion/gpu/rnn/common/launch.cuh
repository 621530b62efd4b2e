// What the persistent kernels' launches share: their input, and the packing of the weights.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/common/rnn/recurrence.h"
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

template <typename T, typename O, Precision kPrecision>
struct Pass {
  Context& context;
  const rnn::Recurrence<T, O>& r;
  rnn::View weight;
  const uint32_t* largest;  // null but in TF32 mode: see scales.cuh
  bool backward;

  uint4* Zeros(int64_t count) const {
    uint4* zeros = context.Workspace<uint4>(count);
    context.Fill(zeros, 0, count * sizeof(uint4));
    return zeros;
  }

  // Runs `kernel(slice, packed, largest, arguments...)`, whose threads each write one value.
  template <typename Value, typename... Arguments>
  const Value* Pack(void (*kernel)(WeightSlice<T>, Value*, const uint32_t*, Arguments...),
                    dim3 grid, int threads, int units, Arguments... arguments) const {
    const WeightSlice<T> slice{weight, int(r.hidden), rnn::GatesOf(r.cell), units, backward};
    Value* packed = context.Workspace<Value>(grid.x * grid.y * grid.z * threads);
    Launch(context, kernel, {grid, dim3(threads)}, slice, packed, largest, arguments...);
    return packed;
  }
};

}  // namespace seqfuse::gpu::persistent

// Compiles a kernel's LaunchKernel.
#define SEQFUSE_INSTANTIATE_RNN(kernel, T, O, precision)                            \
  namespace seqfuse::gpu::persistent::kernel {                                      \
  template void LaunchKernel(const Pass<T, O, Precision::precision>&, const Plan&); \
  }

#define SEQFUSE_INSTANTIATE_RNN_BUT_FLOAT32(kernel)              \
  SEQFUSE_INSTANTIATE_RNN(kernel, BFloat16, BFloat16, kBFloat16) \
  SEQFUSE_INSTANTIATE_RNN(kernel, Float16, Float16, kFloat16)    \
  SEQFUSE_INSTANTIATE_RNN(kernel, float, BFloat16, kBFloat16)    \
  SEQFUSE_INSTANTIATE_RNN(kernel, float, float, kTf32)
