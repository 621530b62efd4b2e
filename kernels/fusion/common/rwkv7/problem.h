// The one problem that the generalized delta rule's ops reduce to, on both devices.
//
// For each head and token, with a state S [value_dim, key_dim] and G its gradient:
//
//   forward    u = S a,  S' = S d + u b^T + v k^T,  y = scale S' r
//   backward   G' += scale dy r^T,  du = G' b,  dv = G' k,  G = G' d + du a^T
//              dr = scale S'^T dy,  dk = G'^T v,  db = G'^T u,  da = S^T du
//              dd = sum of G' S over the rows
//
// The rows of S are independent. Old states are always recomputed from a checkpoint, never by
// dividing by d. Every element of every output is overwritten, and of a pool only the chosen rows.
#pragma once

#include <cmath>

#include "generated/ops.h"
#include "kernels/funcs/core/activations.h"
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/decay.h"
#include "kernels/funcs/sequence/mask.h"
#include "kernels/funcs/sequence/packed_sequences.h"
#include "kernels/funcs/sequence/padding.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::rwkv7 {

inline constexpr int kChunk = 16;  // tokens between checkpoints

enum class DecayForm { kDoubleExp, kLog, kLogit };

DecayForm DecayFormOf(const std::string& name);

inline constexpr double kLogitReach = 0.6065306597126334;  // exp(-0.5)

// d, its logarithm, and its derivative by w.
template <typename Acc>
struct DecayAt {
  Acc value, log, slope;

  SEQFUSE_HOST_DEVICE DecayAt(DecayForm form, Acc w) : log(w) {
    Acc log_slope = 1;
    if (form == DecayForm::kDoubleExp) log = log_slope = -Exp(w);
    if (form == DecayForm::kLogit) {
      log = Acc(-kLogitReach) * Sigmoid(w);
      log_slope = log * Sigmoid(-w);
    }
    value = Exp(log);
    slope = value == 0 ? 0 : value * log_slope;
  }

  // For a state that passes through more than a chunk of tokens.
  SEQFUSE_HOST_DEVICE Decay<Acc> Parts() const { return Decay<Acc>::Of(log, value); }
};

// The size that the chunked kernels pad the keys to, or 0 if they cannot take them.
inline int ChunkedKeys(int64_t key_dim, int64_t value_dim) {
  if ((key_dim | value_dim) % 8 != 0 || key_dim > 256 || value_dim > (1 << 16)) return 0;
  return key_dim > 128 ? 256 : std::max(key_dim, value_dim) > 64 ? 128 : 64;
}

// The rows of the state that one of their blocks takes: a slice.
SEQFUSE_HOST_DEVICE constexpr int SliceRows(int keys) { return keys == 256 ? 64 : keys; }

// They save a state for each chunk, which makes this many values for a token's head.
inline int64_t SavedWidth(int64_t key_dim, int64_t value_dim) {
  const int keys = ChunkedKeys(key_dim, value_dim);
  if (!keys) return 1;
  const int rows = SliceRows(keys);
  return std::max<int64_t>(CeilDiv(value_dim, rows), 1) * rows * keys / kChunk;
}

// The inputs' order. All but v are key_dim wide.
enum Input { kR, kW, kK, kA, kB, kV, kInputs };
inline constexpr int kKeyInputs = kV;

struct Problem {
  DType dtype;
  DecayForm decay;
  double scale;
  bool backward = false, is_step = false;
  bool summarises = false;  // then it has no y, or no gradient but the initial state's
  int64_t batch_size, seq_len, heads, key_dim, value_dim;

  TokenView inputs[kInputs];
  TokenView y;  // or in the backward pass its gradient
  TokenView grads[kInputs];
  StateView initial;
  StateView last;  // the final state, or in the backward pass its gradient
  StateView snapshots, transition;
  StateView initial_grad;   // dense
  bool broadcasts = false;  // whether one initial state serves a number of sequences other than 1
  FloatPointer saved;       // dense; null if absent, or if a backward op gets it in another layout

  Mask mask;
  PackedSequences packed;
  Serving serving;
  StateRows rows;  // once UseRows has been called

  void UseRows(const StateRows& found);
  TokenOutputs Outputs() const;
  TokenOutputs Snapshots() const;
  Problem WithoutValues() const;

  int64_t Sequences() const { return packed ? packed.count : batch_size; }
  SEQFUSE_HOST_DEVICE int64_t StateSize() const { return value_dim * key_dim; }
  SEQFUSE_HOST_DEVICE int64_t WidthOf(int input) const { return input == kV ? value_dim : key_dim; }

  // The forward pass leaves no memory unset, also where it has no checkpoints to save.
  void ClearSaved(const Context& context) const {
    if (backward || !saved) return;
    const int64_t count = batch_size * seq_len * heads * SavedWidth(key_dim, value_dim);
    context.Fill(saved.data, 0, count * SizeOf(dtype));
  }
};

Problem Describe(const Context&, const GeneralizedDeltaRuleArgs&, const GeneralizedDeltaRuleOuts&);
Problem Describe(const Context&, const GeneralizedDeltaRuleGradArgs&,
                 const GeneralizedDeltaRuleGradOuts&);
Problem Describe(const Context&, const GeneralizedDeltaRuleStepArgs&,
                 const GeneralizedDeltaRuleStepOuts&);
Problem Describe(const Context&, const GeneralizedDeltaRuleStepGradArgs&,
                 const GeneralizedDeltaRuleStepGradOuts&);

}  // namespace seqfuse::rwkv7
