// Mamba-3 in bfloat16 with one kernel for each pass. It rotates q and k once in a pass, where the
// chunked core does so in each of its kernels, and so takes a third less time in training.
#include "kernels/fusion/common/ssd/prologue_epilogue.h"
#include "kernels/fusion/gpu/scan/driver.cuh"
#include "kernels/fusion/gpu/ssd/single_pass/backward.cuh"
#include "kernels/fusion/gpu/ssd/single_pass/forward.cuh"

namespace seqfuse::gpu::ssd::single_pass {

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

template <int kDim>
bool RunPadded(Context& context, const Problem& p, const Spans& spans) {
  // The checkpoints are not those of the chunked core, so this serves both passes or neither.
  if (p.saved && !FitsShared<Scan<BFloat16, kDim>>(context, /*backward=*/true)) return false;
  return RunChunkedScan<Scan<BFloat16, kDim>>(context, p, spans);
}

bool Run(Context& context, const Problem& p, const Spans& spans) {
  const int dim = SavedDim(p.key_dim, p.value_dim);
  if (p.form != Form::kMamba3 || p.dtype != DType::kBFloat16 || !dim || p.angles % 4 != 0)
    return false;
  if (spans.count == 0 || p.summarises || p.mask.data || p.rows.snapshot_every ||
      p.in.trap.values.dtype == DType::kFloat64)
    return false;
  // A few tokens have only a few scalar gradients, in which rounded operands would stand out.
  if (p.backward && p.seq_len < 16) return false;
  return (dim == 64 ? RunPadded<64> : RunPadded<128>)(context, p, spans);
}

}  // namespace seqfuse::gpu::ssd::single_pass
