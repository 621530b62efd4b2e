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

// For 16 tokens and 16 channels. At a level the tokens are in groups of 2^level. A token splits its
// group's decay in two: from the group's start through the token, and from there to the group's
// end. Without kWithOwnDecay the first part stops before the token.
template <bool kTokensAreRows, bool kWithOwnDecay = true>
class DecayLevels {
 public:
  __device__ explicit DecayLevels(const Accumulator& decays)
      : near_(kWithOwnDecay ? decays : Ones()), far_(Ones()), totals_(decays) {}

  __device__ static bool IsLater(int level, int i) {
    return level < 0 || level == kLevels ||
           (kTokensAreRows ? Accumulator::Row(i) : Accumulator::Column(i)) >> level & 1;
  }

  // Returns a level's factors. It is called for each level in turn.
  __device__ __forceinline__ Accumulator Next(int level) {
    Face(level);
    const Accumulator factors = near_, totals = kWithOwnDecay ? Product(near_, far_) : totals_;
    float across = 0;  // the total of the group beyond the cut
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (kTokensAreRows) {
        across = level == 3 ? totals[i ^ 2] : __shfl_xor_sync(~0u, totals[i], 4 << level);
      } else if (level == 0) {
        across = totals[i ^ 1];
      } else if (i % 2 == 0) {
        across = level == 3 ? totals[i ^ 4] : __shfl_xor_sync(~0u, totals[i], level);
      }
      near_[i] *= across;
      totals_[i] *= across;
    }
    if (level == kLevels - 1) Face(kLevels);
    return factors;
  }

  // After the last level, the two parts of all 16 tokens' decay.
  __device__ const Accumulator& FromStart() const { return near_; }
  __device__ const Accumulator& ToEnd() const { return far_; }
  __device__ float Total(int i) const { return totals_[i]; }

 private:
  __device__ static Accumulator Ones() {
    return Accumulator::From([](int) { return 1; });
  }

  __device__ __forceinline__ void Face(int level) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool swaps = IsLater(level, i) != IsLater(level - 1, i);
      const float near = near_[i], far = far_[i];
      near_[i] = swaps ? far : near;
      far_[i] = swaps ? near : far;
    }
  }

  Accumulator near_, far_;  // the part on the side of the level's cut, and the other one
  Accumulator totals_;      // of the group
};

}  // namespace seqfuse::gpu
