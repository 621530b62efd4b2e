#include "kernels/fusion/gpu/gated_delta/scalars.cuh"

namespace seqfuse::gpu::gated_delta {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

// A warp takes one head of a chunk, with two tokens in each lane.
__global__ void __launch_bounds__(kThreads)
    FindChunkScalars(const __grid_constant__ Problem p, const Spans spans, int64_t count,
                     const Scalars scalars) {
  static_assert(kChunk == 2 * kWarpSize);
  constexpr float kLeast = -160;  // it decays to 0, and keeps the sums finite
  const int64_t index = int64_t{blockIdx.x} * kWarps + WarpIndex();
  if (index >= count) return;
  const int head = index % p.heads;
  const Span span = spans.AtSlot(index / p.heads, kChunk);
  if (span.begin >= span.end) return;
  const GateOfHead gate(p, head);
  const float bias = p.in.dt_bias.Load<float>({0, 0, head}, 0);
  ChunkScalars& chunk = scalars.chunks[index];
  float bits[2], betas[2];
  uint32_t skipped[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int t = kWarpSize * i + LaneIndex();
    const Coord coord{span.batch, min(span.begin + t, span.end - 1), head};
    const bool kept = span.begin + t < span.end && p.mask.Keeps(coord.batch, coord.step);
    const float g = p.per_channel ? 0 : p.in.g.Load<float>(coord, 0);
    const Beta<float> beta(p.beta_reach, p.in.beta.Load<float>(coord, 0));
    const LogDecay<float> log(p.gate, g + bias, gate.rate, gate.lower_bound);
    bits[i] = kept && !p.per_channel ? float(M_LOG2E) * log.value : 0;
    if (bits[i] < kLeast) bits[i] = kLeast;
    const bool is_finite = fabsf(beta.value) < INFINITY;
    if (kept && !is_finite) bits[i] = NAN;  // which reaches only later tokens
    chunk.beta[t] = betas[i] = kept && is_finite ? beta.value : 0;
    chunk.gate_offsets[t] = kept || p.gate == Gate::kNone ? 0 : -1e30f;
    skipped[i] = __ballot_sync(~0u, !kept);
    if (!scalars.of_grads) continue;
    GradScalars& grads = scalars.of_grads[index];
    const bool decays = kept && bits[i] != kLeast;
    grads.beta_slopes[t] = kept ? beta.slope : 0;
    grads.g_slopes[t] = decays ? log.slope : 0;
    grads.a_log_slopes[t] = decays ? log.rate_slope : 0;
  }
  if (LaneIndex() == 0) chunk.skipped = uint64_t{skipped[1]} << 32 | skipped[0];
  double sums[2], total = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    sums[i] = total + SumOfEarlierLanes<double>(bits[i]) + bits[i];
    chunk.high[kWarpSize * i + LaneIndex()] = sums[i];
    chunk.low[kWarpSize * i + LaneIndex()] = sums[i] - float(sums[i]);
    total = __shfl_sync(~0u, sums[i], kWarpSize - 1);
  }
#pragma unroll
  for (int i = 0; scalars.of_grads && i < 2; ++i) {
    GradScalars& grads = scalars.of_grads[index];
    const int t = kWarpSize * i + LaneIndex();
    grads.of_queries[t] = float(p.scale) * Exp2(sums[i]);
    grads.of_reads[t] = -betas[i] * Exp2(sums[i]);
    grads.of_writes[t] = betas[i] * Exp2(total - sums[i]);
  }
}

// A block takes one head of a sequence.
__global__ void __launch_bounds__(kThreads)
    FindStateFactors(const __grid_constant__ Problem p, float* factors) {
  constexpr int kLargestExponent = 12;
  __shared__ int of_warps[kWarps];
  const bool rows_are_near = p.initial.row_stride < p.initial.column_stride;
  const int inner = rows_are_near ? p.value_dim : p.key_dim;
  float largest = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < p.value_dim * p.key_dim; i += kThreads) {
    const int near = i % inner, far = i / inner;
    largest = fmaxf(largest, fabsf(p.initial.Load<float>(blockIdx.x / p.heads, blockIdx.x % p.heads,
                                                         rows_are_near ? near : far,
                                                         rows_are_near ? far : near)));
  }
  const int exponent = __reduce_max_sync(~0u, (__float_as_int(largest) >> 23) - 127);
  if (LaneIndex() == 0) of_warps[WarpIndex()] = exponent;
  __syncthreads();
  int excess = 0;
  for (const int each : of_warps) excess = max(excess, each - kLargestExponent);
  if (threadIdx.x == 0) factors[blockIdx.x] = ldexpf(1, -excess);
}

}  // namespace

void FindScalars(Context& context, const Problem& p, const Spans& spans, Scalars& scalars) {
  const int64_t count = spans.Slots(kChunk) * p.heads;
  scalars = {context.Workspace<ChunkScalars>(count),
             p.backward ? context.Workspace<GradScalars>(count) : nullptr};
  Launch(context, FindChunkScalars, {GridOf(CeilDiv(count, kWarps)), dim3(kThreads)}, p, spans,
         count, scalars);
  if (p.dtype != DType::kFloat16 || !p.initial) return;
  scalars.state_factors = context.Workspace<float>(spans.count * p.heads);
  Launch(context, FindStateFactors, {GridOf(spans.count * p.heads), dim3(kThreads)}, p,
         scalars.state_factors);
}

}  // namespace seqfuse::gpu::gated_delta
