// The rotary kernel for heads that split into aligned vectors. common/rope/params.h has the maths.
//
// A group of lanes takes a few heads of one token and part. It starts loading the first, works out
// the token's rotation in registers meanwhile, and then runs one head behind its loads. Each lane
// has two vectors of a head:
//
//   rotated lane j     channels from j * kWidth, and from pairs + j * kWidth
//   the other lanes   the channels from 2 * pairs on, which pass through
//
// So a lane holds both channels of its pairs in either style, and only a norm needs other lanes.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/fast_divisor.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/fusion/common/rope/params.h"

namespace seqfuse::gpu::rope_vectorised {

enum class Mode { kTables, kGeometric, kFrequencies, kNorm, kNormBackward };

template <Mode kMode>
using ParamsOf = std::conditional_t<kMode <= Mode::kGeometric, rope::LeanParams, rope::Params>;

// In the narrow form vectors have 8 bytes and a group takes one head. That shortens each thread's
// path, which is what a small problem needs, and it serves heads that are aligned to 8 bytes only.
template <typename T>
SEQFUSE_HOST_DEVICE constexpr int WidthOf(bool narrow) {
  return (narrow ? 8 : kWidestAccess) / sizeof(T);
}

inline constexpr int kThreads = 128;
static_assert(kThreads % kWarpSize == 0 && rope::kParts == 3 && rope::kNormedParts == 2);

// A token has one slot for each group that works on it. Slot s of a part's n takes the heads
// s, s + n, s + 2 n and so on.
struct Plan {
  FastDivisor slots, seq_len;
  int slot_begins[rope::kParts + 1];
  int heads_per_slot;
  int lanes_log2;  // a group is padded to a power of two
  int rotated_lanes;
  int rounds;  // with Mode::kNormBackward a group takes this many tokens, `token_step` apart
  uint32_t token_step;
};

// The rarer cases stay out of line: a small call's time is mostly that of fetching its code.
struct Start {
  int64_t position;
  bool valid;
};

inline __device__ __noinline__ Start StartInPacked(const rope::Positions& positions, int64_t step) {
  Start start{};
  start.valid = positions.Start({0, step}, start.position);
  return start;
}

inline __device__ __noinline__ bool IsPadding(const PackedSequences& sequences, int64_t step) {
  return sequences.IsPadding(step);
}

inline __device__ __noinline__ double PositionOfPair(const rope::Positions& positions,
                                                     rope::Token token, int pair, int64_t start) {
  return positions.Of(token, pair, start);
}

// For exponents below 256.
__device__ __forceinline__ double Power(double base, unsigned exponent) {
  double power = 1;
#pragma unroll
  for (int bit = 0; bit < 8; ++bit, base *= base) {
    if (exponent >> bit & 1) power *= base;
  }
  return power;
}

template <typename T, Mode kMode, bool kInterleaved, bool kNarrow>
class Lane {
 public:
  static constexpr int kWidth = WidthOf<T>(kNarrow);
  static constexpr int kValues = 2 * kWidth;
  static constexpr bool kBackward = kMode == Mode::kNormBackward;
  static constexpr bool kHasNorms = kMode == Mode::kNorm || kBackward;
  using Vector = AlignedVector<T, kWidth>;

  __device__ Lane(const ParamsOf<kMode>& params, const Plan& plan, int slot)
      : params_(params),
        plan_(plan),
        lane_(threadIdx.x & ((1 << plan.lanes_log2) - 1)),
        part_index_((slot >= plan.slot_begins[1]) + (slot >= plan.slot_begins[2])),
        part_(params.parts[part_index_]),
        first_head_(slot - plan.slot_begins[part_index_]),
        head_step_(plan.slot_begins[part_index_ + 1] - plan.slot_begins[part_index_]),
        channels_{ChannelOf(lane_, 0), ChannelOf(lane_, kWidth)},
        gap_(channels_[1] - channels_[0]),
        normed_(kHasNorms && part_.weight) {}

