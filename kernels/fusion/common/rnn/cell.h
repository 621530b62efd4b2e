// One unit of an LSTM or a GRU, for one step. Every path on both devices uses these.
//
// `input` holds W x + b_ih and `recurrent` U h + b_hh, by gate. `state` is c, or in a GRU h.
//
//   LSTM  i, f, o = sigmoid(.), g = tanh(.)          c' = f c + i g,  h' = o tanh(c')
//   GRU   r, z = sigmoid(.), n = tanh(input_n + r recurrent_n)        h' = z h + (1 - z) n
//
// The forward pass saves (i, f, g, o, c) or (r, z, n, recurrent_n, h). The backward pass gives the
// gradients of the gates' sums: (i, f, g, o), or (r, z, input_n, recurrent_n).
#pragma once

#include "kernels/funcs/core/activations.h"

namespace seqfuse::rnn {

enum class Cell { kLstm, kGru };

inline constexpr int kSaved = 5;
inline constexpr int kGateGrads = 4;

SEQFUSE_HOST_DEVICE constexpr int GatesOf(Cell cell) { return cell == Cell::kLstm ? 4 : 3; }

// Which of the gradients belongs to a gate's recurrent sum.
SEQFUSE_HOST_DEVICE constexpr int RecurrentGrad(Cell cell, int gate) {
  return cell == Cell::kGru && gate == 2 ? 3 : gate;
}

// A GPU kernel whose products round to 11 bits or fewer may use the quicker `tanh.approx`.
template <bool kApprox, typename Acc>
SEQFUSE_HOST_DEVICE Acc TanhOf(Acc x) {
#ifdef __CUDA_ARCH__
  if constexpr (kApprox) return gpu::TanhApprox(x);
#endif
  return Tanh(x);
}

// Returns h'.
template <bool kApprox = false, typename Acc>
SEQFUSE_HOST_DEVICE Acc CellForward(Cell cell, const Acc* input, const Acc* recurrent, Acc& state,
                                    Acc* saved) {
  saved[0] = Sigmoid(input[0] + recurrent[0]);
  saved[1] = Sigmoid(input[1] + recurrent[1]);
  saved[4] = state;
  if (cell == Cell::kGru) {
    saved[2] = TanhOf<kApprox>(input[2] + saved[0] * recurrent[2]);
    saved[3] = recurrent[2];
    return state = saved[1] * state + (1 - saved[1]) * saved[2];
  }
  saved[2] = TanhOf<kApprox>(input[2] + recurrent[2]);
  saved[3] = Sigmoid(input[3] + recurrent[3]);
  state = saved[1] * state + saved[0] * saved[2];
  return saved[3] * TanhOf<kApprox>(state);
}

// A gate's slope depends on its distance from 1, which rounding to a half type would lose. So a
// sigmoid s above 1/2 is saved as -(1 - s), and a tanh t as t / (1 - |t|). Floats stay as is.
template <typename T, typename Acc>
SEQFUSE_HOST_DEVICE void EncodeSaved(Cell cell, Acc* saved) {
  if constexpr (sizeof(T) == 2) {
    const auto sigmoid = [](float s) {  // 1 must become -0
      return s > 0.5f ? BitCast<float>(BitCast<int32_t>(1 - s) | INT32_MIN) : s;
    };
    saved[0] = sigmoid(saved[0]);
    saved[1] = sigmoid(saved[1]);
    saved[2] = Quotient(saved[2], 1 - fabsf(saved[2]));
    if (cell == Cell::kLstm) saved[3] = sigmoid(saved[3]);
  }
}

template <typename T, typename Acc>
SEQFUSE_HOST_DEVICE void DecodeSaved(Cell cell, Acc* saved) {
  if constexpr (sizeof(T) == 2) {
    const auto sigmoid = [](float code) { return BitCast<int32_t>(code) < 0 ? 1 + code : code; };
    const float size = fabsf(saved[2]);
    saved[0] = sigmoid(saved[0]);
    saved[1] = sigmoid(saved[1]);
    saved[2] = size == INFINITY ? copysignf(1, saved[2]) : Quotient(saved[2], 1 + size);
    if (cell == Cell::kLstm) saved[3] = sigmoid(saved[3]);
  }
}

// An LSTM's tanh(c').
template <bool kApprox = false, typename Acc>
SEQFUSE_HOST_DEVICE Acc CellTanh(const Acc* saved) {
  return TanhOf<kApprox>(saved[1] * saved[4] + saved[0] * saved[2]);
}

// The part of a cell's backward pass that does not depend on the incoming gradients.
template <typename Acc>
struct CellSlopes {
  Acc into_state;         // from h' to the new state
  Acc gates[kGateGrads];  // from the new state to the gates' sums, but in an LSTM from h' to o's
  Acc kept;               // from the new state to the old one

  template <bool kApprox = false>
  SEQFUSE_HOST_DEVICE static CellSlopes Of(Cell cell, const Acc* saved) {
    if (cell == Cell::kGru) {
      const Acc r = saved[0], z = saved[1], n = saved[2], to_n = (1 - z) * (1 - n * n);
      return {1, {to_n * r * saved[3] * (1 - r), (saved[4] - n) * z * (1 - z), to_n, to_n * r}, z};
    }
    const Acc i = saved[0], f = saved[1], g = saved[2], o = saved[3],
              cell_tanh = CellTanh<kApprox>(saved);
    return {o * (1 - cell_tanh * cell_tanh),
            {g * i * (1 - i), saved[4] * f * (1 - f), i * (1 - g * g), cell_tanh * o * (1 - o)},
            f};
  }

  // `state_grad` enters as the new state's gradient, besides `h_grad`, and leaves as the old one's.
  SEQFUSE_HOST_DEVICE void Apply(Cell cell, Acc h_grad, Acc& state_grad, Acc* grads) const {
    const Acc total = state_grad + h_grad * into_state;
    for (int gate = 0; gate < 3; ++gate) grads[gate] = total * gates[gate];
    grads[3] = (cell == Cell::kGru ? total : h_grad) * gates[3];
    state_grad = total * kept;
  }
};

}  // namespace seqfuse::rnn
