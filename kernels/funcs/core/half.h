// The 16-bit floating-point types, for host and device code alike and with no CUDA header.
// The host conversions have no branches, so that loops over them vectorise.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/funcs/core/macros.h"

namespace seqfuse {

template <typename To, typename From>
SEQFUSE_HOST_DEVICE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  SEQFUSE_HOST_DEVICE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t wide = BitCast<uint32_t>(value);
    const uint32_t nearest_even = (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
    bits = (wide & 0x7fffffff) > 0x7f800000 ? 0x7fff : nearest_even;
#endif
  }

  SEQFUSE_HOST_DEVICE operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;

  SEQFUSE_HOST_DEVICE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const uint32_t wide = BitCast<uint32_t>(value);
    const uint32_t size = wide & 0x7fffffff;
    const uint32_t normal = (size - kExponentShift + 0xfff + ((size >> 13) & 1)) >> 13;
    // The last bit of a float near 0.5 weighs 2^-24, as does a float16 subnormal's.
    const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t finite = size < 0x38800000 ? subnormal : normal;
    const uint32_t too_large = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = ((wide >> 16) & 0x8000) | (size >= 0x47800000 ? too_large : finite);
#endif
  }

  SEQFUSE_HOST_DEVICE operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const int32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 2 : 1) * kExponentShift;
    const uint32_t subnormal = BitCast<uint32_t>(static_cast<float>(size) * 0x1p-24f);
    return BitCast<float>(((bits & 0x8000u) << 16) | (size < 0x400 ? subnormal : normal));
#endif
  }

 private:
  static constexpr uint32_t kExponentShift = (127 - 15) << 23;  // the difference of the biases
};

}  // namespace seqfuse
