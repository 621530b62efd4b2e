// The chunked forward kernel. chunk.cuh has the maths.
//
// A chunk has three phases with a barrier before each, and the next chunk loads meanwhile.
#pragma once

#include "kernels/fusion/gpu/mamba3/chunk.cuh"

namespace seqfuse::gpu::mamba3 {

template <int kDim>
struct ForwardMemory {
  struct Stage {
    char q[kMatrixBytes<kDim>], k[kMatrixBytes<kDim>], v[kMatrixBytes<64>];
    char z[kMatrixBytes<64>];  // it gives way to y
  };

  char state[kMatrixBytes<kDim>], mixed[kMatrixBytes<64>];
  char angles[kMatrixBytes<kDim>];
  Weights weights[2];
  Cursor cursors[kStreams];
  alignas(128) Stage stages[2];  // the second only if pipelined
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
  const Tile<kDim> state{shared.state};
  const Tile<64> mixed{shared.mixed};
  const auto stage_of = [&](int chunk) { return &shared.stages[chunk & params.pipelined]; };
  const auto fetch = [&](int chunk) {
    auto* stage = stage_of(chunk);
    block.Fetch(kK, chunk, Tile<kDim>{stage->k}), block.Fetch(kV, chunk, Tile<64>{stage->v});
    if (emits) block.Fetch(kQ, chunk, Tile<kDim>{stage->q});
    if (emits && w.in.z) block.Fetch(kZ, chunk, Tile<64>{stage->z});
  };

  Turner<T, kDim> turner(block, shared.angles);
  Weigher<T, kDim> weigher;
  if (chunks > 0) fetch(0), turner.Fetch(block, 0);
  if (weigher.IsOwn())
    weigher.Fetch(block, 0), weigher.Publish(block, shared.weights[0]), weigher.Fetch(block, 1);
  Carry<kDim> carry;
  block.Enter(carry);
  for (int chunk = 0;; ++chunk) {
    AwaitCopies();
    __syncthreads();
    if (emits && chunk > 0) block.Flush(kY, chunk - 1, Tile<64>{stage_of(chunk - 1)->z});
    if (chunk == chunks) break;
    if (params.pipelined ? chunk + 1 < chunks : chunk > 0) fetch(chunk + params.pipelined);
    if (!params.pipelined && chunk > 0) AwaitCopies(), __syncthreads();
    const Weights& weights = shared.weights[chunk & 1];
    const Tile<kDim> q{stage_of(chunk)->q}, k{stage_of(chunk)->k};
    const Tile<64> v{stage_of(chunk)->v}, z{stage_of(chunk)->z};
    float theta[kCount], steps[kCount];
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) theta[strip] = carry.theta[strip];
    turner.Run(theta, weights, {emits ? q.memory : nullptr}, k, steps);
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip)
      carry.theta[strip] = Wrapped(carry.theta[strip] + M_PI * steps[strip]);
    if (!params.summarising) carry.state.template Store<T>(state);

    __syncthreads();
    if (chunk + 1 < chunks) turner.Fetch(block, chunk + 1);
    if (saves && !block.StartsSequence(chunk)) block.SaveCheckpoint(chunk, state, theta);
    Patch out;
    if (emits) out = Patch::Product<T>(q, state), out.ScaleRows(weights.from_start);
    if (emits && !Patch::IsAboveDiagonal()) {
      const Patch scores = Patch::Product<T>(q, k);
      Mixing(weights).Of(scores, direct).template Store<T>(mixed);
    }
    if (weigher.IsOwn())
      weigher.Publish(block, shared.weights[~chunk & 1]), weigher.Fetch(block, chunk + 2);
    const float decay = weights.Decay();
    carry.decay *= decay, carry.state.Scale([&](int) { return decay; });
    carry.state.template AddProduct<T, true, false, true>(v, k, weights.kept);
    if (!emits) continue;

    __syncthreads();
    out.AddProduct<T, false>(mixed, v);
    if (w.in.z) {
      const Patch gates = Patch::Load<T>(z);
#pragma unroll
      for (int i = 0; i < 16; ++i) out[i] *= Gate<float>(gates[i]).value;
    }
    out.Store<T>(z);
  }
  block.Leave(carry);
  if (saves) block.ClearLastCheckpoint();
}

}  // namespace seqfuse::gpu::mamba3
