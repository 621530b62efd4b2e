// Division by a number that is fixed before a launch, as one multiplication and a shift.
#pragma once

#include <cstdint>

#include "kernels/funcs/macros.h"

namespace seqfuse {

class FastDivisor {
 public:
  explicit FastDivisor(int64_t divisor) {
    while ((int64_t{1} << shift_) < divisor) ++shift_;
    const unsigned __int128 excess = (uint64_t{1} << shift_) - divisor;
    multiplier_ = static_cast<uint64_t>((excess << 64) / divisor) + 1;
  }

  // Exact for every dividend that is not negative.
  SEQFUSE_HOST_DEVICE int64_t Divide(int64_t dividend) const {
    const uint64_t value = dividend;
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(value, multiplier_);
#else
    const uint64_t high = (static_cast<unsigned __int128>(value) * multiplier_) >> 64;
#endif
    return (high + value) >> shift_;
  }

 private:
  uint64_t multiplier_;
  int shift_ = 0;
};

}  // namespace seqfuse
