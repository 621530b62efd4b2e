// The recurrence in one launch, forward and backward. plan.h divides the work, mainloop.cuh
// multiplies, cells.cuh does the rest, and exchange.cuh connects the blocks.
//
// Forward, a step has one exchange: every block needs all of h. Backward, every block would need
// the gradients of all gates, which are four times as many. So each multiplies only one gate's, and
// a second, small exchange within its team completes the sums.
#pragma once

#include "kernels/fusion/gpu/rnn/common/cells.cuh"
#include "kernels/fusion/gpu/rnn/grid/exchange.cuh"
#include "kernels/fusion/gpu/rnn/grid/mainloop.cuh"
#include "kernels/fusion/gpu/rnn/grid/plan.h"

namespace seqfuse::gpu::persistent::grid {

// The grid is [blocks, groups].
template <typename T, typename O, Precision kPrecision, int kUnits, bool kBackward>
__global__ void __launch_bounds__((Shape{kPrecision, kUnits}.Threads()), 1)
    Kernel(const __grid_constant__ rnn::Recurrence<T, O> r, const __grid_constant__ Plan plan,
           const __grid_constant__ Buffers buffers) {
  // Nobody waits for a block that has only padding, so it could fall behind and miss a round.
  const int team = blockIdx.x - blockIdx.x % rnn::GatesOf(r.cell);
  const bool publishes = blockIdx.x * kUnits < plan.tiles * plan.shape.TileUnits();
  if (!publishes && !(kBackward && team * kUnits < r.hidden)) return;

  const int rows = min(plan.group_rows, int(r.batch_size - blockIdx.y * plan.group_rows));
  constexpr Precision kExchanged = ExchangedAs(kPrecision, kBackward);
  Shared<kExchanged, kUnits>::InitMbarriers();
  if (threadIdx.x < kMmaThreads) {
    // MMA warps: the mainloop.
    MmaWarp<kExchanged, kUnits> warp(plan, buffers);
    warp.Run(r.seq_len, rows, kBackward ? blockIdx.x - team : 0);
  } else {
    // Cell warps.
    const Exchange<kExchanged, kUnits> exchange(plan, buffers, rnn::GatesOf(r.cell), rows);
    RunCells<kPrecision, kBackward>(r, exchange, buffers.largest, blockIdx.y * plan.group_rows,
                                    rows);
  }
}

}  // namespace seqfuse::gpu::persistent::grid
