// Packs the weights in mainloop.cuh's order, and launches the bulk kernel.
#include "kernels/fusion/gpu/rnn/bulk/kernel.cuh"
#include "kernels/fusion/gpu/rnn/common/launch.cuh"

namespace seqfuse::gpu::persistent::bulk {

// The grid is [blocks, stages, kWeightPanels], with a thread for every 16 bytes of a panel.
template <typename T>
__global__ void PackWeights(WeightSlice<T> slice, uint4* packed, const uint32_t* largest, Plan plan,
                            Precision precision) {
  const int count = plan.ThreadUnits(), halves = count / 2, block = blockIdx.x;
  const int row = threadIdx.x / 8, piece = threadIdx.x % 8;
  const int panel = blockIdx.y * plan.Panels() + blockIdx.z / halves;
  const int output = (row / 16 * 8 + row % 8) * count + blockIdx.z % halves * 2 + row / 8 % 2;
  const float scale = WeightScale(largest);
  const auto at = [&](int word, int half) -> float {
    const int i = 2 * word + half;
    int gate = output % 4, unit = block * plan.units + output / 4 % 8 * count + output / 32;
    int column = panel * 64 + piece * 8 + i;
    bool sent = true;
    if (slice.backward) {
      const int sender = panel / halves, value = panel % halves * 8 + i;
      sent = sender < plan.blocks / kTeam;
      gate = value / count;
      unit = (block % kTeam * plan.blocks / kTeam + sender) * plan.units + piece * count +
             value % count;
      column = (block - block % kTeam) * plan.units + output;
    }
    return scale * slice.Weight(gate, unit, column, sent);
  };
  const int weight_panel = (block * gridDim.y + blockIdx.y) * kWeightPanels + blockIdx.z;
  packed[weight_panel * blockDim.x + row * 8 + (piece ^ row % 8)] = PackWeightVector(precision, at);
}

template <int kUnits, typename T, typename O, Precision kPrecision>
auto KernelFor(const Pass<T, O, kPrecision>& pass) {
  return pass.backward ? Kernel<T, O, kPrecision, kUnits, true>
                       : Kernel<T, O, kPrecision, kUnits, false>;
}

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Pass<T, O, kPrecision>& pass, const Plan& plan) {
  const int64_t chunks = plan.groups * plan.chunks;
  const int64_t vectors = 2 * chunks * plan.VectorStages() * plan.StageBytes() / sizeof(uint4);
  const int64_t mail = plan.backward ? chunks * plan.blocks * kTeam * kRows * plan.units / 4 : 0;
  uint4* zeros = pass.Zeros(vectors + mail + chunks * kCounterWords / 4);
  const uint4* weights = pass.Pack(PackWeights<T>, dim3(plan.blocks, plan.stages, kWeightPanels),
                                   kWeightPanelBytes / sizeof(uint4), plan.units, plan, kPrecision);
  const Buffers buffers{weights, pass.largest, reinterpret_cast<char*>(zeros), &zeros[vectors].x,
                        &zeros[vectors + mail].x};
  const auto kernel = plan.units == 16 ? KernelFor<16>(pass) : KernelFor<32>(pass);
  const LaunchShape shape{dim3(plan.blocks, plan.groups), dim3(kThreads),
                          size_t(plan.shared_bytes)};
  LaunchCooperative(pass.context, kernel, shape, pass.r, plan, buffers);
}

}  // namespace seqfuse::gpu::persistent::bulk

SEQFUSE_INSTANTIATE_RNN_BUT_FLOAT32(bulk)
