#include "infermeta/check.h"

#include <algorithm>
#include <cmath>

namespace seqfuse {
namespace {

std::string Describe(Shape shape) {
  std::string text;
  for (const Axis& axis : shape) {
    text += Concat(text.empty() ? "" : ", ", axis.dim->name, axis.or_one ? " or 1" : "");
  }
  return "[" + text + "]";
}

void Match(const Tensor& tensor, Shape shape) {
  const int64_t* next = tensor.dims;
  for (const auto& [dim, or_one] : shape) {
    const int64_t size = *next++;
    if (or_one && (size == 1 || !dim->known())) continue;
    if (!dim->known()) {
      if (IsKnown(size) || dim->size == kUnknown) *dim = {dim->name, size, tensor.name};
    } else if (IsKnown(size) && size != dim->size) {
      const std::string wanted =
          dim->source ? Concat(" with ", dim->name, " = ", dim->size, " (from ", dim->source, ")")
                      : "";
      throw ValueError(tensor.name, " must be ", Describe(shape), wanted, ", but has ", size,
                       " there: its shape is ", tensor.ShapeString());
    }
  }
}

}  // namespace

void ExpectFinite(const char* name, double value) {
  if (!std::isfinite(value)) throw ValueError(name, " must be finite, but is ", value);
}

void ExpectEpsilon(const char* name, double value) {
  if (value >= 0 && std::isfinite(value)) return;
  throw ValueError(name, " must be at least 0 and finite, but is ", value);
}

void ExpectOneOf(const Tensor& tensor, std::initializer_list<DType> dtypes, const char* names) {
  if (!tensor || tensor.dtype == DType::kUnknown) return;
  if (std::find(dtypes.begin(), dtypes.end(), tensor.dtype) != dtypes.end()) return;
  throw TypeError(tensor.name, " must be ", names, ", but is ", tensor.dtype);
}

void ExpectAnyShape(const Tensor& tensor, std::initializer_list<Shape> shapes) {
  if (!tensor || tensor.rank == kUnknown) return;
  for (Shape shape : shapes) {
    if (static_cast<int>(shape.size()) == tensor.rank) return Match(tensor, shape);
  }
  std::string wanted;
  for (Shape shape : shapes) wanted += (wanted.empty() ? "" : " or ") + Describe(shape);
  throw ValueError(tensor.name, " must be ", wanted, ", but its shape is ", tensor.ShapeString());
}

void ExpectFloating(const Tensor& tensor) {
  ExpectOneOf(tensor, {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64},
              "float16, bfloat16, float32 or float64");
}

void ExpectIndices(const Tensor& tensor) {
  ExpectOneOf(tensor, {DType::kInt32, DType::kInt64}, "int32 or int64");
}

void ExpectMaskDType(const Tensor& mask) {
  if (mask.dtype <= DType::kFloat64) return;
  throw TypeError(mask.name, " must hold bools or real numbers, but is ", mask.dtype);
}

void ExpectDTypeOf(const Tensor& tensor, const Tensor& reference) {
  if (!tensor || !reference || tensor.dtype == reference.dtype) return;
  if (tensor.dtype == DType::kUnknown || reference.dtype == DType::kUnknown) return;
  throw TypeError(tensor.name, " must be ", reference.dtype, " like ", reference.name, ", but is ",
                  tensor.dtype);
}

void ExpectDTypeOrFloat32(const Tensor& tensor, const Tensor& reference) {
  if (tensor.dtype != DType::kFloat32 || SizeOf(reference.dtype) != 2)
    ExpectDTypeOf(tensor, reference);
}

DType StateDType(const Tensor& input) {
  return input.dtype == DType::kFloat64 || input.dtype == DType::kUnknown ? input.dtype
                                                                          : DType::kFloat32;
}

void ExpectStateDType(const Tensor& state, const Tensor& input) {
  const DType wanted = StateDType(input);
  if (state.is_pool && wanted == DType::kFloat32) {
    ExpectOneOf(state, {wanted, DType::kBFloat16, DType::kFloat16}, "float32, bfloat16 or float16");
  } else if (wanted != DType::kUnknown) {
    ExpectOneOf(state, {wanted}, NameOf(wanted));
  }
}

Dim ExpectSequences(const Tensor& cu_seqlens, const Dim& batch_size) {
  if (!cu_seqlens) return batch_size;
  Dim bounds{"num_sequences + 1"};
  ExpectIndices(cu_seqlens);
  ExpectShape(cu_seqlens, {bounds});
  if (bounds.size == 0) {
    throw ValueError(cu_seqlens.name, " must be [num_sequences + 1], but is empty");
  }
  if (batch_size.known() && batch_size.size != 1) {
    throw ValueError(batch_size.source, " must have batch_size = 1 with ", cu_seqlens.name,
                     ", but has ", batch_size.size);
  }
  return {"num_sequences", bounds.known() ? bounds.size - 1 : kUnknown, cu_seqlens.name};
}

void SetMeta(Tensor& output, std::initializer_list<int64_t> dims, DType dtype) {
  output.SetShape(dims.begin(), dims.size());
  output.dtype = dtype;
}

void SetLike(Tensor& output, const Tensor& reference) {
  if (!reference) return;
  output.SetShape(reference.dims, reference.rank);
  output.dtype = reference.dtype;
}

}  // namespace seqfuse
