// Integer helpers for tiling.
#pragma once

#include <cstdint>

#include "kernels/funcs/core/macros.h"

namespace seqfuse {

SEQFUSE_HOST_DEVICE constexpr int64_t CeilDiv(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

SEQFUSE_HOST_DEVICE constexpr int NextPowerOfTwo(int count) {
  int power = 1;
  while (power < count) power *= 2;
  return power;
}

}  // namespace seqfuse
