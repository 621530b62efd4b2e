// Packs the weights in mainloop.cuh's order, and launches the cluster kernel.
#include "kernels/fusion/gpu/rnn/cluster/kernel.cuh"
#include "kernels/fusion/gpu/rnn/common/launch.cuh"

namespace seqfuse::gpu::persistent::cluster {

// The grid is [blocks, kWeightVectors], with kMmaThreads threads.
template <typename T>
__global__ void PackWeights(WeightSlice<T> slice, uint4* packed, const uint32_t* largest,
                            Precision precision) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, input = blockIdx.y / 8,
            output = blockIdx.y / 2 % 4;
  const float scale = WeightScale(largest);
  const auto at = [&](int word, int i) -> float {
    const int outer = lane / 4 * 2 + word % 2,
              inner = lane % 4 * 8 + blockIdx.y % 2 * 4 + word / 2 * 2 + i;
    const int gate = slice.backward ? input : output;
    const int unit = blockIdx.x * kUnits + (slice.backward ? inner : warp % 2 * 16 + outer);
    const int column = slice.backward ? (warp + output * kWarps) * 16 + outer
                                      : (warp / 2 + input * kQuarters) * kUnits + inner;
    return scale * slice.Weight(gate, unit, column);
  };
  packed[(blockIdx.x * kWeightVectors + blockIdx.y) * kMmaThreads + threadIdx.x] =
      PackWeightVector(precision, at);
}

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Pass<T, O, kPrecision>& pass, const Plan& plan) {
  const uint4* weights =
      pass.Pack(PackWeights<T>, dim3(plan.blocks, kWeightVectors), kMmaThreads, kUnits, kPrecision);
  const auto kernel =
      pass.backward ? Kernel<T, O, kPrecision, true> : Kernel<T, O, kPrecision, false>;
  const LaunchShape shape{dim3(plan.blocks, plan.groups), dim3(kThreads),
                          plan.SharedBytes(pass.backward)};
  LaunchClusters(pass.context, kernel, shape, {shape.grid.x}, pass.r, plan, weights, pass.largest);
}

}  // namespace seqfuse::gpu::persistent::cluster

SEQFUSE_INSTANTIATE_RNN_BUT_FLOAT32(cluster)
