// Passes that are made of other passes. Each takes a function that runs one, as `run(problem)`.
#pragma once

#include "kernels/fusion/common/rnn/staging.h"

namespace seqfuse::rnn {

// A dense sequence in a new workspace.
inline View NewSequence(Context& context, const Sizes& sizes, DType dtype, int64_t width) {
  const FloatPointer values{context.Workspace<char>(sizes.Rows() * width * SizeOf(dtype)), dtype};
  if (sizes.packed_rows) return {values, width, width, 1};
  return {values, sizes.RowOf(1, 0) * width, sizes.RowOf(0, 1) * width, 1};
}

// A forward pass that expected no backward pass has saved nothing, so it runs again first.
template <typename Run>
void RunWithSaved(Context& context, Problem p, const Run& run) {
  if (p.backward && !p.saved) {
    p.saved = NewSequence(context, p.sizes, p.dtype, kSaved * p.sizes.hidden);
    const Context::Scope outputs(context);
    Problem forward = p;
    forward.backward = false;
    forward.y = NewSequence(context, p.sizes, p.dtype, p.sizes.output);
    forward.final_h = {context.Workspace<float>(p.sizes.batch_size * p.sizes.output),
                       DType::kFloat32};
    run(forward);
  }
  run(p);
}

// A task of staging.h's form, which rounds a token's float32 outputs to T.
template <typename T>
struct RoundOutputs {
  Problem from, to;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t row, const Loop& loop) const {
    const int64_t hidden = to.sizes.hidden;
    const auto round = [&](const FloatPointer& source, const FloatPointer& target, int64_t width) {
      loop(target ? width : 0, [=](int64_t i) {
        static_cast<T*>(target.data)[row * width + i] =
            T(static_cast<const float*>(source.data)[row * width + i]);
      });
    };
    round(from.y.values, to.y.values, to.sizes.output);
    round(from.cells, to.cells, hidden);
    loop(to.saved ? hidden : 0, [&](int64_t unit) {
      float* first = static_cast<float*>(from.saved.values.data) + row * kSaved * hidden + unit;
      float saved[kSaved];
      for (int i = 0; i < kSaved; ++i) saved[i] = first[i * hidden];
      EncodeSaved<T>(to.sizes.cell, saved);
      T* target = static_cast<T*>(to.saved.values.data) + row * kSaved * hidden + unit;
      for (int i = 0; i < kSaved; ++i) target[i * hidden] = T(saved[i]);
    });
  }
};

// The forward pass of half tensors, with nothing rounded but its results. Behind a forget gate near
// 1, c sums the errors of hundreds of steps, so rounding h or W x would ruin the gradients.
template <typename T, typename Backend, typename Run>
void ForwardInFloat32(Backend& backend, const Problem& half, const Run& run) {
  Context& context = backend.context;
  const Sizes& sizes = half.sizes;
  Problem p = half;
  p.dtype = DType::kFloat32;
  p.precision = Precision::kFloat32;
  p.y = NewSequence(context, sizes, p.dtype, sizes.output);
  if (p.cells) p.cells = NewSequence(context, sizes, p.dtype, sizes.hidden).values;
  if (p.saved) p.saved = NewSequence(context, sizes, p.dtype, kSaved * sizes.hidden);
  if (p.weight_hh.values.dtype != p.dtype) {  // the float32 kernels read no other type
    float* weight = context.Workspace<float>(sizes.GateWidth() * sizes.output);
    backend.ForRows(sizes.GateWidth(), sizes.output,
                    StageMatrix<float>{half.weight_hh, weight, sizes.output});
    p.weight_hh = {{weight, p.dtype}, sizes.output, 0, 1};
  }
  run(p);
  backend.ForRows(sizes.Rows(), sizes.hidden, RoundOutputs<T>{p, half});
}

}  // namespace seqfuse::rnn
