// The checks that InferMeta functions are made of. Each passes an absent tensor, and whatever is
// not known yet: a static graph repeats them at run time, when everything is.
#pragma once

#include <initializer_list>

#include "kernels/funcs/core/tensor.h"

namespace seqfuse {

// A named dimension. The first tensor that has it sets its size, and the others must agree.
struct Dim {
  const char* name;
  int64_t size = kUnknown;
  const char* source = nullptr;  // the argument that set the size

  bool known() const { return IsKnown(size); }
};

// One axis of an expected shape.
struct Axis {
  Axis(Dim& dim, bool or_one = false) : dim(&dim), or_one(or_one) {}

  Dim* dim;
  bool or_one;
};

inline Axis OrOne(Dim& dim) { return {dim, true}; }

using Shape = std::initializer_list<Axis>;

// Matches the tensor against the shape that has its rank, and sets the dimensions that are open.
void ExpectAnyShape(const Tensor& tensor, std::initializer_list<Shape> shapes);
inline void ExpectShape(const Tensor& tensor, Shape shape) { ExpectAnyShape(tensor, {shape}); }

void ExpectFinite(const char* name, double value);
void ExpectEpsilon(const char* name, double value);  // of a norm

// `names` spells the dtypes for the error.
void ExpectOneOf(const Tensor& tensor, std::initializer_list<DType> dtypes, const char* names);
void ExpectFloating(const Tensor& tensor);
void ExpectIndices(const Tensor& tensor);
void ExpectMaskDType(const Tensor& mask);
void ExpectDTypeOf(const Tensor& tensor, const Tensor& reference);

// The tensor has the reference's dtype, or is float32 beside a half reference.
void ExpectDTypeOrFloat32(const Tensor& tensor, const Tensor& reference);

// A scan's states are float32, or float64 beside float64 inputs. A pool may also be half.
DType StateDType(const Tensor& input);
void ExpectStateDType(const Tensor& state, const Tensor& input);

// Checks `cu_seqlens` for a batch, and returns the number of sequences with it or without.
Dim ExpectSequences(const Tensor& cu_seqlens, const Dim& batch_size);

void SetMeta(Tensor& output, std::initializer_list<int64_t> dims, DType dtype);

// Gives `output` the shape and dtype of `reference`, and leaves it absent if `reference` is.
void SetLike(Tensor& output, const Tensor& reference);

}  // namespace seqfuse
