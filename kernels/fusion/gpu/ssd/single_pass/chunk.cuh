// The part of a chunk's work that both passes do alike. With c the running sum of adt in the chunk,
// Q and K rotated, and one token in each row,
//
//   L[t, s] = exp(c[t] - c[s]) factor[s] below the diagonal, and gamma[t] on it
//   M = L * (Q K^T) + d I,  O = M V + exp(c) Q W^T,  W' = exp(c[last]) W + V^T (kept K)
//
// where kept[s] = exp(c[last] - c[s]) factor[s]. No exponent is positive unless adt is.
#pragma once

#include "kernels/funcs/ptx/math.cuh"
#include "kernels/fusion/gpu/ssd/single_pass/block.cuh"

namespace seqfuse::gpu::ssd::single_pass {

// Adds the biases to a warp's strips of q and k, and rotates them.
template <typename T, int kDim>
class Rotator {
 public:
  static constexpr int kCount = StripAccumulator<kDim>::kCount;
  enum Which { kQuery, kKey };

  __device__ __forceinline__ Rotator(const Block<T, kDim>& block, Panel* panels)
      : angles_(block.w.angles), panels_(panels) {
    const Inputs& in = block.w.in;
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      const int pair = StripAccumulator<kDim>::PairIndex(strip);
      if (2 * pair >= block.w.key_dim) continue;
      biases_[kQuery][strip] = PairOf<float>(block.w, in.q_bias, block.CoordOf(0), pair);
      biases_[kKey][strip] = PairOf<float>(block.w, in.k_bias, block.CoordOf(0), pair);
    }
  }

  __device__ bool Rotates(int strip) const {
    return 4 * StripAccumulator<kDim>::Vector(strip) < angles_;
  }

  // Starts to load a chunk's angles, once no warp needs the last ones.
  __device__ __forceinline__ void Load(const Block<T, kDim>& block, int chunk) const {
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      if (4 * kWarps * strip < angles_) block.Load(kAngles, chunk, panels_[strip], strip);
    }
  }

  // Finds a strip's rotations from the loaded angles, and returns the chunk's step of theta.
  __device__ __forceinline__ float FindRotations(int strip, float theta,
                                                 const ChunkScalars& scalars) {
    const StripFragment angles = StripFragment::Load<false>(panels_[strip]);
    float steps[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      rates[strip][i] =
          fmaf(Reciprocal(1 + Exp2(float(2 * M_LOG2E) * BitCast<float>(angles.words[i]))), -2, 1);
      steps[i] = rates[strip][i] * scalars.dt[StripAccumulator<kDim>::Row(i)];
    }
    const StripScan scan(steps);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      __sincosf(fmaf(scan.through[i], float(M_PI), theta), &sines_[strip][i], &cosines_[strip][i]);
    return scan.total;
  }

  __device__ __forceinline__ void Apply(int strip, int i, Pair<float>& pair, bool backward) const {
    const float sine = sines_[strip][i], cosine = cosines_[strip][i];
    Rotation<float>::Of(cosine, cosine, sine, sine, backward).Apply(pair.a, pair.b);
  }

  template <bool kRotates>
  __device__ __forceinline__ void Rewrite(Which which, int strip, Panel& panel) const {
    StripFragment words = StripFragment::Load<false>(panel);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Pair<float> pair = words.At<T>(i);
      pair.a += biases_[which][strip].a;
      pair.b += biases_[which][strip].b;
      if (kRotates) Apply(strip, i, pair, false);
      words.Set<T>(i, pair);
    }
    words.Store(panel);
  }

  // Prepares the warp's strips of each tensor that has panels. `steps` are in units of pi.
  __device__ __forceinline__ void Run(const float (&theta)[kCount], const ChunkScalars& scalars,
                                      Panel* q, Panel* k, float (&steps)[kCount]) {
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      steps[strip] = 0;
      if (Rotates(strip)) {
        steps[strip] = FindRotations(strip, theta[strip], scalars);
        if (q) Rewrite<true>(kQuery, strip, q[strip]);
        if (k) Rewrite<true>(kKey, strip, k[strip]);
      } else {
        if (q) Rewrite<false>(kQuery, strip, q[strip]);
        if (k) Rewrite<false>(kKey, strip, k[strip]);
      }
    }
  }

  float rates[kCount][8] = {};  // tanh of the angles

 private:
  const int angles_;
  Panel* const panels_;  // of the angles
  Pair<float> biases_[2][kCount] = {};
  float sines_[kCount][8] = {}, cosines_[kCount][8] = {};
};

// The lane's entries of L.
struct DecayMask {
  PanelAccumulator decays;  // exp(c[t] - c[s]) below the diagonal, and else 0
  PanelAccumulator whole;

  __device__ __forceinline__ explicit DecayMask(const ChunkScalars& scalars) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int t = PanelAccumulator::Row(i), s = PanelAccumulator::Column(i);
      const float decay = Exp2(scalars.bits[t] - scalars.bits[s]), factor = scalars.factor[s];
      const float gamma = scalars.gamma[t];
      decays[i] = s < t ? decay : 0;
      whole[i] = s < t ? decay * factor : s == t ? gamma : 0;
    }
  }

  // L times `scores`, plus `direct` on the diagonal.
  __device__ __forceinline__ PanelAccumulator Of(const PanelAccumulator& scores,
                                                 float direct) const {
    PanelAccumulator masked;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      masked[i] = fmaf(whole[i], scores[i],
                       PanelAccumulator::Row(i) == PanelAccumulator::Column(i) ? direct : 0);
    return masked;
  }
};

}  // namespace seqfuse::gpu::ssd::single_pass
