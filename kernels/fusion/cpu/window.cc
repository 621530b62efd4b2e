// Runs common/conv/window.h on the CPU.
#include "kernels/fusion/common/conv/window.h"

#include "kernels/funcs/core/parallel.h"

namespace seqfuse::cpu {
namespace {

using conv::WindowProblem;

template <typename Acc>
void StoreWindows(const Context& context, const WindowProblem& p) {
  using Window = conv::Window<Acc>;
  const int64_t slots = p.rows.snapshot_every ? p.spans.Slots(p.rows.snapshot_every) : 0;
  ParallelFor(context, slots, [&](int64_t slot) {
    for (int64_t c = 0; c < p.channels; ++c) Window::TakeSnapshot(p, slot, c);
  });
  ParallelFor(context, p.rows.targets ? p.spans.count : 0, [&](int64_t sequence) {
    for (int64_t c = 0; c < p.channels; ++c) Window::UpdatePool(p, sequence, c);
  });
}

}  // namespace

void OpenWindows(Context& context, WindowProblem& p) {
  p.spans = SpansOf(context, p.packed, p.batch_size, p.seq_len);
  p.kept = FindKept(context, p.mask, p.batch_size, p.seq_len);
  p.rows = RowsOf(context, p.serving, p.spans);
}

void CloseWindows(const Context& context, const WindowProblem& p, const TokenOutputs& outputs) {
  (p.dtype == DType::kFloat64 ? StoreWindows<double> : StoreWindows<float>)(context, p);
  if (!p.spans.bounds && !p.rows.targets) return;
  FillSpans(context, p.spans, p.rows, outputs);
  if (p.rows.snapshot_every) FillSpans(context, p.rows.snapshots, p.rows, p.Snapshots());
}

}  // namespace seqfuse::cpu
