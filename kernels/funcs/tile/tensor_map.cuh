// Loads panels of a tensor's tokens with Hopper's tensor memory accelerator.
#pragma once

#include <cuda.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/ptx/tma.cuh"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::gpu {

// A kernel takes it in a `__grid_constant__` parameter. A panel has 128 bytes of each of 64 tokens,
// swizzled as matrix.cuh expects. What lies outside the tensor reads as zeros.
class TensorMap {
 public:
  TensorMap() = default;

  // The view must have 16-byte vectors, and no size may be 0.
  TensorMap(const TokenView& view, int64_t batch_size, int64_t seq_len, int64_t heads,
            int64_t channels) {
    static const auto encode = [] {
      void* function = nullptr;
#if CUDART_VERSION >= 12050
      Check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                             cudaEnableDefault),
            "looking up cuTensorMapEncodeTiled");
#else
      Check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault),
            "looking up cuTensorMapEncodeTiled");
#endif
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    using Size = cuuint64_t;
    const cuuint32_t size = SizeOf(view.values.dtype);
    const Size sizes[] = {Size(channels), Size(heads), Size(seq_len), Size(batch_size)};
    const Size strides[] = {Size(view.head_stride * size), Size(view.step_stride * size),
                            Size(view.batch_stride * size)};
    const cuuint32_t box[] = {128 / size, 1, 64, 1}, steps[] = {1, 1, 1, 1};
    const CUresult status =
        encode(&map_, size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
               4, view.values.data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
      throw RuntimeError("CUDA failed while encoding a tensor map, with error ", int(status));
  }

  // Starts to load the panel that begins at a token and a channel. `mbarrier` must expect its
  // bytes.
  __device__ void Load(void* panel, const Coord& start, int channel, uint64_t* mbarrier) const {
    cute::SM90_TMA_LOAD_4D::copy(&map_, mbarrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                 panel, channel, start.head, start.step, start.batch);
  }

 private:
  CUtensorMap map_;
};

}  // namespace seqfuse::gpu
