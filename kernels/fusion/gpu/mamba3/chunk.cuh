// The part of a chunk's work that both passes do alike. With c the running sum of adt in the chunk,
// Q and K turned, and one token in each row,
//
//   L[t, s] = exp(c[t] - c[s]) factor[s] below the diagonal, and gamma[t] on it
//   M = L * (Q K^T) + d I,  O = M V + exp(c) Q W^T,  W' = exp(c[last]) W + V^T (kept K)
//
// where kept[s] = exp(c[last] - c[s]) factor[s]. No exponent is positive unless adt is.
#pragma once

#include "kernels/fusion/gpu/mamba3/block.cuh"

namespace seqfuse::gpu::mamba3 {

// A chunk's scalars. Past the sequence's end they change nothing.
struct alignas(16) Weights {
  float bits[kChunk];  // c, to the base 2
  float factor[kChunk], gamma[kChunk], dt[kChunk];
  float from_start[kChunk], to_end[kChunk], kept[kChunk];

  __device__ float Decay() const { return from_start[kChunk - 1]; }
};

// The sum of a value over the lanes before this one.
__device__ __forceinline__ float SumOfEarlierLanes(float value) {
  float sum = __shfl_up_sync(~0u, value, 1);
  if (LaneIndex() == 0) sum = 0;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(~0u, sum, distance);
    if (LaneIndex() >= distance) sum += earlier;
  }
  return sum;
}

// One warp finds the weights a chunk ahead, two tokens in each lane. Its patch has no scores.
template <typename T, int kDim>
class Weigher {
 public:
  __device__ static bool IsOwn() { return WarpIndex() == kWarps - 1; }

  // Starts to load a chunk. Nothing waits for the values until `Publish`.
  __device__ __forceinline__ void Fetch(const Block<T, kDim>& block, int chunk) {
    if (chunk < 0 || chunk >= block.Chunks()) return;
    const Inputs& in = block.w.in;
    const Site site = block.SiteOf(chunk, 2 * LaneIndex());
    const int size = in.trap.values.dtype == DType::kFloat32 ? 4 : 2;
    const char* trap = static_cast<const char*>(in.trap.values.data) + in.trap.Offset(site) * size;
#pragma unroll
    for (int i = 0; i < 3; ++i, trap += in.trap.step_stride * size) {
      const bool exists = site.step + i < block.span.last;
      if (i < 2) adt_[i] = exists ? in.adt.At<float>(site)[i * in.adt.step_stride] : 0;
      dt_[i] = exists ? in.dt.At<float>(site)[i * in.dt.step_stride] : 0;
      trap_[i] = 0;
      if (exists && size == 4) trap_[i] = *reinterpret_cast<const uint32_t*>(trap);
      if (exists && size == 2) trap_[i] = *reinterpret_cast<const uint16_t*>(trap);
    }
  }

  __device__ __forceinline__ void Publish(const Block<T, kDim>& block, Weights& weights) const {
    constexpr float kLeast = -150;  // it decays to 0, and keeps the sums precise
    const DType dtype = block.w.in.trap.values.dtype;
    const auto trapezoid = [&](int i) {
      const float trap = dtype == DType::kFloat16
                             ? BitCast<Float16>(uint16_t(trap_[i]))
                             : BitCast<float>(trap_[i] << (dtype == DType::kBFloat16 ? 16 : 0));
      return Trapezoid<float>(trap, dt_[i]);
    };
    float bits[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      bits[i] = float(M_LOG2E) * adt_[i] < kLeast ? kLeast : float(M_LOG2E) * adt_[i];
    const float second = bits[1];
    bits[0] += SumOfEarlierLanes(bits[0] + second), bits[1] = bits[0] + second;
    const float total = __shfl_sync(~0u, bits[1], 31);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int t = 2 * LaneIndex() + i;
      const float gamma = trapezoid(i).Gamma(), factor = gamma + trapezoid(i + 1).ForEarlier();
      const float to_end = Exp2(total - bits[i]);
      weights.bits[t] = bits[i], weights.factor[t] = factor, weights.gamma[t] = gamma,
      weights.dt[t] = dt_[i];
      weights.from_start[t] = Exp2(bits[i]), weights.to_end[t] = to_end,
      weights.kept[t] = to_end * factor;
    }
  }

 private:
  float adt_[2] = {}, dt_[3] = {};
  uint32_t trap_[3] = {};
};

// Adds the biases to a warp's strips of q and k, and turns them.
template <typename T, int kDim>
class Turner {
 public:
  static constexpr int kCount = Strips<kDim>::kCount;
  enum Which { kQuery, kKey };

