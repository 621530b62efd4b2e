// Lets a user ask which path a layer takes on the GPU.
#pragma once

#include <string>

#include "kernels/funcs/core/dtype.h"
#include "kernels/fusion/common/rnn/cell.h"

namespace seqfuse::gpu {

SEQFUSE_API bool RnnRunsPersistently(int device, rnn::Cell cell, int64_t batch_size, int64_t hidden,
                                     DType dtype, const std::string& precision);

}  // namespace seqfuse::gpu
