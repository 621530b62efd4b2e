// What the stages of Mamba's scans share, and how a stage that is written once runs on each
// device.
//
// A team takes one head of one span. It is a warp on the GPU and a thread on the CPU, and has
// `lane`, `kSize`, `Sum` and `Sync`. A backend has `context`, `ForTeams` and `ForEach`.
#pragma once

#include "kernels/funcs/core/rotation.h"
#include "kernels/funcs/sequence/spans.h"
#include "kernels/fusion/common/ssd/problem.h"

namespace seqfuse::ssd {

// A token's scalar gradients. kAngleDt is the part of ddt that comes through theta.
enum Term { kAdt, kFactor, kGamma, kAngleDt, kTerms };

// The inputs that are the same at every token. Those of the step size are found apart.
enum Parameter { kQBias, kKBias, kD, kMimoV, kMimoZ, kMimoOut, kNormWeight, kParameters };

// A team's task.
struct SpanTask : Span {
  int64_t slot, head, part;

  SEQFUSE_HOST_DEVICE Coord At(int64_t step) const { return {batch, step, head}; }
  SEQFUSE_HOST_DEVICE bool IsEmpty() const { return first == last; }
};

template <typename Acc>
struct Work : Problem {
  using Value = Acc;

  Spans spans;
  StateView folded_initial;  // W before each sequence; null without an initial state
  StateView final_theta;     // `last.theta`, or a workspace beside a pool, which kernels still read

  // The rest is for the backward pass, which may split a head's rows into slices, and a sequence
  // into spans of `span_length`. Each gives a part of the gradients that they share.
  int64_t slices, span_length;
  RankedView q_parts, k_parts;        // with the slices of each head as heads
  TokenView angle_parts;              // likewise
  Acc* terms;                         // [slices, kTerms, batch_size, heads, seq_len]
  Acc* parameter_parts[kParameters];  // [slots, slices, heads, width], which start as zeros
  Acc *a_parts, *dt_bias_parts;       // [slots of chunks, heads], likewise
  StateView final_theta_grads;        // F
  Acc* initial_weight_grads;          // [sequences, heads], of the first token's ForEarlier

  SEQFUSE_HOST_DEVICE Acc& TermAt(int64_t slice, int term, const Coord& coord) const {
    return terms[(((slice * kTerms + term) * batch_size + coord.batch) * heads + coord.head) *
                     seq_len +
                 coord.step];
  }

  SEQFUSE_HOST_DEVICE Coord PartAt(int64_t slice, const Coord& coord) const {
    return {coord.batch, coord.step, coord.head * slices + slice};
  }

  // The elements that a head has of a parameter.
  SEQFUSE_HOST_DEVICE int64_t WidthOf(Parameter parameter) const {
    if (parameter == kQBias || parameter == kKBias) return ranks * key_dim;
    if (parameter == kD) return d_width;
    return form != Form::kMimo ? 0 : parameter == kNormWeight ? value_dim : ranks * value_dim;
  }

  SEQFUSE_HOST_DEVICE Acc* PartOf(Parameter parameter, int64_t slot, int64_t slice,
                                  int64_t head) const {
    return parameter_parts[parameter] +
           ((slot * slices + slice) * heads + head) * WidthOf(parameter);
  }

  // Where a kernel has stored it in the snapshot.
  SEQFUSE_HOST_DEVICE Acc ThetaAfter(const SpanTask& at, int64_t snapshot, int64_t pair) const {
    return snapshots.theta.At<Acc>(snapshot, at.head, 0, pair);
  }

  // The sequence's first token from `step` on that is not masked, or else its `last`.
  SEQFUSE_HOST_DEVICE int64_t NextKept(const Span& span, int64_t step) const {
    while (step < span.last && !mask.Keeps(span.batch, step)) ++step;
    return step;
  }

  // Likewise from `step` back, or else a step before its `first`.
  SEQFUSE_HOST_DEVICE int64_t PreviousKept(const Span& span, int64_t step) const {
    while (step >= span.first && !mask.Keeps(span.batch, step)) --step;
    return step;
  }

  // What the first token from `step` on adds to the weight of the one before.
  SEQFUSE_HOST_DEVICE Acc WeightForEarlier(const SpanTask& at, int64_t step) const {
    if (form == Form::kMamba2) return 0;
    step = NextKept(at, step);
    return step < at.last ? TrapezoidAt<Acc>(at.At(step)).ForEarlier() : 0;
  }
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

}  // namespace seqfuse::ssd
