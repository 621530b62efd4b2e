// Rotates a pair of channels by an angle.
#pragma once

#include <cmath>

#include "kernels/funcs/core/macros.h"

namespace seqfuse {

// Two neighbouring channels.
template <typename Acc>
struct Pair {
  Acc a, b;

  SEQFUSE_HOST_DEVICE Acc Dot(const Pair& other) const { return a * other.a + b * other.b; }
  SEQFUSE_HOST_DEVICE Acc Cross(const Pair& grad) const { return a * grad.b - b * grad.a; }
};

// y_a = x_a * keep_a + x_b * cross_a, y_b = x_b * keep_b + x_a * cross_b.
template <typename Acc>
struct Rotation {
  Acc keep_a, keep_b, cross_a, cross_b;

  // In the backward pass the rotation is transposed.
  SEQFUSE_HOST_DEVICE static Rotation Of(Acc cos_a, Acc cos_b, Acc sin_a, Acc sin_b,
                                         bool backward) {
    return {cos_a, cos_b, backward ? sin_b : -sin_a, backward ? -sin_a : sin_b};
  }

  SEQFUSE_HOST_DEVICE void Apply(Acc& a, Acc& b) const {
    const Acc old_a = a;
    a = std::fma(a, keep_a, b * cross_a);
    b = std::fma(b, keep_b, old_a * cross_b);
  }
};

SEQFUSE_HOST_DEVICE void SinCos(double angle, double& sine, double& cosine) {
#ifdef __CUDA_ARCH__
  sincospi(angle * M_1_PI, &sine, &cosine);
#else
  sine = std::sin(angle);
  cosine = std::cos(angle);
#endif
}

// Whole turns are dropped in float64: in float32 an angle near 2^20 is off by 0.03.
SEQFUSE_HOST_DEVICE void SinCos(double angle, float& sine, float& cosine) {
#ifdef __CUDA_ARCH__
  constexpr double kRounder = 0x1.8p52;  // adding it leaves no bits for a fraction
  const double turns = fma(angle, 0.5 * M_1_PI, kRounder) - kRounder;
  __sincosf(fma(turns, -2 * M_PI, angle), &sine, &cosine);  // within 4e-7 from -pi to pi
#else
  const float reduced = angle - 2 * M_PI * rint(angle * (0.5 * M_1_PI));
  sine = std::sin(reduced);
  cosine = std::cos(reduced);
#endif
}

// The same angle from 0 to 2 pi.
SEQFUSE_HOST_DEVICE double Wrapped(double angle) {
  return angle - 2 * M_PI * floor(angle * (0.5 * M_1_PI));
}

}  // namespace seqfuse
