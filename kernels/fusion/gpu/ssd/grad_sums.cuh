// The last phase of the gradient kernel, which adds up across the warps what they have left in
// shared memory: the gradients of the tokens' scalars, of the angles and of the biases.
#pragma once

#include "kernels/fusion/gpu/ssd/grad_block.cuh"

namespace seqfuse::gpu::ssd {

template <typename T>
class GradSums {
 public:
  // A lane's angle at each of its warp's rows.
  struct Angles {
    float of[16];
  };

  __device__ explicit GradSums(const GradBlock<T>& block)
      : block_(block), params_(block.params), layout_(block.layout) {}

  // The gradient of a token's adt is the sum over all pairs of a writer before it and a reader from
  // it on. Differences of running sums would leave the rounding errors of the large terms at tokens
  // whose own gradient is small. A warp finishes its 16 rows, with two of the chunk's in each lane.
  template <bool kRotates>
  __device__ __forceinline__ void StoreScalarGrads(const HeadSlice& at) const {
    const WarpSums& sums = block_.Sums();
    const auto two = [](const float* values) {
      return reinterpret_cast<const float2*>(values)[LaneIndex()];
    };
    float2 factor_grad = two(sums.written), to_later = factor_grad, gamma_grad = two(sums.gamma);
    float of_states = 0;
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) {
      const float2 column = two(sums.columns[warp]);
      factor_grad = {factor_grad.x + column.x, factor_grad.y + column.y};
      if (warp > WarpInGroup()) to_later = {to_later.x + column.x, to_later.y + column.y};
      of_states += sums.states[warp];
    }
    const float2 factor = two(block_.Scalars(at.parity).factor);
    const float2 read = two(sums.read), within = two(sums.within);
    const float first = factor.x * to_later.x;
    const float outside = of_states + SumOfEarlierLanes(first + factor.y * to_later.y) +
                          SumOfLaterLanes(read.x + read.y) + read.y;
    if (layout_.rank_bits > 0) {
      factor_grad.x = GroupSum(factor_grad.x + factor_grad.y, 1 << (layout_.rank_bits - 1));
      gamma_grad.x = GroupSum(gamma_grad.x + gamma_grad.y, 1 << (layout_.rank_bits - 1));
    }
    if (LaneIndex() / 8 != WarpInGroup()) return;
    const int row = 2 * LaneIndex();
    StoreTerms(at, kAdt, row, {outside + read.x + within.x, outside + first + within.y});
    StoreTerms(at, kFactor, row, factor_grad);
    StoreTerms(at, kGamma, row, gamma_grad);
    if (!kRotates) StoreTerms(at, kAngleDt, row, {0, 0});
  }

  // Zeros at the rows that are skipped.
  __device__ __forceinline__ Angles LoadAngles(const HeadSlice& at) const {
    const uint32_t skipped = block_.Scalars(at.parity).skipped >> 16 * WarpInGroup();
    const uint32_t wanted = HasAngle() ? ~skipped : 0;
    const Tokens from = TokensFrom(
        addresses_.angles.At<float>(at.head) + LaneIndex() * params_.angles.channel_stride,
        params_.angles);
    Angles angles;
#pragma unroll
    for (int i = 0; i < 16; ++i) angles.of[i] = wanted >> i & 1 ? from[i] : 0;
    return angles;
  }

  // Goes down the warp's rows with the gradient of the steps of theta, as problem.h has it. The
  // angles' gradients are stored once no later iteration adds to them.
  __device__ __forceinline__ void AddAngleGrads(const HeadSlice& at, const Angles& angles) {
    const WarpSums& sums = block_.Sums();
    const int first = 16 * WarpInGroup(), place = PlaceOfPair(LaneIndex());
    float step_grad = 0;
    if (params_.final_theta_grads && at.slice == 0 && HasAngle())
      step_grad = params_.final_theta_grads.At<float>(block_.sequence, at.head, 0, Pair());
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) {
      step_grad -= sums.crosses[warp][0][place];
      if (warp < WarpInGroup()) step_grad -= sums.crosses[warp][1][place];
    }
    float dt_grads[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float rate = fmaf(Reciprocal(1 + Exp2(float(2 * M_LOG2E) * angles.of[i])), -2, 1);
      const float grad = float(M_PI) * step_grad;
      angle_grads_[i] += grad * block_.Scalars(at.parity).dt[first + i] * fmaf(-rate, rate, 1);
      dt_grads[i] = grad * rate;
      step_grad -= Cross(i, LaneIndex());
    }
    SumOverRows(dt_grads);
    const float2 dt_grad{GroupSum(dt_grads[0], 4), GroupSum(dt_grads[1], 4)};
    if (LaneIndex() % 4 == 0) StoreTerms(at, kAngleDt, first + LaneIndex() / 2, dt_grad);

