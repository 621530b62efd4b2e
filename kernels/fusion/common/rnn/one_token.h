// A call of one token. Decoding is bound by the number of launches.
#pragma once

#include "kernels/fusion/common/rnn/operands.h"

namespace seqfuse::rnn {

inline bool IsOneToken(const Problem& p) {
  return !p.backward && p.sizes.seq_len == 1 && !p.projects && !p.lengths;
}

// `sums` are W x + b_ih and U h + b_hh by gate. A GRU's state may come and go in the place of c.
template <typename Acc>
SEQFUSE_HOST_DEVICE void FinishOneToken(const Problem& p, int64_t batch, int64_t unit,
                                        const Acc (&sums)[2][4]) {
  const Sizes& sizes = p.sizes;
  const bool h_is_state = sizes.cell == Cell::kGru && !p.initial_c;
  Acc state = (h_is_state ? p.initial_h : p.initial_c).template At<Acc>(batch, unit);
  Acc saved[kSaved];
  const Acc h = CellForward(sizes.cell, sums[0], sums[1], state, saved);
  const auto store = [&](const View& to, int64_t column, Acc value) {
    to.values.Store(batch * to.row_stride + column, value);
  };
  store(p.y, unit, h);
  if (p.final_h) p.final_h.Store(batch * sizes.hidden + unit, h);
  if (p.final_c) p.final_c.Store(batch * sizes.hidden + unit, state);
  if (p.cells) store(p.cells, unit, state);
  if (!p.saved) return;
  if (p.dtype == DType::kFloat16) EncodeSaved<Float16>(sizes.cell, saved);
  if (p.dtype == DType::kBFloat16) EncodeSaved<BFloat16>(sizes.cell, saved);
  for (int i = 0; i < kSaved; ++i) store(p.saved, i * sizes.hidden + unit, saved[i]);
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
        const int64_t column = gate * sizes.hidden + unit, at = batch * sizes.GateWidth() + column;
        sums[0][gate] = input[at] + p.bias_ih.At<Acc>(0, column);
        sums[1][gate] = (recurrent ? recurrent[at] : 0) + p.bias_hh.At<Acc>(0, column);
      }
      FinishOneToken(p, batch, unit, sums);
    });
  }
};

// The whole call, where `IsOneToken` holds.
template <typename O, typename Backend>
void Decode(Backend& backend, const Problem& p) {
  using Acc = AccumulatorOf<O>;
  Context& context = backend.context;
  const Context::Scope buffers(context);
  const int64_t rows = p.sizes.batch_size, width = p.sizes.GateWidth();
  const auto product = [&](const View& values, const View& weight, int64_t columns) {
    Acc* sums = context.Workspace<Acc>(rows * width);
    backend.Gemm(Dense(sums, rows, width), Operand<O>(backend, values, rows, columns),
                 Operand<O>(backend, weight, width, columns).Transposed());
    return sums;
  };
  const Acc* input = product(p.x, p.weight_ih, p.input_size);
  const Acc* recurrent = p.initial_h ? product(p.initial_h, p.weight_hh, p.sizes.hidden) : nullptr;
  backend.ForRows(rows, p.sizes.hidden, OneToken<Acc>{p, input, recurrent});
}

}  // namespace seqfuse::rnn
