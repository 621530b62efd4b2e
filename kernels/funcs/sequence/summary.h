// A scan's summary: what its tokens do to any state, and to any gradient of the state.
//
// The variant `<scan>_summary` takes the scan's arguments and returns no y. It returns the final
// state and the transition. With a `y_grad` it returns only the initial state's gradient instead,
// in the final state's place. Of Mamba-3's state, that and `state_grad` are only those of s.
#pragma once

#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse {

struct SummaryArgs {
  bool wanted;
  const Tensor &y_grad, &state_grad;
};

// A delta rule's transition is the matrix P, with which a state S [value_dim, key_dim] becomes
// S P + Q. Mamba's is these numbers: the decay of all tokens, the weight that the first token gives
// to the outer product before it, and 1 if there is a token that is not masked, or else 0.
enum MambaTransition { kWholeDecay, kFirstWeight, kHasTokens, kMambaTransitionSize };

// For a delta rule's problem.
template <typename Problem>
void AddSummary(const TokenView& y_grad, const StateView& state_grad, const Tensor& transition,
                Problem& p) {
  p.summarises = true;
  p.transition = StateView::Of(transition);
  if (transition) return;
  p.backward = true;
  p.y = y_grad;
  p.initial_grad = p.last;
  p.last = state_grad;
}

// P is the final state of a scan that starts from the identity. It has no values.
template <typename Acc, typename Problem>
Problem ForTransition(Context& context, const Problem& problem) {
  Problem p = problem.WithoutValues();
  // Each row starts one element before the last, so they all share a single 1.
  Acc* zeros = context.Workspace<Acc>(2 * p.key_dim);
  context.Fill(zeros, 0, 2 * p.key_dim * sizeof(Acc));
  const Acc one = 1;
  for (size_t i = 0; i < sizeof(Acc); ++i) {
    if (const int byte = reinterpret_cast<const uint8_t*>(&one)[i])
      context.Fill(reinterpret_cast<char*>(zeros + p.key_dim) + i, byte, 1);
  }
  p.initial = {zeros + p.key_dim, 0, 0, -1, 1};
  p.last = p.transition;
  p.value_dim = p.key_dim;
  return p;
}

}  // namespace seqfuse
