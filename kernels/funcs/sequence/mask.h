// Which tokens of a batch an op skips.
#pragma once

#include "kernels/funcs/core/tensor.h"

namespace seqfuse {

// Values of any type, of which it matters only whether they are 0.
struct Mask {
  const char* data = nullptr;
  int64_t batch_stride = 0, step_stride = 0;  // in bytes
  int bytes = 0;
  bool has_sign_bit = false;

  static Mask Of(const Tensor& mask) {
    const int bytes = SizeOf(mask.dtype);
    return {static_cast<const char*>(mask.data), mask.stride(0) * bytes, mask.stride(1) * bytes,
            bytes, mask.dtype >= DType::kFloat16};
  }

  SEQFUSE_HOST_DEVICE bool Keeps(int64_t batch, int64_t step) const {
    if (!data) return true;
    const char* value = data + batch * batch_stride + step * step_stride;
    int bits = value[bytes - 1] & (has_sign_bit ? 0x7f : 0xff);
    SEQFUSE_ROLLED
    for (int i = 0; i < bytes - 1; ++i) bits |= value[i];
    return bits != 0;
  }
};

}  // namespace seqfuse
