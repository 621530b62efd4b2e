#include "kernels/fusion/gpu/rnn/common/launch.cuh"
#include "kernels/fusion/gpu/rnn/wide/kernel.cuh"

namespace seqfuse::gpu::persistent::wide {

void LaunchKernel(const Pass<float, float, Precision::kFloat32>& pass, Plan plan) {
  const auto& [context, r, weight, largest, backward] = pass;
  const Step first = rnn::FirstStep(context, r, /*projects=*/false, backward);
  float* partials = backward ? context.Workspace<float>(r.batch_size * r.GateWidth()) : nullptr;
  plan.width = backward ? r.hidden : r.GateWidth();
  const LaunchShape shape{dim3(CeilDiv(plan.width, kColumns), backward ? rnn::GatesOf(r.cell) : 1),
                          dim3(kThreads), size_t(plan.shared_bytes)};
  const auto lstm = backward ? Kernel<rnn::Cell::kLstm, true> : Kernel<rnn::Cell::kLstm, false>;
  const auto gru = backward ? Kernel<rnn::Cell::kGru, true> : Kernel<rnn::Cell::kGru, false>;
  LaunchCooperative(context, r.cell == rnn::Cell::kLstm ? lstm : gru, shape, first, weight, plan,
                    partials);
}

}  // namespace seqfuse::gpu::persistent::wide
