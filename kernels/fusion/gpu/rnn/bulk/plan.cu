#include <map>

#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/ptx/wgmma.cuh"
#include "kernels/fusion/gpu/rnn/bulk/plan.h"

namespace seqfuse::gpu::persistent::bulk {
namespace {

// Its limit on threads tells the host whether the device's code has warpgroups.
__global__ void __launch_bounds__(kHasWgmma ? kThreads : 32) ProbeKernel() {}

// Lays out the shared memory. Returns false if it does not fit.
bool Complete(Plan& plan, int shared_limit) {
  if (plan.chunks > kThreads || plan.stages > kThreads) return false;
  for (plan.slots = kMostSlots; plan.slots >= 2; --plan.slots) {
    plan.weights_at = plan.slots * plan.StageBytes();
    plan.sums_at = plan.weights_at +
                   std::max(plan.stages - kRegisterStages, 0) * kWeightPanels * kWeightPanelBytes;
    plan.states_at = plan.sums_at + (plan.backward ? 0 : kRows * plan.SumPitch() * sizeof(float));
    plan.rows_at = plan.states_at + plan.chunks * kRows * plan.units * sizeof(float);
    plan.mbarriers_at = plan.rows_at + plan.chunks * kRows * sizeof(Row);
    plan.shared_bytes = plan.mbarriers_at + (2 * kMostSlots + 2 + plan.chunks) * sizeof(uint64_t);
    if (plan.shared_bytes <= shared_limit) return true;
  }
  return false;
}

}  // namespace

double Plan::Cost() const {
  const double product = (units == 16 ? 0.33 : 0.3) * stages, cells = units == 16 ? 0.6 : 1.1;
  const double latency = 1.3 + product + cells / 2 + 0.25 * (chunks - 1),
               per_chunk = std::max(product + 0.1, cells);
  return std::max(latency, chunks * per_chunk);
}

bool RunsWgmma(int device) {
  thread_local std::map<int, bool> known;
  if (const auto found = known.find(device); found != known.end()) return found->second;
  return known[device] = AttributesOf(ProbeKernel).maxThreadsPerBlock == kThreads &&
                         DeviceAttribute(cudaDevAttrCooperativeLaunch, device);
}

std::optional<Plan> MakePlan(Share share, Precision precision, int64_t batch_size, int64_t hidden,
                             bool backward) {
  if (precision == Precision::kFloat32 || !RunsWgmma(share.device)) return {};
  const int processors = share.Multiprocessors();
  std::optional<Plan> best;
  for (int units : {16, 32}) {
    Plan plan{{units}, backward, int(CeilDiv(hidden, kTeam * units)) * kTeam};
    if (hidden % plan.ThreadUnits() != 0 || plan.blocks > processors) continue;
    plan.stages = CeilDiv(plan.blocks * units, 64 * plan.Panels());
    plan.chunks = CeilDiv(batch_size, processors / plan.blocks * kRows);
    plan.group_rows = plan.chunks * kRows;
    plan.groups = CeilDiv(batch_size, plan.group_rows);
    if (Complete(plan, SharedLimit(share.device)) && (!best || plan.Cost() < best->Cost()))
      best = plan;
  }
  return best;
}

}  // namespace seqfuse::gpu::persistent::bulk
