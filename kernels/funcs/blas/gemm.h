// Large matrix products, by OpenBLAS on the CPU and cuBLAS on the GPU.
#pragma once

#include <algorithm>

#include "kernels/funcs/core/context.h"

namespace seqfuse {

// A row-major matrix, or the transpose of one.
struct Matrix {
  void* data;
  DType dtype;
  int64_t rows, columns;
  int64_t pitch;  // between rows, or if transposed between columns
  bool transposed = false;
  // Whether its pitch is a multiple of 16 bytes, and a product may read to those boundaries.
  // The values there are finite if the row's own are.
  bool margins = false;

  Matrix Transposed() const { return {data, dtype, columns, rows, pitch, !transposed, margins}; }

  Matrix Rows(int64_t first, int64_t count) const {
    const int64_t offset = first * (transposed ? 1 : pitch) * SizeOf(dtype);
    return {static_cast<char*>(data) + offset, dtype, count, columns, pitch, transposed, margins};
  }

  Matrix Columns(int64_t first, int64_t count) const {
    return Transposed().Rows(first, count).Transposed();
  }
};

// Both BLAS interfaces have 32-bit sizes, and want a pitch of at least 1.
inline int BlasSize(int64_t size) {
  if (size > INT32_MAX)
    throw ValueError("a matrix product has a side of ", size, ", over 2^31 - 1");
  return std::max<int64_t>(size, 1);
}

namespace cpu {

// out = a b, or with `adds` out += a b. The operands are both float32 or both float64, and `out` is
// not transposed.
void Gemm(const Context& context, const Matrix& out, const Matrix& a, const Matrix& b,
          bool adds = false);

}  // namespace cpu

namespace gpu {

// out = a b, with dtypes as in Gemm. An entry's bits depend only on its row of a and its column of
// b. It uses no tensor cores, and is many times slower.
void InvariantGemm(const Context& context, const Matrix& out, const Matrix& a, const Matrix& b);

class Gemm {
 public:
  // With `tf32`, float32 operands are rounded to TF32.
  Gemm(Context& context, bool tf32, size_t workspace_bytes);

  // out = a b, or with `adds` out += a b. The operands share a dtype; `out` has it too or float32,
  // and is not transposed.
  void operator()(const Matrix& out, const Matrix& a, const Matrix& b, bool adds = false);

  // b in its quickest layout for the next products, which have this many rows between them.
  Matrix Share(const Matrix& b, int64_t rows);

 private:
  bool RepaysTransposing(const Matrix& b, int64_t rows) const;

  // b with zeros up to this many columns, each of which is dense.
  Matrix ByColumns(const Matrix& b, int64_t columns);

  void Call(const Matrix& out, const Matrix& a, const Matrix& b, bool adds) const;

  // A dense matrix like this one but for its size, in a new workspace.
  Matrix Resized(const Matrix& matrix, int64_t rows, int64_t columns);

  Context& context_;
  bool tf32_;
  size_t workspace_bytes_;
  void* workspace_;
};

}  // namespace gpu
}  // namespace seqfuse
