// All of a one-token call but its two products. Decoding is bound by the number of launches.
#pragma once

#include "kernels/fusion/common/rnn/problem.h"

namespace seqfuse::rnn {

inline bool IsOneToken(const Problem& p) {
  return !p.backward && p.sizes.seq_len == 1 && !p.projects && !p.lengths;
}

// `sums` are W x and U h by gate, to which it adds the biases.
template <typename Acc>
SEQFUSE_HOST_DEVICE void FinishOneToken(const Problem& p, int64_t batch, int64_t unit,
                                        Acc (&sums)[2][4]) {
  const Sizes& sizes = p.sizes;
  for (int gate = 0; gate < 4; ++gate) {
    if (gate == GatesOf(sizes.cell)) break;
    sums[0][gate] += p.bias_ih.At<Acc>(0, gate * sizes.hidden + unit);
    sums[1][gate] += p.bias_hh.At<Acc>(0, gate * sizes.hidden + unit);
  }
  Acc state = (sizes.cell == Cell::kGru ? p.initial_h : p.initial_c).template At<Acc>(batch, unit);
  Acc saved[kSaved];
  const Acc h = CellForward(sizes.cell, sums[0], sums[1], state, saved);
  const int64_t at = batch * sizes.hidden + unit;
  p.y.values.Store(at, h);
  p.final_h.Store(at, h);
  if (p.final_c) p.final_c.Store(at, state);
  if (p.cells) p.cells.Store(at, state);
  if (!p.saved) return;
  if (p.dtype == DType::kFloat16) EncodeSaved<Float16>(sizes.cell, saved);
  if (p.dtype == DType::kBFloat16) EncodeSaved<BFloat16>(sizes.cell, saved);
  for (int i = 0; i < kSaved; ++i)
    p.saved.values.Store((batch * kSaved + i) * sizes.hidden + unit, saved[i]);
}

// The same as a task of the form that staging.h describes.
template <typename Acc>
struct OneToken {
  Problem p;
  const Acc *input, *recurrent;  // W x and U h, as [batch_size, gates, hidden]; U h may be null

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t batch, const Loop& loop) const {
    const Sizes& sizes = p.sizes;
    loop(sizes.hidden, [&](int64_t unit) {
      Acc sums[2][4] = {};
      for (int gate = 0; gate < 4; ++gate) {
        if (gate == GatesOf(sizes.cell)) break;
        const int64_t at = batch * sizes.GateWidth() + gate * sizes.hidden + unit;
        sums[0][gate] = input[at];
        sums[1][gate] = recurrent ? recurrent[at] : 0;
      }
      FinishOneToken(p, batch, unit, sums);
    });
  }
};

}  // namespace seqfuse::rnn
