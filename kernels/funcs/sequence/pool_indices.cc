#include "kernels/funcs/sequence/pool_indices.h"

#include <algorithm>

namespace seqfuse {

PoolIndices PoolIndices::From(const Context& context, const Tensor& indices, int64_t pool_size) {
  if (indices && context.ChecksIndices()) {
    std::vector<int64_t> rows = context.ReadIndices(indices);
    std::sort(rows.begin(), rows.end());
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i] < kSkipped || rows[i] >= pool_size) {
        throw ValueError(indices.name,
                         " must be -1, or at least 0 and below pool_size = ", pool_size,
                         ", but has ", rows[i]);
      }
      if (i > 0 && rows[i] != kSkipped && rows[i] == rows[i - 1]) {
        throw ValueError(indices.name, " must not repeat a row, but has ", rows[i], " twice");
      }
    }
  }
  return {IndexPointer::To(indices), indices.stride(0), pool_size};
}

}  // namespace seqfuse
