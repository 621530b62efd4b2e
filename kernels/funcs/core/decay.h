// A token's decay, for kernels that apply it once for each token.
#pragma once

#include <cmath>

#include "kernels/funcs/core/macros.h"

namespace seqfuse {

// d = whole + rest, where whole is 0 or 1. A d near 1 would round the same way at every token, and
// the error would compound. Its distance from 1 is accurate.
template <typename Acc>
struct alignas(2 * sizeof(Acc)) Decay {
  Acc whole, rest;

  SEQFUSE_HOST_DEVICE static Decay Of(Acc log) {
    return log > Acc(-0.5) ? Decay{1, std::expm1(log)} : Decay{0, std::exp(log)};
  }

  // The same without a call, where d is known to the last bit. Near 1 it takes a series.
  SEQFUSE_HOST_DEVICE static Decay Of(Acc log, Acc d) {
    if (sizeof(Acc) > 4 || !(std::fabs(log) < Acc(0.125))) return {0, d};
    const Acc tail = Acc(1 / 6.) + log * (Acc(1 / 24.) + log * Acc(1 / 120.));
    return {1, log + log * log * (Acc(0.5) + log * tail)};
  }

  SEQFUSE_HOST_DEVICE Acc Value() const { return whole + rest; }

  // d x + y. The small terms meet first.
  SEQFUSE_HOST_DEVICE Acc MultiplyAdd(Acc x, Acc y) const { return whole * x + (rest * x + y); }
};

}  // namespace seqfuse
