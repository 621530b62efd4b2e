// Launches the chunked kernels, over segments where the sequences are too few to fill the GPU.
#pragma once

#include "kernels/funcs/launch.cuh"
#include "kernels/fusion/gpu/rwkv7/backward.cuh"
#include "kernels/fusion/gpu/rwkv7/forward.cuh"

namespace seqfuse::gpu::rwkv7 {

inline constexpr int kChainThreads = 256;

// Turns each segment's Q into the state after it. The grid is [sequences * heads, blocks of rows].
template <int kDim>
__global__ void __launch_bounds__(kChainThreads)
    ChainSegments(const Segments segments, int64_t heads, bool backward, float* summaries) {
  constexpr int kRows = kChainThreads / kDim, kSize = kDim * kDim;
  __shared__ float rows[kRows][kDim];
  const Span span = segments.spans.Whole(blockIdx.x / heads);
  const int64_t count = segments.CountIn(span);
  if (count <= 2) return;
  const int64_t slot =
      segments.spans.FirstSlot(span.sequence, segments.length) + (backward ? count - 1 : 0);
  const int row = threadIdx.x / kDim, column = threadIdx.x % kDim;
  const int own = blockIdx.y * kChainThreads + threadIdx.x;
  float* summary = summaries + (slot * heads + blockIdx.x % heads) * 2 * kSize;
  float value = summary[own];
  for (int64_t done = 2; done < count; ++done) {
    summary += (backward ? -heads : heads) * 2 * kSize;
    float map[kDim];
#pragma unroll
    for (int i = 0; i < kDim; ++i) map[i] = summary[kSize + i * kDim + column];
    __syncthreads();
    rows[row][column] = value;
    value = summary[own];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kDim; ++i) value = fmaf(rows[row][i], map[i], value);
    summary[own] = value;
  }
}

template <typename T, int kDim>
void LaunchPass(Context& context, const Problem& problem, const Spans& spans) {
  const auto kernel = problem.backward ? BackwardKernel<T, kDim> : ForwardKernel<T, kDim>;
  LaunchShape shape{dim3(1), dim3(2 * kDim),
                    problem.backward ? sizeof(BackwardMemory<kDim>) : sizeof(ForwardMemory<kDim>)};
  const int resident = ResidentBlocks(context, kernel, shape);
  const double least = problem.backward ? 3 : 6;
  ChunkedParams params{problem, Segments::Plan(spans, problem.heads, kChunk, resident, least)};
  const int64_t blocks = params.segments.Slots() * problem.heads;
  if (params.segments.MayCut()) {
    params.summaries = context.Workspace<float>(blocks * 2 * kDim * kDim);
    params.summarising = true;
    shape.grid = GridOf(blocks, 2);
    Launch(context, kernel, shape, params);
    Launch(context, ChainSegments<kDim>,
           {GridOf(spans.count * problem.heads, kDim * kDim / kChainThreads), dim3(kChainThreads)},
           params.segments, problem.heads, problem.backward, params.summaries);
    params.summarising = false;
  }
  shape.grid = GridOf(blocks);
  Launch(context, kernel, shape, params);
}

template <typename T, int kDim>
bool RunChunked(Context& context, const Problem& given, const Spans& spans) {
  if (sizeof(BackwardMemory<kDim>) > size_t(SharedLimit(context.device.index))) return false;
  Problem problem = given;
  const auto align = [&](TokenView& view, int64_t width) {
    view = WithVectors(context, view, problem.batch_size, problem.seq_len, problem.heads, width);
  };
  for (int input = 0; input < kInputs; ++input)
    align(problem.inputs[input], problem.WidthOf(input));
  if (problem.backward) align(problem.y, problem.value_dim);

  if (problem.backward && !problem.saved) {
    const int64_t tokens = problem.batch_size * problem.seq_len;
    problem.saved = {context.Workspace<T>(tokens * problem.heads * kDim * kDim / kChunk),
                     problem.dtype};
    Problem again = problem;
    again.backward = false, again.y = {}, again.last = {};
    LaunchPass<T, kDim>(context, again, spans);
  }
  LaunchPass<T, kDim>(context, problem, spans);
  return true;
}

}  // namespace seqfuse::gpu::rwkv7
