// Chains summaries on the GPU, in plain float32.
#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/common/chain/problem.h"

namespace seqfuse::gpu {
namespace {

using chain::Problem;

constexpr int kThreads = 128;
constexpr int kMostValues = 4096;  // of a block's rows

__global__ void __launch_bounds__(kThreads)
    ChainPairs(const __grid_constant__ Problem p, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) chain::ChainPair<float>(p, index);
}

// A block takes kRows rows of a head's state, or of the product, and a thread their columns in
// turn. The product's rows start as those of the first matrix, and nothing is added to them.
template <int kRows>
__global__ void __launch_bounds__(kThreads)
    ChainRows(const __grid_constant__ Problem p, int state_blocks, int blocks) {
  constexpr int kBatch = 32;  // loads in flight
  struct alignas(kRows % 4 ? 4 : 16) Column {
    float of[kRows];
  };
  __shared__ Column buffers[2][kMostValues / kRows];
  const int64_t batch = blockIdx.x / blocks / p.heads, head = blockIdx.x / blocks % p.heads;
  const int block = blockIdx.x % blocks, keys = p.key_dim;
  const bool of_product = block >= state_blocks;
  const int first_row = (of_product ? block - state_blocks : block) * kRows;
  const int rows = (of_product ? keys : p.value_dim) - first_row;

  int now = 0;
  for (int column = threadIdx.x; column < keys; column += kThreads) buffers[now][column] = {};
  p.ForEachStretch([&](int64_t stretch, bool is_first) {
    const StateView map = p.transitions[stretch], added = of_product ? map : p.states[stretch];
    for (int column = threadIdx.x; column < keys; column += kThreads) {
      Column sums{};
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row < rows && (is_first || !of_product))
          sums.of[row] = added.At<float>(batch, head, first_row + row, column);
      }
      const float* from = &map.At<float>(batch, head, 0, column);
      const auto add = [&](int i, float factor) {
        const Column old = buffers[now][i];
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          sums.of[row] = fmaf(old.of[row], factor, sums.of[row]);
      };
      int done = is_first ? keys : 0;
      for (; done + kBatch <= keys; done += kBatch) {
        float factors[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) factors[i] = from[(done + i) * map.row_stride];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) add(done + i, factors[i]);
      }
      for (; done < keys; ++done) add(done, from[done * map.row_stride]);
      buffers[now ^ 1][column] = sums;
    }
    now ^= 1;
    __syncthreads();
  });
  const StateView& out = of_product ? p.product : p.out.s;
  for (int column = threadIdx.x; column < keys; column += kThreads) {
    for (int row = 0; row < min(rows, kRows); ++row)
      out.At<float>(batch, head, first_row + row, column) = buffers[now][column].of[row];
  }
}

template <int kRows>
void LaunchRows(const Context& context, const Problem& p) {
  if (p.key_dim * kRows > kMostValues) {
    throw ValueError("states must have key_dim <= ", kMostValues / kRows, " on the GPU, but has ",
                     p.key_dim);
  }
  const int state_blocks = CeilDiv(p.value_dim, kRows);
  const int blocks = state_blocks + (p.product ? CeilDiv(p.key_dim, kRows) : 0);
  Launch(context, ChainRows<kRows>, {GridOf(p.batch_size * p.heads * blocks), dim3(kThreads)}, p,
         state_blocks, blocks);
}

}  // namespace

void RunChain(const Context& context, const Problem& p) {
  RejectFloat64(p.dtype, "states");
  const int64_t pairs = p.batch_size * p.heads * p.value_dim * p.Pairs();
  if (pairs == 0) return;
  if (p.has_matrices) return (p.key_dim <= 256 ? LaunchRows<16> : LaunchRows<2>)(context, p);
  Launch(context, ChainPairs, {GridOf(CeilDiv(pairs, kThreads)), dim3(kThreads)}, p, pairs);
}

SEQFUSE_DEFINE_KERNEL(ChainSummaries, RunChain, chain::Describe)

}  // namespace seqfuse::gpu
