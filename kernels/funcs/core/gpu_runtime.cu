#include "kernels/funcs/core/gpu_runtime.h"
#include "kernels/funcs/core/launch.cuh"

namespace seqfuse::gpu {

DeviceGuard::DeviceGuard(int index) {
  int current;
  Check(cudaGetDevice(&current), "finding the current device");
  if (current == index) return;
  Check(cudaSetDevice(index), "selecting the device");
  previous_ = current;
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

void Fill(void* data, int byte, int64_t bytes, void* stream) {
  Check(cudaMemsetAsync(data, byte, bytes, static_cast<cudaStream_t>(stream)), "filling memory");
}

void CopyToHost(void* to, const void* from, int64_t bytes, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, queue), "copying to the host");
  Check(cudaStreamSynchronize(queue), "waiting for the stream");
}

bool IsCapturing(void* stream) {
  cudaStreamCaptureStatus status;
  Check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

std::string DescribeBuild() {
  return Concat("CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10,
                ", architectures " SEQFUSE_CUDA_ARCHITECTURES);
}

std::vector<std::string> DescribeDevices() {
  int count;
  Check(cudaGetDeviceCount(&count), "counting the GPUs");
  std::vector<std::string> lines;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp device;
    Check(cudaGetDeviceProperties(&device, index), "describing a GPU");
    lines.push_back(Concat(device.name, ", sm_", device.major, device.minor, ", ",
                           device.totalGlobalMem >> 20, " MiB"));
  }
  return lines;
}

}  // namespace seqfuse::gpu
