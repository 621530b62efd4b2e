// Pointers that carry their element type, for small side inputs such as indices, tables and
// weights. They save compiling a kernel for every combination of those types.
#pragma once

#include "kernels/funcs/core/tensor.h"

namespace seqfuse {

// int32 or int64 values.
struct IndexPointer {
  const void* data = nullptr;
  bool wide = false;

  static IndexPointer To(const Tensor& tensor) {
    return {tensor.data, tensor.dtype == DType::kInt64};
  }

  SEQFUSE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  SEQFUSE_HOST_DEVICE int64_t operator[](int64_t at) const {
    return wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }
};

// Values of any floating-point type.
struct FloatPointer {
  void* data = nullptr;
  DType dtype = DType::kUnknown;

  static FloatPointer To(const Tensor& tensor) { return {tensor.data, tensor.dtype}; }

  SEQFUSE_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // A null pointer stays one.
  FloatPointer operator+(int64_t offset) const {
    return data ? FloatPointer{static_cast<char*>(data) + offset * SizeOf(dtype), dtype} : *this;
  }

  template <typename Value>
  SEQFUSE_HOST_DEVICE Value Load(int64_t at) const {
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[at];
    if (dtype == DType::kBFloat16) return static_cast<const BFloat16*>(data)[at];
    if (dtype == DType::kFloat16) return static_cast<const Float16*>(data)[at];
    return static_cast<const double*>(data)[at];
  }

  template <typename Value>
  SEQFUSE_HOST_DEVICE void Store(int64_t at, Value value) const {
    if (dtype == DType::kFloat32) static_cast<float*>(data)[at] = value;
    if (dtype == DType::kBFloat16) static_cast<BFloat16*>(data)[at] = BFloat16(value);
    if (dtype == DType::kFloat16) static_cast<Float16*>(data)[at] = Float16(value);
    if (dtype == DType::kFloat64) static_cast<double*>(data)[at] = value;
  }
};

}  // namespace seqfuse