  // The whole warp must call this, also for tokens that do not exist.
  __device__ void RunToken(uint32_t index, bool exists) {
    const auto [batch, step] = plan_.seq_len.Divide(index);
    const rope::Token token{batch, step};
    HeadIterator source = IteratorOf(part_.source, token), input = IteratorOf(part_.input, token);
    const bool has_source = part_.source.data;
    int heads_left = exists ? static_cast<int>(part_.heads) - first_head_ : 0;
    const auto load = [&](Head& head) {
      Load(source, has_source & (heads_left > 0), head.source);
      if (kBackward) Load(input, normed_ & (heads_left > 0), head.input);
    };

    // Prologue: start the first head's loads, and find the rotation meanwhile.
    Head next;
    load(next);
    if (!kBackward && !kNarrow) Prefetch(source, has_source & (heads_left > int(head_step_)));
    const bool rotated = exists & part_.rotated & (lane_ < plan_.rotated_lanes);
    float weights[kValues];
    if (normed_) {
      IsFloat(part_.weight) ? LoadAs<float>(part_.weight, 0, weights)
                            : LoadAs<T>(part_.weight, 0, weights);
    }
    if (rotated) FindRotations(token);
    HeadIterator destination = IteratorOf(part_.destination, token);
    if (kMode != Mode::kTables && params_.positions.sequences &&
        IsPadding(params_.positions.sequences, token.step)) {
#pragma unroll 1
      for (; heads_left > 0; heads_left -= head_step_, destination.at += destination.step) {
        if (Has(0)) Vector::Zero().Store(destination.at);
        if (Has(1)) Vector::Zero().Store(destination.at + gap_);
      }
    }

    // Mainloop: load the next head, and normalise, rotate and store this one.
#pragma unroll 1
    for (int count = kNarrow ? 1 : plan_.heads_per_slot; count > 0; --count) {
      const Head head = next;
      const bool live = heads_left > 0;
      heads_left -= head_step_;
      if (!kNarrow) load(next);

      float values[kValues];
      Widen(head.source, values);
      if (kMode == Mode::kNorm) Normalise(weights, values);
      if (rotated) Rotate(values);
      if (kBackward) NormaliseBackward(head, live, weights, values);
      const Vector low = Vector::Round(values), high = Vector::Round(values + kWidth);
      if (live & Has(0)) low.Store(destination.at);
      if (live & Has(1)) high.Store(destination.at + gap_);
      destination.at += destination.step;
    }
  }

  // Writes the block's sums to `partials` [kNormedParts, head_dim].
  __device__ void StoreWeightSums(float* partials) const {
    __shared__ float sums[kValues][kThreads + 1];
    __shared__ int parts[kThreads];
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i][threadIdx.x] = weight_sums_[i];
    parts[threadIdx.x] = part_index_;
    __syncthreads();
    const int lanes = 1 << plan_.lanes_log2;
    for (int at = threadIdx.x; at < lanes * kValues; at += kThreads) {
      const int lane = at / kValues, value = at % kValues;
      const unsigned channel = ChannelOf(lane, value);
      float q_sum = 0, k_sum = 0;
      for (int thread = lane; thread < kThreads; thread += lanes) {
        (parts[thread] == 0 ? q_sum : k_sum) += sums[value][thread];  // v's sums are 0
      }
      if (channel >= params_.head_dim) continue;
      partials[channel] = q_sum;
      partials[params_.head_dim + channel] = k_sum;
    }
  }

 private:
  struct Head {
    Vector source[2], input[2];
  };

  // The lane's first vector in a head, and the distance to the group's next head.
  struct HeadIterator {
    T* at;
    int64_t step;
  };

  // The channel of a lane's value. It is head_dim or more where the lane has none.
  __device__ unsigned ChannelOf(int lane, int value) const {
    if (lane >= plan_.rotated_lanes) return lane * kValues + value;
    return (lane + value / kWidth * plan_.rotated_lanes) * kWidth + value % kWidth;
  }

  __device__ bool Has(int half) const {
    return channels_[half] < static_cast<unsigned>(params_.head_dim);
  }

