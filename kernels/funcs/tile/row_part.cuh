// A row of a state in the registers of a few lanes, for kernels that go token by token.
#pragma once

#include "kernels/funcs/core/reduce.cuh"

namespace seqfuse::gpu {

// A lane's part of a row: groups of four columns, which alternate with the other lanes'.
template <int kColumns>
struct RowPart {
  float values[kColumns];
  int lane, lanes;

  __device__ int Column(int i) const { return (i / 4 * lanes + lane) * 4 + i % 4; }

  // Calls `action(value, element of the vector)`.
  template <typename Action>
  __device__ void With(const float* vector, const Action& action) {
#pragma unroll
    for (int i = 0; i < kColumns; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(vector + Column(i));
      action(values[i], four.x);
      action(values[i + 1], four.y);
      action(values[i + 2], four.z);
      action(values[i + 3], four.w);
    }
  }

  __device__ float Dot(const float* vector) {
    float sum = 0;
    With(vector, [&](float value, float x) { sum += value * x; });
    return GroupSum(sum, lanes);
  }

  __device__ void Add(float factor, const float* vector) {
    With(vector, [&](float& value, float x) { value += factor * x; });
  }

  // By the sum of two vectors, which stay apart as decay.h explains.
  __device__ void Multiply(const float* wholes, const float* rests) {
#pragma unroll
    for (int i = 0; i < kColumns; i += 4) {
      const float4 whole = *reinterpret_cast<const float4*>(wholes + Column(i));
      const float4 rest = *reinterpret_cast<const float4*>(rests + Column(i));
      values[i] = fmaf(rest.x, values[i], whole.x * values[i]);
      values[i + 1] = fmaf(rest.y, values[i + 1], whole.y * values[i + 1]);
      values[i + 2] = fmaf(rest.z, values[i + 2], whole.z * values[i + 2]);
      values[i + 3] = fmaf(rest.w, values[i + 3], whole.w * values[i + 3]);
    }
  }
};

}  // namespace seqfuse::gpu
