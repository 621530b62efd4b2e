#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/gpu/rnn/wide/plan.h"

namespace seqfuse::gpu::persistent::wide {

std::optional<Plan> MakePlan(int device, rnn::Cell cell, int64_t batch_size, int64_t hidden) {
  constexpr int kMostRows = 64;  // with more, cuBLAS's product is worth reading the weights for
  const int64_t tiles = CeilDiv(hidden, 8 * kWarps);
  if (batch_size > kMostRows || tiles > kMostTiles) return {};
  const int shared_tiles = std::max<int>(tiles - kRegisterTiles, 0);
  const int bytes =
      kThreads * (kSumPieces * sizeof(float4) + shared_tiles * kPieces * sizeof(float2));
  const int blocks = rnn::GatesOf(cell) * CeilDiv(hidden, kColumns);
  const bool fits = DeviceAttribute(cudaDevAttrCooperativeLaunch, device) &&
                    blocks <= DeviceAttribute(cudaDevAttrMultiProcessorCount, device) &&
                    bytes <= SharedLimit(device);
  if (!fits) return {};
  return Plan{int(tiles), bytes};
}

}  // namespace seqfuse::gpu::persistent::wide
