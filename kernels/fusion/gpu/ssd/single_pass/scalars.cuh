// Finds each chunk's scalars ahead of the chunked kernels, where one warp would hold up the others.
#pragma once

#include "kernels/funcs/ptx/math.cuh"
#include "kernels/funcs/tile/tiles.cuh"
#include "kernels/fusion/gpu/ssd/backend.cuh"
#include "kernels/fusion/gpu/ssd/launch.h"

namespace seqfuse::gpu::ssd::single_pass {

// In chunk.cuh's terms. Past the sequence's end they change nothing.
struct alignas(16) ChunkScalars {
  float bits[kChunk];  // c, to the base 2
  float factor[kChunk], gamma[kChunk], dt[kChunk];
  float from_start[kChunk], to_end[kChunk], kept[kChunk];

  __device__ float Decay() const { return from_start[kChunk - 1]; }
};

struct ScalarsProblem : Problem {
  using Value = float;

  Spans spans;
  ChunkScalars* scalars;  // [slots, heads]
};

// A warp takes a chunk, two tokens in each lane.
struct FindScalars {
  static_assert(kChunk == 2 * kWarpSize);

  template <typename>
  __device__ static void Run(const ScalarsProblem& w, const SpanTask& at, const Warp& warp) {
    constexpr float kLeast = -150;  // it decays to 0, and keeps the sums precise
    if (at.IsEmpty()) return;
    const int64_t first = at.begin + 2 * warp.lane;
    const auto coord = [&](int i) { return at.At(min(first + i, at.last - 1)); };
    float bits[2], dt[3] = {}, trap[3] = {};
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      dt[i] = *w.in.dt.At<float>(coord(i));
      if (i < 2) bits[i] = *w.in.adt.At<float>(coord(i));
    }
    DispatchNarrow(w.in.trap.values.dtype, [&](auto type) {
#pragma unroll
      for (int i = 0; i < 3; ++i) trap[i] = *w.in.trap.At<decltype(type)>(coord(i));
    });
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const bool exists = first + i < at.last;
      if (i < 2)
        bits[i] = !exists                             ? 0
                  : float(M_LOG2E) * bits[i] < kLeast ? kLeast
                                                      : float(M_LOG2E) * bits[i];
      if (!exists) dt[i] = 0;
    }
    const float second = bits[1];
    bits[0] += SumOfEarlierLanes(bits[0] + second);
    bits[1] = bits[0] + second;
    const float total = __shfl_sync(~0u, bits[1], kWarpSize - 1);
    const auto gamma = [&](int i) { return Trapezoid<float>(trap[i], dt[i]).Gamma(); };
    const auto factor = [&](int i) {
      return gamma(i) + Trapezoid<float>(trap[i + 1], dt[i + 1]).ForEarlier();
    };
    const auto set = [&](float* row, const auto& value) {
      reinterpret_cast<float2*>(row)[warp.lane] = {value(0), value(1)};
    };
    ChunkScalars& scalars = w.scalars[at.slot * w.heads + at.head];
    set(scalars.bits, [&](int i) { return bits[i]; });
    set(scalars.factor, factor);
    set(scalars.gamma, gamma);
    set(scalars.dt, [&](int i) { return dt[i]; });
    set(scalars.from_start, [&](int i) { return Exp2(bits[i]); });
    set(scalars.to_end, [&](int i) { return Exp2(total - bits[i]); });
    set(scalars.kept, [&](int i) { return Exp2(total - bits[i]) * factor(i); });
  }

 private:
  template <typename Function>
  __device__ static void DispatchNarrow(DType dtype, const Function& function) {
    dtype == DType::kFloat32   ? function(float{})
    : dtype == DType::kFloat16 ? function(Float16{})
                               : function(BFloat16{});
  }
};

}  // namespace seqfuse::gpu::ssd::single_pass
