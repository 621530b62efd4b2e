// Finds each chunk's scalars ahead of the chunked kernels, where one warp would hold up the others.
#pragma once

#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/tile/matrix.cuh"
#include "kernels/fusion/gpu/gated_delta/launch.h"

namespace seqfuse::gpu::gated_delta {

// A token that is masked, or past its sequence's end, has no decay and a beta of 0.
struct alignas(16) ChunkScalars {
  // A head's running sum of log2 d is their sum. It is 0 with a decay for each channel. One float
  // would lose a weak decay after strong ones.
  float high[kChunk], low[kChunk];
  float beta[kChunk];
  float gate_offsets[kChunk];  // added to a channel's g, which is then 0, so that any gate gives 0
  uint64_t skipped;            // a bit for each such token

  // A head's decay after token s through token t.
  template <typename T>
  __device__ float Between(int s, int t) const {
    return Exp2(std::is_same_v<T, BFloat16> ? high[t] - high[s]
                                            : (high[t] - high[s]) + (low[t] - low[s]));
  }

  __device__ float FromStart(int t) const { return Exp2(high[t]); }
};

// What only the backward pass needs.
struct alignas(16) GradScalars {
  float beta_slopes[kChunk], g_slopes[kChunk], a_log_slopes[kChunk];  // of beta and a head's log d
  // They turn dY S, Z S and W G into the gradients of q and k, but for a channel's own decay.
  float of_queries[kChunk], of_reads[kChunk], of_writes[kChunk];
};

// The workspaces of all kernels.
struct Scalars {
  ChunkScalars* chunks;   // [slots of chunks, heads]
  GradScalars* of_grads;  // the same, or null

  // [sequences, heads], or null for ones. The values and the state are multiplied by this power of
  // two, which keeps a large initial state within float16's range.
  float* state_factors;

  // The kernels run with scale rounded to a power of two, which spares dy a rounding. This is the
  // rest of it, and so the unit of y and of all gradients until they are stored.
  float unit = 1;

  __device__ float StateFactor(const Problem& p, int64_t sequence, int head) const {
    return state_factors ? state_factors[sequence * p.heads + head] : 1;
  }
};

// A head's gate.
struct GateOfHead {
  Gate gate;
  float rate, lower_bound;

  GateOfHead() = default;

  __device__ GateOfHead(const Problem& p, int head)
      : gate(p.gate),
        rate(expf(p.in.a_log.Load<float>({0, 0, head}, 0))),
        lower_bound(p.lower_bound) {}

  // Calls `visit(i, LogDecay)` for each of the lane's values, with one branch for all.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(const Accumulator& x, const Visit& visit) const {
    const auto run = [&](Gate known) {
#pragma unroll
      for (int i = 0; i < 8; ++i) visit(i, LogDecay<float>(known, x[i], rate, lower_bound));
    };
    gate == Gate::kSoftplus  ? run(Gate::kSoftplus)
    : gate == Gate::kBounded ? run(Gate::kBounded)
                             : run(Gate::kNone);
  }
};

void FindScalars(Context& context, const Problem& p, const Spans& spans, Scalars& scalars);

}  // namespace seqfuse::gpu::gated_delta
