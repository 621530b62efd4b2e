// A packed batch, as PyTorch's PackedSequence has it: the longest sequence comes first, and each
// step's tokens follow those of the step before, with no padding.
//
// The large products take all tokens at once. The recurrence costs as much for a sequence that has
// ended as for any other, so it runs in spans of time, each with only the sequences that reach it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/funcs/core/macros.h"

namespace seqfuse::rnn {

// Steps in a row with the same number of sequences.
struct Stretch {
  int64_t first_step, steps, first_row, batch_size;

  SEQFUSE_HOST_DEVICE int64_t EndStep() const { return first_step + steps; }
  SEQFUSE_HOST_DEVICE int64_t EndRow() const { return first_row + steps * batch_size; }
};

// Reads and checks the ops' `packing`, which has the steps and the batch size of each stretch.
std::vector<Stretch> StretchesOf(const std::vector<int64_t>& packing);

struct TimeSpan {
  int64_t first_step, steps, first_row;
  int64_t most, fewest;  // sequences, at its first step and at its last
};

// Cuts wherever that saves the recurrence at least this many tokens of padding.
std::vector<TimeSpan> CutIntoSpans(const std::vector<Stretch>& stretches, int64_t least_saving);

// Finds each step's first row and each sequence's length. It is a task of the form that staging.h
// describes, with a row for each stretch. They travel as kernel parameters, with no copy.
struct LayOutStretches {
  static constexpr int kMost = 64;

  int64_t *starts, *lengths;
  Stretch stretches[kMost + 1];  // and the one after them, or zeros

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t index, const Loop& loop) const {
    const Stretch& own = stretches[index];
    const int64_t going_on = stretches[index + 1].batch_size;
    loop(own.steps,
         [&](int64_t i) { starts[own.first_step + i] = own.first_row + i * own.batch_size; });
    loop(own.batch_size - going_on, [&](int64_t i) { lengths[going_on + i] = own.EndStep(); });
  }
};

template <typename Backend>
void LayOut(Backend& backend, const std::vector<Stretch>& stretches, int64_t* starts,
            int64_t* lengths) {
  constexpr size_t kMost = LayOutStretches::kMost;
  for (size_t first = 0; first < stretches.size(); first += kMost) {
    const size_t left = stretches.size() - first;
    LayOutStretches task{starts, lengths, {}};
    std::copy_n(&stretches[first], std::min(left, kMost + 1), task.stretches);
    backend.ForRows(std::min(left, kMost), /*widest_loop=*/256, task);
  }
}

// A task of one row, which finds the sequences' lengths within a span.
struct ClipLengths {
  TimeSpan span;
  const int64_t* whole;
  int64_t* clipped;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t, const Loop& loop) const {
    loop(span.most, [&](int64_t i) {
      const int64_t left = whole[i] - span.first_step;
      clipped[i] = left < span.steps ? left : span.steps;
    });
  }
};

}  // namespace seqfuse::rnn
