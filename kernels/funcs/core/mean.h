// The mean of a row, on the CPU.
#pragma once

#include <cstdint>

namespace seqfuse::cpu {

// Several running sums let it vectorise.
template <typename Acc>
Acc Mean(const Acc* terms, int64_t count) {
  constexpr int kLanes = 16;
  Acc sums[kLanes] = {}, sum = 0;
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += terms[at + lane];
  }
  for (; at < count; ++at) sum += terms[at];
  for (Acc part : sums) sum += part;
  return sum / count;
}

}  // namespace seqfuse::cpu
