// Adds the biases to a key block of q and k, and rotates it. Each warp of a warpgroup takes its 16
// rows as accumulators, in which a lane has both channels of a pair.
#pragma once

#include "kernels/fusion/gpu/ssd/workspace.cuh"

namespace seqfuse::gpu::ssd {

// An accumulator's values i and i + 1 are a pair. This numbers the lane's pairs of a row.
__device__ __forceinline__ constexpr int PairNumber(int tile, int i) { return 2 * tile + i / 4; }

__device__ __forceinline__ Pair<float> PairAt(const Accumulator& values, int i) {
  return {values[i], values[i + 1]};
}

// The lane's part of the tables, as it was loaded.
template <typename T>
struct Thetas {
  static constexpr int kVectors = 8 * sizeof(Turns<T>) / 16;  // of a row

  uint4 first[2], of_rows[2][kVectors];

  __device__ __forceinline__ static Thetas Load(const uint32_t* first, const Turns<T>* table,
                                                int rank_bits) {
    const int place = PlaceOfPair(LaneIndex() % 4);
    Thetas thetas;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      thetas.first[half] = reinterpret_cast<const uint4*>(first + place)[half];
      const Turns<T>* row = table + ((RowOf(2 * half) >> rank_bits) * kBlockPairs + place);
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        thetas.of_rows[half][i] = reinterpret_cast<const uint4*>(row)[i];
    }
    return thetas;
  }

  // From -pi to pi.
  __device__ __forceinline__ float Radians(int half, int pair) const {
    const auto word = [](const uint4* vectors, int i) {
      const uint4& vector = vectors[i / 4];
      return i % 4 == 0 ? vector.x : i % 4 == 1 ? vector.y : i % 4 == 2 ? vector.z : vector.w;
    };
    uint32_t own = word(of_rows[half], pair * kVectors / 2);
    if (kVectors == 1) own = pair % 2 ? own & 0xffff0000 : own << 16;
    return int32_t(word(first, pair) + own) * float(2 * M_PI * 0x1p-32);
  }
};

// Rotates one tile of q and of k, or of their gradients.
template <bool kBackward, typename T>
__device__ __forceinline__ void Rotate(const Thetas<T>& thetas, int tile, Accumulator& q,
                                       Accumulator& k) {
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    float sine, cosine;
    __sincosf(thetas.Radians(i / 2 % 2, PairNumber(tile, i)), &sine, &cosine);
    const auto rotation = Rotation<float>::Of(cosine, cosine, sine, sine, kBackward);
    rotation.Apply(q[i], q[i + 1]);
    rotation.Apply(k[i], k[i + 1]);
  }
}

template <typename T>
struct QueriesAndKeys {
  Matrix<T> q, k;
};

// The lane's biases of q and of k, for each tile.
struct Biases {
  float4 of[2][4];

  __device__ __forceinline__ static Biases Load(const Layout& layout, const float* table) {
    const int first =
        layout.RankOf(LaneIndex() / 4) * 2 * kKeyBlock + 2 * PlaceOfPair(LaneIndex() % 4);
    const float4* own = reinterpret_cast<const float4*>(table + first);
    Biases biases;
#pragma unroll
    for (int i = 0; i < 8; ++i) biases.of[i % 2][i / 2] = own[i % 2 * kKeyBlock / 4 + i / 2];
    return biases;
  }
};

// `to` may be `from`. The thetas count only if kRotates.
template <bool kRotates, typename T>
__device__ __forceinline__ void AddBiasesAndRotate(const Biases& biases, const Thetas<T>& thetas,
                                                   QueriesAndKeys<T> from, QueriesAndKeys<T> to) {
  // All loads come first, since none would pass a store.
  Fragment<T> raw[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    raw[i % 2][i / 2] = (i % 2 ? from.k : from.q).Load(WarpInGroup(), i / 2);
#pragma unroll
  for (int tile = 0; tile < 4; ++tile) {
    const auto biased = [&](int which) {
      const Accumulator values = raw[which][tile].Widen();
      const float4 by = biases.of[which][tile];
      return Accumulator::From([&](int i) {
        return values[i] + (i < 4 ? (i % 2 ? by.y : by.x) : (i % 2 ? by.w : by.z));
      });
    };
    Accumulator q = biased(0), k = biased(1);
    if constexpr (kRotates) Rotate<false>(thetas, tile, q, k);
    to.q.Store(Fragment<T>::Of(q), WarpInGroup(), tile);
    to.k.Store(Fragment<T>::Of(k), WarpInGroup(), tile);
  }
}

}  // namespace seqfuse::gpu::ssd
