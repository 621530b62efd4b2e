#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/gpu/rnn/bulk/plan.h"
#include "kernels/fusion/gpu/rnn/cluster/plan.h"
#include "kernels/fusion/gpu/rnn/slim/plan.h"

namespace seqfuse::gpu::persistent::slim {

double Plan::Cost() const {
  const double latency = (Strips() > 1 ? 1.02 : 0.8) + 0.12 * WarpTiles();
  const double strip = std::max(0.36 + 0.04 * WarpTiles(), 0.18 * WarpTiles() - 0.28);
  return std::max(latency, Strips() * strip);
}

std::optional<Plan> MakePlan(Share share, Precision precision, int64_t batch_size, int64_t hidden,
                             bool backward) {
  if (precision == Precision::kFloat32 || hidden > kMostTiles * kWarps * 2 * kUnits ||
      !bulk::RunsWgmma(share.device))
    return {};
  Plan plan{backward, int(CeilDiv(hidden, kTeam * kUnits)) * kTeam};
  const int room = share.Multiprocessors() / plan.blocks;
  if (room == 0 || plan.WarpTiles() < kFewestTiles) return {};
  plan.group_rows = CeilDiv(batch_size, room * kRows) * kRows;
  plan.groups = CeilDiv(batch_size, plan.group_rows);
  plan.clustered = backward && share.parts * plan.groups * plan.blocks <=
                                   kTeam * cluster::ClustersAtOnce(share.device, kTeam);
  if (plan.SharedBytes() > size_t(SharedLimit(share.device))) return {};
  return plan;
}

}  // namespace seqfuse::gpu::persistent::slim
