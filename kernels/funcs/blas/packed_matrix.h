// The right operand of many small products on the CPU. BLAS would pack it again in each call, which
// for a few rows takes as long as the product.
#pragma once

#include "kernels/funcs/blas/gemm.h"

namespace seqfuse::cpu {

// It lies in panels of a cache line from each row, with zeros past its last column.
class PackedMatrix {
 public:
  // `b` is float32 or float64.
  PackedMatrix(Context& context, const Matrix& b);

  int64_t Panels() const { return panels_; }

  // Sets the columns of out = a b that lie in these panels, on the calling thread. Neither `out`
  // nor `a` is transposed. An entry's bits depend only on its row of a and its column of b.
  void Multiply(const Matrix& out, const Matrix& a, int64_t first_panel, int64_t end_panel) const;

 private:
  int64_t panels_;
  void* data_;
};

}  // namespace seqfuse::cpu
