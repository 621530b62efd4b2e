// Runs common/rwkv7/token_shift.h on the CPU.
#include "kernels/fusion/common/rwkv7/token_shift.h"

#include "kernels/funcs/core/parallel.h"

namespace seqfuse::cpu {
namespace {

using rwkv7::kMostMixes;
using rwkv7::ShiftProblem;

constexpr int64_t kSpan = 64;
constexpr int64_t kMostGroups = 64;  // of spans; it is fixed, and with it the order of the sums

template <typename Value>
struct Channels {
  using Acc = Value;
  static constexpr int kWidth = 128;

  struct Raw {
    const TokenView* view = nullptr;
    Coord coord{};
  };

  int64_t first, count;

  Raw LoadRaw(const TokenView& view, const Coord& coord) const { return {&view, coord}; }
  void Widen(const Raw& raw, Acc* to) const { Load(*raw.view, raw.coord, to); }
  void StoreRaw(const TokenView& view, const Coord& coord, const Acc* from) const {
    Store(view, coord, from);
  }

  void Load(const TokenView& view, const Coord& coord, Acc* to) const {
    view.LoadRow(coord, first, count, to);
    std::fill(to + count, to + kWidth, 0);
  }

  void Store(const TokenView& view, const Coord& coord, const Acc* from) const {
    view.StoreRow(coord, first, count, from);
  }
};

template <typename Acc, int kMixes>
void RunIn(Context& context, const ShiftProblem& p) {
  constexpr int kWidth = Channels<Acc>::kWidth;
  const int64_t slots = p.spans.Slots(kSpan), groups = std::min(slots, kMostGroups);
  const int64_t columns = CeilDiv(p.channels, kWidth), pitch = kMixes * p.channels;
  Acc* partials = p.backward ? context.Workspace<Acc>(groups * pitch) : nullptr;
  ParallelFor(context, groups * columns, [&](int64_t task) {
    const int64_t group = task / columns, first = task % columns * kWidth;
    const Channels<Acc> channels{first, std::min<int64_t>(kWidth, p.channels - first)};
    const rwkv7::Shifter<Channels<Acc>, kMixes, 1, /*kMasked=*/true> shifter(p, channels);
    Acc mu_grads[kMixes][kWidth] = {};
    for (int64_t slot = group; slot < slots; slot += groups) {
      const Span span = p.spans.AtSlot(slot, kSpan);
      if (span.Exists()) p.backward ? shifter.Backward(span, mu_grads) : shifter.Forward(span);
    }
    for (int mix = 0; partials && mix < kMixes; ++mix) {
      std::copy_n(mu_grads[mix], channels.count,
                  partials + group * pitch + mix * p.channels + first);
    }
  });
  for (int mix = 0; partials && mix < kMixes; ++mix) {
    SumRows(partials + mix * p.channels, groups, pitch, p.channels, p.mu_grads[mix]);
  }
}

void RunShift(Context& context, ShiftProblem p) {
  const auto one = p.dtype == DType::kFloat64 ? RunIn<double, 1> : RunIn<float, 1>;
  const auto all =
      p.dtype == DType::kFloat64 ? RunIn<double, kMostMixes> : RunIn<float, kMostMixes>;
  OpenWindows(context, p);
  (p.mixes == 1 ? one : all)(context, p);
  CloseWindows(context, p, p.Outputs());
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedTokenShift, RunShift, rwkv7::Describe)

}  // namespace seqfuse::cpu
