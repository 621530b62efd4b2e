// The causal convolution on the CPU. A task takes a strip of channels through some spans of tokens.
#include "kernels/funcs/core/parallel.h"
#include "kernels/fusion/common/conv/problem.h"
#include "kernels/fusion/common/conv/tile_rows.h"

namespace seqfuse::cpu {
namespace {

using conv::kMostTaps;
using conv::Problem;
using conv::TileRows;

constexpr int kSpan = 64, kStrip = 64;
constexpr int64_t kMostGroups = 64;  // of spans; it is fixed, and with it the order of the sums

template <typename Acc>
class Strip {
 public:
  Strip(const Problem& p, int64_t first)
      : p_(p),
        kept_(p.kept),
        first_(first),
        count_(std::min<int64_t>(kStrip, p.channels - first)),
        halo_(p.width - 1) {
    for (int tap = 0; tap < p.width; ++tap) Load(p.weight, 0, tap, weights_[tap]);
    Load(p.bias, 0, 0, bias_);
  }

  void Forward(const Span& span) {
    const TileRows rows(kept_, span, halo_);
    LoadTile(span, rows, halo_ + rows.own);
    for (int row = halo_; row < halo_ + rows.own; ++row) {
      Row y;
      Convolve(row, y);
      if (p_.silu) std::transform(y, y + kStrip, y, [](Acc z) { return conv::Silu(z); });
      Store(p_.y, span.batch, StepOf(span, rows, row), y);
    }
    ZeroMasked(p_.y, span);
    for (int slot = 0; span.Ends() && slot < halo_; ++slot) {
      StoreState(p_.final, span.sequence, slot, x_[rows.own + slot]);
    }
  }

  void Backward(const Span& span) {
    const TileRows rows(kept_, span, halo_);
    LoadTile(span, rows, rows.end);
    for (int row = halo_; row < rows.end; ++row) {
      Acc* z_grad = z_grads_[row];
      Load(p_.y, span.batch, StepOf(span, rows, row), z_grad);
      if (p_.silu) {
        Row z;
        Convolve(row, z);
        for (int c = 0; c < kStrip; ++c) z_grad[c] *= conv::SiluSlope(z[c]);
      }
      if (row >= halo_ + rows.own) continue;
      for (int c = 0; c < kStrip; ++c) bias_grad_[c] += z_grad[c];
      for (int tap = 0; tap < p_.width; ++tap) {
        AddProduct(z_grad, x_[row - halo_ + tap], weight_grads_[tap]);
      }
    }
    for (int row = span.Starts() ? 0 : halo_; row < halo_ + rows.own; ++row) {
      Row grad = {};
      const int slot = rows.FinalSlot(row, p_.width);
      if (slot >= 0) Load(p_.final, span.sequence, slot, grad);
      for (int later = std::max(row, halo_); later < std::min(row + p_.width, rows.end); ++later) {
        AddProduct(weights_[row + halo_ - later], z_grads_[later], grad);
      }
      row < halo_ ? StoreState(p_.initial_grad, span.sequence, row, grad)
                  : Store(p_.x_grad, span.batch, StepOf(span, rows, row), grad);
    }
    ZeroMasked(p_.x_grad, span);
  }

  // `sums` has the weight's gradient for all channels, and then the bias's.
  void StoreSums(Acc* sums) const {
    for (int c = 0; c < count_; ++c) {
      for (int tap = 0; tap < p_.width; ++tap) {
        sums[(first_ + c) * p_.width + tap] = weight_grads_[tap][c];
      }
      sums[p_.channels * p_.width + first_ + c] = bias_grad_[c];
    }
  }

 private:
  using Row = Acc[kStrip];
  static constexpr Row kZeros = {};
  static constexpr int kRows = kSpan + 2 * (kMostTaps - 1);

  static void AddProduct(const Acc* a, const Acc* b, Acc* __restrict sum) {
    for (int c = 0; c < kStrip; ++c) sum[c] += a[c] * b[c];
  }

