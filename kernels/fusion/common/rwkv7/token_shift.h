// Token shift and mix, forward and backward, for a few channels of a span of tokens.
//
//   out_i[t] = x[t] + (x[t - 1] - x[t]) mu_i
//   dx[t] = sum over i of g_i[t] (1 - mu_i) + g_i[t + 1] mu_i
//   dmu_i = sum of g_i[t] (x[t - 1] - x[t])
//
// t counts the tokens that the mask keeps. The initial state, the op's `previous`, is x before a
// sequence's first token. The final one, `last`, is its last token, or the initial state if it has
// none. A device supplies `Channels`, which moves kWidth values of type Acc:
//
//   LoadRaw(view, coord)       starts to load a token of x's dtype
//   Widen(raw, to)      completes that
//   StoreRaw(view, coord, from)   stores a token
//   Load, Store             the same for tensors of any dtype and layout
#pragma once

#include <cmath>

#include "generated/ops.h"
#include "kernels/fusion/common/conv/window.h"

namespace seqfuse::rwkv7 {

inline constexpr int kMostMixes = 6;

// The views of `mus` have no batch.
struct ShiftProblem : conv::WindowProblem {
  int mixes;
  TokenView mus[kMostMixes];
  TokenView mixed[kMostMixes];  // or in the backward pass their gradients
  TokenView x_grad, initial_grad;
  FloatPointer mu_grads[kMostMixes];

  TokenOutputs Outputs() const;
};

ShiftProblem Describe(const Context&, const FusedTokenShiftArgs&, const FusedTokenShiftOuts&);
ShiftProblem Describe(const Context&, const FusedTokenShiftGradArgs&,
                      const FusedTokenShiftGradOuts&);

// It fetches kAhead tokens at a time. Mixes that are absent count as zeros.
template <typename Channels, int kMixes, int kAhead, bool kMasked>
class Shifter {
 public:
  using Acc = typename Channels::Acc;
  static constexpr int kWidth = Channels::kWidth;

  SEQFUSE_HOST_DEVICE Shifter(const ShiftProblem& problem, const Channels& channels)
      : p_(problem), channels_(channels), nan_if_invalid_(problem.NanIfInvalid()) {
    SEQFUSE_UNROLL
    for (int mix = 0; mix < kMixes; ++mix) {
      channels_.Load(p_.mus[mix], {}, mus_[mix]);
      for (Acc& mu : mus_[mix]) mu += nan_if_invalid_;
    }
  }

