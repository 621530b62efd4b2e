// The gradients of one key channel's r, d, k, a and b over a chunk, in float32 and for any decay.
//
// Once u and du are known, every element of the state is a recurrence of its own. So a thread takes
// a column, and runs each of its elements forward through the chunk and then back.
#pragma once

#include "kernels/fusion/common/rwkv7/problem.h"

namespace seqfuse::gpu::rwkv7 {

using namespace seqfuse::rwkv7;

// What one row of the state meets at one token. dy includes the scale.
struct alignas(16) RowTerms {
  float u, v, du, dy;
};

struct KeyGrads {
  float inputs[kKeyInputs][kChunk];  // with d in w's place, in both
  float grads[kKeyInputs][kChunk] = {};

  // `state` is the element before the chunk, and `grad` its gradient after it.
  template <typename TermsAt>
  __device__ void AddRow(float state, float grad, const TermsAt& terms_at) {
    float before[kChunk];
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      const RowTerms terms = terms_at(t);
      before[t] = state;
      state = state * inputs[kW][t] + terms.u * inputs[kB][t] + terms.v * inputs[kK][t];
      grads[kA][t] += before[t] * terms.du;
      grads[kR][t] += state * terms.dy;
    }
    asm volatile("" ::: "memory");  // loading the terms again takes fewer registers
#pragma unroll
    for (int t = kChunk - 1; t >= 0; --t) {
      const RowTerms terms = terms_at(t);
      grad += terms.dy * inputs[kR][t];
      grads[kK][t] += grad * terms.v;
      grads[kB][t] += grad * terms.u;
      grads[kW][t] += grad * before[t];
      grad = grad * inputs[kW][t] + terms.du * inputs[kA][t];
    }
  }

  // Two neighbouring lanes share a column's rows. Both get the sums.
  __device__ void JoinPair() {
#pragma unroll
    for (int i = 0; i < kKeyInputs * kChunk; ++i) {
      float& grad = grads[i / kChunk][i % kChunk];
      grad += __shfl_xor_sync(~0u, grad, 1);
    }
  }
};

}  // namespace seqfuse::gpu::rwkv7
