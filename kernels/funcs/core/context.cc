#include "kernels/funcs/core/context.h"

#include <algorithm>
#include <cstring>

#include "kernels/funcs/core/any_pointer.h"
#include "kernels/funcs/core/gpu_runtime.h"
#include "kernels/funcs/core/options.h"

namespace seqfuse {

void* Context::WorkspaceBytes(int64_t bytes) {
  void* data = AllocateWorkspace(std::max<int64_t>(bytes, 1));
  ++held_;
  Poison(data, bytes);
  return data;
}

void Context::Fill(void* data, int byte, int64_t bytes) const {
  if (bytes == 0) return;
  if (device.kind == Device::kGpu) {
    gpu::Fill(data, byte, bytes, stream);
  } else {
    std::memset(data, byte, bytes);
  }
}

void Context::Poison(void* data, int64_t bytes) const {
  static const bool enabled = Options::Get().poison;
  if (enabled) Fill(data, 0xff, bytes);  // NaN in every floating-point type
}

bool Context::ChecksIndices() const {
  return device.kind == Device::kCpu || (Options::Get().check && !gpu::IsCapturing(stream));
}

std::vector<int64_t> Context::ReadIndices(const Tensor& indices) const {
  std::vector<int64_t> values(indices.numel());
  if (values.empty()) return values;

  IndexPointer source = IndexPointer::To(indices);
  std::vector<int64_t> staging;
  if (indices.device.kind == Device::kGpu) {
    int64_t span = 1;
    for (int axis = 0; axis < indices.rank; ++axis) {
      span += (indices.dim(axis) - 1) * indices.stride(axis);
    }
    staging.resize(span);
    gpu::CopyToHost(staging.data(), indices.data, span * SizeOf(indices.dtype), stream);
    source.data = staging.data();
  }
  for (size_t flat = 0; flat < values.size(); ++flat) {
    int64_t at = 0, rest = flat;
    for (int axis = indices.rank - 1; axis >= 0; --axis) {
      at += rest % indices.dim(axis) * indices.stride(axis);
      rest /= indices.dim(axis);
    }
    values[flat] = source[at];
  }
  return values;
}

}  // namespace seqfuse
