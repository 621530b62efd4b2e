// The generalized delta rule token by token, in float32, for any dtype, layout and head size.
//
// A few lanes hold each row of the state in registers, and the block stages the tokens in shared
// memory. The backward pass runs that kernel forward and then in reverse, which leaves each row's
// terms and checkpoints of the state and its gradient. key_grads.cuh turns those into the rest.
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/funcs/tile/row_part.cuh"
#include "kernels/fusion/gpu/delta_rule/key_grads.cuh"
#include "kernels/fusion/gpu/rwkv7/launch.h"

namespace seqfuse::gpu::rwkv7 {
namespace {

constexpr int kThreads = 128;

// A token's vectors in shared memory: the inputs, with d's rest in w's place, and then its whole.
constexpr int kWhole = kKeyInputs, kVectors = kKeyInputs + 1;

struct Params {
  Problem problem;
  Spans spans;
  int lanes;  // of a row
  int stage;  // the tokens in shared memory, which divide a chunk

  // For the backward pass, by the slots of chunks: [slots, heads, value_dim, key_dim] before and
  // after each chunk, and [slots, heads, kChunk, value_dim].
  float *states, *grads;
  RowTerms* terms;
};

// A masked token is one that changes nothing.
__device__ float KeyInput(const Problem& p, int input, const Coord& coord, int channel, bool live) {
  return live ? p.inputs[input].Load<float>(coord, channel) : 0;
}

__device__ DecayAt<float> DecayOf(const Problem& p, float w, bool live) {
  return {live ? p.decay : DecayForm::kLog, w};
}

// The grid is [sequences * heads * blocks of rows].
template <int kColumns, bool kReverse>
__global__ void __launch_bounds__(kThreads) RunRows(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const int block_rows = kThreads / params.lanes, pitch = kColumns * params.lanes;
  const int64_t row_blocks = CeilDiv(p.value_dim, block_rows), task = blockIdx.x / row_blocks;
  const int64_t head = task % p.heads, first_row = blockIdx.x % row_blocks * block_rows;
  const Span span = params.spans.Whole(task / p.heads);
  const int local_row = threadIdx.x / params.lanes;
  const int64_t row = first_row + local_row;
  RowPart<kColumns> state{{}, int(threadIdx.x % params.lanes), params.lanes};
  const bool has_row = row < p.value_dim, writes = has_row && state.lane == 0;
  const auto for_columns = [&](const auto& action) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (has_row && state.Column(i) < p.key_dim) action(state.values[i], state.Column(i));
    }
  };
  const auto store = [&](const StateView& to, int64_t sequence) {
    if (to.PlaceOf(sequence) < 0) return;
    for_columns([&](float value, int column) { to.Store(sequence, head, row, column, value); });
  };
  const StateView& source = kReverse ? p.last : p.initial;
  for_columns([&](float& value, int column) {
    value = params.spans.NanIfInvalid() + source.Load<float>(span.sequence, head, row, column);
  });

  // [stage][kVectors][pitch], then [stage][block_rows] of v, or in reverse of dy.
  float* vectors = reinterpret_cast<float*>(DynamicShared());
  float* scalars = vectors + params.stage * kVectors * pitch;
  const auto is_live = [&](int64_t step) {
    return step < span.end && p.mask.Keeps(span.batch, step);
  };
  const int64_t stages = CeilDiv(span.end - span.begin, kChunk) * (kChunk / params.stage);
  const int64_t first_slot = params.spans.FirstSlot(span.sequence, kChunk);
  for (int64_t done = 0; done < stages; ++done) {
    const int64_t offset = (kReverse ? stages - 1 - done : done) * params.stage;
    const int64_t first = span.begin + offset;
    const int64_t chunk = (first_slot + offset / kChunk) * p.heads + head;
    if (p.backward && done % (kChunk / params.stage) == 0) {
      float* to =
          (kReverse ? params.grads : params.states) + (chunk * p.value_dim + row) * p.key_dim;
      for_columns([&](float value, int column) { to[column] = value; });
    }

    __syncthreads();
    for (int at = threadIdx.x; at < params.stage * pitch; at += kThreads) {
      const int t = at / pitch, column = at % pitch;
      const bool live = column < p.key_dim && is_live(first + t);
      float read[kVectors];
#pragma unroll
      for (int input = 0; input < kKeyInputs; ++input) {
        read[input] = KeyInput(p, input, {span.batch, first + t, head}, column, live);
      }
      const Decay<float> decay = DecayOf(p, read[kW], live).Parts();
      read[kWhole] = decay.whole;
      read[kW] = decay.rest;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors[(t * kVectors + i) * pitch + column] = read[i];
    }
    for (int at = threadIdx.x; at < params.stage * block_rows; at += kThreads) {
      const Coord coord{span.batch, first + at / block_rows, head};
      const int64_t channel = first_row + at % block_rows;
      const bool live = channel < p.value_dim && is_live(coord.step);
      scalars[at] = live ? (kReverse ? p.y : p.inputs[kV]).Load<float>(coord, channel) : 0;
    }
    __syncthreads();

    const int count =
        p.backward || span.end - first > params.stage ? params.stage : span.end - first;
    for (int i = 0; i < count; ++i) {
      const int t = kReverse ? count - 1 - i : i;
      const auto vector = [&](int input) { return vectors + (t * kVectors + input) * pitch; };
      const float scalar = scalars[t * block_rows + local_row];
      RowTerms* terms = params.terms + (chunk * kChunk + (offset + t) % kChunk) * p.value_dim + row;
      float result;
      if constexpr (kReverse) {
        const float dy = float(p.scale) * scalar;
        state.Add(dy, vector(kR));
        const float du = state.Dot(vector(kB));
        result = state.Dot(vector(kK));
        state.Multiply(vector(kWhole), vector(kW));
        state.Add(du, vector(kA));
        if (writes) {
          terms->du = du;
          terms->dy = dy;
        }
      } else {
        const float u = state.Dot(vector(kA));
        state.Multiply(vector(kWhole), vector(kW));
        state.Add(u, vector(kB));
        state.Add(scalar, vector(kK));
        if (p.backward) {
          if (writes) {
            terms->u = u;
            terms->v = scalar;
          }
          continue;
        }
        result = float(p.scale) * state.Dot(vector(kR));
        if (p.rows.StoresOnTheWay()) store(p.snapshots, p.rows.After(span, first + t));
      }
      if (!writes || first + t >= span.end) continue;
      (kReverse ? p.grads[kV] : p.y)
          .Store({span.batch, first + t, head}, row, is_live(first + t) ? result : 0);
    }
  }

