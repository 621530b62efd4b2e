// Splits the decays between 16 tokens into factors that never exceed 1, so that Gram matrices with
// a decay for each channel stay on the tensor cores whatever the decays are.
//
// Halve the tokens again and again. A pair of them is parted at one level, the highest bit in which
// their indices differ. The decay from the earlier to the later one is the product of two factors:
// the decay from the earlier token to that cut, and from the cut through the later token. A token
// lies on one side of one cut at each level, so a level needs one scaled copy of each operand and
// one product.
#pragma once

#include "kernels/funcs/tile/tiles.cuh"

namespace seqfuse::gpu {

inline constexpr int kLevels = 4;

// Whether the lane's entry number i of a 16 x 16 Gram matrix belongs to a level.
__device__ __forceinline__ bool IsAtLevel(int level, int i) {
  return (Accumulator::Row(i) ^ Accumulator::Column(i)) >> level == 1;
}

// For 16 tokens and 16 channels. At a level the tokens are in groups of 2^level.
template <bool kTokensAreRows>
struct DecayLevels {
  Accumulator prefix;  // from the group's start through the token
  Accumulator suffix;  // after the token to the group's end
  Accumulator total;   // of the group

  __device__ explicit DecayLevels(const Accumulator& decays)
      : prefix(decays), suffix(Accumulator::From([](int) { return 1; })), total(decays) {}

  __device__ static bool IsLater(int level, int i) {
    return (kTokensAreRows ? Accumulator::Row(i) : Accumulator::Column(i)) >> level & 1;
  }

  // Returns a level's factors, and goes on to the next one.
  __device__ __forceinline__ Accumulator Next(int level) {
    const Accumulator factors =
        Accumulator::From([&](int i) { return IsLater(level, i) ? prefix[i] : suffix[i]; });
    Accumulator other;  // the total of the group across the cut
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (kTokensAreRows) {
        other[i] = level == 3 ? total[i ^ 2] : __shfl_xor_sync(~0u, total[i], 4 << level);
      } else if (level == 0 || level == 3) {
        other[i] = total[i ^ (level + 1)];
      } else {
        other[i] = i % 2 ? other[i - 1] : __shfl_xor_sync(~0u, total[i], level);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (IsLater(level, i)) prefix[i] *= other[i];
      if (!IsLater(level, i)) suffix[i] *= other[i];
      total[i] *= other[i];
    }
    return factors;
  }
};

}  // namespace seqfuse::gpu
