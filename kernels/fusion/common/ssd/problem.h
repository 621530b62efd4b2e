// The one problem that the scans and steps of Mamba-2 and Mamba-3 reduce to, on both devices. Its
// name is Mamba-2's: state space duality.
//
// The kernels carry W, which is the state S plus the next token's share of the last outer product.
// At a sequence's end the two are the same. With q and k rotated, and G the gradient of W:
//
//   forward    o = exp(adt) W q + (gamma q.k + d) v,  y = o silu(z)
//              W' = exp(adt) W + factor v k^T
//   backward   do = dy silu(z),  G = exp(adt) (G' + do q^T)
//              dq = exp(adt) W^T do + gamma (do.v) k,  dk = factor G'^T v + gamma (do.v) q
//              dv = factor G' k + (gamma q.k + d) do,  dfactor = v.G' k,  dgamma = (do.v) (q.k)
//
// A token's adt scales W, and its step of theta rotates all later q and k, which is to rotate W
// back. So with x * g = x_a g_b - x_b g_a for a pair, and F that product for the final state plus
// dtheta,
//
//   dadt = sum of W G,  and the step's gradient is F - sum of W * G over the rows
//
// The kernels take these sums at each chunk's start. To the next token they fall by q.dq - k.dk and
// by q * dq + k * dk, so rounding errors do not pile up along a sequence.
//
// Mamba-2 has C, B and x for q, k and v, and no biases or angles. Its gamma and factor are both the
// step, and adt is A times that. The multi-input form has a q, k, v and o for each rank. W sums
// over the ranks, and each o takes the terms with gamma from all of them.
//
// Every element of every output is overwritten, and of a pool only the chosen rows.
#pragma once

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/sequence/mask.h"
#include "kernels/funcs/sequence/padding.h"
#include "kernels/fusion/common/mamba3/trapezoid.h"

namespace seqfuse::ssd {

using mamba3::Trapezoid;

inline constexpr int kChunk = 64;  // tokens between checkpoints
inline constexpr int kSlice = 64;  // the rows of W that a block of the chunked kernels holds
inline constexpr int kMostRanks = 16;

// The key_dim of the checkpoints that the forward pass saves, or 0 if it saves none.
inline int SavedDim(int64_t key_dim, int64_t value_dim) {
  return (key_dim | value_dim) % 8 != 0 || key_dim > 128 ? 0 : key_dim > 64 ? 128 : 64;
}

// For each slice and chunk it saves W in 16 bits, and its unit. That makes this many float32 for a
// token's head, none of which is NaN unless a result is.
inline int64_t SavedWidth(int64_t key_dim, int64_t value_dim) {
  const int dim = SavedDim(key_dim, value_dim);
  return dim ? CeilDiv(value_dim, kSlice) * (dim * kSlice / kChunk / 2 + 4) : 1;
}

enum class Form { kMamba2, kMamba3, kMimo };

// A view of rank 0, from which the other ranks follow.
struct RankedView : TokenView {
  int64_t rank_bytes = 0;

  SEQFUSE_HOST_DEVICE TokenView Rank(int rank) const {
    TokenView view = *this;
    view.values.data = static_cast<char*>(values.data) + rank * rank_bytes;
    return view;
  }
};

// [heads, ranks, channels]. Only the multi-input form has the ranks.
RankedView WeightsOf(const Tensor& tensor);

// What a form lacks is absent.
struct Inputs {
  RankedView q, k;
  TokenView v, z, adt, dt, trap, angles;
  // These are the same at every token.
  RankedView q_bias, k_bias, mimo_v, mimo_z, mimo_out;
  TokenView d, norm_weight, a, dt_bias;
};

// The rows of k are its ranks.
struct State {
  StateView theta, s, k, v;

  bool HasAny() const { return theta || s || k || v; }
};

// The two channels that an angle rotates. The second may be past the end.
struct Channels {
  int64_t a, b;
};

SEQFUSE_HOST_DEVICE Channels ChannelsOf(bool is_mimo, int64_t key_dim, int64_t pair) {
  if (is_mimo && pair < key_dim / 2) return {pair, pair + key_dim / 2};
  return {2 * pair, 2 * pair + 1};
}

// Mamba-2's step, and its derivative by dt.
template <typename Acc>
struct StepSize {
  Acc value, slope;
};

struct Problem {
  Form form;
  DType dtype;
  bool backward = false, is_step = false;
  bool summarises = false;  // then it has no y, or no gradient but the initial state's
  int64_t batch_size, seq_len, heads, groups, angle_heads, key_dim, value_dim, angles;
  int64_t d_width = 1;  // or value_dim
  int ranks = 1;

