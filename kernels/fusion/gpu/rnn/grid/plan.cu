#include <algorithm>

#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/gpu/rnn/grid/plan.h"

namespace seqfuse::gpu::persistent::grid {
namespace {

constexpr int kMostStreamingRows = 64;  // with more, cuBLAS's product is quicker

// Completes a plan that has its shape and its groups' rows. Returns false if it does not fit.
bool Complete(Plan& plan, int64_t batch_size, int shared_limit) {
  const Shape& shape = plan.shape;
  plan.groups = CeilDiv(batch_size, plan.group_rows);
  plan.chunks = CeilDiv(plan.group_rows, kChunkRows);
  const int64_t states =
      int64_t{plan.chunks} * kChunkRows * (shape.units * sizeof(float) + sizeof(Row));
  const int64_t fixed = (1 + kWarps * shape.SumsPerWarp()) * sizeof(float4) + states;
  const int tile_bytes = shape.Pieces() * kMmaThreads * sizeof(uint2);
  plan.shared_tiles = std::max(plan.warp_tiles - shape.RegisterTiles(), 0);
  if (shape.MayStream() && batch_size <= kMostStreamingRows)
    plan.shared_tiles = std::min<int64_t>(plan.shared_tiles, (shared_limit - fixed) / tile_bytes);
  const int64_t bytes = fixed + int64_t{plan.shared_tiles} * tile_bytes;
  plan.shared_bytes = bytes;
  return bytes <= shared_limit;
}

}  // namespace

double Plan::Cost() const {
  struct Fit {
    double latency, per_tile, least_per_chunk;
  };
  constexpr Fit kFits[] = {{1.05, 0.005, 0.8}, {0.95, 0.010, 0.88}, {1.2, 0.013, 0.9}};  // by units
  const Fit& fit = kFits[shape.units / 8];
  const double filled = std::min(1.0, double(group_rows) / kChunkRows);
  const double passes = shape.precision == Precision::kFloat32 ? 2.5 : 1;
  const int streamed = std::max(warp_tiles - shape.RegisterTiles() - shared_tiles, 0);
  const double product = fit.per_tile * tiles * passes * (0.8 + 0.2 * filled) + 0.3 * streamed;
  if (chunks == 1) return fit.latency + product;
  return std::max(fit.latency + product + 0.3,
                  chunks * std::max(fit.least_per_chunk, product + 0.4));
}

std::optional<Plan> MakePlan(Share share, rnn::Cell cell, Precision precision, int64_t batch_size,
                             int64_t hidden) {
  const int processors = share.Multiprocessors();
  const int shared_limit = SharedLimit(share.device);
  if (!DeviceAttribute(cudaDevAttrCooperativeLaunch, share.device)) return {};

  std::optional<Plan> best;
  const int gates = rnn::GatesOf(cell);
  for (int units : {4, 8, 16}) {
    Plan plan{{precision, units}};
    plan.tiles = CeilDiv(hidden, plan.shape.TileUnits());
    plan.warp_tiles = 2 * CeilDiv(plan.tiles, 2 * kWarps);
    // The blocks fill every tile, and in the backward pass form teams with one block for each gate.
    plan.blocks = CeilDiv(plan.tiles * plan.shape.TileUnits(), gates * units) * gates;
    for (int groups = 1; groups <= processors / plan.blocks; ++groups) {
      plan.group_rows = 2 * CeilDiv(batch_size, 2 * groups);
      if (Complete(plan, batch_size, shared_limit) && (!best || plan.Cost() < best->Cost()))
        best = plan;
    }
  }
  return best;
}

}  // namespace seqfuse::gpu::persistent::grid