    const HeadSlice next = at.Next(layout_.slices);
    if (params_.shares_angles ? next.head < block_.end_head : next.head == at.head) return;
    const int rows = min(max(block_.length - first, 0), 16);
    const uint32_t wanted = params_.angle_grads && HasAngle() ? FirstRows() & ((1 << rows) - 1) : 0;
    const Tokens to =
        TokensFrom(addresses_.angle_grads.At<float>(at.head) + LaneIndex(), params_.angle_grads);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (wanted >> i & 1) to[i] = angle_grads_[i];
      angle_grads_[i] = 0;
    }
  }

  // Each warp has left eight rows of dq and then eight of dk, in which a row's rank is that of its
  // number. A thread takes one channel of one of the two.
  __device__ __forceinline__ void StoreBiasGrads(const HeadSlice& at) const {
    const int which = ThreadInGroup() / kKeyBlock, column = threadIdx.x % kKeyBlock;
    const int channel = block_.key_block * kKeyBlock + column;
    const Tile<64> panel = block_.BiasRows().Panel(column / 32);
    float sums[8] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i)
      sums[i % 8] +=
          Tile<64>{panel.memory + 1024 * which}.At<float>(i / 8 * 16 + i % 8, column % 32);
#pragma unroll
    for (int bits = kMostRankBits - 1; bits >= 0; --bits) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < 1 << bits && bits >= layout_.rank_bits) sums[i] += sums[i + (1 << bits)];
      }
    }
    if (channel >= layout_.key_dim) return;
    float* to = addresses_.bias_parts[which].At<float>(at.slice * layout_.heads + at.head) +
                layout_.UserChannel(channel);
    to[0] = sums[0];
    if (layout_.ranks == 1) return;
#pragma unroll
    for (int rank = 1; rank < 8; ++rank) {
      if (rank < layout_.ranks) to[rank * layout_.key_dim] = sums[rank];
    }
  }

  // q * dq + k * dk for one pair, at one of the warp's rows.
  __device__ static float& Cross(unsigned row, unsigned pair) {
    float* own =
        reinterpret_cast<float*>((GradBlock<T>::Crosses().Panel(0) + WarpInGroup()).memory);
    return own[kBlockPairs * row + (pair ^ row % 8 * 4)];
  }

 private:
  __device__ int Pair() const { return block_.key_block * kBlockPairs + LaneIndex(); }

  __device__ bool HasAngle() const { return Pair() < params_.angle_count; }

  // A bit for each of 16 rows that starts a token.
  __device__ uint32_t FirstRows() const {
    static_assert(kMostRankBits == 3);
    return 0x0101'1111'5555'ffff >> 16 * layout_.rank_bits & 0xffff;
  }

  // Finds the token of each of the warp's rows, from the chunk's first.
  struct Tokens {
    char* first;
    int stride, rank_bits;

    __device__ float& operator[](int i) const {
      float* address = reinterpret_cast<float*>(first + int64_t{i >> rank_bits} * stride);
      __builtin_assume(__isGlobal(address));
      return *address;
    }
  };

  __device__ Tokens TokensFrom(float* first, const TokenView& view) const {
    const int stride = view.step_stride * sizeof(float), bits = layout_.rank_bits;
    return {reinterpret_cast<char*>(first) + int64_t{16 * WarpInGroup() >> bits} * stride, stride,
            bits};
  }

  __device__ static float SumOfLaterLanes(float value) {
    const int mirror = kWarpSize - 1 - LaneIndex();
    return __shfl_sync(~0u, SumOfEarlierLanes(__shfl_sync(~0u, value, mirror)), mirror);
  }

  // The values of an even row and the next, for those of the two that start a token.
  __device__ __forceinline__ void StoreTerms(const HeadSlice& at, Term term, int row,
                                             float2 values) const {
    float* to = addresses_.terms.At<float>(at.head) + (row >> layout_.rank_bits) +
                uint32_t(at.slice * layout_.key_blocks * kTerms + term) * params_.term_stride;
    if (row < block_.length && layout_.RankOf(row) == 0) to[0] = values.x;
    if (row + 1 < block_.length && layout_.rank_bits == 0) to[1] = values.y;
  }

  const GradBlock<T>& block_;
  const GradParams& params_;
  const Layout& layout_;
  const GradAddresses& addresses_ = GradBlock<T>::Addresses();
  float angle_grads_[16] = {};  // of the lane's pair, at its warp's rows
};

}  // namespace seqfuse::gpu::ssd
