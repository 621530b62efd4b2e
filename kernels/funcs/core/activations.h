// Activations that are accurate to a few units in the last place, also near 0. The host's float
// forms have no calls or branches, so that loops over them vectorise.
#pragma once

#include <cmath>

#include "kernels/funcs/core/half.h"

#ifdef __CUDACC__
#include "kernels/funcs/ptx/math.cuh"
#endif

namespace seqfuse {

SEQFUSE_HOST_DEVICE double Exp(double x) { return exp(x); }
SEQFUSE_HOST_DEVICE double Sigmoid(double x) { return 1 / (1 + exp(-x)); }
SEQFUSE_HOST_DEVICE double Tanh(double x) { return tanh(x); }
SEQFUSE_HOST_DEVICE double Softplus(double x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }

#ifdef __CUDA_ARCH__

__device__ __forceinline__ float Exp(float x) { return __expf(x); }
__device__ __forceinline__ float Sigmoid(float x) {
  return gpu::Reciprocal(1 + gpu::Exp2(float(-M_LOG2E) * x));
}
__device__ __forceinline__ float Tanh(float x) { return tanhf(x); }
__device__ __forceinline__ float Quotient(float x, float y) { return x * gpu::Reciprocal(y); }

#else

// exp(x) = power * (1 + rest), where power is a power of two. NaN gives NaN.
SEQFUSE_HOST_DEVICE void SplitExp(float x, float& power, float& rest) {
  constexpr float kLimit = 87, kRounder = 0x1.8p23f;  // adding it leaves no bits for a fraction
  // It is clamped as bits, since the compiler would turn comparisons of floats into branches.
  const int32_t bits = BitCast<int32_t>(x), size = bits & INT32_MAX,
                limit = BitCast<int32_t>(float{kLimit});
  const int32_t nan = (0x7f800000 - size) >> 31;
  x = BitCast<float>((size < limit ? size : limit) | (bits & INT32_MIN) | nan);
  const float shifted = x * float(M_LOG2E) + kRounder, whole = shifted - kRounder;
  const float r = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2 in two parts
  power = BitCast<float>((BitCast<uint32_t>(shifted) + 127) << 23);
  const float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  rest = r + r * r * (0.5f + r * (1 / 6.f + r * tail));
}

// It reaches 0 and infinity, and does not vectorise.
SEQFUSE_HOST_DEVICE float Exp(float x) { return std::exp(x); }

SEQFUSE_HOST_DEVICE float Sigmoid(float x) {
  float power, rest;
  SplitExp(-x, power, rest);
  return 1 / (1 + power + power * rest);
}

SEQFUSE_HOST_DEVICE float Tanh(float x) {
  float power, rest;
  SplitExp(2 * x, power, rest);
  const float less_one = (power - 1) + power * rest;
  return less_one / (less_one + 2);
}

SEQFUSE_HOST_DEVICE float Quotient(float x, float y) { return x / y; }

#endif

SEQFUSE_HOST_DEVICE float Softplus(float x) {
#ifdef __CUDA_ARCH__
  const float e = gpu::Exp2(float(-M_LOG2E) * fabsf(x));
#else
  const float e = Exp(-std::fabs(x));
#endif
  // A minimax polynomial for log(1 + e) / e, within 4e-8 from 0 to 1.
  const float tail = -0.137537958f + e * (0.0792044543f + e * (-0.03006574f + e * 0.00536481073f));
  const float middle = 0.333213225f + e * (-0.24857163f + e * (0.19153652f + e * tail));
  return (x > 0 ? x : 0) + e * (1 + e * (-0.49999648f + e * middle));
}

}  // namespace seqfuse
