// Checked kernel launches on the host's stream, and the device limits that size them.
#pragma once

#include <cuda_runtime.h>

#include "kernels/funcs/core/context.h"
#include "kernels/funcs/core/options.h"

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
  const int limit = DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  const int for_tests = Options::Get().shared_kib << 10;
  return for_tests && for_tests < limit ? for_tests : limit;
}

// Of the code that the current device would run.
template <typename Kernel>
cudaFuncAttributes AttributesOf(Kernel kernel) {
  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, kernel), "looking up a kernel");
  return attributes;
}

template <typename Kernel>
bool RunsHopperCode(Kernel kernel) {
  return AttributesOf(kernel).ptxVersion == 90;
}

// A kernel that wants more than 48 KB must say so, and its static part, of up to 16 KB, counts too.
// It asks for all, which no other thread can undo.
template <typename Kernel>
void AllowSharedMemory(int device, Kernel kernel, const LaunchShape& shape) {
  if (shape.shared_bytes <= 32 << 10) return;
  const int all = DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             all - AttributesOf(kernel).sharedSizeBytes),
        "reserving shared memory");
}

template <typename... Parameters, typename... Arguments>
void Launch(const Context& context, void (*kernel)(Parameters...), const LaunchShape& shape,
            const Arguments&... arguments) {
  AllowSharedMemory(context.device.index, kernel, shape);
  const auto stream = static_cast<cudaStream_t>(context.stream);
  kernel<<<shape.grid, shape.block, shape.shared_bytes, stream>>>(arguments...);
  Check(cudaGetLastError(), "launching a kernel");
}

// Returns when the stream's previous kernel has ended and its writes can be read.
__device__ __forceinline__ void GridDependencySync() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, a kernel from LaunchDependent may start.
__device__ __forceinline__ void LaunchDependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The first step of a short kernel from LaunchDependent, in a chain of such as in decoding.
__device__ __forceinline__ void JoinDependentLaunches() {
  GridDependencySync();
  LaunchDependents();
}

// For a kernel that calls GridDependencySync before it touches what that one writes. On Hopper its
// start overlaps that one's end.
template <typename... Parameters, typename... Arguments>
void LaunchDependent(const Context& context, void (*kernel)(Parameters...),
                     const LaunchShape& shape, const Arguments&... arguments) {
  constexpr int kFirstDriver = 12030;  // whose graphs can hold such a launch
  int driver;
  Check(cudaDriverGetVersion(&driver), "asking for the driver's version");
  if (driver < kFirstDriver || !RunsHopperCode(kernel))
    return Launch(context, kernel, shape, arguments...);
  AllowSharedMemory(context.device.index, kernel, shape);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes, stream, &early, 1};
  Check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

// For a kernel whose blocks wait for each other: it starts only when all of them can run at once.
template <typename... Parameters>
void LaunchCooperative(const Context& context, void (*kernel)(Parameters...),
                       const LaunchShape& shape, const Parameters&... arguments) {
  AllowSharedMemory(context.device.index, kernel, shape);
  void* pointers[] = {const_cast<Parameters*>(&arguments)...};
  Check(cudaLaunchCooperativeKernel(reinterpret_cast<const void*>(kernel), shape.grid, shape.block,
                                    pointers, shape.shared_bytes,
                                    static_cast<cudaStream_t>(context.stream)),
        "launching a cooperative kernel");
}

struct Clusters {
  unsigned blocks;           // along x
  bool cooperative = false;  // as in LaunchCooperative
};

class ClusterConfig : public cudaLaunchConfig_t {
 public:
  template <typename Kernel>
  ClusterConfig(int device, Kernel kernel, const LaunchShape& shape, Clusters clusters,
                void* stream)
      : cudaLaunchConfig_t{shape.grid,         shape.block,
                           shape.shared_bytes, static_cast<cudaStream_t>(stream),
                           attributes_,        2} {
    AllowSharedMemory(device, kernel, shape);
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing large clusters");
    attributes_[0].id = cudaLaunchAttributeClusterDimension;
    attributes_[0].val.clusterDim = {clusters.blocks, 1, 1};
    attributes_[1].id = cudaLaunchAttributeCooperative;
    attributes_[1].val.cooperative = clusters.cooperative;
  }
  ClusterConfig(const ClusterConfig&) = delete;

 private:
  cudaLaunchAttribute attributes_[2];
};

template <typename... Parameters, typename... Arguments>
void LaunchClusters(const Context& context, void (*kernel)(Parameters...), const LaunchShape& shape,
                    Clusters clusters, const Arguments&... arguments) {
  const ClusterConfig config(context.device.index, kernel, shape, clusters, context.stream);
  Check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching clusters");
}

// How many clusters like the grid the device runs at once. A part of a GPU may have room for none.
template <typename Kernel>
int ResidentClusters(int device, Kernel kernel, const LaunchShape& shape) {
  const ClusterConfig config(device, kernel, shape, {shape.grid.x}, nullptr);
  int clusters;
  if (cudaOccupancyMaxActiveClusters(&clusters, kernel, &config) == cudaSuccess) return clusters;
  cudaGetLastError();
  return 0;
}

// How many blocks of this shape the whole device runs at once.
template <typename Kernel>
int ResidentBlocks(const Context& context, Kernel kernel, const LaunchShape& shape) {
  AllowSharedMemory(context.device.index, kernel, shape);
  int blocks;
  Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
            &blocks, kernel, shape.block.x * shape.block.y * shape.block.z, shape.shared_bytes),
        "sizing a grid");
  return blocks * DeviceAttribute(cudaDevAttrMultiProcessorCount, context.device.index);
}

}  // namespace seqfuse::gpu
