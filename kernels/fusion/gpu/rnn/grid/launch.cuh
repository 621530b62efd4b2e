// Packs the weights and launches the grid kernel. A block multiplies a vector by a [hidden, units,
// 4] slice, which gives four sums for each unit. A GRU's fourth is 0.
//
//   forward    the unit's four gates, from h
//   backward   from the gradients of one gate, partial sums of h's gradient for the units of each
//              block in the team. Block b takes gate b % gates
#pragma once

#include "kernels/fusion/gpu/rnn/common/launch.cuh"
#include "kernels/fusion/gpu/rnn/grid/kernel.cuh"

namespace seqfuse::gpu::persistent::grid {

// Column n of the tensor cores' tile number `pair` is sum 2 (pair % 2) + n % 2 of the unit at a
// place. A cell thread's two units are 8 places apart, which avoids bank conflicts.
template <typename T>
__device__ float WeightAt(const WeightSlice<T>& slice, int inner, int pair, int column) {
  const auto [weight, hidden, gates, units, backward] = slice;
  const int sum = pair % 2 * 2 + column % 2, place = pair / 2 * 4 + column / 2;
  const int local = units > 8 ? place % 8 * 2 + place / 8 : place;
  const int block = blockIdx.x, gate = backward ? block % gates : sum;
  const int unit = (backward ? block - gate + sum : block) * units + local;
  return slice.Weight(gate, backward ? inner : unit, backward ? unit : inner, sum < gates);
}

// The grid is [blocks, warp_tiles, pieces], with kMmaThreads threads.
template <typename T>
__global__ void PackWeights(WeightSlice<T> slice, uint2* packed, const uint32_t* largest,
                            Shape shape) {
  const int lane = threadIdx.x % 32, tile = blockIdx.y * kWarps + threadIdx.x / 32,
            piece = blockIdx.z;
  const int inner = (4 * tile + lane % 4) * shape.TileUnits() / 4;
  const bool doubled = shape.precision == Precision::kTf32;  // a piece holds two pairs
  const float scale = WeightScale(largest);
  float four[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int step = shape.IsHalf() ? i : i % 2, pair = doubled ? 2 * piece + i / 2 : piece;
    four[i] = WeightAt(slice, inner + step, pair, lane / 4) * scale;
  }
  uint2 words{__float_as_uint(four[0]), __float_as_uint(four[1])};
  if (shape.precision != Precision::kFloat32) {
    words = {PackWeightPair(shape.precision, four[0], four[1]),
             PackWeightPair(shape.precision, four[2], four[3])};
  }
  packed[((blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + piece) * kMmaThreads + threadIdx.x] =
      words;
}

template <int kUnits, typename T, typename O, Precision kPrecision>
auto KernelFor(const Pass<T, O, kPrecision>& pass) {
  return pass.backward ? Kernel<T, O, kPrecision, kUnits, true>
                       : Kernel<T, O, kPrecision, kUnits, false>;
}

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Pass<T, O, kPrecision>& pass, const Plan& plan) {
  const int parts = pass.backward ? rnn::GatesOf(pass.r.cell) : 1;
  const int64_t chunks = plan.groups * plan.chunks, vectors = 2 * chunks * parts * plan.tiles * 32;
  const int64_t mail = pass.backward ? chunks * plan.blocks * kChunkRows * plan.shape.units : 0;
  uint4* zeros = pass.Zeros(vectors + mail);
  const dim3 pieces(plan.blocks, plan.warp_tiles, plan.shape.Pieces());
  const uint2* weights =
      pass.Pack(PackWeights<T>, pieces, kMmaThreads, plan.shape.units, plan.shape);
  const Buffers buffers{weights, pass.largest, zeros, parts, &zeros[vectors].x};
  const auto kernel = plan.shape.units == 4   ? KernelFor<4>(pass)
                      : plan.shape.units == 8 ? KernelFor<8>(pass)
                                              : KernelFor<16>(pass);
  const LaunchShape shape{dim3(plan.blocks, plan.groups), dim3(plan.shape.Threads()),
                          size_t(plan.shared_bytes)};
  LaunchCooperative(pass.context, kernel, shape, pass.r, plan, buffers);
}

}  // namespace seqfuse::gpu::persistent::grid