  __device__ HeadIterator IteratorOf(const rope::HeadsView& view, const rope::Token& token) const {
    return {view.Head<T>(token, first_head_) + channels_[0], head_step_ * view.head_stride};
  }

  __device__ void Load(HeadIterator& iterator, bool wanted, Vector* to) const {
    to[0] = to[1] = Vector::Zero();
    if (wanted & Has(0)) to[0] = Vector::LoadInput(iterator.at);
    if (wanted & Has(1)) to[1] = Vector::LoadInput(iterator.at + gap_);
    iterator.at += iterator.step;
  }

  // The head at the iterator. This is faster than loading it at once.
  __device__ void Prefetch(const HeadIterator& iterator, bool wanted) const {
    if (wanted & (lane_ % 2 ? Has(1) : Has(0))) PrefetchToL2(iterator.at + lane_ % 2 * gap_);
  }

  __device__ static void Widen(const Vector* from, float* to) {
    from[0].Widen(to);
    from[1].Widen(to + kWidth);
  }

  // Weights and tables are of type T or float.
  __device__ static bool IsFloat(const FloatPointer& values) {
    return sizeof(T) == 4 || values.dtype == DType::kFloat32;
  }

  // The lane's channels of a row of weights, sines or cosines.
  template <typename U>
  __device__ void LoadAs(const FloatPointer& from, int64_t row, float* to) const {
    constexpr int kStep = kWidth * sizeof(U) > kWidestAccess ? kWidestAccess / sizeof(U) : kWidth;
    using Part = AlignedVector<U, kStep>;
#pragma unroll
    for (int i = 0; i < kValues; i += kStep) {
      const U* at = static_cast<const U*>(from.data) + row + channels_[i / kWidth] + i % kWidth;
      const bool exists = kMode == Mode::kTables || Has(i / kWidth);  // a rotated lane has both
      (exists ? Part::Load(at) : Part::Zero()).Widen(to + i);
    }
  }

  // The lane's values that make up its pair number i.
  __device__ static constexpr int First(int i) { return kInterleaved ? 2 * i : i; }
  __device__ static constexpr int Second(int i) { return kInterleaved ? 2 * i + 1 : i + kWidth; }

  __device__ size_t PairOf(int i) const {
    return kInterleaved ? size_t{channels_[2 * i / kWidth] / 2} + i % (kWidth / 2)
                        : size_t{channels_[0]} + i;
  }

