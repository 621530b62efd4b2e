// The one problem that the gated delta rule's ops reduce to, on both devices.
//
// For each value head and token, with a state S [value_dim, key_dim], q and k normalised if the
// call asks for it, and d the decay of the head or of each key channel:
//
//   forward    w = v - (S d) k,  S' = S d + beta w k^T,  y = scale S' q
//   backward   G' += scale dy q^T,  z = G' k,  dv = beta z,  dbeta = z.w,  G = (G' - dv k^T) d
//              dq = scale S'^T dy,  dk = beta G'^T w - (S d)^T dv
//              dlog d = sum of G S over the rows
//
// G is the gradient of S. The rows of S never meet. Every element of every output is overwritten,
// and of a pool only the chosen rows.
#pragma once

#include "generated/ops.h"
#include "kernels/funcs/core/activations.h"
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/sequence/mask.h"
#include "kernels/funcs/sequence/packed_sequences.h"
#include "kernels/funcs/sequence/padding.h"
#include "kernels/fusion/common/gated_delta/saved.h"

namespace seqfuse::gated_delta {

inline constexpr double kNormEpsilon = 1e-6;  // beside the sum of squares

// How g gives log d. With x = g + dt_bias and rate = exp(A_log), it is g itself,
// -rate softplus(x), or lower_bound sigmoid(rate x).
enum class Gate { kNone, kSoftplus, kBounded };

Gate GateOf(const std::string& name);

// log d, and its derivatives by g, which is also that by dt_bias, and by A_log.
template <typename Acc>
struct LogDecay {
  Acc value, slope, rate_slope;

  SEQFUSE_HOST_DEVICE LogDecay(Gate gate, Acc x, Acc rate, Acc lower_bound)
      : value(x), slope(1), rate_slope(0) {
    if (gate == Gate::kSoftplus) {
      value = rate_slope = -rate * Softplus(x);
      slope = -rate * Sigmoid(x);
    } else if (gate == Gate::kBounded) {
      value = lower_bound * Sigmoid(rate * x);
      slope = value * Sigmoid(-rate * x) * rate;
      rate_slope = slope * x;
    }
  }
};

// beta, and its derivative by the input.
template <typename Acc>
struct Beta {
  Acc value, slope;

  SEQFUSE_HOST_DEVICE Beta(int reach, Acc x)
      : value(reach ? reach * Sigmoid(x) : x), slope(reach ? value * Sigmoid(-x) : 1) {}
};

// q and k have `key_heads`. beta, a head's g and the parameters of such a g have one channel.
struct Inputs {
  TokenView q, k, v, g, beta;
  TokenView a_log, dt_bias;  // the same at every token; each may be absent, which reads as 0
};

struct Problem {
  DType dtype;  // of q, k, v and y
  bool backward = false, is_step = false;
  bool summarises = false;  // then it has no y, or no gradient but the initial state's
  int64_t batch_size, seq_len, key_heads, heads, key_dim, value_dim;

  double scale, lower_bound;
  Gate gate;
  int beta_reach;    // 0 if beta is given itself, or else what multiplies its sigmoid
  bool normalises;   // q and k
  bool per_channel;  // whether each key channel has its own decay

  Inputs in, grads;  // the latter are dense, and absent where the former are
  TokenView y;       // or in the backward pass its gradient, which may be absent
  // Whatever order the caller's states have, a row of these views is a value channel.
  StateView initial;
  StateView last;  // the final state, or in the backward pass its gradient
  StateView snapshots, transition;
  StateView initial_grad;
  Saved saved;

  Mask mask;
  PackedSequences packed;
  Serving serving;
  StateRows rows;  // once UseRows has been called

  void UseRows(const StateRows& found);
  TokenOutputs Outputs() const;
  TokenOutputs Snapshots() const;
  Problem WithoutValues() const;

  SEQFUSE_HOST_DEVICE int HeadsPerKey() const { return heads / key_heads; }
  SEQFUSE_HOST_DEVICE int64_t GateDim() const { return per_channel ? key_dim : 1; }

  // Where a value head finds q and k.
  SEQFUSE_HOST_DEVICE Coord OfKeys(const Coord& coord) const {
    return {coord.batch, coord.step, uint32_t(coord.head) / uint32_t(HeadsPerKey())};
  }

  // The forward pass leaves no memory unset, also where it has nothing to save.
  void ClearSaved(const Context& context) const {
    if (!backward && saved) context.Fill(saved.data, 0, saved.Bytes(batch_size));
  }
};

Problem Describe(const Context&, const GatedDeltaRuleArgs&, const GatedDeltaRuleOuts&);
Problem Describe(const Context&, const GatedDeltaRuleGradArgs&, const GatedDeltaRuleGradOuts&);
Problem Describe(const Context&, const GatedDeltaRuleStepArgs&, const GatedDeltaRuleStepOuts&);
Problem Describe(const Context&, const GatedDeltaRuleStepGradArgs&,
                 const GatedDeltaRuleStepGradOuts&);

}  // namespace seqfuse::gated_delta
