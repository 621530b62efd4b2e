// Packs the weights in mainloop.cuh's order, and launches the slim kernel.
#include "kernels/fusion/gpu/rnn/common/launch.cuh"
#include "kernels/fusion/gpu/rnn/slim/kernel.cuh"

namespace seqfuse::gpu::persistent::slim {

// The grid is [blocks, warp_tiles, kTileVectors], with kMmaThreads threads.
template <typename T>
__global__ void PackWeights(WeightSlice<T> slice, uint4* packed, const uint32_t* largest,
                            Precision precision) {
  const int lane = threadIdx.x % 32, tile = blockIdx.y * kWarps + threadIdx.x / 32,
            output = blockIdx.z % 4, block = blockIdx.x, tiles = gridDim.x / 2;
  const float scale = WeightScale(largest);
  const auto at = [&](int word, int i) -> float {
    const int outer = lane / 4 + word % 2 * 8,
              inner = 32 * tile + lane % 4 * 8 + blockIdx.z / 4 * 4 + word / 2 * 2 + i;
    int gate = output, unit = block * kUnits + outer, column = inner;
    if (slice.backward) {
      gate = inner % 4 < 2 ? inner % 4 : 5 - inner % 4;
      unit = block % kTeam * tiles * 8 + inner / 4;
      column = (block - block % kTeam + output) * kUnits + outer;
    }
    return scale * slice.Weight(gate, unit, column, tile < tiles);
  };
  packed[((block * gridDim.y + blockIdx.y) * kTileVectors + blockIdx.z) * kMmaThreads +
         threadIdx.x] = PackWeightVector(precision, at);
}

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Pass<T, O, kPrecision>& pass, const Plan& plan) {
  Buffers buffers{};
  buffers.strip_bytes = (plan.backward ? kTeam : 1) * plan.Tiles() * 32 * sizeof(uint4);
  buffers.group_bytes = plan.Strips() * buffers.strip_bytes;
  buffers.slot_bytes = plan.groups * buffers.group_bytes;
  const int64_t mail = plan.backward && !plan.clustered
                           ? plan.groups * plan.blocks * sizeof(SharedStorage::mail)
                           : 0;
  buffers.vectors = reinterpret_cast<char*>(pass.Zeros((2 * buffers.slot_bytes + mail) / 16));
  buffers.mailboxes = reinterpret_cast<uint32_t*>(buffers.vectors + 2 * buffers.slot_bytes);
  buffers.largest = pass.largest;
  const dim3 vectors(plan.blocks, plan.WarpTiles(), kTileVectors);
  buffers.weights = pass.Pack(PackWeights<T>, vectors, kMmaThreads, kUnits, kPrecision);
  const auto kernel =
      plan.backward ? Kernel<T, O, kPrecision, true> : Kernel<T, O, kPrecision, false>;
  const LaunchShape shape{dim3(plan.blocks, plan.groups), dim3(kThreads), plan.SharedBytes()};
  if (!plan.clustered) return LaunchCooperative(pass.context, kernel, shape, pass.r, plan, buffers);
  LaunchClusters(pass.context, kernel, shape, {kTeam, /*cooperative=*/true}, pass.r, plan, buffers);
}

}  // namespace seqfuse::gpu::persistent::slim

SEQFUSE_INSTANTIATE_RNN_BUT_FLOAT32(slim)
