// The recurrence of a wide layer with a modest batch on Hopper, forward and backward. As in
// grid/kernel.cuh, blocks exchange through L2, and backward a team completes the sums. But a block
// has twice the units and takes half the rows at a time, so it loads half as much for its work, and
// two warpgroups of cell warps take turns.
#pragma once

#include "kernels/funcs/ptx/wgmma.cuh"
#include "kernels/fusion/gpu/rnn/common/cells.cuh"
#include "kernels/fusion/gpu/rnn/slim/plan.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/fusion/gpu/rnn/slim/exchange.cuh"
#include "kernels/fusion/gpu/rnn/slim/mainloop.cuh"
#endif

namespace seqfuse::gpu::persistent::slim {

// The grid is [blocks, groups].
template <typename T, typename O, Precision kPrecision, bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    Kernel(const __grid_constant__ rnn::Recurrence<T, O> r, const __grid_constant__ Plan plan,
           const __grid_constant__ Buffers buffers) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const Memory memory{plan, buffers};
  const int first = blockIdx.y * plan.group_rows,
            rows = min(plan.group_rows, int(r.batch_size - first));
  memory.Init();
  if (__shfl_sync(~0u, threadIdx.x / 32, 0) < kWarps) {
    // MMA warps: the mainloop.
    SetMaxRegisters<Registers(kBackward), true>();
    RunMainloop<kPrecision, kBackward>(memory, r.seq_len, rows);
  } else {
    // Cell warps, with the registers that are left.
    static_assert(kCellThreads == kMmaThreads && 256 * kMmaThreads == 64 << 10);
    SetMaxRegisters<256 - Registers(kBackward), false>();
    const Exchange<kPrecision, kBackward> exchange(memory, rows);
    if (exchange.Chunks() > 0)
      RunCells<kPrecision, kBackward>(r, exchange, buffers.largest, first, rows);
  }
#endif
}

}  // namespace seqfuse::gpu::persistent::slim
