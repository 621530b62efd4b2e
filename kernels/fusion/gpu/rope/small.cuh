// The rotary kernel for decoding: a small problem of q and k with no norm, whose channels all
// rotate.
//
// Such a call is over in one wave, so its time is that of its instructions and of fetching its
// parameters, one cache line after the other. Here those are few, and offsets have 32 bits. A lane
// holds its pairs as in vectorised.cuh, and takes a slot: two heads in narrow vectors, or one in
// wide ones.
#pragma once

#include "kernels/funcs/ptx/predicated.cuh"
#include "kernels/fusion/gpu/rope/vectorised.cuh"

namespace seqfuse::gpu::rope_small {

inline constexpr int kThreads = 128;

SEQFUSE_HOST_DEVICE constexpr int SlotHeads(bool narrow) { return narrow ? 2 : 1; }

// The tokens are evenly spaced, and the destination is dense.
struct Part {
  const void* source;
  void* destination;
  int token_stride;
  uint16_t head_stride, heads;
};

struct Tables {
  const void *sin, *cos;
  int stride, length;
};

struct Series {
  double ratio;
  float scale;
};

// Two cache lines hold all that comes before `ids`.
struct Params {
  FastDivisor slots, seq_len;
  int tokens;
  uint16_t pairs;
  bool backward;
  Part q, k;
  union {
    Tables tables;
    Series series;
  };
  int64_t offset;
  IndexPointer ids, offsets;
  int id_strides[2], offsets_stride, tables_batch_stride;
};
static_assert(offsetof(Params, ids) <= 2 * 64);

// `Table` is the tables' type, or void for frequencies in a geometric series. kIndexed says that
// there are ids, offsets or tables with a batch axis. A block is [lanes, slots].
template <typename T, typename Table, bool kInterleaved, bool kIndexed, bool kNarrow>
__global__ void __launch_bounds__(kThreads) Kernel(const __grid_constant__ Params p) {
  constexpr int kCount = rope_vectorised::WidthOf<T>(kNarrow), kHeads = SlotHeads(kNarrow);
  using Vector = AlignedVector<T, kCount>;
  const auto [token, slot] = p.slots.Divide(blockIdx.x * blockDim.y + threadIdx.y);
  if (token >= p.tokens) return;
  const bool is_q = slot * kHeads < p.q.heads;
  // Field by field: choosing the whole struct would index the parameters, which is slower.
  const auto pick = [&](auto of_q, auto of_k) { return is_q ? of_q : of_k; };
  const Part part{pick(p.q.source, p.k.source), pick(p.q.destination, p.k.destination),
                  pick(p.q.token_stride, p.k.token_stride), pick(p.q.head_stride, p.k.head_stride),
                  pick(p.q.heads, p.k.heads)};
  const int first_head = (slot - (is_q ? 0 : (p.q.heads + kHeads - 1) / kHeads)) * kHeads;
  const int channel = threadIdx.x * kCount * (kInterleaved ? 2 : 1);
  const int gap = kInterleaved ? kCount : p.pairs;

  // Start the heads' loads.
  Vector heads[kHeads][2];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const T* head = static_cast<const T*>(part.source) +
                    (int(token) * part.token_stride +
                     min(first_head + i, part.heads - 1) * part.head_stride + channel);
    __builtin_assume(__isGlobal(head));
    heads[i][0] = Vector::Load(head);
    heads[i][1] = Vector::Load(head + gap);
  }
  T* destination = static_cast<T*>(part.destination) +
                   ((token * part.heads + first_head) * 2 * p.pairs + channel);
  FenceOperand(destination);  // or it would be worked out after the wait for the loads
  __builtin_assume(__isGlobal(destination));

  // Find the token's rotation meanwhile.
  const auto [batch, step] = p.seq_len.Divide(token);
  uint64_t sum = p.offset;  // as in rope::Positions
  sum +=
      kIndexed && p.ids ? p.ids[int(batch) * p.id_strides[0] + int(step) * p.id_strides[1]] : step;
  if (kIndexed && p.offsets) sum += p.offsets[int(batch) * p.offsets_stride];
  const int64_t position = sum;
  const auto first = [](int i) { return kInterleaved ? 2 * i : i; };
  const auto second = [](int i) { return kInterleaved ? 2 * i + 1 : i + kCount; };
  Rotation<float> rotations[kCount];
  if constexpr (std::is_void_v<Table>) {
    double angle = position * rope_vectorised::Power(p.series.ratio, threadIdx.x * kCount);
    const float signed_scale = p.backward ? -p.series.scale : p.series.scale;
#pragma unroll
    for (int i = 0; i < kCount; ++i, angle *= p.series.ratio) {
      float sine, cosine;
      SinCos(angle, sine, cosine);
      rotations[i] = {p.series.scale * cosine, p.series.scale * cosine, -(signed_scale * sine),
                      signed_scale * sine};
    }
  } else {
    using Row = AlignedVector<Table, kCount>;
    Row rows[2][2];
    memset(rows, 0xff, sizeof(rows));  // NaN, for a position outside the tables
    if (uint64_t(position) < uint64_t(p.tables.length)) {
      const int at = (kIndexed ? int(batch) * p.tables_batch_stride : 0) +
                     int(position) * p.tables.stride + channel;
      const Table* sin = static_cast<const Table*>(p.tables.sin) + at;
      const Table* cos = static_cast<const Table*>(p.tables.cos) + at;
      rows[0][0] = Row::Load(sin);
      rows[0][1] = Row::Load(sin + gap);
      rows[1][0] = Row::Load(cos);
      rows[1][1] = Row::Load(cos + gap);
    }
    float sines[2 * kCount], cosines[2 * kCount];
    rows[0][0].Widen(sines);
    rows[0][1].Widen(sines + kCount);
    rows[1][0].Widen(cosines);
    rows[1][1].Widen(cosines + kCount);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      rotations[i] = Rotation<float>::Of(cosines[first(i)], cosines[second(i)], sines[first(i)],
                                         sines[second(i)], p.backward);
    }
  }

  // Rotate and store.
#pragma unroll
  for (int head = 0; head < kHeads; ++head, destination += 2 * p.pairs) {
    float values[2 * kCount];
    heads[head][0].Widen(values);
    heads[head][1].Widen(values + kCount);
#pragma unroll
    for (int i = 0; i < kCount; ++i) rotations[i].Apply(values[first(i)], values[second(i)]);
    if (head > 0 && first_head + head >= part.heads) return;
    Vector::Round(values).Store(destination);
    Vector::Round(values + kCount).Store(destination + gap);
  }
}

}  // namespace seqfuse::gpu::rope_small
