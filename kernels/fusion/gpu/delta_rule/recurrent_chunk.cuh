// Runs a chunk whose operands overflow or are not finite token by token in float32, from the raw
// tiles. The whole block calls these.
//
// They stay out of line and get the state through local memory, so that they take no registers from
// the usual branch.
#pragma once

#include "kernels/funcs/core/reduce.cuh"
#include "kernels/fusion/gpu/delta_rule/chunk.cuh"
#include "kernels/fusion/gpu/delta_rule/key_grads.cuh"

namespace seqfuse::gpu::rwkv7 {

template <typename S>
using RowFloats = float[S::kSliceRows];

template <typename S>
struct RecurrentChunk {
  using T = typename S::T;
  using Floats = float[kChunk][S::kKeys];

  Tiles<S> tiles;
  Floats* scratch;  // d, and u; they take the scaled tiles' place
  DecayForm decay;
  bool wide_w;
  float scale;

  __device__ RecurrentChunk(const Block<S>& block, Tiles<S> tiles, ChunkMemory<S>& memory)
      : tiles(tiles),
        scratch(reinterpret_cast<Floats*>(memory.scaled)),
        decay(block.p.decay),
        wide_w(block.HasWideW()),
        scale(block.p.scale) {}

  __device__ T& At(int tile, int t, int channel) const {
    return tile == kV || tile == kY ? tiles.Value(tile).template At<T>(t, channel)
                                    : tiles.Key(tile).template At<T>(t, channel);
  }

  __device__ DecayAt<float> DecayOf(int t, int channel) const {
    return {decay, wide_w ? tiles.WideW(t, channel) : float(At(kW, t, channel))};
  }

  __device__ void FindDecays() const {
    for (int at = threadIdx.x; at < kChunk * S::kKeys; at += blockDim.x) {
      scratch[0][at / S::kKeys][at % S::kKeys] = DecayOf(at / S::kKeys, at % S::kKeys).value;
    }
    __syncthreads();
  }
};

// A warp's rows of the state, without kScale. A float2 has a value for each of a lane's two rows.
template <typename S>
struct RecurrentRows {
  typename S::State state;

  __device__ static int Row() { return 16 * WarpIndex() + Accumulator::Row(0); }

  template <typename From>
  __device__ static float2 Get(const From& from) {
    return {from(Row()), from(Row() + 8)};
  }

  template <typename To>
  __device__ static void Put(float2 values, const To& to) {
    if (LaneIndex() % 4 == 0) {
      to(Row(), values.x);
      to(Row() + 8, values.y);
    }
  }

  // Calls `action(upper value, lower value, column)`.
  template <typename Action>
  __device__ void ForColumns(const Action& action) {
#pragma unroll
    for (int at = 0; at < S::kKeys / 4; ++at) {
      const int i = at % 2 + at / 2 % 2 * 4;
      action(state.tiles[at / 4][i], state.tiles[at / 4][i + 2],
             at / 4 * 16 + Accumulator::Column(i));
    }
  }

  __device__ float2 Dot(const RecurrentChunk<S>& chunk, int input, int t) {
    float2 sums{};
    ForColumns([&](float upper, float lower, int column) {
      const float x = chunk.At(input, t, column);
      sums.x += upper * x;
      sums.y += lower * x;
    });
    return {GroupSum(sums.x, 4), GroupSum(sums.y, 4)};
  }

  __device__ void Add(float2 factors, const RecurrentChunk<S>& chunk, int input, int t) {
    ForColumns([&](float& upper, float& lower, int column) {
      const float x = chunk.At(input, t, column);
      upper += factors.x * x;
      lower += factors.y * x;
    });
  }

  __device__ void Decay(const RecurrentChunk<S>& chunk, int t) {
    ForColumns([&](float& upper, float& lower, int column) {
      upper *= chunk.scratch[0][t][column];
      lower *= chunk.scratch[0][t][column];
    });
  }

  // Calls `run(rows)` on a copy of `held`, which is the state times `scale`.
  template <typename Run>
  __device__ __forceinline__ static void WithCopy(typename S::State& held, float scale,
                                                  const Run& run) {
    RecurrentRows rows;
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) rows.state[i] = held[i] * (1 / scale);
    run(rows);
#pragma unroll
    for (int i = 0; i < S::kKeys / 2; ++i) held[i] = rows.state[i] * scale;
  }
};

