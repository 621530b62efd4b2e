// The delta rule as the scans' driver sees it, and the kernel that chains its segments.
#pragma once

#include "kernels/fusion/gpu/delta_rule/backward.cuh"
#include "kernels/fusion/gpu/delta_rule/forward.cuh"
#include "kernels/fusion/gpu/scan/driver.cuh"

namespace seqfuse::gpu::rwkv7 {

inline constexpr int kChainThreads = 256;

// The rows of Q that a thread of ChainSegments has a value of. Its block reads all of P.
template <int kKeys>
inline constexpr int kChainRows = kKeys == 256 ? 4 : 1;

// Turns each segment's Q into the state after it. The grid is [sequences * heads, blocks of rows].
template <int kKeys>
__global__ void __launch_bounds__(kChainThreads) ChainSegments(const Pass pass) {
  constexpr int kOwn = kChainRows<kKeys>, kAtOnce = kKeys < 128 ? kKeys : 128;
  constexpr int64_t kFloats = Shape<kKeys>::kSummaryFloats;
  __shared__ float rows[kChainThreads / kKeys][kKeys][kOwn];
  const Segments& segments = pass.segments;
  const Span span = segments.spans.Whole(blockIdx.x / pass.heads);
  const int64_t count = segments.CountIn(span);
  if (count <= 2) return;
  const int64_t slot =
      segments.spans.FirstSlot(span.sequence, segments.length) + (pass.backward ? count - 1 : 0);
  const int row = threadIdx.x / kKeys, column = threadIdx.x % kKeys;
  const int own = blockIdx.y * kChainThreads * kOwn + threadIdx.x;
  const int64_t head_stride = pass.summary_slices * kFloats;
  float* summary = pass.summaries + (slot * pass.heads + blockIdx.x % pass.heads) * head_stride;
  float values[kOwn];
  for (int j = 0; j < kOwn; ++j) values[j] = summary[own + j * kChainThreads];
  for (int64_t done = 2; done < count; ++done) {
    summary += (pass.backward ? -pass.heads : pass.heads) * head_stride;
    const float* maps = summary + pass.slices * kFloats;
#pragma unroll
    for (int first = 0; first < kKeys; first += kAtOnce) {
      float map[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) map[i] = maps[(first + i) * kKeys + column];
      if (first == 0) {
        __syncthreads();
        for (int j = 0; j < kOwn; ++j) {
          rows[row][column][j] = values[j];
          values[j] = summary[own + j * kChainThreads];
        }
        __syncthreads();
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kOwn; ++i)
        values[i % kOwn] =
            fmaf(rows[row][first + i / kOwn][i % kOwn], map[i / kOwn], values[i % kOwn]);
    }
    for (int j = 0; j < kOwn; ++j) summary[own + j * kChainThreads] = values[j];
  }
}

template <typename T, int kKeys>
struct Scan : Shape<kKeys> {
  static auto Kernel(bool backward) {
    return backward ? BackwardKernel<T, kKeys> : ForwardKernel<T, kKeys>;
  }

  static size_t SharedBytes(bool backward, bool) {
    return backward ? sizeof(BackwardMemory<kKeys>) : sizeof(ForwardMemory<kKeys>);
  }

  static double LeastSegments(bool backward) { return backward ? 3 : 6; }

  template <typename Visit>
  static void ForEachInput(Problem& p, const Visit& visit) {
    for (int input = 0; input < kInputs; ++input) visit(p.inputs[input], p.heads, p.WidthOf(input));
  }

  Scan(Context& context, const Problem& p, const Pass& pass)
      : context(context), params{p}, other_slices(p.backward ? pass.slices - 1 : 0) {
    if (other_slices) params.partials = NewPartialGrads(context, p, other_slices);
  }

  void Chain(const Pass& pass) const {
    const int blocks = pass.slices * this->kSummaryFloats / kChainThreads / kChainRows<kKeys>;
    Launch(context, ChainSegments<kKeys>,
           {GridOf(pass.segments.spans.count * pass.heads, blocks), dim3(kChainThreads)}, pass);
  }

  void Finish() const {
    if (other_slices) AddPartialGrads(context, params.problem, params.partials, other_slices);
  }

  Context& context;
  Params params;
  const int other_slices;
};

template <typename T, int kKeys>
bool RunChunked(Context& context, const Problem& problem, const Spans& spans) {
  return RunChunkedScan<Scan<T, kKeys>>(context, problem, spans);
}

}  // namespace seqfuse::gpu::rwkv7
