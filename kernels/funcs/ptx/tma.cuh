// Hopper's tensor memory accelerator, which copies while the threads go on.
#pragma once

#include "kernels/funcs/ptx/mbarrier.cuh"

namespace seqfuse::gpu {

// Starts to copy a multiple of 16 bytes from global memory to this block. `mbarrier` must expect
// them.
__device__ __forceinline__ void CpAsyncBulk(uint32_t to, const void* from, int bytes,
                                            Mbarrier mbarrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(mbarrier.address)
      : "memory");
}

}  // namespace seqfuse::gpu
