// Checked kernel launches on the host's stream, and the device limits that size them.
#pragma once

#include <cuda_runtime.h>

#include "kernels/funcs/context.h"

namespace seqfuse::gpu {

inline void Check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const char* advice = "";
  if (status == cudaErrorNoKernelImageForDevice) {
    advice = ". Reinstall SeqFuse with this GPU in SEQFUSE_CUDA_ARCHITECTURES";
  } else if (status == cudaErrorInsufficientDriver) {
    advice = ". Install a newer NVIDIA driver, or reinstall SeqFuse with an older CUDA toolkit";
  }
  throw RuntimeError("CUDA failed while ", doing, ": ", cudaGetErrorString(status), advice);
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
};

template <typename... Parameters, typename... Arguments>
void Launch(const Context& context, void (*kernel)(Parameters...), const LaunchShape& shape,
            const Arguments&... arguments) {
  const auto stream = static_cast<cudaStream_t>(context.stream);
  kernel<<<shape.grid, shape.block, shape.shared_bytes, stream>>>(arguments...);
  Check(cudaGetLastError(), "launching a kernel");
}

// How many blocks of this shape the whole device runs at once.
template <typename Kernel>
int ResidentBlocks(const Context& context, Kernel kernel, const LaunchShape& shape) {
  int processors, blocks;
  Check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, context.device.index),
        "counting multiprocessors");
  Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
            &blocks, kernel, shape.block.x * shape.block.y * shape.block.z, shape.shared_bytes),
        "sizing a grid");
  return processors * blocks;
}

}  // namespace seqfuse::gpu
