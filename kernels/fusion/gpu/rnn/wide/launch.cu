#include "kernels/fusion/gpu/rnn/common/launch.cuh"
#include "kernels/fusion/gpu/rnn/wide/kernel.cuh"

namespace seqfuse::gpu::persistent::wide {

void LaunchKernel(const Pass<float, float, Precision::kFloat32>& pass, Plan plan) {
  const auto& [context, r, weight, largest, backward] = pass;
  const int64_t narrow = r.batch_size * r.hidden, broad = r.batch_size * r.GateWidth();
  const Step first{r, 0, context.Workspace<float>(backward ? broad : narrow),
                   context.Workspace<float>(backward ? narrow : broad)};
  float* partials = backward ? context.Workspace<float>(broad) : nullptr;
  plan.width = backward ? r.hidden : r.GateWidth();
  const LaunchShape shape{dim3(CeilDiv(plan.width, kColumns), backward ? rnn::GatesOf(r.cell) : 1),
                          dim3(kThreads), size_t(plan.shared_bytes)};
  const auto lstm = backward ? Kernel<rnn::Cell::kLstm, true> : Kernel<rnn::Cell::kLstm, false>;
  const auto gru = backward ? Kernel<rnn::Cell::kGru, true> : Kernel<rnn::Cell::kGru, false>;
  LaunchCooperative(context, r.cell == rnn::Cell::kLstm ? lstm : gru, shape, first, weight, plan,
                    partials);
}

}  // namespace seqfuse::gpu::persistent::wide
