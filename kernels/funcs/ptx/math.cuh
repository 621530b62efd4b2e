// The special function unit's approximations.
#pragma once

namespace seqfuse::gpu {

// Results below 2^-126 are 0.
__device__ __forceinline__ float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Its relative error is below 2^-11.
__device__ __forceinline__ float TanhApprox(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace seqfuse::gpu
