// Division by a number that is fixed before a launch, as one multiplication and a shift.
#pragma once

#include <cstdint>

#include "kernels/funcs/core/macros.h"

namespace seqfuse {

// Exact for divisors and dividends below 2^31.
class FastDivisor {
 public:
  FastDivisor() = default;
  explicit FastDivisor(uint32_t divisor) : divisor_(divisor) {
    while ((uint32_t{1} << shift_) < divisor) ++shift_;
    const uint64_t excess = (uint32_t{1} << shift_) - divisor;
    multiplier_ = (excess << 32) / divisor + 1;
  }

  struct Result {
    uint32_t quotient, remainder;
  };

  SEQFUSE_HOST_DEVICE Result Divide(uint32_t dividend) const {
    const uint32_t high = (uint64_t{dividend} * multiplier_) >> 32;
    const uint32_t quotient = (high + dividend) >> shift_;
    return {quotient, dividend - quotient * divisor_};
  }

 private:
  uint32_t divisor_ = 1, multiplier_ = 1, shift_ = 0;
};

}  // namespace seqfuse
