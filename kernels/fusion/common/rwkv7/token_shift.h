// Token shift and mix, forward and backward, for a few channels of a span of tokens.
//
//   out_i[t] = x[t] + (x[t - 1] - x[t]) mu_i
//   dx[t] = sum over i of g_i[t] (1 - mu_i) + g_i[t + 1] mu_i
//   dmu_i = sum of g_i[t] (x[t - 1] - x[t])
//
// `previous` is x before a sequence's first token, and `last` its last token, or `previous` if it
// is empty. A device supplies `Channels`, which moves kWidth values of type Acc:
//
//   LoadRaw(view, coord)       starts to load a token of x's dtype
//   Widen(raw, to)      completes that
//   StoreRaw(view, coord, from)   stores a token
//   Load, Store             the same for tensors of any dtype and layout
#pragma once

#include <cmath>

#include "generated/ops.h"
#include "kernels/funcs/sequence/spans.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::rwkv7 {

inline constexpr int kMostMixes = 6;

// The views have one head. Those of `mus` have no batch, and those of states have no steps.
struct ShiftProblem {
  DType dtype;
  bool backward;
  int64_t batch_size, seq_len, channels;
  int mixes;
  PackedSequences packed;
  TokenView x, previous, mus[kMostMixes];
  TokenView mixed[kMostMixes], last;  // or in the backward pass their gradients
  TokenView x_grad, previous_grad;
  FloatPointer mu_grads[kMostMixes];
};

ShiftProblem Describe(const Context&, const FusedTokenShiftArgs&, const FusedTokenShiftOuts&);
ShiftProblem Describe(const Context&, const FusedTokenShiftGradArgs&,
                      const FusedTokenShiftGradOuts&);

// It fetches kAhead tokens at a time. Mixes that are absent count as zeros.
template <typename Channels, int kMixes, int kAhead>
class Shifter {
 public:
  using Acc = typename Channels::Acc;
  static constexpr int kWidth = Channels::kWidth;

  SEQFUSE_HOST_DEVICE Shifter(const ShiftProblem& problem, const Channels& channels, bool invalid)
      : p_(problem), channels_(channels), nan_if_invalid_(invalid ? NAN : 0) {
    SEQFUSE_UNROLL
    for (int mix = 0; mix < kMixes; ++mix) {
      channels_.Load(p_.mus[mix], {}, mus_[mix]);
      for (Acc& mu : mus_[mix]) mu += nan_if_invalid_;
    }
  }

  SEQFUSE_HOST_DEVICE void Forward(const Span& span) const {
    Acc before[kWidth];
    LoadBefore(span, before);
    for (int64_t first = span.begin; first < span.end; first += kAhead) {
      typename Channels::Raw raw[kAhead];
      SEQFUSE_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        if (first + i < span.end) raw[i] = channels_.LoadRaw(p_.x, {span.batch, first + i, 0});
      }
      SEQFUSE_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        if (first + i >= span.end) break;
        Acc x[kWidth], mixed[kWidth];
        channels_.Widen(raw[i], x);
        SEQFUSE_UNROLL
        for (int mix = 0; mix < kMixes; ++mix) {
          for (int c = 0; c < kWidth; ++c) mixed[c] = x[c] + (before[c] - x[c]) * mus_[mix][c];
          if (p_.mixed[mix]) channels_.StoreRaw(p_.mixed[mix], {span.batch, first + i, 0}, mixed);
        }
        for (int c = 0; c < kWidth; ++c) before[c] = x[c];
      }
    }
    if (!span.Ends()) return;
    for (Acc& value : before) value += nan_if_invalid_;
    channels_.StoreRaw(p_.last, {span.sequence, 0, 0}, before);
  }

  // It adds to `mu_grads`. A token's gradient is complete one token later, so a span finishes those
  // of the token before it and leaves its own last one to the next span.
  SEQFUSE_HOST_DEVICE void Backward(const Span& span, Acc (&mu_grads)[kMixes][kWidth]) const {
    Acc before[kWidth], pending[kWidth] = {};
    LoadBefore(span, before);
    const auto finish = [&](int64_t step) {
      if (step >= span.first) return channels_.StoreRaw(p_.x_grad, {span.batch, step, 0}, pending);
      if (p_.previous_grad) channels_.Store(p_.previous_grad, {span.sequence, 0, 0}, pending);
    };
    SEQFUSE_UNROLL
    for (int mix = 0; mix < kMixes; ++mix) {
      if (span.Starts()) break;
      Acc grads[kWidth];
      channels_.Widen(channels_.LoadRaw(p_.mixed[mix], {span.batch, span.begin - 1, 0}), grads);
      for (int c = 0; c < kWidth; ++c) pending[c] += grads[c] - grads[c] * mus_[mix][c];
    }
    for (int64_t first = span.begin; first < span.end; first += kAhead) {
      typename Channels::Raw raw[kAhead][kMixes + 1];
      SEQFUSE_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        if (first + i >= span.end) break;
        SEQFUSE_UNROLL
        for (int mix = 0; mix <= kMixes; ++mix) {
          raw[i][mix] =
              channels_.LoadRaw(mix < kMixes ? p_.mixed[mix] : p_.x, {span.batch, first + i, 0});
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
    if (!span.Ends()) return;
    channels_.Load(p_.last, {span.sequence, 0, 0}, before);
    for (int c = 0; c < kWidth; ++c) pending[c] += before[c] + nan_if_invalid_;
    for (auto& grads : mu_grads) {
      for (Acc& grad : grads) grad += nan_if_invalid_;
    }
    finish(span.end - 1);
  }

 private:
  SEQFUSE_HOST_DEVICE void LoadBefore(const Span& span, Acc* to) const {
    if (span.Starts()) return channels_.Load(p_.previous, {span.sequence, 0, 0}, to);
    channels_.Widen(channels_.LoadRaw(p_.x, {span.batch, span.begin - 1, 0}), to);
  }

  const ShiftProblem& p_;
  const Channels channels_;
  const Acc nan_if_invalid_;
  Acc mus_[kMixes][kWidth];
};

}  // namespace seqfuse::rwkv7
