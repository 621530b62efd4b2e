// The rotary kernel for decoding: a small problem with no norm, whose channels all turn.
//
// Such a call is over in one wave, so its time is that of its instructions and of fetching its
// parameters. Here the grid gives the token, offsets have 32 bits, and a lane, which holds its
// pairs as in vectorised.cuh, uses its turn for several heads.
#pragma once

#include "kernels/fusion/gpu/rope/vectorised.cuh"

namespace seqfuse::gpu::rope_small {

inline constexpr int kThreads = 64;
inline constexpr int kHeads = 4;  // of a lane

template <typename T>
inline constexpr int kWidth = rope_vectorised::WidthOf<T>(/*narrow=*/true);

struct Part {
  const void* source;
  void* destination;
  int source_strides[3], destination_strides[2];  // of the batch, the step and the head
  int first_block, heads;
};

struct Params {
  Part parts[rope::kParts];
  int pairs;
  bool backward;
  bool indexed;  // whether a position is more than `offset` plus the step
  int sin_stride, cos_stride;
  const void *sin, *cos;
  double ratio;
  float scale;
  int64_t offset, table_len;
  rope::Positions positions;
};

// `Table` is the tables' type, or void for frequencies in a geometric series. The grid is
// [blocks of heads, seq_len, batch_size], and a block is [lanes, groups].
template <typename T, typename Table, bool kInterleaved>
__global__ void __launch_bounds__(kThreads) Kernel(const __grid_constant__ Params p) {
  constexpr int kCount = kWidth<T>;
  using Vector = AlignedVector<T, kCount>;
  const int block = blockIdx.x, step = blockIdx.y, batch = blockIdx.z;
  const Part& part = p.parts[(block >= p.parts[1].first_block) + (block >= p.parts[2].first_block)];
  const int first_head = ((block - part.first_block) * blockDim.y + threadIdx.y) * kHeads;
  const int channel = threadIdx.x * kCount * (kInterleaved ? 2 : 1);
  const int gap = kInterleaved ? kCount : p.pairs;
  if (first_head >= part.heads) return;

  const T* source = static_cast<const T*>(part.source) +
                    (batch * part.source_strides[0] + step * part.source_strides[1] + channel);
  Vector heads[kHeads][2];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const T* head = source + min(first_head + i, part.heads - 1) * part.source_strides[2];
    heads[i][0] = Vector::Load(head), heads[i][1] = Vector::Load(head + gap);
  }
  T* destination = static_cast<T*>(part.destination) +
                   (batch * part.destination_strides[0] + step * part.destination_strides[1] +
                    first_head * 2 * p.pairs + channel);
  asm volatile("" : "+l"(destination));  // or it would be worked out after the wait for the loads

  int64_t position = p.offset + step;
  if (p.indexed) position = p.positions.OnAxis({batch, step}, 0, p.positions.StartIn(batch, step));
  const auto first = [](int i) { return kInterleaved ? 2 * i : i; };
  const auto second = [](int i) { return kInterleaved ? 2 * i + 1 : i + kCount; };
  Turn<float> turns[kCount];
  if constexpr (std::is_void_v<Table>) {
    double angle = position * rope_vectorised::Power(p.ratio, threadIdx.x * kCount);
    const float signed_scale = p.backward ? -p.scale : p.scale;
#pragma unroll
    for (int i = 0; i < kCount; ++i, angle *= p.ratio) {
      float sine, cosine;
      SinCos(angle, sine, cosine);
      turns[i] = {p.scale * cosine, p.scale * cosine, -(signed_scale * sine), signed_scale * sine};
    }
  } else {
    using Row = AlignedVector<Table, kCount>;
    Row rows[2][2];
    memset(rows, 0xff, sizeof(rows));  // NaN, for a position outside the tables
    if (uint64_t(position) < uint64_t(p.table_len)) {
      const Table* sin =
          static_cast<const Table*>(p.sin) + (int(position) * p.sin_stride + channel);
      const Table* cos =
          static_cast<const Table*>(p.cos) + (int(position) * p.cos_stride + channel);
      rows[0][0] = Row::Load(sin), rows[0][1] = Row::Load(sin + gap);
      rows[1][0] = Row::Load(cos), rows[1][1] = Row::Load(cos + gap);
    }
    float sines[2 * kCount], cosines[2 * kCount];
    rows[0][0].Widen(sines), rows[0][1].Widen(sines + kCount);
    rows[1][0].Widen(cosines), rows[1][1].Widen(cosines + kCount);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      turns[i] = Turn<float>::Of(cosines[first(i)], cosines[second(i)], sines[first(i)],
                                 sines[second(i)], p.backward);
    }
  }

#pragma unroll
  for (int head = 0; head < kHeads; ++head, destination += 2 * p.pairs) {
    float values[2 * kCount];
    heads[head][0].Widen(values), heads[head][1].Widen(values + kCount);
#pragma unroll
    for (int i = 0; i < kCount; ++i) turns[i].Apply(values[first(i)], values[second(i)]);
    if (head > 0 && first_head + head >= part.heads) return;
    Vector::Round(values).Store(destination);
    Vector::Round(values + kCount).Store(destination + gap);
  }
}

}  // namespace seqfuse::gpu::rope_small
