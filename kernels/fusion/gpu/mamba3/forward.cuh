// The chunked forward kernel. chunk.cuh has the maths.
//
// A chunk has three phases with a barrier before each, and the next chunk loads meanwhile.
#pragma once

#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/funcs/ptx/wgmma.cuh"
#include "kernels/fusion/gpu/mamba3/chunk.cuh"

namespace seqfuse::gpu::mamba3 {

template <int kDim>
struct ForwardMemory {
  static constexpr int kCount = Strips<kDim>::kCount;

  struct Stage {
    Panel q[kCount], k[kCount], v;
    Panel z;  // it gives way to y
  };

  Panel state[kCount], angles[kCount], mixed;
  Weights weights[2];
  Cursor cursors[kStreams];
  Stage stages[2];  // the second only if pipelined
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    ForwardKernel(const __grid_constant__ ChunkedParams params) {
  constexpr int kCount = Strips<kDim>::kCount;
  auto& shared = *reinterpret_cast<ForwardMemory<kDim>*>(DynamicShared());
  const Block<T, kDim> block(params, shared.cursors);
  if (!block.Start()) return;
  const Work<float>& w = block.w;
  const int chunks = block.Chunks();
  const bool emits = !params.summarising && w.y, saves = !params.summarising && w.saved;
  const float direct = w.in.d.Load<float>(block.SiteOf(0), 0);
  const auto stage_of = [&](int chunk) { return &shared.stages[chunk & kPipelined]; };
  const auto fetch = [&](int chunk) {
    auto& stage = *stage_of(chunk);
    block.Fetch(kK, chunk, stage.k), block.Fetch(kV, chunk, stage.v);
    block.FetchWeights(chunk, shared.weights[chunk & 1]);
    if (emits) block.Fetch(kQ, chunk, stage.q);
    if (emits && w.in.z) block.Fetch(kZ, chunk, stage.z);
  };

  Turner<T, kDim> turner(block, shared.angles);
  if (chunks > 0) fetch(0), turner.Fetch(block, 0);
  Patch{}.Store<T>(shared.mixed);
  Carry<kDim> carry;
  block.Enter(carry);
  for (int chunk = 0;; ++chunk) {
    CpAsyncWaitAll();
    __syncthreads();
    if (emits && chunk > 0) block.Flush(kY, chunk - 1, stage_of(chunk - 1)->z);
    if (chunk == chunks) break;
    if (kPipelined ? chunk + 1 < chunks : chunk > 0) fetch(chunk + kPipelined);
    if (!kPipelined && chunk > 0) CpAsyncWaitAll(), __syncthreads();
    const Weights& weights = shared.weights[chunk & 1];
    auto& stage = *stage_of(chunk);
    float theta[kCount], steps[kCount];
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) theta[strip] = carry.theta[strip];
    turner.Run(theta, weights, emits ? stage.q : nullptr, stage.k, steps);
    if (!params.summarising) carry.state.template Store<T>(shared.state);
    const auto advance = [&] {
      if (chunk + 1 < chunks) turner.Fetch(block, chunk + 1);
      if (saves && !block.StartsSequence(chunk)) block.SaveCheckpoint(chunk, shared.state, theta);
#pragma unroll
      for (int strip = 0; strip < kCount; ++strip)
        carry.theta[strip] = Wrapped(carry.theta[strip] + M_PI * steps[strip]);
      const float decay = weights.Decay();
      carry.decay *= decay, carry.state.Scale([&](int) { return decay; });
      carry.state.template AddProduct<T, true, false, true>(stage.v, stage.k, weights.kept);
    };

    FenceProxyAsync();
    __syncthreads();
    if (!emits) {
      advance();
      continue;
    }
    Patch out, scores;
    Patch::Open(out, scores);
    scores.SetProduct<T, kCount>(stage.q, stage.k);
    out.SetProduct<T, kCount>(stage.q, shared.state);
    WarpgroupCommitBatch();
    advance();
    Patch::Wait(out, scores);
    if (!Patch::IsAboveDiagonal())
      Mixing(weights).Of(scores, direct).template Store<T>(shared.mixed);
    out.ScaleRows(weights.from_start);

    FenceProxyAsync();
    __syncthreads();
    Patch::Open(out);
    out.AddProduct<T, false>(shared.mixed, stage.v);
    WarpgroupCommitBatch();
    Patch gates = Patch::Load<T>(stage.z);
#pragma unroll
    for (int i = 0; i < 16; ++i) gates[i] = Gate<float>(gates[i]).value;
    Patch::Wait(out);
#pragma unroll
    for (int i = 0; w.in.z && i < 16; ++i) out[i] *= gates[i];
    out.Store<T>(stage.z);
  }
  block.Leave(carry);
  if (saves) block.ClearLastCheckpoint();
}

}  // namespace seqfuse::gpu::mamba3
