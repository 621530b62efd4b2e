// All of a one-token call but its two products, as one task of the form that staging.h describes.
// Decoding is bound by the number of launches.
#pragma once

#include "kernels/fusion/common/rnn/problem.h"

namespace seqfuse::rnn {

template <typename Acc>
struct LoneStep {
  Problem p;
  const Acc *input, *recurrent;  // W x and U h, as [batch_size, gates, hidden]; U h may be null

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t batch, const Loop& loop) const {
    const Sizes& sizes = p.sizes;
    loop(sizes.hidden, [&](int64_t unit) {
      Acc sums[2][4] = {}, saved[kSaved];
      for (int gate = 0; gate < 4; ++gate) {
        if (gate == GatesOf(sizes.cell)) break;
        const int64_t column = gate * sizes.hidden + unit, at = batch * sizes.GateWidth() + column;
        sums[0][gate] = input[at] + p.bias_ih.At<Acc>(0, column);
        sums[1][gate] = (recurrent ? recurrent[at] : 0) + p.bias_hh.At<Acc>(0, column);
      }
      Acc state =
          (sizes.cell == Cell::kGru ? p.initial_h : p.initial_c).template At<Acc>(batch, unit);
      const Acc h = CellForward(sizes.cell, sums[0], sums[1], state, saved);
      const int64_t at = batch * sizes.hidden + unit;
      p.y.values.Store(at, h), p.final_h.Store(at, h);
      if (p.final_c) p.final_c.Store(at, state);
      if (p.cells) p.cells.Store(at, state);
    });
  }
};

}  // namespace seqfuse::rnn