  __device__ void FindRotations(const rope::Token& token) {
    const rope::Positions& positions = params_.positions;
    if constexpr (kMode == Mode::kTables) {  // which come with no offsets and no packing
      const int64_t row = positions.ids ? positions.OnAxis(token, 0, 0) : token.step;
      const bool valid = uint64_t(row) < uint64_t(params_.table_len);
      float sines[kValues], cosines[kValues];
      const int64_t sin_row = params_.sin.RowStart(token, valid ? row : 0);
      const int64_t cos_row = params_.cos.RowStart(token, valid ? row : 0);
      if (IsFloat(params_.sin.values)) {
        LoadAs<float>(params_.sin.values, sin_row, sines);
        LoadAs<float>(params_.cos.values, cos_row, cosines);
      } else {
        LoadAs<T>(params_.sin.values, sin_row, sines);
        LoadAs<T>(params_.cos.values, cos_row, cosines);
      }
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        rotations_[i] =
            Rotation<float>::Of(valid ? cosines[First(i)] : NAN, valid ? cosines[Second(i)] : NAN,
                                sines[First(i)], sines[Second(i)], params_.backward);
      }
    } else {
      double angles[kWidth];
      FindFrequencies(angles);
      const auto [start, valid] = positions.sequences
                                      ? StartInPacked(positions, token.step)
                                      : Start{positions.StartIn(token.batch, token.step), true};
      if (positions.HasAxes()) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          angles[i] *= PositionOfPair(positions, token, PairOf(i), start);
        }
      } else {
        const double position = positions.OnAxis(token, 0, start);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) angles[i] *= position;
      }
      const float scale = valid ? params_.scale : NAN;
      const float signed_scale = params_.backward ? -scale : scale;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        float sine, cosine;
        SinCos(angles[i], sine, cosine);
        rotations_[i] = {scale * cosine, scale * cosine, -(signed_scale * sine),
                         signed_scale * sine};
      }
    }
  }

  __device__ void FindFrequencies(double* to) const {
    if constexpr (kMode == Mode::kGeometric) {
      MultiplyOutFrequencies(to);
    } else {
      (kHasNorms && params_.ratio != 0) ? MultiplyOutFrequencies(to) : LoadFrequencies(to);
    }
  }

  // This is quicker than a load that misses the cache.
  __device__ void MultiplyOutFrequencies(double* to) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const bool follows = kInterleaved ? i % (kWidth / 2) : i;
      to[i] = follows ? to[i - 1] * params_.ratio : Power(params_.ratio, PairOf(i));
    }
  }

  __device__ void LoadFrequencies(double* to) const {
    const FloatPointer& given = params_.inv_freq;
    if (given.dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) to[i] = static_cast<const float*>(given.data)[PairOf(i)];
      return;
    }
    const double* from = given ? static_cast<const double*>(given.data) : params_.frequencies;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) to[i] = from[PairOf(i)];
  }

  __device__ void Rotate(float* values) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) rotations_[i].Apply(values[First(i)], values[Second(i)]);
  }

  __device__ float MeanProduct(const float* x, const float* y) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) sum = fmaf(x[i], y[i], sum);
    return __fdividef(GroupSum(sum, 1 << plan_.lanes_log2), static_cast<int>(params_.head_dim));
  }

  __device__ float InverseRms(const float* x) const {
    return rsqrtf(MeanProduct(x, x) + static_cast<float>(params_.norm_eps));
  }

  __device__ void Normalise(const float* weights, float* values) const {
    const float inverse = InverseRms(values);
    if (!normed_) return;
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= inverse * weights[i];
  }

  __device__ void NormaliseBackward(const Head& head, bool live, const float* weights,
                                    float* grads) {
    const bool normed = live & normed_;
    float x[kValues];
    Widen(head.input, x);
    const float inverse = InverseRms(x);
    if (normed) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        x[i] *= inverse;
        weight_sums_[i] = fmaf(grads[i], x[i], weight_sums_[i]);
        grads[i] *= weights[i];
      }
    }
    const float along = MeanProduct(grads, x);
    if (!normed) return;
#pragma unroll
    for (int i = 0; i < kValues; ++i) grads[i] = inverse * fmaf(-x[i], along, grads[i]);
  }

  const ParamsOf<kMode>& params_;
  const Plan& plan_;
  const int lane_, part_index_;
  const rope::Part& part_;
  const unsigned first_head_, head_step_;
  const unsigned channels_[2];
  const unsigned gap_;
  const bool normed_;
  Rotation<float> rotations_[kWidth];
  float weight_sums_[kValues] = {};
};

// With Mode::kNormBackward, `partials` is [blocks, kNormedParts, head_dim].
template <typename T, Mode kMode, bool kInterleaved, bool kNarrow>
__global__ void __launch_bounds__(kThreads, kMode < Mode::kNorm ? 6 : 4)
    Kernel(const __grid_constant__ Plan plan, float* partials,
           const __grid_constant__ ParamsOf<kMode> params) {
  const uint32_t group =
      blockIdx.x * (kThreads >> plan.lanes_log2) + (threadIdx.x >> plan.lanes_log2);
  const auto [first_token, slot] = plan.slots.Divide(group);
  Lane<T, kMode, kInterleaved, kNarrow> lane(params, plan, slot);
  if constexpr (kMode == Mode::kNormBackward) {
    for (int round = 0; round < plan.rounds; ++round) {
      const uint32_t token = first_token + round * plan.token_step;
      lane.RunToken(token, first_token < plan.token_step && token < params.Tokens());
    }
    lane.StoreWeightSums(partials + blockIdx.x * rope::kNormedParts * params.head_dim);
  } else {
    lane.RunToken(first_token, first_token < plan.token_step);
  }
}

}  // namespace seqfuse::gpu::rope_vectorised
