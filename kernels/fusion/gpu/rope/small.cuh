// The rotary kernel for decoding: a small problem with no norm, whose channels all turn.
//
// Such a call is over in one wave, so its time is that of its instructions and of fetching its
// parameters. Here those are few and at fixed places, offsets have 32 bits, and a lane, which holds
// its pairs as in vectorised.cuh, uses its turn for a slot of two heads.
#pragma once

#include "kernels/fusion/gpu/rope/vectorised.cuh"

namespace seqfuse::gpu::rope_small {

inline constexpr int kThreads = 128;
inline constexpr int kHeads = 2;  // of a slot

template <typename T>
inline constexpr int kWidth = rope_vectorised::WidthOf<T>(/*narrow=*/true);

struct Part {
  const void* source;
  void* destination;
  int source_strides[3], destination_strides[2];  // of the batch, the step and the head
  int first_slot, heads;
};

struct Params {
  FastDivisor slots, seq_len;
  int tokens, pairs;
  Part parts[rope::kParts];
  bool backward;
  int sin_stride, cos_stride;
  const void *sin, *cos;
  double ratio;
  float scale;
  int64_t offset, table_len;
  IndexPointer ids, offsets;
  int id_strides[2], offsets_stride;
};

// A parameter at a place that is not fixed takes a second, slower way to the registers.
template <typename Value>
__device__ __forceinline__ Value Pick(int index, Value first, Value second, Value third) {
  return index == 0 ? first : index == 1 ? second : third;
}

__device__ __forceinline__ Part PartOf(const Params& p, int slot) {
  const Part a = p.parts[0], b = p.parts[1], c = p.parts[2];
  return Pick((slot >= b.first_slot) + (slot >= c.first_slot), a, b, c);
}

// `Table` is the tables' type, or void for frequencies in a geometric series. A block is
// [lanes, slots].
template <typename T, typename Table, bool kInterleaved>
__global__ void __launch_bounds__(kThreads) Kernel(const __grid_constant__ Params p) {
  constexpr int kCount = kWidth<T>;
  using Vector = AlignedVector<T, kCount>;
  const auto [token, slot] = p.slots.Divide(blockIdx.x * blockDim.y + threadIdx.y);
  const auto [unsigned_batch, unsigned_step] = p.seq_len.Divide(token);
  const int batch = unsigned_batch, step = unsigned_step;
  const Part part = PartOf(p, slot);
  const int first_head = (slot - part.first_slot) * kHeads;
  const int channel = threadIdx.x * kCount * (kInterleaved ? 2 : 1);
  const int gap = kInterleaved ? kCount : p.pairs;
  if (token >= p.tokens) return;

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

  uint64_t sum = p.offset;  // as in rope::Positions
  sum += p.ids ? p.ids[batch * p.id_strides[0] + step * p.id_strides[1]] : step;
  if (p.offsets) sum += p.offsets[batch * p.offsets_stride];
  const int64_t position = sum;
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