  SEQFUSE_HOST_DEVICE void Forward(const Span& steps) const {
    const Span span = Ranks(steps);
    Acc before[kWidth];
    LoadBefore(span, before);
    for (int64_t first = span.begin; first < span.end; first += kAhead) {
      typename Channels::Raw raw[kAhead];
      SEQFUSE_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        if (first + i < span.end) raw[i] = channels_.LoadRaw(p_.x, At(span, first + i));
      }
      SEQFUSE_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        if (first + i >= span.end) break;
        Acc x[kWidth], mixed[kWidth];
        channels_.Widen(raw[i], x);
        SEQFUSE_UNROLL
        for (int mix = 0; mix < kMixes; ++mix) {
          for (int c = 0; c < kWidth; ++c) mixed[c] = x[c] + (before[c] - x[c]) * mus_[mix][c];
          if (p_.mixed[mix]) channels_.StoreRaw(p_.mixed[mix], At(span, first + i), mixed);
        }
        for (int c = 0; c < kWidth; ++c) before[c] = x[c];
      }
    }
    if (kMasked) ZeroMasked(steps, p_.mixed, p_.mixes);
    if (!steps.Ends() || !p_.final) return;
    for (Acc& value : before) value += nan_if_invalid_;
    channels_.StoreRaw(p_.final, {span.sequence, 0, 0}, before);
  }

  // It adds to `mu_grads`. A token's gradient is complete one token later, so a span finishes those
  // of the token before it and leaves its own last one to a later span.
  SEQFUSE_HOST_DEVICE void Backward(const Span& steps, Acc (&mu_grads)[kMixes][kWidth]) const {
    const Span span = Ranks(steps);
    Acc before[kWidth], pending[kWidth] = {};
    LoadBefore(span, before);
    const auto finish = [&](int64_t rank) {
      if (rank >= span.first) return channels_.StoreRaw(p_.x_grad, At(span, rank), pending);
      if (p_.initial_grad) channels_.Store(p_.initial_grad, {span.sequence, 0, 0}, pending);
    };
    SEQFUSE_UNROLL
    for (int mix = 0; mix < kMixes; ++mix) {
      if (span.Starts()) break;
      Acc grads[kWidth];
      channels_.Widen(channels_.LoadRaw(p_.mixed[mix], At(span, span.begin - 1)), grads);
      for (int c = 0; c < kWidth; ++c) pending[c] += grads[c] - grads[c] * mus_[mix][c];
    }
    for (int64_t first = span.begin; first < span.end; first += kAhead) {
      typename Channels::Raw raw[kAhead][kMixes + 1];
      SEQFUSE_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        if (first + i >= span.end) break;
        SEQFUSE_UNROLL
        for (int mix = 0; mix <= kMixes; ++mix) {
          raw[i][mix] = channels_.LoadRaw(mix < kMixes ? p_.mixed[mix] : p_.x, At(span, first + i));
        }
      }
      SEQFUSE_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        if (first + i >= span.end) break;
        Acc x[kWidth], grads[kWidth], own[kWidth] = {};
        channels_.Widen(raw[i][kMixes], x);
        SEQFUSE_UNROLL
        for (int mix = 0; mix < kMixes; ++mix) {
          channels_.Widen(raw[i][mix], grads);
          for (int c = 0; c < kWidth; ++c) {
            const Acc passed = grads[c] * mus_[mix][c];
            pending[c] += passed;
            own[c] += grads[c] - passed;
            mu_grads[mix][c] += grads[c] * (before[c] - x[c]);
          }
        }
        finish(first + i - 1);
        for (int c = 0; c < kWidth; ++c) {
          before[c] = x[c];
          pending[c] = own[c];
        }
      }
    }
    if (kMasked) ZeroMasked(steps, &p_.x_grad, 1);
    if (!steps.Ends()) return;
    channels_.Load(p_.final, {span.sequence, 0, 0}, before);
    for (int c = 0; c < kWidth; ++c) pending[c] += before[c] + nan_if_invalid_;
    for (auto& grads : mu_grads) {
      for (Acc& grad : grads) grad += nan_if_invalid_;
    }
    finish(span.end - 1);
  }

 private:
  // The same span in ranks of kept tokens. Several of a sequence may then start or end it.
  SEQFUSE_HOST_DEVICE Span Ranks(const Span& steps) const {
    if (!kMasked) return steps;
    const auto rank = [&](int64_t step) { return p_.kept.Rank(steps.batch, step); };
    return {steps.sequence,   steps.batch,       rank(steps.first),
            rank(steps.last), rank(steps.begin), rank(steps.end)};
  }

  SEQFUSE_HOST_DEVICE Coord At(const Span& span, int64_t rank) const {
    return {span.batch, kMasked ? p_.kept.Step(span.batch, rank) : rank, 0};
  }

  SEQFUSE_HOST_DEVICE void LoadBefore(const Span& span, Acc* to) const {
    if (!span.Starts())
      return channels_.Widen(channels_.LoadRaw(p_.x, At(span, span.begin - 1)), to);
    const int64_t source = p_.SourceOf(span.sequence);
    if (source >= 0) return channels_.Load(p_.initial, {source, 0, 0}, to);
    for (int c = 0; c < kWidth; ++c) to[c] = 0;
  }

  SEQFUSE_HOST_DEVICE void ZeroMasked(const Span& steps, const TokenView* views, int count) const {
    Acc zeros[kWidth];
    for (Acc& value : zeros) value = p_.spans.NanIfInvalid();
    for (int64_t step = steps.begin; step < steps.end; ++step) {
      if (p_.kept.Keeps(steps.batch, step)) continue;
      SEQFUSE_ROLLED
      for (int i = 0; i < count; ++i) {
        if (views[i]) channels_.StoreRaw(views[i], {steps.batch, step, 0}, zeros);
      }
    }
  }

  const ShiftProblem& p_;
  const Channels channels_;
  const Acc nan_if_invalid_;
  Acc mus_[kMixes][kWidth];
};

}  // namespace seqfuse::rwkv7
