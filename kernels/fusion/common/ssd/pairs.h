// Reads, rotates and writes the pairs of channels of q and k.
#pragma once

#include "kernels/funcs/core/rotation.h"
#include "kernels/fusion/common/ssd/problem.h"

namespace seqfuse::ssd {

template <typename Acc>
SEQFUSE_HOST_DEVICE Rotation<Acc> RotationBy(double angle, bool backward) {
  Acc sine, cosine;
  SinCos(angle, sine, cosine);
  return Rotation<Acc>::Of(cosine, cosine, sine, sine, backward);
}

// Takes the pair from `get(channel)`. A channel past the end reads as 0.
template <typename Acc, typename Get>
SEQFUSE_HOST_DEVICE Pair<Acc> GetPair(const Problem& p, int64_t pair, const Get& get) {
  const Channels channels = p.ChannelsOf(pair);
  return {get(channels.a), channels.b < p.key_dim ? get(channels.b) : 0};
}

// Calls `set(channel, value)` for the pair's channels.
template <typename Acc, typename Set>
SEQFUSE_HOST_DEVICE void SetPair(const Problem& p, int64_t pair, const Pair<Acc>& value,
                                 const Set& set) {
  const Channels channels = p.ChannelsOf(pair);
  set(channels.a, value.a);
  if (channels.b < p.key_dim) set(channels.b, value.b);
}

template <typename Acc>
SEQFUSE_HOST_DEVICE Pair<Acc> PairOf(const Problem& p, const TokenView& view, const Coord& coord,
                                     int64_t pair) {
  return GetPair<Acc>(p, pair, [&](int64_t i) { return view.Load<Acc>(coord, i); });
}

template <typename Acc>
SEQFUSE_HOST_DEVICE Pair<Acc> PairOf(const Problem& p, const StateView& view, int64_t sequence,
                                     int64_t head, int64_t row, int64_t pair) {
  return GetPair<Acc>(p, pair, [&](int64_t i) { return view.Load<Acc>(sequence, head, row, i); });
}

template <typename Acc>
SEQFUSE_HOST_DEVICE Pair<Acc> PairIn(const Problem& p, const Acc* row, int64_t pair) {
  return GetPair<Acc>(p, pair, [&](int64_t i) { return row[i]; });
}

template <typename Acc>
SEQFUSE_HOST_DEVICE void StorePair(const Problem& p, Acc* row, int64_t pair,
                                   const Pair<Acc>& value) {
  SetPair(p, pair, value, [&](int64_t i, Acc x) { row[i] = x; });
}

template <typename Acc>
SEQFUSE_HOST_DEVICE void AddPair(const Problem& p, Acc* row, int64_t pair, Acc factor,
                                 const Pair<Acc>& value) {
  SetPair(p, pair, value, [&](int64_t i, Acc x) { row[i] += factor * x; });
}

// One rank of q or k with its bias, and rotated.
template <typename Acc>
SEQFUSE_HOST_DEVICE Pair<Acc> Rotated(const Problem& p, const RankedView& view,
                                      const RankedView& bias, const Coord& coord, int rank,
                                      int64_t pair, const Rotation<Acc>& rotation) {
  const Pair<Acc> own = PairOf<Acc>(p, view.Rank(rank), p.InGroup(coord), pair),
                  shift = PairOf<Acc>(p, bias.Rank(rank), coord, pair);
  Pair<Acc> sum{own.a + shift.a, own.b + shift.b};
  if (pair < p.angles) rotation.Apply(sum.a, sum.b);
  return sum;
}

}  // namespace seqfuse::ssd
