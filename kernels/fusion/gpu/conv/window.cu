// Runs common/conv/window.h on the GPU. A thread takes one channel of a slot or of a sequence.
#include "kernels/funcs/core/fast_divisor.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/common/conv/window.h"

namespace seqfuse::gpu {
namespace {

using conv::WindowProblem;
using Window = conv::Window<float>;

constexpr int kThreads = 256;

template <bool kSnapshots>
__global__ void __launch_bounds__(kThreads)
    StoreWindows(const __grid_constant__ WindowProblem p, FastDivisor strips) {
  LaunchDependents();
  GridDependencySync();
  const auto [index, strip] = strips.Divide(blockIdx.x);
  const int64_t channel = int64_t{strip} * kThreads + threadIdx.x;
  if (channel >= p.channels) return;
  kSnapshots ? Window::TakeSnapshot(p, index, channel) : Window::UpdatePool(p, index, channel);
}

template <bool kSnapshots>
void LaunchStores(const Context& context, const WindowProblem& p, int64_t count) {
  const int64_t strips = CeilDiv(p.channels, kThreads);
  if (count * strips == 0) return;
  LaunchDependent(context, StoreWindows<kSnapshots>, {GridOf(count * strips), dim3(kThreads)}, p,
                  FastDivisor(strips));
}

}  // namespace

void OpenWindows(Context& context, WindowProblem& p) {
  p.spans = SpansOf(context, p.packed, p.batch_size, p.seq_len);
  p.kept = FindKept(context, p.mask, p.batch_size, p.seq_len);
  p.rows = RowsOf(context, p.serving, p.spans);
}

void CloseWindows(const Context& context, const WindowProblem& p, const TokenOutputs& outputs) {
  if (p.rows.snapshot_every) LaunchStores<true>(context, p, p.spans.Slots(p.rows.snapshot_every));
  if (p.rows.targets) LaunchStores<false>(context, p, p.spans.count);
  if (!p.spans.bounds && !p.rows.targets) return;
  FillSpans(context, p.spans, p.rows, outputs);
  if (p.rows.snapshot_every) FillSpans(context, p.rows.snapshots, p.rows, p.Snapshots());
}

}  // namespace seqfuse::gpu
