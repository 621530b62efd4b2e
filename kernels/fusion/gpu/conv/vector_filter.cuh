// The convolution on 16 bytes of channels, as a filter for sliding_window.cuh and the steps.
#pragma once

#include "kernels/funcs/core/load_floats.cuh"
#include "kernels/fusion/common/conv/problem.h"
#include "kernels/fusion/gpu/conv/sliding_window.cuh"

namespace seqfuse::gpu {

template <typename T, int kTaps>
class VectorFilter {
 public:
  using Problem = conv::Problem;
  using Element = T;
  using Vector = WidestVector<T>;
  static constexpr int kWidth = kVectorWidth<T>, kHistory = kTaps - 1;
  static constexpr int kSteps = 8;
  static constexpr bool kSeveral = false;

  // The parameters must be dense.
  static bool Fits(const Problem& p) {
    return p.width == kTaps && p.channels % kWidth == 0 && p.x.HasVectors(kWidestAccess) &&
           p.weight.step_stride == 1 && p.weight.channel_stride == kTaps &&
           CanLoadFloats(p.weight.values) && p.bias.HasVectors(1) && CanLoadFloats(p.bias.values);
  }

  __device__ VectorFilter(const Problem& p, int64_t channel, int /*output*/ = 0) {
    LoadFloats<kWidth * kTaps>(p.weight.values, channel * kTaps, weights_);
    if (p.bias) LoadFloats<kWidth>(p.bias.values, channel, bias_);
  }

  __device__ void Apply(const Problem& p, const float (&window)[kTaps][kWidth], float* y) const {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      y[c] = bias_[c];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap)
        y[c] = fmaf(weights_[c * kTaps + tap], window[tap][c], y[c]);
    }
    if (!p.silu) return;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) y[c] = conv::Silu(y[c]);
  }

  __device__ static const TokenView& Output(const Problem& p, int /*output*/) { return p.y; }

  __device__ static void LoadInitial(const Problem& p, int64_t row, int64_t channel,
                                     Vector* history) {
    if (!p.initial) return;
#pragma unroll
    for (int i = 0; i < kHistory; ++i) history[i] = Vector::Load(Part(p.initial, row, channel, i));
    if (p.initial.channel_stride != 1) Transpose<kWidth, kHistory>(history);
  }

  __device__ static void StoreFinal(const Problem& p, int64_t row, int64_t channel,
                                    const Vector* history) {
    if (!p.final) return;
    Vector parts[kHistory];
#pragma unroll
    for (int i = 0; i < kHistory; ++i) parts[i] = history[i];
    if (p.final.channel_stride != 1) Transpose<kHistory, kWidth>(parts);
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
      StoreGlobal(Part(p.final, row, channel, i), BitCast<uint4>(parts[i]));
  }

 private:
  // One of the kHistory vectors that hold these channels' state.
  __device__ static T* Part(const TokenView& state, int64_t row, int64_t channel, int index) {
    const int64_t pitch = state.channel_stride == 1 ? state.step_stride : kWidth;
    return state.At<T>({row, 0, 0}) + channel * state.channel_stride + index * pitch;
  }

  // Of the row-major matrix that the vectors hold.
  template <int kRows, int kColumns>
  __device__ static void Transpose(Vector* vectors) {
    constexpr int kInWord = 4 / sizeof(T), kBits = 8 * sizeof(T);
    Vector moved[kHistory] = {};
#pragma unroll
    for (int to = 0; to < kRows * kColumns; ++to) {
      const int from = to % kRows * kColumns + to / kRows;
      const uint32_t word = vectors[from / kWidth].words[from % kWidth / kInWord];
      const uint32_t bits = (word >> from % kInWord * kBits) & (~0u >> (32 - kBits));
      moved[to / kWidth].words[to % kWidth / kInWord] |= bits << to % kInWord * kBits;
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) vectors[i] = moved[i];
  }

  float weights_[kWidth * kTaps], bias_[kWidth] = {};
};

}  // namespace seqfuse::gpu
