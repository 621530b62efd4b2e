#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/sequence/pool_indices.h"

namespace seqfuse::gpu {
namespace {

// The grid is [batch_size].
__global__ void MarkRepeats(const PoolIndices pool, int64_t* rows) {
  const int64_t row = pool.IfUnique(pool[blockIdx.x], blockIdx.x, gridDim.x);
  if (threadIdx.x == 0) rows[blockIdx.x] = row;
}

}  // namespace

PoolIndices WithoutRepeats(Context& context, const PoolIndices& pool, int64_t batch_size) {
  if (!pool.indices || batch_size < 2) return pool;
  int64_t* rows = context.Workspace<int64_t>(batch_size);
  Launch(context, MarkRepeats, {GridOf(batch_size), dim3(128)}, pool, rows);
  return {{rows, /*wide=*/true}, 1, pool.pool_size};
}

}  // namespace seqfuse::gpu
