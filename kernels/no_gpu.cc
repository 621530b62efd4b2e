// What stands in for the CUDA code in a build without nvcc. Every op on a GPU tensor starts with a
// DeviceGuard.
#include "kernels/funcs/core/error.h"
#include "kernels/funcs/core/gpu_runtime.h"
#include "kernels/fusion/common/rnn/path.h"

namespace seqfuse::gpu {
namespace {

Error NoKernels() {
  return RuntimeError(
      "this SeqFuse was built without nvcc and has CPU kernels only. To use the GPU, install the "
      "CUDA toolkit, put nvcc on PATH and reinstall SeqFuse");
}

}  // namespace

DeviceGuard::DeviceGuard(int) { throw NoKernels(); }
DeviceGuard::~DeviceGuard() = default;
void Fill(void*, int, int64_t, void*) { throw NoKernels(); }
void CopyToHost(void*, const void*, int64_t, void*) { throw NoKernels(); }
bool IsCapturing(void*) { throw NoKernels(); }
std::string DescribeBuild() { return ""; }
std::vector<std::string> DescribeDevices() { throw NoKernels(); }
bool RnnRunsPersistently(int, rnn::Cell, int64_t, int64_t, DType, const std::string&) {
  throw NoKernels();
}

}  // namespace seqfuse::gpu
