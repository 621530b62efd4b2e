// What the convolution and the token shift share: their state is a window of the last kept inputs.
//
// Their kernels only read a pool, since one block could overwrite a row that another has yet to
// read. Its new rows and the snapshots are picked from x afterwards.
#pragma once

#include "kernels/funcs/sequence/kept_tokens.h"
#include "kernels/funcs/sequence/padding.h"

namespace seqfuse::conv {

inline constexpr int kMostTaps = 8;

// The views have one head. The steps of a state are its slots, oldest first.
struct WindowProblem {
  DType dtype;
  bool backward;
  int history;  // slots
  int64_t batch_size, seq_len, channels;
  TokenView x, initial;
  TokenView final;  // or in the backward pass its gradient. It is absent if `initial` is a pool
  TokenView snapshots;
  PackedSequences packed;
  Mask mask;
  Serving serving;

  // OpenWindows finds these.
  Spans spans;
  KeptTokens kept;
  StateRows rows;

  // The row of `initial` that a sequence starts from, or a negative one for zeros.
  SEQFUSE_HOST_DEVICE int64_t SourceOf(int64_t sequence) const {
    return rows.sources ? rows.sources[sequence] : sequence;
  }

  // NaN if the bounds are bad. Else -0, which a kernel can add to any value and keep its bits.
  SEQFUSE_HOST_DEVICE float NanIfInvalid() const { return spans.IsInvalid() ? NAN : -0.0f; }

  TokenOutputs Snapshots() const {
    const int64_t size = channels * history;
    return {{TokenView::Dense(snapshots.values, rows.snapshots.seq_len, 1, size), 1, size}};
  }
};

// One channel of a sequence's state.
template <typename Acc>
class Window {
 public:
  // It stores the state after a stretch of `snapshot_every` tokens, if the slot has a whole one.
  SEQFUSE_HOST_DEVICE static void TakeSnapshot(const WindowProblem& p, int64_t slot,
                                               int64_t channel) {
    const Span span = p.spans.AtSlot(slot, p.rows.snapshot_every);
    if (span.end - span.begin < p.rows.snapshot_every) return;
    Window window(p, span, span.end, channel);
    for (Acc& value : window.values_) value += p.NanIfInvalid();
    window.Store(p.snapshots, p.rows.After(span, span.end - 1));
  }

  // It reads the sequence's row before it writes any, and no other sequence has the rows written.
  SEQFUSE_HOST_DEVICE static void UpdatePool(const WindowProblem& p, int64_t sequence,
                                             int64_t channel) {
    const Span span = p.spans.Whole(sequence);
    Window window(p, span, p.rows.saves ? span.first : span.last, channel);
    if (!p.rows.saves) return window.Store(p.initial, p.rows.targets[sequence]);
    for (int64_t step = span.first; step < span.last; ++step) {
      window.Push(p.x.Load<Acc>({span.batch, step, 0}, channel));
      window.Store(p.initial, p.rows.After(span, step));
    }
  }

 private:
  static constexpr int kSlots = kMostTaps - 1;

  // As it is before the step `stop`.
  SEQFUSE_HOST_DEVICE Window(const WindowProblem& p, const Span& span, int64_t stop,
                             int64_t channel)
      : history_(p.history), channel_(channel) {
    const int64_t source = p.SourceOf(span.sequence);
    const int64_t end = p.kept.Rank(span.batch, stop);
    const int64_t tokens = end - p.kept.Rank(span.batch, span.first);
    SEQFUSE_UNROLL
    for (int age = 0; age < kSlots; ++age) {
      if (age >= history_) break;
      if (age < tokens) {
        const Coord coord{span.batch, p.kept.Step(span.batch, end - 1 - age), 0};
        values_[age] = p.x.Load<Acc>(coord, channel);
      } else if (source >= 0) {
        values_[age] = p.initial.Load<Acc>({source, history_ - 1 - age + tokens, 0}, channel);
      }
    }
  }

  SEQFUSE_HOST_DEVICE void Push(Acc value) {
    SEQFUSE_UNROLL
    for (int age = kSlots - 1; age > 0; --age) values_[age] = values_[age - 1];
    values_[0] = value;
  }

  SEQFUSE_HOST_DEVICE void Store(const TokenView& states, int64_t row) const {
    SEQFUSE_UNROLL
    for (int age = 0; age < kSlots; ++age) {
      if (row >= 0 && age < history_)
        states.Store({row, history_ - 1 - age, 0}, channel_, values_[age]);
    }
  }

  const int history_;
  const int64_t channel_;
  Acc values_[kSlots] = {};  // newest first
};

}  // namespace seqfuse::conv

// A kernel runs between these two. The second stores the snapshots and a pool's rows, and completes
// the outputs as padding.h describes.
namespace seqfuse::cpu {
void OpenWindows(Context& context, conv::WindowProblem& p);
void CloseWindows(const Context& context, const conv::WindowProblem& p,
                  const TokenOutputs& outputs);
}  // namespace seqfuse::cpu

namespace seqfuse::gpu {
void OpenWindows(Context& context, conv::WindowProblem& p);
void CloseWindows(const Context& context, const conv::WindowProblem& p,
                  const TokenOutputs& outputs);
}  // namespace seqfuse::gpu
