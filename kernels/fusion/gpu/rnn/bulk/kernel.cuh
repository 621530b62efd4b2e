// The recurrence for a large batch on Hopper, forward and backward. As in grid/kernel.cuh, blocks
// exchange through L2, and backward a team completes the sums. But a counter announces each vector,
// the TMA unit fetches it, and warpgroups multiply it. That adds latency and doubles throughput.
#pragma once

#include "kernels/funcs/ptx/tma.cuh"
#include "kernels/funcs/ptx/wgmma.cuh"
#include "kernels/fusion/gpu/rnn/bulk/plan.h"
#include "kernels/fusion/gpu/rnn/common/cells.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/fusion/gpu/rnn/bulk/exchange.cuh"
#include "kernels/fusion/gpu/rnn/bulk/mainloop.cuh"
#endif

namespace seqfuse::gpu::persistent::bulk {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

inline constexpr int kSignalWarps = 3;
static_assert(2 * kWarpgroupThreads == kMmaThreads, "the cell warps start there");

template <int kUnits>
__device__ __forceinline__ void LoadVectors(const Memory<kUnits>& memory, int rounds, int chunks,
                                            int bytes) {
  const Plan& plan = memory.plan;
  const int first = plan.backward ? blockIdx.x % kTeam * plan.stages : 0;
  PipelineState pipeline;
  for (int round = 0, chunk = 0; round < rounds;) {
    const char* from = memory.Vector(round, chunk) + first * memory.kStageBytes;
    const uint32_t wanted = uint32_t(round + 1) * plan.blocks;  // the counter may wrap
    for (int retries = 0;; CountRetry(retries)) {
      uint32_t count;
      asm volatile("ld.acquire.gpu.global.b32 %0, [%1];"
                   : "=r"(count)
                   : "l"(memory.Counter(chunk))
                   : "memory");
      if (int(count - wanted) >= 0) break;
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
#pragma unroll 1
    for (int stage = 0; stage < plan.stages; ++stage, pipeline.Advance(plan)) {
      if (pipeline.phase > 0) memory.EmptyBarrier(pipeline.slot).Wait(pipeline.phase - 1);
      memory.FullBarrier(pipeline.slot).ArriveExpectTx(bytes);
      CpAsyncBulk(SharedAddress(DynamicShared()) + pipeline.slot * memory.kStageBytes,
                  from + stage * memory.kStageBytes, bytes, memory.FullBarrier(pipeline.slot));
    }
    Increment(round, chunk, chunks);
  }
}

template <int kUnits>
__device__ __forceinline__ void SignalVectors(const Memory<kUnits>& memory, int rounds, int chunks,
                                              int first) {
  for (int round = 0; round < rounds && first < chunks; ++round) {
#pragma unroll 1
    for (int chunk = first; chunk < chunks; chunk += kSignalWarps) {
      memory.StoredBarrier(chunk).Wait(round);
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(memory.Counter(chunk))
                   : "memory");
    }
  }
}

#endif

// The grid is [blocks, groups].
template <typename T, typename O, Precision kPrecision, int kUnits, bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    Kernel(const __grid_constant__ rnn::Recurrence<T, O> r, const __grid_constant__ Plan plan,
           const __grid_constant__ Buffers buffers) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Mainloop = MmaWarpgroup<kPrecision, kUnits, kBackward>;
  const Memory<kUnits> memory{plan, buffers};
  const int first = blockIdx.y * plan.group_rows,
            rows = min(plan.group_rows, int(r.batch_size - first));
  const int chunks = (rows + kRows - 1) / kRows, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) memory.Init();
  Mainloop::FillSharedMemory(memory);
  __syncthreads();
  if (warp < 4) {
    // MMA warpgroup: the mainloop.
    static_assert((224 + 32) * kWarpgroupThreads + 128 * kCellThreads == 64 << 10, "registers");
    SetMaxRegisters<224, true>();
    Mainloop(memory).Run(r.seq_len, chunks);
  } else if (warp < 8) {
    // Warp 4 is the TMA producer. The others signal what the cell warps have stored, so that those
    // wait for no fence.
    SetMaxRegisters<32, false>();
    constexpr int kScaleBytes =
        kBackward && kPrecision == Precision::kTf32 ? kWeightPanels * kRows * sizeof(float) : 0;
    if (threadIdx.x % 32 > 0) return;
    warp == 4 ? LoadVectors(memory, r.seq_len, chunks, memory.kScalesAt + kScaleBytes)
              : SignalVectors(memory, r.seq_len, chunks, warp - 5);
  } else {
    // Cell warps.
    const Exchange<kPrecision, kUnits, kBackward> exchange(memory, chunks);
    RunCells<kPrecision, kBackward>(r, exchange, buffers.largest, first, rows);
  }
#endif
}

}  // namespace seqfuse::gpu::persistent::bulk