  if (kReverse || !p.backward) store(kReverse ? p.initial_grad : p.last, span.sequence);
}

// The grid is [slots * heads, blocks of columns].
__global__ void __launch_bounds__(kThreads) FindKeyGrads(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const int64_t chunk = blockIdx.x, head = chunk % p.heads;
  const Span span = params.spans.AtSlot(chunk / p.heads, kChunk);
  if (span.begin >= span.end) return;
  const int column = (blockIdx.y * kThreads + threadIdx.x) / 2;
  const auto is_live = [&](int t) {
    return column < p.key_dim && span.begin + t < span.end &&
           p.mask.Keeps(span.batch, span.begin + t);
  };
  __shared__ float passing[kKeyInputs * kChunk][kThreads / 2];  // so that only copies are unrolled
  const int own = threadIdx.x / 2;
  for (int i = threadIdx.x % 2; i < kKeyInputs * kChunk; i += 2) {
    const int t = i % kChunk;
    const float value =
        KeyInput(p, i / kChunk, {span.batch, span.begin + t, head}, column, is_live(t));
    passing[i][own] = i / kChunk == kW ? DecayOf(p, value, is_live(t)).value : value;
  }
  __syncwarp();
  KeyGrads key;
#pragma unroll
  for (int i = 0; i < kKeyInputs * kChunk; ++i)
    key.inputs[i / kChunk][i % kChunk] = passing[i][own];
  for (int64_t row = threadIdx.x % 2; row < p.value_dim && column < p.key_dim; row += 2) {
    const int64_t at = (chunk * p.value_dim + row) * p.key_dim + column;
    const RowTerms* terms = params.terms + chunk * kChunk * p.value_dim + row;
    key.AddRow(params.states[at], params.grads[at], [&](int t) { return terms[t * p.value_dim]; });
  }
  key.JoinPair();
  __syncwarp();
  if (threadIdx.x % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kKeyInputs * kChunk; ++i)
      passing[i][own] = key.grads[i / kChunk][i % kChunk];
  }
  __syncwarp();
  for (int i = threadIdx.x % 2; i < kKeyInputs * kChunk && column < p.key_dim; i += 2) {
    const int input = i / kChunk, t = i % kChunk;
    const Coord coord{span.batch, span.begin + t, head};
    if (coord.step >= span.end) continue;
    float grad = passing[i][own];
    if (input == kW) grad *= DecayAt<float>(p.decay, p.inputs[kW].Load<float>(coord, column)).slope;
    p.grads[input].Store(coord, column, is_live(t) ? grad : 0);
  }
}

template <int kColumns>
void LaunchAll(Context& context, const Problem& p, const Spans& spans) {
  Params params{p, spans, NextPowerOfTwo(CeilDiv(p.key_dim, kColumns))};
  const int pitch = kColumns * params.lanes, block_rows = kThreads / params.lanes;
  params.stage = std::clamp(1024 / pitch, 1, kChunk);
  const int64_t chunks = spans.Slots(kChunk) * p.heads;
  if (p.backward) {
    params.states = context.Workspace<float>(chunks * p.StateSize());
    params.grads = context.Workspace<float>(chunks * p.StateSize());
    params.terms = context.Workspace<RowTerms>(chunks * kChunk * p.value_dim);
  }
  const LaunchShape shape{GridOf(spans.count * p.heads * CeilDiv(p.value_dim, block_rows)),
                          dim3(kThreads),
                          params.stage * (kVectors * pitch + block_rows) * sizeof(float)};
  Launch(context, RunRows<kColumns, false>, shape, params);
  if (!p.backward) return;
  Launch(context, RunRows<kColumns, true>, shape, params);
  if (p.summarises) return;
  Launch(context, FindKeyGrads, {GridOf(chunks, CeilDiv(2 * p.key_dim, kThreads)), dim3(kThreads)},
         params);
}

}  // namespace

void RunRecurrent(Context& context, const Problem& problem, const Spans& spans) {
  constexpr int kFew = 16, kMany = kLargestKeyDim / kWarpSize;
  (problem.key_dim <= kFew * kWarpSize ? LaunchAll<kFew> : LaunchAll<kMany>)(context, problem,
                                                                             spans);
}

}  // namespace seqfuse::gpu::rwkv7