  bool dt_softplus = false;
  double least_dt = 0, most_dt = 0, norm_eps = 0;

  Inputs in, grads;
  TokenView y;  // or in the backward pass its gradient
  State initial, last, snapshots, initial_grad, last_grad;
  StateView transition;
  FloatPointer saved;  // dense; null if absent, or if a backward op gets it in another layout

  Mask mask;
  PackedSequences packed;
  Serving serving;
  StateRows rows;  // once UseRows has been called

  void UseRows(const StateRows& found);
  TokenOutputs Outputs() const;
  TokenOutputs Snapshots() const;

  SEQFUSE_HOST_DEVICE int64_t StateSize() const { return value_dim * key_dim; }

  // Where a head finds q and k.
  SEQFUSE_HOST_DEVICE Coord InGroup(const Coord& coord) const {
    return {coord.batch, coord.step, uint32_t(coord.head) / uint32_t(heads / groups)};
  }

  SEQFUSE_HOST_DEVICE Channels ChannelsOf(int64_t pair) const {
    return ssd::ChannelsOf(form == Form::kMimo, key_dim, pair);
  }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE StepSize<Acc> StepSizeAt(const Coord& coord) const {
    const Acc x = in.dt.Load<Acc>(coord, 0) + in.dt_bias.Load<Acc>(coord, 0);
    const Acc step = dt_softplus ? Softplus(x) : x;
    if (step < Acc(least_dt)) return {Acc(least_dt), 0};
    if (step > Acc(most_dt)) return {Acc(most_dt), 0};
    return {step, dt_softplus ? Sigmoid(x) : 1};
  }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE Trapezoid<Acc> TrapezoidAt(const Coord& coord) const {
    if (form == Form::kMamba2) return Trapezoid<Acc>(StepSizeAt<Acc>(coord).value);
    return {in.trap.Load<Acc>(coord, 0), in.dt.Load<Acc>(coord, 0)};
  }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE Acc AdtAt(const Coord& coord) const {
    if (form == Form::kMamba2) return in.a.Load<Acc>(coord, 0) * StepSizeAt<Acc>(coord).value;
    return in.adt.Load<Acc>(coord, 0);
  }

  // What a rank multiplies v by.
  template <typename Acc>
  SEQFUSE_HOST_DEVICE Acc ValueWeight(int64_t head, int rank, int64_t channel) const {
    return in.mimo_v ? in.mimo_v.Rank(rank).Load<Acc>({0, 0, head}, channel) : 1;
  }

  // The forward pass leaves no memory unset, also where it has no checkpoints to save.
  void ClearSaved(const Context& context) const {
    if (backward || !saved) return;
    const int64_t count = batch_size * seq_len * heads * SavedWidth(key_dim, value_dim);
    context.Fill(saved.data, 0, count * sizeof(float));
  }
};

// silu(z), and its derivative.
template <typename Acc>
struct Gate {
  Acc value, slope;

  SEQFUSE_HOST_DEVICE explicit Gate(Acc z) {
    const Acc sigmoid = Sigmoid(z);
    value = z * sigmoid;
    slope = sigmoid + value * (1 - sigmoid);
  }
};

Problem Describe(const Context&, const FusedMamba2ScanArgs&, const FusedMamba2ScanOuts&);
Problem Describe(const Context&, const FusedMamba2ScanGradArgs&, const FusedMamba2ScanGradOuts&);
Problem Describe(const Context&, const FusedMamba2StepArgs&, const FusedMamba2StepOuts&);
Problem Describe(const Context&, const FusedMamba2StepGradArgs&, const FusedMamba2StepGradOuts&);
Problem Describe(const Context&, const FusedMamba3ScanArgs&, const FusedMamba3ScanOuts&);
Problem Describe(const Context&, const FusedMamba3ScanGradArgs&, const FusedMamba3ScanGradOuts&);
Problem Describe(const Context&, const FusedMamba3StepArgs&, const FusedMamba3StepOuts&);
Problem Describe(const Context&, const FusedMamba3StepGradArgs&, const FusedMamba3StepGradOuts&);
Problem Describe(const Context&, const FusedMamba3MimoScanArgs&, const FusedMamba3MimoScanOuts&);
Problem Describe(const Context&, const FusedMamba3MimoScanGradArgs&,
                 const FusedMamba3MimoScanGradOuts&);
Problem Describe(const Context&, const FusedMamba3MimoStepArgs&, const FusedMamba3MimoStepOuts&);
Problem Describe(const Context&, const FusedMamba3MimoStepGradArgs&,
                 const FusedMamba3MimoStepGradOuts&);

}  // namespace seqfuse::ssd
