// Warp-level tensor-core products, c += a b, with 16 rows and 8 columns in float32.
//
// Lane 4 g + q holds c at rows g and g + 8 and columns 2 q and 2 q + 1, in that row-major order.
// Its `a` registers alternate between rows g and g + 8, and its `b` registers are of column g.
#pragma once

#include <type_traits>

#include "kernels/funcs/core/half.h"

namespace seqfuse::gpu {

// Tags the 32-bit operands, of which the top 19 bits count.
struct Tf32 {};

__device__ __forceinline__ uint32_t RoundToTf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

#define SEQFUSE_MMA(shape_and_types)                                     \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                   \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

// The inner dimension is 16 for the half types and 8 for TF32.
template <typename Operand>
__device__ __forceinline__ void Mma(float (&c)[4], const uint4& a, const uint2& b) {
  if constexpr (std::is_same_v<Operand, Float16>) {
    SEQFUSE_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (std::is_same_v<Operand, BFloat16>) {
    SEQFUSE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    SEQFUSE_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

#undef SEQFUSE_MMA

// Three TF32 products of high and low parts give float32's accuracy. NaN and infinity give NaN.
// It takes kCount tiles of c and b, whose products overlap.
template <int kCount = 1>
__device__ __forceinline__ void MmaFloat32(float (*c)[4], const uint4& a, const uint2* b) {
  const auto high = [](uint32_t bits) { return (bits + 0x1000) & 0xffffe000; };
  const auto low = [&](uint32_t bits) {
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(high(bits)));
  };
  const uint4 a_high{high(a.x), high(a.y), high(a.z), high(a.w)};
  const uint4 a_low{low(a.x), low(a.y), low(a.z), low(a.w)};
  float parts[kCount][4] = {};  // the tensor cores truncate as they add, so c stays outside them
#pragma unroll
  for (int i = 0; i < kCount; ++i) Mma<Tf32>(parts[i], a_high, {low(b[i].x), low(b[i].y)});
#pragma unroll
  for (int i = 0; i < kCount; ++i) Mma<Tf32>(parts[i], a_low, {high(b[i].x), high(b[i].y)});
#pragma unroll
  for (int i = 0; i < kCount; ++i) Mma<Tf32>(parts[i], a_high, {high(b[i].x), high(b[i].y)});
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) c[i / 4][i % 4] += parts[i / 4][i % 4];
}

}  // namespace seqfuse::gpu
