// The CUDA runtime calls that plain C++ needs. gpu_runtime.cu implements them, and no_gpu.cc
// takes its place in a build without nvcc.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernels/funcs/core/macros.h"

namespace seqfuse::gpu {

// Makes a device current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = -1;  // -1 if the device was current already
};

void Fill(void* data, int byte, int64_t bytes, void* stream);
void CopyToHost(void* to, const void* from, int64_t bytes, void* stream);
bool IsCapturing(void* stream);

// The toolkit and the architectures that the kernels were compiled for, or "" if there are none.
SEQFUSE_API std::string DescribeBuild();

// One line for each visible GPU. Raises with the driver's reason if there is none.
SEQFUSE_API std::vector<std::string> DescribeDevices();

}  // namespace seqfuse::gpu
