// Mamba's scan as the scans' driver sees it.
#pragma once

#include "kernels/fusion/common/ssd/prologue_epilogue.h"
#include "kernels/fusion/gpu/scan/driver.cuh"
#include "kernels/fusion/gpu/ssd/old/backward.cuh"
#include "kernels/fusion/gpu/ssd/old/forward.cuh"

namespace seqfuse::gpu::ssd::old {

template <typename Memory>
constexpr size_t BytesOf(bool pipelined) {
  return sizeof(Memory) - (pipelined ? 0 : sizeof(typename Memory::Stage));
}

template <typename T, int kDim>
struct Scan : Shape<kDim> {
  static auto Kernel(bool backward) {
    return backward ? BackwardKernel<T, kDim> : ForwardKernel<T, kDim>;
  }

  static auto KernelForFewBlocks(bool backward) { return Kernel(backward); }

  static size_t SharedBytes(bool backward, bool on_hopper) {
    return (backward ? BytesOf<BackwardMemory<kDim>> : BytesOf<ForwardMemory<kDim>>)(on_hopper);
  }

  static double LeastSegments(bool) { return 1.7; }

  template <typename Visit>
  static void ForEachInput(Problem& p, const Visit& visit) {
    visit(p.in.q, p.groups, p.key_dim);
    visit(p.in.k, p.groups, p.key_dim);
    visit(p.in.v, p.heads, p.value_dim);
    visit(p.in.z, p.heads, p.value_dim);
    visit(p.in.angles, p.angle_heads, p.angles);
    if (p.angle_heads == 1) p.in.angles.head_stride = 0;  // also in a copy
  }

  Scan(Context& context, const Problem& p, const Pass& pass)
      : backend{context}, ends(backend, p, pass.segments.spans, pass.slices, pass.segments.length) {
    const Spans& spans = pass.segments.spans;
    ChunkScalars* scalars = context.Workspace<ChunkScalars>(spans.Slots(kChunk) * p.heads);
    ForSpans<FindScalars>(backend, ScalarsProblem{p, spans, scalars}, kChunk);
    params = {ends.work, scalars};
  }

  void Chain(const Pass&) const {}  // each block does, in LoadCarry
  void Finish() { ends.Finish(); }

  Backend backend;
  PrologueEpilogue<float, T, Backend> ends;
  Params params;
};

template <typename T>
bool RunChunked(Context& context, Problem p, const Spans& spans) {
  const Context::Scope copies(context);
  if (p.mask.data) {
    // With zeros for its vectors and its step, a token of Mamba-2 changes nothing.
    const auto clear = [&](TokenView& view, int64_t heads, int64_t channels) {
      view = DenseCopy(context, view, p.batch_size, p.seq_len, heads, channels, p.mask);
    };
    Scan<T, 64>::ForEachInput(p, clear);
    if (p.backward) clear(p.y, p.heads, p.value_dim);
  }
  return SavedDim(p.key_dim, p.value_dim) == 64 ? RunChunkedScan<Scan<T, 64>>(context, p, spans)
                                                : RunChunkedScan<Scan<T, 128>>(context, p, spans);
}

}  // namespace seqfuse::gpu::ssd::old
