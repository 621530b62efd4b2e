// Launches the chunked kernels, over segments where the sequences are too few to fill the GPU.
#pragma once

#include "kernels/fusion/common/mamba3/prologue_epilogue.h"
#include "kernels/fusion/gpu/mamba3/backend.cuh"
#include "kernels/fusion/gpu/ssd/backward.cuh"
#include "kernels/fusion/gpu/ssd/forward.cuh"

namespace seqfuse::gpu::mamba3 {

template <typename Memory>
constexpr size_t BytesOf(bool pipelined) {
  return sizeof(Memory) - (pipelined ? 0 : sizeof(typename Memory::Stage));
}

template <typename T, int kDim>
void RunPass(Context& context, const Problem& p, const Spans& spans) {
  const auto kernel = p.backward ? BackwardKernel<T, kDim> : ForwardKernel<T, kDim>;
  const auto bytes = p.backward ? BytesOf<BackwardMemory<kDim>> : BytesOf<ForwardMemory<kDim>>;
  LaunchShape shape{dim3(1), dim3(kThreads), bytes(RunsHopperCode(kernel))};
  const int64_t slices = CeilDiv(p.value_dim, kSlice);
  const Segments segments = Segments::Plan(spans, p.heads * slices, kChunk,
                                           ResidentBlocks(context, kernel, shape), /*least=*/1.7);
  Backend backend{context};
  PrologueEpilogue<float, T, Backend> around(backend, p, spans, slices, segments.length);
  ChunkScalars* scalars = context.Workspace<ChunkScalars>(spans.Slots(kChunk) * p.heads);
  ForSpans<FindScalars>(backend, ScalarsProblem{p, spans, scalars}, kChunk);
  ChunkedParams params{around.work, segments, scalars, nullptr, /*summarising=*/true};
  shape.grid = GridOf(segments.Slots() * p.heads * slices);
  if (segments.MayCut()) {
    params.summaries =
        context.Workspace<float>(int64_t{shape.grid.x} * Carry<kDim>::kFloats * kThreads);
    Launch(context, kernel, shape, params);
  }
  params.summarising = false;
  Launch(context, kernel, shape, params);
  around.Finish();
}

template <typename T, int kDim>
bool RunPadded(Context& context, Problem p, const Spans& spans) {
  if (BytesOf<BackwardMemory<kDim>>(false) > size_t(SharedLimit(context.device.index)))
    return false;
  const auto align = [&](TokenView& view, int64_t heads, int64_t width) {
    view = WithVectors(context, view, p.batch_size, p.seq_len, heads, width);
  };
  align(p.in.q, p.groups, p.key_dim);
  align(p.in.k, p.groups, p.key_dim);
  align(p.in.v, p.heads, p.value_dim);
  align(p.in.z, p.heads, p.value_dim);
  align(p.in.angles, p.angle_heads, p.angles);
  if (p.angle_heads == 1) p.in.angles.head_stride = 0;
  if (p.backward) align(p.y, p.heads, p.value_dim);

  if (p.backward && !p.saved) {
    const int64_t count = p.batch_size * p.seq_len * p.heads * SavedWidth(p.key_dim, p.value_dim);
    p.saved = {context.Workspace<float>(count), DType::kFloat32};
    Problem again = p;
    again.backward = false;
    again.y = {};
    again.last = {};
    RunPass<T, kDim>(context, again, spans);
  }
  RunPass<T, kDim>(context, p, spans);
  return true;
}

template <typename T>
bool RunChunked(Context& context, const Problem& p, const Spans& spans) {
  return (ChunkedDim(p.key_dim, p.value_dim) == 64 ? RunPadded<T, 64>
                                                   : RunPadded<T, 128>)(context, p, spans);
}

}  // namespace seqfuse::gpu::mamba3