  int64_t StepOf(const Span& span, const TileRows& rows, int row) const {
    return kept_.Step(span.batch, rows.first_rank + row);
  }

  void Load(const TokenView& view, int64_t batch, int64_t step, Acc* to) const {
    view.LoadRow({batch, step, 0}, first_, count_, to);
    std::fill(to + count_, to + kStrip, 0);
  }

  void Store(const TokenView& view, int64_t batch, int64_t step, const Acc* from) const {
    view.StoreRow({batch, step, 0}, first_, count_, from);
  }

  void StoreState(const TokenView& view, int64_t state, int slot, const Acc* from) const {
    for (int c = 0; view && c < count_; ++c) view.Store({state, slot, 0}, first_ + c, from[c]);
  }

  void LoadTile(const Span& span, const TileRows& rows, int end) {
    const int64_t source = p_.SourceOf(span.sequence);
    const TokenView initial = source >= 0 ? p_.initial : TokenView{};
    for (int row = 0; row < end; ++row) {
      row < rows.first_token ? Load(initial, source, rows.InitialSlot(row, p_.width), x_[row])
                             : Load(p_.x, span.batch, StepOf(span, rows, row), x_[row]);
    }
  }

  void Convolve(int row, Acc* z) const {
    std::copy_n(bias_, kStrip, z);
    for (int tap = 0; tap < p_.width; ++tap) AddProduct(weights_[tap], x_[row - halo_ + tap], z);
  }

  void ZeroMasked(const TokenView& view, const Span& span) const {
    for (int64_t step = span.begin; step < span.end; ++step) {
      if (!kept_.Keeps(span.batch, step)) Store(view, span.batch, step, kZeros);
    }
  }

  const Problem& p_;
  const KeptTokens& kept_;
  const int64_t first_;
  const int count_, halo_;
  Row weights_[kMostTaps], bias_, x_[kRows], z_grads_[kRows];
  Row weight_grads_[kMostTaps] = {}, bias_grad_ = {};
};

// It takes every `groups`-th span from `group` on.
template <typename Acc>
SEQFUSE_VECTORISED void RunStrip(const Problem& p, int64_t first_channel, int64_t group,
                                 int64_t groups, Acc* sums) {
  Strip<Acc> strip(p, first_channel);
  for (int64_t slot = group; slot < p.spans.Slots(kSpan); slot += groups) {
    const Span span = p.spans.AtSlot(slot, kSpan);
    if (span.Exists()) p.backward ? strip.Backward(span) : strip.Forward(span);
  }
  if (p.backward) strip.StoreSums(sums);
}

template <typename Acc>
void RunIn(Context& context, const Problem& p) {
  const int64_t groups = std::min(p.spans.Slots(kSpan), kMostGroups);
  const int64_t strips = CeilDiv(p.channels, kStrip), weights = p.channels * p.width;
  const int64_t pitch = p.backward ? weights + p.channels : 0;
  Acc* partials = p.backward ? context.Workspace<Acc>(groups * pitch) : nullptr;
  ParallelFor(context, groups * strips, [&](int64_t task) {
    const int64_t group = task / strips;
    RunStrip(p, task % strips * kStrip, group, groups, partials + group * pitch);
  });
  if (!p.backward) return;
  SumRows(partials, groups, pitch, weights, p.weight_grad);
  SumRows(partials + weights, groups, pitch, p.channels, p.bias_grad);
}

void RunConv(Context& context, Problem p) {
  OpenWindows(context, p);
  (p.dtype == DType::kFloat64 ? RunIn<double> : RunIn<float>)(context, p);
  CloseWindows(context, p, p.Outputs());
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(CausalConv1d, RunConv, conv::Describe)
SEQFUSE_DEFINE_KERNELS(CausalConv1dStep, RunConv, conv::Describe)

}  // namespace seqfuse::cpu
