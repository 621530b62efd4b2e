// What the stages of Mamba-3's scan share, and how a stage that is written once runs on each
// device.
//
// A team takes one head of one span. It is a warp on the GPU and a thread on the CPU, and has
// `lane`, `kSize` and `Sum`. A backend has `context`, `ForTeams` and `ForEach`.
#pragma once

#include "kernels/funcs/core/rotation.h"
#include "kernels/funcs/sequence/spans.h"
#include "kernels/fusion/common/mamba3/problem.h"

namespace seqfuse::mamba3 {

// A token's scalar gradients. kAngleDt is the part of ddt that comes through theta.
enum Term { kAdt, kFactor, kGamma, kAngleDt, kTerms };

template <typename Acc>
struct Work : Problem {
  using Value = Acc;

  Spans spans;
  StateView folded_initial;  // W before each sequence; null without an initial state

  // The rest is for the backward pass, which may split a head's rows into slices, and a sequence
  // into spans of `span_length`. Each gives a part of the gradients that they share.
  int64_t slices, span_length;
  TokenView q_parts, k_parts, angle_parts;     // with the slices of each head as heads
  Acc* terms;                                  // [slices, kTerms, batch_size, heads, seq_len]
  Acc *q_bias_parts, *k_bias_parts, *d_parts;  // [slots, slices, heads, ...], which start as zeros
  StateView final_theta_grads;                 // F
  Acc* initial_weight_grads;  // [sequences, heads], of the first token's ForEarlier

  SEQFUSE_HOST_DEVICE Acc& TermAt(int64_t slice, int term, const Coord& coord) const {
    return terms[(((slice * kTerms + term) * batch_size + coord.batch) * heads + coord.head) *
                     seq_len +
                 coord.step];
  }

  SEQFUSE_HOST_DEVICE Coord PartAt(int64_t slice, const Coord& coord) const {
    return {coord.batch, coord.step, coord.head * slices + slice};
  }

  SEQFUSE_HOST_DEVICE int64_t PartRow(int64_t slot, int64_t slice, int64_t head) const {
    return (slot * slices + slice) * heads + head;
  }
};

// A team's task.
struct SpanTask : Span {
  int64_t slot, head, part;

  SEQFUSE_HOST_DEVICE Coord At(int64_t step) const { return {batch, step, head}; }
  SEQFUSE_HOST_DEVICE bool IsEmpty() const { return first == last; }
};

template <typename Stage, typename Shared>
struct StageTask {
  Shared work;
  int64_t length, parts;

  template <typename Team>
  SEQFUSE_HOST_DEVICE void operator()(int64_t index, const Team& team) const {
    const int64_t slot = index / parts / work.heads;
    const SpanTask place{work.spans.AtSlot(slot, length), slot, index / parts % work.heads,
                         index % parts};
    if (place.Exists()) Stage::template Run<typename Shared::Value>(work, place, team);
  }
};

// Runs `Stage::Run(work, place, team)` for spans of this many tokens, each in `parts` teams.
template <typename Stage, typename Backend, typename Shared>
void ForSpans(Backend& backend, const Shared& work, int64_t length, int64_t parts = 1) {
  backend.ForTeams(work.spans.Slots(length) * work.heads * parts,
                   StageTask<Stage, Shared>{work, length, parts});
}

template <typename Stage, typename Backend, typename Shared>
void ForSequences(Backend& backend, const Shared& work, int64_t parts = 1) {
  ForSpans<Stage>(backend, work, work.seq_len + 1, parts);
}

}  // namespace seqfuse::mamba3
