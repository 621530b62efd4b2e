// Memory from Paddle's allocator.
#pragma once

#include <cstdint>

#include "paddle/phi/api/include/tensor.h"

namespace seqfuse::paddle_host {

// Makes `tensor` a dense one with uninitialised memory, for the place's current stream, and returns
// that.
void* Allocate(paddle::Tensor& tensor, const int64_t* dims, int rank, paddle::DataType dtype,
               const paddle::Place& place);

}  // namespace seqfuse::paddle_host
