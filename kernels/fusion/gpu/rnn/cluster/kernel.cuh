// The recurrence of a layer that fits one cluster's registers, forward and backward. Each cluster
// runs some rows of the batch, and a step has one exchange, through shared memory.
#pragma once

#include "kernels/funcs/ptx/wgmma.cuh"
#include "kernels/fusion/gpu/rnn/cluster/plan.h"
#include "kernels/fusion/gpu/rnn/common/cells.cuh"

#if __CUDA_ARCH__ == 900
#include "kernels/fusion/gpu/rnn/cluster/exchange.cuh"
#include "kernels/fusion/gpu/rnn/cluster/mainloop.cuh"
#endif

namespace seqfuse::gpu::persistent::cluster {

// The grid is [blocks, groups].
template <typename T, typename O, Precision kPrecision, bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    Kernel(const __grid_constant__ rnn::Recurrence<T, O> r, const __grid_constant__ Plan plan,
           const uint4* weights, const uint32_t* largest) {
#if __CUDA_ARCH__ == 900
  const int first = blockIdx.y * plan.group_rows,
            rows = min(plan.group_rows, int(r.batch_size - first));
  Memory<kBackward>::Init(plan, rows);
  if (threadIdx.x < kMmaThreads) {
    // MMA warps: the mainloop.
    static_assert(184 * kMmaThreads + 136 * (kThreads - kMmaThreads) == 168 * kThreads,
                  "registers");
    SetMaxRegisters<184, true>();
    MmaWarp<kPrecision, kBackward>(plan, weights, rnn::GatesOf(r.cell)).Run(r.seq_len, rows);
  } else {
    // Cell warps.
    SetMaxRegisters<136, false>();
    const Exchange<kPrecision, kBackward> exchange(plan, r.seq_len, rows);
    if (exchange.Chunks() > 0) RunCells<kPrecision, kBackward>(r, exchange, largest, first, rows);
  }
#endif
}

}  // namespace seqfuse::gpu::persistent::cluster
