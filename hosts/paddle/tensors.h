// Paddle's tensors, allocator and stream, in SeqFuse's terms.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/funcs/core/context.h"
#include "paddle/common/ddim.h"
#include "paddle/phi/api/include/tensor.h"

// paddle::Tensor::stream(), which only Paddle's CUDA builds have. Naming its symbol here lets the
// adapter compile with no CUDA headers, which a machine that runs prebuilt wheels may lack.
void* PaddleStreamOf(const paddle::Tensor*) asm("_ZNK6paddle6Tensor6streamEv")
    __attribute__((weak));
#ifdef PADDLE_WITH_CUDA
static_assert(
    std::is_same_v<decltype(&paddle::Tensor::stream), cudaStream_t (paddle::Tensor::*)() const>);
#endif

namespace seqfuse::paddle_host {

inline constexpr std::pair<paddle::DataType, DType> kDataTypes[] = {
    {paddle::DataType::BFLOAT16, DType::kBFloat16},
    {paddle::DataType::FLOAT16, DType::kFloat16},
    {paddle::DataType::FLOAT32, DType::kFloat32},
    {paddle::DataType::FLOAT64, DType::kFloat64},
    {paddle::DataType::INT64, DType::kInt64},
    {paddle::DataType::INT32, DType::kInt32},
    {paddle::DataType::INT16, DType::kInt16},
    {paddle::DataType::INT8, DType::kInt8},
    {paddle::DataType::UINT8, DType::kUInt8},
    {paddle::DataType::BOOL, DType::kBool},
    {paddle::DataType::COMPLEX64, DType::kComplex64},
    {paddle::DataType::COMPLEX128, DType::kComplex128},
    {paddle::DataType::UNDEFINED, DType::kUnknown},
};

inline DType FromPaddle(paddle::DataType type) {
  for (const auto& [theirs, ours] : kDataTypes) {
    if (theirs == type) return ours;
  }
  return DType::kOther;
}

inline paddle::DataType ToPaddle(DType dtype) {
  for (const auto& [theirs, ours] : kDataTypes) {
    if (ours == dtype) return theirs;
  }
  return paddle::DataType::UNDEFINED;
}

// False for None and for an unused output's gradient.
inline bool IsPresent(const paddle::Tensor& tensor) {
  return tensor.initialized() || (tensor.defined() && tensor.numel() == 0);
}

inline Device DeviceOf(const paddle::Tensor& tensor) {
  const paddle::Place& place = tensor.place();
  switch (place.GetType()) {
    case phi::AllocationType::GPU:
      return {Device::kGpu, place.GetDeviceId()};
    case phi::AllocationType::CPU:
    case phi::AllocationType::GPUPINNED:
      return {Device::kCpu};
    default:
      return {Device::kOther};
  }
}

inline void Read(const paddle::Tensor& from, Tensor& to) {
  const bool has_data = from.initialized();
  if (!has_data && !IsPresent(from)) return;
  if (!from.is_dense_tensor()) throw TypeError(to.name, " must be a dense tensor");
  const auto& dims = from.dims();
  to.SetShape(dims.Get(), dims.size());
  if (const auto& strides = from.strides(); strides.size() == to.rank) {
    std::copy_n(strides.Get(), to.rank, to.strides);
  }
  to.dtype = FromPaddle(from.dtype());
  if (has_data) to.data = const_cast<void*>(from.data());
  to.device = DeviceOf(from);
}

// Gives `tensor` uninitialised dense memory for the place's current stream, and returns that.
void* Allocate(paddle::Tensor& tensor, const int64_t* dims, int rank, paddle::DataType dtype,
               const paddle::Place& place);

// Makes an output that has no memory one that Python sees as a tensor with no axes.
void SetAbsent(paddle::Tensor& output);

class PaddleContext : public Context {
 public:
  // `primary` is the input whose device the op runs on.
  PaddleContext(const paddle::Tensor& primary, size_t output_count)
      : outputs(output_count), primary_(primary) {}

  void* CurrentStream() override {
    if (!PaddleStreamOf) throw RuntimeError("this Paddle has GPU tensors but no CUDA streams");
    return PaddleStreamOf(&primary_);
  }

  void AllocateOutput(int index, Tensor& output) override {
#ifdef SEQFUSE_NO_EMPTY_OUTPUTS
    if (output.numel() == 0) {
      throw ValueError(output.name, " would be empty, with shape ", output.ShapeString(),
                       ", which Paddle 2 and 3.0 do not allow. Paddle 3.1 does");
    }
#endif
    void* data =
        Allocate(outputs[index], output.dims, output.rank, ToPaddle(output.dtype), Place());
    if (output.numel() > 0) output.data = data;
  }

  std::vector<paddle::Tensor> outputs;

 protected:
  void* AllocateWorkspace(int64_t bytes) override {
    return Allocate(workspaces_.emplace_back(), &bytes, 1, paddle::DataType::UINT8, Place());
  }

  void ReleaseWorkspace() override { workspaces_.pop_back(); }

 private:
  paddle::Place Place() const {
    return device.kind == Device::kGpu ? primary_.place() : paddle::CPUPlace();
  }

  const paddle::Tensor& primary_;
  std::vector<paddle::Tensor> workspaces_;
};

}  // namespace seqfuse::paddle_host
