// How the narrow kernel divides a layer. A block holds all the weights, for a few rows of the
// batch.
#pragma once

#include "kernels/fusion/gpu/rnn/common/plan.h"

namespace seqfuse::gpu::persistent::narrow {

inline constexpr int kRows = 4;        // of a block
inline constexpr int kWarpUnits = 16;  // which are also a tile of the inner dimension
inline constexpr int kMostWarps = 8;   // whose weights take half of a multiprocessor's registers

struct Plan {
  int warps;
};

// A plan, if the layer fits. hidden must be even.
inline std::optional<Plan> MakePlan(Precision precision, int64_t hidden) {
  if (precision == Precision::kFloat32 || hidden > kMostWarps * kWarpUnits || hidden % 2) return {};
  return Plan{int(CeilDiv(hidden, kWarpUnits))};
}

// Whether the kernel can read the weights as they lie.
inline bool Reads(const rnn::View& weight, int64_t hidden) {
  return weight.column_stride == 1 && weight.row_stride == hidden &&
         reinterpret_cast<uintptr_t>(weight.values.data) % (2 * SizeOf(weight.values.dtype)) == 0;
}

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Pass<T, O, kPrecision>& pass, const Plan& plan);

}  // namespace seqfuse::gpu::persistent::narrow
