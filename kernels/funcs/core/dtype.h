// Element types at run time, and the dispatch from them to C++ types.
#pragma once

#include <cstdint>
#include <ostream>
#include <type_traits>

#include "kernels/funcs/core/error.h"
#include "kernels/funcs/core/half.h"

namespace seqfuse {

// kUnknown: the host is inferring shapes only. kOther: a type that no op takes.
enum class DType : uint8_t {
  kUnknown,
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kOther,
};

struct DTypeInfo {
  const char* name;
  int bytes;
};

inline constexpr DTypeInfo kDTypes[] = {
    {"unknown", 0}, {"bool", 1},      {"uint8", 1},       {"int8", 1},         {"int16", 2},
    {"int32", 4},   {"int64", 8},     {"float16", 2},     {"bfloat16", 2},     {"float32", 4},
    {"float64", 8}, {"complex64", 8}, {"complex128", 16}, {"another type", 0},
};

inline const char* NameOf(DType dtype) { return kDTypes[static_cast<int>(dtype)].name; }
inline int SizeOf(DType dtype) { return kDTypes[static_cast<int>(dtype)].bytes; }
inline std::ostream& operator<<(std::ostream& out, DType dtype) { return out << NameOf(dtype); }

// The type that arithmetic on T is done in.
template <typename T>
using AccumulatorOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
constexpr DType DTypeOf() {
  if (std::is_same_v<T, Float16>) return DType::kFloat16;
  if (std::is_same_v<T, BFloat16>) return DType::kBFloat16;
  return std::is_same_v<T, float> ? DType::kFloat32 : DType::kFloat64;
}

// Calls `function` with a value of the C++ type behind `dtype`.
template <bool kWithDouble = true, typename Function>
void DispatchFloating(DType dtype, Function&& function) {
  switch (dtype) {
    case DType::kFloat16:
      return function(Float16{});
    case DType::kBFloat16:
      return function(BFloat16{});
    case DType::kFloat32:
      return function(float{});
    case DType::kFloat64:
      if constexpr (kWithDouble) return function(double{});
      [[fallthrough]];
    default:
      throw TypeError("there is no kernel for ", dtype);
  }
}

// For the ops that have float64 kernels only on the CPU.
inline void RejectFloat64(DType dtype, const char* name, const char* verb = "is") {
  if (dtype != DType::kFloat64) return;
  throw TypeError(name, " must be float32, float16 or bfloat16 on the GPU, but ", verb, " float64");
}

}  // namespace seqfuse
