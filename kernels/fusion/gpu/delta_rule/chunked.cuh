// Launches the chunked kernels, over segments where the sequences are too few to fill the GPU.
#pragma once

#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/gpu/delta_rule/backward.cuh"
#include "kernels/fusion/gpu/delta_rule/forward.cuh"

namespace seqfuse::gpu::rwkv7 {

inline constexpr int kChainThreads = 256;

// The rows of Q that a thread of ChainSegments has a value of. Its block reads all of P.
template <int kKeys>
inline constexpr int kChainRows = kKeys == 256 ? 4 : 1;

// Rotates each segment's Q into the state after it. The grid is [sequences * heads, blocks of
// rows].
template <int kKeys>
__global__ void __launch_bounds__(kChainThreads)
    ChainSegments(const Segments segments, int64_t heads, int64_t q_rows, bool backward,
                  float* summaries, const float* maps) {
  constexpr int kOwn = kChainRows<kKeys>, kAtOnce = kKeys < 128 ? kKeys : 128;
  __shared__ float rows[kChainThreads / kKeys][kKeys][kOwn];
  const Span span = segments.spans.Whole(blockIdx.x / heads);
  const int64_t count = segments.CountIn(span);
  if (count <= 2) return;
  const int64_t slot =
      segments.spans.FirstSlot(span.sequence, segments.length) + (backward ? count - 1 : 0);
  const int row = threadIdx.x / kKeys, column = threadIdx.x % kKeys;
  const int own = blockIdx.y * kChainThreads * kOwn + threadIdx.x;
  float* summary = summaries + (slot * heads + blockIdx.x % heads) * q_rows * kKeys;
  maps += (slot * heads + blockIdx.x % heads) * kKeys * kKeys;
  float values[kOwn];
  for (int j = 0; j < kOwn; ++j) values[j] = summary[own + j * kChainThreads];
  for (int64_t done = 2; done < count; ++done) {
    summary += (backward ? -heads : heads) * q_rows * kKeys;
    maps += (backward ? -heads : heads) * kKeys * kKeys;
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
void LaunchPass(Context& context, const Problem& problem, const Spans& spans, int slices) {
  using Sizes = Geometry<kKeys>;
  const auto kernel = problem.backward ? BackwardKernel<T, kKeys> : ForwardKernel<T, kKeys>;
  LaunchShape shape{
      dim3(1), dim3(Sizes::kThreads),
      problem.backward ? sizeof(BackwardMemory<kKeys>) : sizeof(ForwardMemory<kKeys>)};
  const int resident = ResidentBlocks(context, kernel, shape);
  const double least = problem.backward ? 3 : 6;
  ChunkedParams params{
      problem, Segments::Plan(spans, problem.heads * slices, kChunk, resident, least), slices};
  const int64_t blocks = params.segments.Slots() * problem.heads;
  const Context::Scope pass(context);
  if (params.segments.MayCut()) {
    const int64_t q_rows = slices * Sizes::kRows;
    params.summaries = context.Workspace<float>(blocks * q_rows * kKeys);
    const Context::Scope maps(context);
    params.maps = context.Workspace<float>(blocks * kKeys * kKeys);
    params.summarising = true;
    shape.grid = GridOf(blocks, slices + Sizes::kParts);
    Launch(context, kernel, shape, params);
    Launch(context, ChainSegments<kKeys>,
           {GridOf(spans.count * problem.heads, q_rows * kKeys / kChainThreads / kChainRows<kKeys>),
            dim3(kChainThreads)},
           params.segments, problem.heads, q_rows, problem.backward, params.summaries, params.maps);
    params.summarising = false;
  }
  const bool sums = problem.backward && slices > 1;
  if (sums) params.partials = NewPartialGrads(context, problem, slices - 1);
  shape.grid = GridOf(blocks, slices);
  Launch(context, kernel, shape, params);
  if (sums) AddPartialGrads(context, problem, params.partials, slices - 1);
}

template <typename T, int kKeys>
bool RunChunked(Context& context, const Problem& given, const Spans& spans) {
  if (sizeof(BackwardMemory<kKeys>) > size_t(SharedLimit(context.device.index))) return false;
  Problem problem = given;
  const auto align = [&](TokenView& view, int64_t width) {
    view = WithVectors(context, view, problem.batch_size, problem.seq_len, problem.heads, width);
  };
  for (int input = 0; input < kInputs; ++input)
    align(problem.inputs[input], problem.WidthOf(input));
  if (problem.backward) align(problem.y, problem.value_dim);

  const int slices = CeilDiv(problem.value_dim, SliceRows(kKeys));
  if (problem.backward && !problem.saved) {
    const int64_t tokens = problem.batch_size * problem.seq_len;
    problem.saved = {context.Workspace<T>(tokens * problem.heads *
                                          SavedWidth(problem.key_dim, problem.value_dim)),
                     problem.dtype};
    Problem again = problem;
    again.backward = false;
    again.y = {};
    again.last = {};
    LaunchPass<T, kKeys>(context, again, spans, slices);
  }
  LaunchPass<T, kKeys>(context, problem, spans, slices);
  return true;
}

}  // namespace seqfuse::gpu::rwkv7
