// Turns the multi-input form's tensors into rows for the chunked kernels, one for each token and
// rank, and their results back into tokens. The rows are dense, and zeros past the last rank.
#pragma once

#include "kernels/fusion/gpu/ssd/workspace.cuh"

namespace seqfuse::gpu::ssd {

inline constexpr int kWidestRankedValues = 8 * kWarpSize;  // a warp covers a row

class Ranks {
 public:
  Ranks(Context& context, const Work<float>& work, const Layout& layout)
      : context_(context), w_(work), layout_(layout) {}

  Spans RowSpans() const;

  // q or k, with the channels of each pair side by side.
  TokenView KeyRows(const RankedView& keys) const;

  // v times mimo_v.
  void StoreValueRows(const TokenView& rows) const;
  TokenView NewValueRows() const;

  // Takes o through the norm and the gate, and sums it into y.
  void StoreY(const TokenView& out) const;

  // Turns o into do, and stores the gradients of z and of the weights between o and y.
  void FindOutGrads(const TokenView& out) const;

  // Stores dv, and `Parts()` rows of [heads, ranks, value_dim] whose sum is mimo_v's gradient.
  void StoreValueGrads(const TokenView& row_grads, float* parts) const;
  int64_t Parts() const;

 private:
  Context& context_;
  const Work<float>& w_;
  const Layout& layout_;
};

}  // namespace seqfuse::gpu::ssd
