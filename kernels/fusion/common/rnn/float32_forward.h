// The forward pass of half tensors, with nothing rounded but its results. Behind a forget gate near
// 1, c sums the errors of hundreds of steps, so rounding h or W x would ruin the gradients.
#pragma once

#include "kernels/fusion/common/rnn/operands.h"

namespace seqfuse::rnn {

// A task of staging.h's form, which rounds a token's float32 outputs to T.
template <typename T>
struct RoundOutputs {
  Problem from, to;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t row, const Loop& loop) const {
    const int64_t hidden = to.sizes.hidden;
    const auto source = [&](const View& view, int64_t width) {
      return static_cast<const float*>(view.values.data) + row * width;
    };
    const auto target = [&](const View& view, int64_t width) {
      return static_cast<T*>(view.values.data) + row * view.Pitch(width);
    };
    const auto round = [&](const View& wide, const View& half, int64_t width) {
      if (!half) return;
      const float* values = source(wide, width);
      T* rounded = target(half, width);
      loop(width, [=](int64_t i) { rounded[i] = T(values[i]); });
    };
    round(from.y, to.y, to.sizes.output);
    round(from.cells, to.cells, hidden);
    if (!to.saved) return;
    const float* values = source(from.saved, kSaved * hidden);
    T* rounded = target(to.saved, kSaved * hidden);
    loop(hidden, [&](int64_t unit) {
      float saved[kSaved];
      for (int i = 0; i < kSaved; ++i) saved[i] = values[i * hidden + unit];
      EncodeSaved<T>(to.sizes.cell, saved);
      for (int i = 0; i < kSaved; ++i) rounded[i * hidden + unit] = T(saved[i]);
    });
  }
};

// `run(directions)` runs a layer in float32.
template <typename T, typename Backend, typename Run>
void ForwardInFloat32(Backend& backend, const Directions<float>& half, const Run& run) {
  Context& context = backend.context;
  const Sizes& sizes = half[0].sizes;
  Directions<float> wide = half;
  for (Problem& p : wide) {
    p.dtype = DType::kFloat32;
    p.precision = Precision::kFloat32;
    p.y = NewSequence(context, sizes, p.dtype, sizes.output);
    if (p.cells) p.cells = NewSequence(context, sizes, p.dtype, sizes.hidden);
    if (p.saved) p.saved = NewSequence(context, sizes, p.dtype, kSaved * sizes.hidden);
    // The float32 kernels read no other type.
    p.weight_hh = ViewOf(Operand<float>(backend, p.weight_hh, sizes.GateWidth(), sizes.output));
  }
  run(wide);
  for (size_t i = 0; i < half.size(); ++i)
    backend.ForRows(sizes.Rows(), sizes.hidden, RoundOutputs<T>{wide[i], half[i]});
}

}  // namespace seqfuse::rnn
