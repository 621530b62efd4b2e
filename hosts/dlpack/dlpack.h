// Reads the tensor in a DLPack capsule. The structs follow DLPack's stable binary layout.
#pragma once

#include <cstdint>

#include "kernels/funcs/core/tensor.h"

namespace seqfuse::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3 };
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };

// The first member of what a capsule named "dltensor" points to.
struct DLTensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // null for a dense tensor
  uint64_t byte_offset;
};

inline DType ElementTypeOf(const DLTensor& tensor) {
  constexpr std::pair<TypeCode, DType> kTypes[] = {
      {kFloat, DType::kFloat16},     {kBFloat, DType::kBFloat16},    {kFloat, DType::kFloat32},
      {kFloat, DType::kFloat64},     {kInt, DType::kInt64},          {kInt, DType::kInt32},
      {kInt, DType::kInt16},         {kInt, DType::kInt8},           {kUInt, DType::kUInt8},
      {kComplex, DType::kComplex64}, {kComplex, DType::kComplex128}, {kBool, DType::kBool},
  };
  for (const auto& [code, dtype] : kTypes) {
    if (tensor.code == code && tensor.bits == 8 * SizeOf(dtype) && tensor.lanes == 1) return dtype;
  }
  return DType::kOther;
}

inline void Read(const DLTensor& from, Tensor& to) {
  to.SetShape(from.shape, from.rank);
  for (int axis = 0; from.strides && axis < from.rank; ++axis)
    to.strides[axis] = from.strides[axis];
  to.dtype = ElementTypeOf(from);
  to.data = static_cast<char*>(from.data) + from.byte_offset;
  if (from.device_type == kCuda) {
    to.device = {Device::kGpu, from.device_id};
  } else if (from.device_type != kCpu && from.device_type != kCudaHost) {
    to.device = {Device::kOther};
  }
}

}  // namespace seqfuse::dlpack
