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

inline dim3 GridOf(int64_t x, int y = 1) {
  if (x > INT32_MAX) throw ValueError("this call needs ", x, " blocks, more than a GPU can launch");
  return dim3(x, y);
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
};

inline int DeviceAttribute(cudaDeviceAttr attribute, int device) {
  int value;
  Check(cudaDeviceGetAttribute(&value, attribute, device), "asking for the GPU's limits");
  return value;
}

inline int SharedLimit(int device) {
  return DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
}

// Whether the code that this device would run was compiled for Hopper.
template <typename Kernel>
bool RunsHopperCode(Kernel kernel) {
  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, kernel), "looking up a kernel");
  return attributes.ptxVersion == 90;
}

// A kernel that wants more than 48 KB must say so. It asks for all, which no other thread can undo.
template <typename Kernel>
void AllowSharedMemory(const Context& context, Kernel kernel, const LaunchShape& shape) {
  if (shape.shared_bytes <= 48 << 10) return;
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             SharedLimit(context.device.index)),
        "reserving shared memory");
}

template <typename... Parameters, typename... Arguments>
void Launch(const Context& context, void (*kernel)(Parameters...), const LaunchShape& shape,
            const Arguments&... arguments) {
  AllowSharedMemory(context, kernel, shape);
  const auto stream = static_cast<cudaStream_t>(context.stream);
  kernel<<<shape.grid, shape.block, shape.shared_bytes, stream>>>(arguments...);
  Check(cudaGetLastError(), "launching a kernel");
}

// For a kernel whose blocks wait for each other: it starts only when all of them can run at once.
template <typename... Parameters>
void LaunchCooperative(const Context& context, void (*kernel)(Parameters...),
                       const LaunchShape& shape, const Parameters&... arguments) {
  AllowSharedMemory(context, kernel, shape);
  void* pointers[] = {const_cast<Parameters*>(&arguments)...};
  Check(cudaLaunchCooperativeKernel(kernel, shape.grid, shape.block, pointers, shape.shared_bytes,
                                    static_cast<cudaStream_t>(context.stream)),
        "launching a cooperative kernel");
}

// How many blocks of this shape the whole device runs at once.
template <typename Kernel>
int ResidentBlocks(const Context& context, Kernel kernel, const LaunchShape& shape) {
  AllowSharedMemory(context, kernel, shape);
  int blocks;
  Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
            &blocks, kernel, shape.block.x * shape.block.y * shape.block.z, shape.shared_bytes),
        "sizing a grid");
  return blocks * DeviceAttribute(cudaDevAttrMultiProcessorCount, context.device.index);
}

}  // namespace seqfuse::gpu
