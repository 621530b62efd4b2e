// The one problem that Mamba-3's scan and step reduce to, on both devices.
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
// Every element of every output is overwritten, and of a pool only the chosen rows.
#pragma once

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/sequence/pool_indices.h"
#include "kernels/fusion/common/mamba3/trapezoid.h"

namespace seqfuse::mamba3 {

inline constexpr int kChunk = 64;  // tokens between checkpoints
inline constexpr int kSlice = 64;  // the rows of W that a block of the chunked kernels holds

// The key_dim that the chunked kernels pad a head to, or 0 if they cannot take it.
inline int ChunkedDim(int64_t key_dim, int64_t value_dim) {
  return (key_dim | value_dim) % 8 != 0 || key_dim > 128 ? 0 : key_dim > 64 ? 128 : 64;
}

// For each slice and chunk they save W in 16 bits and theta. That makes this many float32 for a
// token's head, none of which is NaN unless a result is.
inline int64_t SavedWidth(int64_t key_dim, int64_t value_dim) {
  const int dim = ChunkedDim(key_dim, value_dim);
  return dim ? CeilDiv(value_dim, kSlice) * (dim * kSlice / kChunk / 2 + 4) : 1;
}

struct Inputs {
  TokenView q, k, v, adt, dt, trap, q_bias, k_bias, angles, d, z;
};

struct State {
  StateView theta, s, k, v;

  bool HasAny() const { return theta || s || k || v; }
};

struct Problem {
  DType dtype;
  bool backward = false;
  int64_t batch_size, seq_len, heads, groups, angle_heads, key_dim, value_dim, angles;

  Inputs in, grads;
  TokenView y;  // or in the backward pass its gradient
  State initial, last, initial_grad, last_grad;
  FloatPointer saved;  // dense; null if absent, or if a backward op gets it in another layout

  PackedSequences packed;
  PoolIndices pool;

  SEQFUSE_HOST_DEVICE int64_t StateSize() const { return value_dim * key_dim; }

  // Where a head finds q and k.
  SEQFUSE_HOST_DEVICE Coord InGroup(const Coord& coord) const {
    return {coord.batch, coord.step, uint32_t(coord.head) / uint32_t(heads / groups)};
  }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE Trapezoid<Acc> TrapezoidAt(const Coord& coord) const {
    return {in.trap.Load<Acc>(coord, 0), in.dt.Load<Acc>(coord, 0)};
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

Problem Describe(const Context&, const FusedMamba3ScanArgs&, const FusedMamba3ScanOuts&);
Problem Describe(const Context&, const FusedMamba3ScanGradArgs&, const FusedMamba3ScanGradOuts&);
Problem Describe(const Context&, const FusedMamba3StepArgs&, const FusedMamba3StepOuts&);
Problem Describe(const Context&, const FusedMamba3StepGradArgs&, const FusedMamba3StepGradOuts&);

}  // namespace seqfuse::mamba3
