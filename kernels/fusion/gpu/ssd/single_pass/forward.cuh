// The chunked forward kernel. chunk.cuh has the maths.
#pragma once

#include "kernels/fusion/gpu/ssd/single_pass/chunk.cuh"

namespace seqfuse::gpu::ssd::single_pass {

template <int kDim>
struct ForwardMemory {
  static constexpr int kCount = StripAccumulator<kDim>::kCount;

  struct Stage {
    Panel q[kCount], k[kCount], v;
    Panel z;  // then y
  };

  Panel state[kCount], angles[kCount], masked;
  ChunkScalars scalars[2];
  Iterators iterators;
  Stage stages[2];  // the second only if pipelined
};

template <typename T>
__device__ __forceinline__ bool HasNonFiniteValue(const Panel& values) {
  static_assert(Panel::kVectors == 2 * kThreads);
  return HasNonFinite<T>(values.vectors[threadIdx.x]) |
         HasNonFinite<T>(values.vectors[threadIdx.x + kThreads]);
}

// M's zeros would spread a value that is not finite to earlier tokens. From the first such token
// on, this zeroes the values and makes the output NaN. The whole block calls it.
template <typename T>
__device__ __forceinline__ void CutAtNonFinite(Panel& values, PanelAccumulator& out) {
  constexpr int kPerToken = Panel::kVectors / kChunk;
  int finite = kChunk;
#pragma unroll 1
  for (int i = LaneIndex(); i < Panel::kVectors; i += kWarpSize) {
    if (HasNonFinite<T>(values.vectors[i])) finite = min(finite, i / kPerToken);
  }
  finite = __reduce_min_sync(~0u, finite);
  __syncthreads();
  for (int i = finite * kPerToken + threadIdx.x; i < Panel::kVectors; i += kThreads)
    values.vectors[i] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) out[i] = PanelAccumulator::Row(i) < finite ? out[i] : NAN;
  FenceProxyAsync();
  __syncthreads();
}

// With 64 key channels, two blocks fit in Hopper's shared memory, and fill each other's waits.
template <typename T, int kDim>
__global__ void __launch_bounds__(kThreads, kDim == 64 && kHasWgmma ? 2 : 1)
    ForwardKernel(const __grid_constant__ Pass pass, const __grid_constant__ Params params) {
  constexpr int kCount = StripAccumulator<kDim>::kCount;
  auto& shared = *reinterpret_cast<ForwardMemory<kDim>*>(DynamicShared());
  const Block<T, kDim> block(pass, params, shared.iterators);
  if (!block.Start()) return;
  const Work<float>& w = block.w;
  const int chunks = block.Chunks();
  const bool writes_y = !pass.summarising && w.y, saves = !pass.summarising && w.saved;
  const float direct = w.in.d.Load<float>(block.CoordOf(0), 0);
  const auto stage_of = [&](int chunk) { return &shared.stages[chunk & kPipelined]; };
  const auto load = [&](int chunk) {
    auto& stage = *stage_of(chunk);
    block.Load(kK, chunk, stage.k);
    block.Load(kV, chunk, stage.v);
    block.LoadScalars(chunk, shared.scalars[chunk & 1]);
    if (writes_y) block.Load(kQ, chunk, stage.q);
    if (writes_y && w.in.z) block.Load(kZ, chunk, stage.z);
  };

  Rotator<T, kDim> rotator(block, shared.angles);
  if (chunks > 0) {
    load(0);
    rotator.Load(block, 0);
  }
  PanelAccumulator{}.Store<T>(shared.masked);
  Carry<kDim> carry;
  block.LoadCarry(carry);
  for (int chunk = 0;; ++chunk) {
    // Phase 1: rotate q and k, while the next chunk loads.
    CpAsyncWaitAll();
    __syncthreads();
    if (writes_y && chunk > 0) block.Store(kY, chunk - 1, stage_of(chunk - 1)->z);
    if (chunk == chunks) break;
    if (kPipelined ? chunk + 1 < chunks : chunk > 0) load(chunk + kPipelined);
    if (!kPipelined && chunk > 0) {
      CpAsyncWaitAll();
      __syncthreads();
    }
    const ChunkScalars& scalars = shared.scalars[chunk & 1];
    auto& stage = *stage_of(chunk);
    float theta[kCount], steps[kCount];
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) theta[strip] = carry.theta[strip];
    rotator.Run(theta, scalars, writes_y ? stage.q : nullptr, stage.k, steps);
    if (!pass.summarising) carry.state.template Store<T>(shared.state);
    const auto update_state = [&] {
      if (chunk + 1 < chunks) rotator.Load(block, chunk + 1);
      if (saves && !block.StartsSequence(chunk)) block.StoreCheckpoint(chunk, shared.state, theta);
#pragma unroll
      for (int strip = 0; strip < kCount; ++strip)
        carry.theta[strip] = Wrapped(carry.theta[strip] + M_PI * steps[strip]);
      const float decay = scalars.Decay();
      carry.decay *= decay;
      carry.state.Scale([&](int) { return decay; });
      carry.state.template Mma<T, true, false, true>(stage.v, stage.k, scalars.kept);
    };

    // Phase 2: M and the products with the state, which is updated meanwhile.
    FenceProxyAsync();
    __syncthreads();
    if (!writes_y) {
      update_state();
      continue;
    }
    PanelAccumulator out, scores;
    WarpgroupArrive(out, scores);
    scores.SetToProduct<T, kCount>(stage.q, stage.k);
    out.SetToProduct<T, kCount>(stage.q, shared.state);
    WarpgroupCommitBatch();
    update_state();
    const bool has_non_finite = HasNonFiniteValue<T>(stage.v);
    WarpgroupWait(out, scores);
    if (!PanelAccumulator::IsAboveDiagonal()) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {  // a later key that is not finite must give 0 too
        if (PanelAccumulator::Column(i) > PanelAccumulator::Row(i)) scores[i] = 0;
      }
      DecayMask(scalars).Of(scores, direct).template Store<T>(shared.masked);
    }
    out.ScaleRows(scalars.from_start);

    // Phase 3: add M V, and apply the gate.
    FenceProxyAsync();
    if (__syncthreads_or(has_non_finite)) CutAtNonFinite<T>(stage.v, out);
    WarpgroupArrive(out);
    out.Mma<T, false>(shared.masked, stage.v);
    WarpgroupCommitBatch();
    PanelAccumulator gates = PanelAccumulator::Load<T>(stage.z);
#pragma unroll
    for (int i = 0; i < 16; ++i) gates[i] = Gate<float>(gates[i]).value;
    WarpgroupWait(out);
#pragma unroll
    for (int i = 0; w.in.z && i < 16; ++i) out[i] *= gates[i];
    out.Store<T>(stage.z);
  }
  block.StoreCarry(carry);
  if (saves) block.ClearLastCheckpoint();
}

}  // namespace seqfuse::gpu::ssd::single_pass