  __device__ __forceinline__ Turner(const Block<T, kDim>& block, char* memory)
      : angles_(block.w.angles), memory_(memory) {
    const Inputs& in = block.w.in;
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      const int pair = Strips<kDim>::PairIndex(strip);
      if (2 * pair >= block.w.key_dim) continue;
      biases_[kQuery][strip] = PairOf<float>(block.w, in.q_bias, block.SiteOf(0), pair);
      biases_[kKey][strip] = PairOf<float>(block.w, in.k_bias, block.SiteOf(0), pair);
    }
  }

  __device__ bool Turns(int strip) const { return 4 * Strips<kDim>::Piece(strip) < angles_; }

  // Starts to load a chunk's angles, once no warp needs the last ones.
  __device__ __forceinline__ void Fetch(const Block<T, kDim>& block, int chunk) const {
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      if (4 * kWarps * strip < angles_)
        block.Fetch(kAngles, chunk, AnglesOf(strip), kWarps * strip);
    }
  }

  // Finds a strip's turns from the loaded angles, and returns the chunk's step of theta.
  __device__ __forceinline__ float FindTurns(int strip, float theta, const Weights& weights) {
    const StripWords angles = StripWords::Load<false>(AnglesOf(strip), WarpIndex());
    float steps[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      rates[strip][i] =
          fmaf(Reciprocal(1 + Exp2(float(2 * M_LOG2E) * BitCast<float>(angles.words[i]))), -2, 1);
      steps[i] = rates[strip][i] * weights.dt[Strips<kDim>::Row(i)];
    }
    const StripScan scan(steps);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      __sincosf(fmaf(scan.through[i], float(M_PI), theta), &sines_[strip][i], &cosines_[strip][i]);
    return scan.total;
  }

  __device__ __forceinline__ void Apply(int strip, int i, Pair<float>& pair, bool backward) const {
    const float sine = sines_[strip][i], cosine = cosines_[strip][i];
    Turn<float>::Of(cosine, cosine, sine, sine, backward).Apply(pair.a, pair.b);
  }

  template <bool kTurns>
  __device__ __forceinline__ void Rewrite(Which which, int strip, Tile<kDim> tiles) const {
    StripWords words = StripWords::Load<false>(tiles, Strips<kDim>::Piece(strip));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Pair<float> pair = words.At<T>(i);
      pair.a += biases_[which][strip].a, pair.b += biases_[which][strip].b;
      if (kTurns) Apply(strip, i, pair, false);
      words.Set<T>(i, pair);
    }
    words.Store(tiles, Strips<kDim>::Piece(strip));
  }

  // Prepares the warp's strips of each tensor that has tiles. `steps` are in units of pi.
  __device__ __forceinline__ void Run(const float (&theta)[kCount], const Weights& weights,
                                      Tile<kDim> q, Tile<kDim> k, float (&steps)[kCount]) {
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      steps[strip] = 0;
      if (Turns(strip)) {
        steps[strip] = FindTurns(strip, theta[strip], weights);
        if (q.memory) Rewrite<true>(kQuery, strip, q);
        if (k.memory) Rewrite<true>(kKey, strip, k);
      } else {
        if (q.memory) Rewrite<false>(kQuery, strip, q);
        if (k.memory) Rewrite<false>(kKey, strip, k);
      }
    }
  }

  float rates[kCount][8] = {};  // tanh of the angles

 private:
  __device__ Tile<64> AnglesOf(int strip) const { return {memory_ + strip * kMatrixBytes<64>}; }

  const int angles_;
  char* const memory_;
  Pair<float> biases_[2][kCount] = {};
  float sines_[kCount][8] = {}, cosines_[kCount][8] = {};
};

// The lane's entries of L.
struct Mixing {
  Patch decays;  // exp(c[t] - c[s]) below the diagonal, and else 0
  Patch whole;

  __device__ __forceinline__ explicit Mixing(const Weights& weights) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int t = Patch::Row(i), s = Patch::Column(i);
      const float decay = Exp2(weights.bits[t] - weights.bits[s]), factor = weights.factor[s];
      const float gamma = weights.gamma[t];
      decays[i] = s < t ? decay : 0;
      whole[i] = s < t ? decay * factor : s == t ? gamma : 0;
    }
  }

  // L times `scores`, plus `direct` on the diagonal.
  __device__ __forceinline__ Patch Of(const Patch& scores, float direct) const {
    Patch mixed;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      mixed[i] = fmaf(whole[i], scores[i], Patch::Row(i) == Patch::Column(i) ? direct : 0);
    return mixed;
  }
};

}  // namespace seqfuse::gpu::mamba3
