// Lets a user ask which path a layer takes on the GPU.
#pragma once

#include <string>

#include "kernels/funcs/core/dtype.h"
#include "kernels/fusion/common/rnn/cell.h"

namespace seqfuse::gpu {

struct RnnShape {
  rnn::Cell cell;
  int64_t batch_size, hidden;
  bool projects;
  DType dtype;
  std::string precision;
};

SEQFUSE_API bool RnnRunsPersistently(int device, const RnnShape& shape);

}  // namespace seqfuse::gpu
