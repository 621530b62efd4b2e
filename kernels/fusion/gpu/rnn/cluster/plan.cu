#include <algorithm>
#include <map>
#include <mutex>

#include "kernels/funcs/core/gpu_runtime.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/gpu/rnn/cluster/plan.h"

namespace seqfuse::gpu::persistent::cluster {
namespace {

__global__ void ProbeKernel() {}

}  // namespace

int ClustersAtOnce(int device, int blocks) {
  static std::mutex mutex;
  static std::map<std::pair<int, int>, int> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({device, blocks}); found != known.end()) return found->second;
  const DeviceGuard guard(device);
  const LaunchShape shape{dim3(blocks), dim3(kThreads), size_t(SharedLimit(device))};
  return known[{device, blocks}] =
             RunsHopperCode(ProbeKernel) ? ResidentClusters(device, ProbeKernel, shape) : 0;
}

std::optional<Plan> MakePlan(Share share, Precision precision, int64_t batch_size, int64_t hidden) {
  if (precision == Precision::kFloat32 || hidden > kMostBlocks * kUnits || hidden % 2) return {};
  // `StAsync` is undefined in a cluster of one, so a tiny layer gets a second block with no units.
  Plan plan{std::max(int(CeilDiv(hidden, kUnits)), 2)};
  const int clusters = ClustersAtOnce(share.device, plan.blocks) / share.parts;
  if (clusters == 0) return {};
  plan.group_rows = CeilDiv(batch_size, clusters);
  plan.groups = CeilDiv(batch_size, plan.group_rows);
  plan.chunks = CeilDiv(plan.group_rows, kRows);
  if (plan.SharedBytes(/*backward=*/true) > size_t(SharedLimit(share.device))) return {};
  return plan;
}

}  // namespace seqfuse::gpu::persistent::cluster