// Leaves u in the scratch, and y in its tile if that has memory.
template <typename S>
__device__ __noinline__ void RecurrentForward(RecurrentChunk<S> chunk, RecurrentRows<S>& copy,
                                              typename S::ValueTile y) {
  using T = typename S::T;
  chunk.FindDecays();
  RecurrentRows<S> rows = copy;
#pragma unroll 1
  for (int t = 0; t < kChunk; ++t) {
    const float2 u = rows.Dot(chunk, kA, t);
    rows.Put(u, [&](int row, float value) { chunk.scratch[1][t][row] = value; });
    rows.Decay(chunk, t);
    rows.Add(u, chunk, kB, t);
    rows.Add(rows.Get([&](int row) -> float { return chunk.At(kV, t, row); }), chunk, kK, t);
    if (!y.memory) continue;
    rows.Put(rows.Dot(chunk, kR, t),
             [&](int row, float value) { y.template At<T>(t, row) = T(chunk.scale * value); });
  }
  copy = rows;
}

// After RecurrentForward, takes the state's gradient back through the chunk, and leaves du and dv.
template <typename S>
__device__ __noinline__ void RecurrentBackward(RecurrentChunk<S> chunk, RecurrentRows<S>& copy,
                                               RowFloats<S>* du, typename S::ValueTile dv) {
  using T = typename S::T;
  RecurrentRows<S> rows = copy;
#pragma unroll 1
  for (int t = kChunk - 1; t >= 0; --t) {
    rows.Add(rows.Get([&](int row) { return chunk.scale * chunk.At(kY, t, row); }), chunk, kR, t);
    const float2 grads = rows.Dot(chunk, kB, t);
    rows.Put(grads, [&](int row, float value) { du[t][row] = value; });
    rows.Put(rows.Dot(chunk, kK, t),
             [&](int row, float value) { dv.template At<T>(t, row) = T(value); });
    rows.Decay(chunk, t);
    rows.Add(grads, chunk, kA, t);
  }
  copy = rows;
}

// Two threads share a column.
template <typename S>
__device__ __forceinline__ void FindColumnGrads(const RecurrentChunk<S>& chunk,
                                                const RowFloats<S>* du, typename S::KeyTile states,
                                                typename S::KeyTile grads, int column) {
  using T = typename S::T;
  KeyGrads key;
#pragma unroll
  for (int i = 0; i < kKeyInputs * kChunk; ++i) {
    const int input = i / kChunk, t = i % kChunk;
    key.inputs[input][t] =
        input == kW ? chunk.scratch[0][t][column] : float(chunk.At(input, t, column));
  }
#pragma unroll 1
  for (int row = threadIdx.x % 2; row < S::kSliceRows; row += 2) {
    const float state = (states + row / 16).template At<T>(row % 16, column);
    const float grad = (grads + row / 16).template At<T>(row % 16, column);
    key.AddRow(state * Range<T>::kScale, grad * (1 / Range<T>::kScale), [&](int t) {
      return RowTerms{chunk.scratch[1][t][row], chunk.At(kV, t, row), du[t][row],
                      chunk.scale * chunk.At(kY, t, row)};
    });
  }
  key.JoinPair();
  __syncwarp();
  if (threadIdx.x % 2) return;
#pragma unroll
  for (int i = 0; i < kKeyInputs * kChunk; ++i) {
    const int input = i / kChunk, t = i % kChunk;
    if (input == kW) {
      chunk.scratch[0][t][column] = key.grads[kW][t];
    } else {
      chunk.At(input, t, column) = T(key.grads[input][t]);
    }
  }
#pragma unroll 1
  for (int t = 0; t < kChunk; ++t) {
    const float grad = chunk.scratch[0][t][column] * chunk.DecayOf(t, column).slope;
    if (chunk.wide_w) {
      chunk.tiles.WideW(t, column) = grad;
    } else {
      chunk.At(kW, t, column) = T(grad);
    }
  }
}

// After those, replaces r, w, k, a and b by their gradients. `states` has the state before the
// chunk and `grads` its gradient after it, both scaled.
template <typename S>
__device__ __noinline__ void RecurrentKeyGrads(RecurrentChunk<S> chunk, const RowFloats<S>* du,
                                               typename S::KeyTile states,
                                               typename S::KeyTile grads) {
  __syncthreads();
#pragma unroll 1
  for (int first = 0; first < S::kKeys; first += S::kSliceRows)
    FindColumnGrads(chunk, du, states, grads, first + threadIdx.x / 2);
}

}  // namespace seqfuse::gpu::rwkv7
