// The rotary kernel for any head size, stride and alignment, and for float64.
// common/rope/params.h has the maths.
//
// A warp takes one head at a time, and each lane every 32nd pair of its channels.
#pragma once

#include "kernels/funcs/core/reduce.cuh"
#include "kernels/fusion/common/rope/params.h"

namespace seqfuse::gpu::rope_general {

inline constexpr int kWarps = 8;

template <typename T>
class Head {
 public:
  using Acc = AccumulatorOf<T>;

  __device__ Head(const rope::Params& params, const rope::Part& part, const rope::Token& token,
                  int64_t head)
      : params_(params),
        part_(part),
        token_(token),
        source_(part.source.Head<T>(token, head)),
        input_(part.input.Head<T>(token, head)),
        destination_(part.destination.Head<T>(token, head)) {}

  // Only the lane that visits a channel touches that channel of `weight_sums`.
  __device__ void Run(Acc* weight_sums) const {
    const auto store = [&](int64_t channel, Acc value) { destination_[channel] = T(value); };
    const auto source = [&](int64_t channel) { return Source(channel); };
    const auto input = [&](int64_t channel) { return Input(channel); };
    if (params_.positions.sequences.IsPadding(token_.step)) {
      for (int64_t at = threadIdx.x; at < params_.head_dim; at += kWarpSize) store(at, 0);
      return;
    }
    if (!part_.weight) return ForEachRotated(source, store);
    if (!params_.backward) {
      const Acc inverse = InverseRms(source);
      return ForEachRotated([&](int64_t at) { return Source(at) * inverse * Weight(at); }, store);
    }
    const Acc inverse = InverseRms(input);
    Acc along = 0;
    ForEachRotated(source, [&](int64_t channel, Acc grad) {
      const Acc product = grad * Input(channel) * inverse;
      weight_sums[channel] += product;
      along += product * Weight(channel);
    });
    along = GroupSum(along) / params_.head_dim;
    ForEachRotated(source, [&](int64_t channel, Acc grad) {
      store(channel, inverse * (grad * Weight(channel) - Input(channel) * inverse * along));
    });
  }

 private:
  __device__ Acc Source(int64_t channel) const {
    return part_.source.data ? Acc(source_[channel * part_.source.channel_stride]) : 0;
  }
  __device__ Acc Input(int64_t channel) const {
    return input_[channel * part_.input.channel_stride];
  }
  __device__ Acc Weight(int64_t channel) const {
    return part_.weight.Load<Acc>(channel * part_.weight_stride);
  }

  template <typename Read>
  __device__ Acc InverseRms(const Read& read) const {
    Acc sum = 0;
    for (int64_t channel = threadIdx.x; channel < params_.head_dim; channel += kWarpSize) {
      sum += read(channel) * read(channel);
    }
    return rsqrt(GroupSum(sum) / params_.head_dim + static_cast<Acc>(params_.norm_eps));
  }

  // Rotates the values that `read(channel)` gives, and calls `visit(channel, value)` with each.
  template <typename Read, typename Visit>
  __device__ void ForEachRotated(const Read& read, const Visit& visit) const {
    const int64_t pairs = part_.rotated ? params_.pairs : 0;
    for (int64_t pair = threadIdx.x; pair < pairs; pair += kWarpSize) {
      const int64_t a = params_.ChannelA(pair), b = params_.ChannelB(pair);
      const Acc x_a = read(a), x_b = read(b);
      const Rotation<Acc> rotation = params_.RotationOf<Acc>(token_, pair);
      visit(a, fma(x_a, rotation.keep_a, x_b * rotation.cross_a));
      visit(b, fma(x_b, rotation.keep_b, x_a * rotation.cross_b));
    }
    for (int64_t at = 2 * pairs + threadIdx.x; at < params_.head_dim; at += kWarpSize) {
      visit(at, read(at));
    }
  }

  const rope::Params& params_;
  const rope::Part& part_;
  const rope::Token token_;
  const T *const source_, *const input_;
  T* const destination_;
};

// The block is [kWarpSize, kWarps]. In the backward pass of a norm, `partials` is
// [all warps, kNormedParts, head_dim] and starts as zeros.
template <typename T>
__global__ void __launch_bounds__(kWarpSize* kWarps)
    Kernel(AccumulatorOf<T>* partials, const __grid_constant__ rope::Params params) {
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  const int64_t heads = params.Heads(), rows = params.Tokens() * heads;
  for (int64_t row = warp; row < rows; row += int64_t{gridDim.x} * kWarps) {
    const int64_t token = row / heads;
    int64_t head = row - token * heads;
    const int part = params.SplitHead(head);
    Head<T>(params, params.parts[part], params.TokenAt(token), head)
        .Run(partials + (warp * rope::kNormedParts + part) * params.head_dim);
  }
}

}  // namespace seqfuse::gpu::rope_general
