// Compiled apart because, with PADDLE_WITH_CUDA, these headers need cuDNN's and cuBLAS's.
#include "hosts/paddle/tensors.h"

#ifdef SEQFUSE_PADDLE_2
#define PADDLE_WITH_CUSTOM_KERNEL  // or dense_tensor.h includes a file that is not installed
#include "paddle/phi/api/include/api.h"
#else
#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/core/device_context.h"
#endif
#include "paddle/phi/core/dense_tensor.h"

namespace seqfuse::paddle_host {

void* Allocate(paddle::Tensor& tensor, const int64_t* dims, int rank, paddle::DataType dtype,
               const paddle::Place& place) {
#ifdef SEQFUSE_PADDLE_2  // where the size of a DenseTensor depends on how Paddle was built
  tensor = paddle::experimental::empty(paddle::IntArray(dims, rank), dtype, place);
  return tensor.data();
#else
  // Paddle's `empty` does the same, but spends most of its time on finding its kernel.
  tensor.set_impl(std::make_shared<phi::DenseTensor>());
  auto& dense = static_cast<phi::DenseTensor&>(*tensor.impl());
  dense.Resize(phi::DDim(dims, rank));
  return paddle::experimental::DeviceContextPool::Instance().Get(place)->Alloc(&dense, dtype);
#endif
}

void SetAbsent(paddle::Tensor& output) {
#ifdef SEQFUSE_PADDLE_2
  // It crashes if it saves a null tensor under `saved_tensors_hooks`, and `create_graph` asks each
  // saved tensor for its place. An empty tensor has a place and no memory.
  output.set_impl(
      paddle::experimental::empty({0}, paddle::DataType::FLOAT32, paddle::CPUPlace()).impl());
  static_cast<phi::DenseTensor&>(*output.impl()).Resize(phi::make_ddim(std::vector<int64_t>{}));
#else
  output.set_impl(nullptr);
#endif
}

}  // namespace seqfuse::paddle_host
