// The gated delta rule token by token, in float32, for any dtype, layout and head size.
//
// The rows of a state never meet, so a warp runs one, forward and for the backward pass also in
// reverse. That leaves w and z, given which the columns never meet either. So a warp then runs one
// column, and finds the gradients of its key channel.
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/fusion/common/gated_delta/recurrence.h"
#include "kernels/fusion/gpu/gated_delta/launch.h"

namespace seqfuse::gpu::gated_delta {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kInterval = 16;  // tokens between a column's checkpoints

// One key channel of a token. q has the scale. A masked token is one that changes nothing.
struct alignas(16) Channel {
  float q, k;
  Decay<float> decay;
};

// One value channel of a token.
struct RowTerms {
  float w, dy, z;
};

// The arrays start with [batch_size, seq_len, heads].
struct Params {
  Problem problem;
  Spans spans;
  Channel* channels;
  float* betas;

  // For the backward pass.
  RowTerms* terms;
  float* log_decay_grads;  // for each key channel, even if the head has one decay
  float* checkpoints;      // [slots, heads, key_dim, kWarpSize]
  InnerGrads<float> inner;

  __device__ int64_t IndexOf(const Coord& coord) const {
    return (coord.batch * problem.seq_len + coord.step) * problem.heads + coord.head;
  }
};

__device__ int Lane() { return threadIdx.x % kWarpSize; }
__device__ int64_t WarpIndex() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize; }

// A warp for each token and head.
__global__ void __launch_bounds__(kThreads)
    PrepareTokens(const __grid_constant__ Params params, int64_t warps) {
  const Problem& p = params.problem;
  const int64_t at = WarpIndex(), token = at / p.heads;
  if (at >= warps) return;
  const Coord coord{token / p.seq_len, token % p.seq_len, at % p.heads}, keys = p.OfKeys(coord);
  const auto factor_of = [&](const TokenView& view) {
    float squares = 0;
    for (int i = Lane(); i < p.key_dim; i += kWarpSize) {
      const float x = view.Load<float>(keys, i);
      squares += x * x;
    }
    return NormFactor(p, GroupSum(squares));
  };
  const float q_factor = float(p.scale) * factor_of(p.in.q), k_factor = factor_of(p.in.k);
  const float rate = RateAt<float>(p, coord);
  const bool kept = p.mask.Keeps(coord.batch, coord.step);
  for (int i = Lane(); i < p.key_dim; i += kWarpSize) {
    const Channel channel{q_factor * p.in.q.Load<float>(keys, i),
                          k_factor * p.in.k.Load<float>(keys, i),
                          Decay<float>::Of(LogDecayAt(p, coord, i, rate).value)};
    params.channels[at * p.key_dim + i] = kept ? channel : Channel{0, 0, {1, 0}};
  }
  if (Lane() == 0) params.betas[at] = kept ? BetaAt<float>(p, coord).value : 0;
}

// A warp for each sequence, head and row. The row is in shared memory, where a lane keeps to its
// own columns. In reverse it is the state's gradient.
template <bool kReverse>
__global__ void __launch_bounds__(kThreads)
    RunRows(const __grid_constant__ Params params, int64_t warps) {
  const Problem& p = params.problem;
  if (WarpIndex() >= warps) return;
  const int64_t row = WarpIndex() % p.value_dim, task = WarpIndex() / p.value_dim;
  const Span span = params.spans.Whole(task / p.heads);
  const int64_t head = task % p.heads;
  const int keys = p.key_dim;
  float* state = reinterpret_cast<float*>(DynamicShared()) + threadIdx.x / kWarpSize * keys;
  const StateView& source = kReverse ? p.last : p.initial;
  for (int i = Lane(); i < keys; i += kWarpSize)
    state[i] = params.spans.NanIfInvalid() + source.Load<float>(span.sequence, head, row, i);
  const auto store = [&](const StateView& to, int64_t sequence) {
    for (int i = Lane(); i < keys; i += kWarpSize) to.Store(sequence, head, row, i, state[i]);
  };

  for (int64_t done = 0; done < span.end - span.begin; ++done) {
    const Coord coord{span.batch, kReverse ? span.end - 1 - done : span.begin + done, head};
    const int64_t at = params.IndexOf(coord);
    const Channel* channels = params.channels + at * keys;
    const bool live = p.mask.Keeps(coord.batch, coord.step);
    const float input = live ? (kReverse ? p.y : p.in.v).Load<float>(coord, row) : 0;
    float sum = 0, result = 0;
    if constexpr (kReverse) {
      for (int i = Lane(); i < keys; i += kWarpSize) {
        state[i] += input * channels[i].q;
        sum += state[i] * channels[i].k;
      }
      const float z = GroupSum(sum);
      result = params.betas[at] * z;
      for (int i = Lane(); i < keys; i += kWarpSize) {
        const Channel c = channels[i];
        state[i] = c.decay.MultiplyAdd(state[i], -result * c.decay.Value() * c.k);
      }
      if (Lane() == 0) {
        params.terms[at * p.value_dim + row].dy = input;
        params.terms[at * p.value_dim + row].z = z;
      }
    } else {
      for (int i = Lane(); i < keys; i += kWarpSize) {
        const Channel c = channels[i];
        sum += state[i] * c.decay.Value() * c.k;
      }
      const float w = input - GroupSum(sum), update = params.betas[at] * w;
      for (int i = Lane(); i < keys; i += kWarpSize) {
        const Channel c = channels[i];
        state[i] = c.decay.MultiplyAdd(state[i], update * c.k);
        result += state[i] * c.q;
      }
      if (p.backward) {
        if (Lane() == 0) params.terms[at * p.value_dim + row].w = w;
        continue;
      }
      result = GroupSum(result);
      if (p.rows.StoresOnTheWay()) store(p.snapshots, p.rows.After(span, coord.step));
    }
    if (Lane() == 0) (kReverse ? p.grads.v : p.y).Store(coord, row, live ? result : 0);
  }

  if (kReverse || !p.backward) store(kReverse ? p.initial_grad : p.last, span.sequence);
}

// A warp for each sequence, head and column. It takes 32 rows at a time, and adds up their sums.
__global__ void __launch_bounds__(kThreads)
    RunColumns(const __grid_constant__ Params params, int64_t warps) {
  const Problem& p = params.problem;
  if (WarpIndex() >= warps) return;
  const int64_t column = WarpIndex() % p.key_dim, task = WarpIndex() / p.key_dim;
  const Span span = params.spans.Whole(task / p.heads);
  const int64_t head = task % p.heads, chunks = CeilDiv(span.end - span.begin, kInterval);
  const auto checkpoint = [&](int64_t chunk) -> float& {
    const int64_t slot = params.spans.FirstSlot(span.sequence, kInterval) + chunk;
    return params.checkpoints[((slot * p.heads + head) * p.key_dim + column) * kWarpSize + Lane()];
  };
  const auto index_of = [&](int64_t step) { return params.IndexOf({span.batch, step, head}); };
  __shared__ float recent[kInterval + 1][kThreads];

  for (int64_t row = Lane(); row - Lane() < p.value_dim; row += kWarpSize) {
    const bool has_row = row < p.value_dim;
    const auto terms_at = [&](int64_t at) {
      return has_row ? params.terms[at * p.value_dim + row] : RowTerms{};
    };
    // Leaves the states before and after each token in `recent`, and returns the tokens' number.
    const auto run_chunk = [&](int64_t chunk) {
      float state = recent[0][threadIdx.x] = checkpoint(chunk);
      int t = 0;
      for (int64_t step = span.begin + chunk * kInterval; t < kInterval && step < span.end;
           ++step) {
        const int64_t at = index_of(step);
        const Channel c = params.channels[at * p.key_dim + column];
        state = c.decay.MultiplyAdd(state, params.betas[at] * terms_at(at).w * c.k);
        recent[++t][threadIdx.x] = state;
      }
      return t;
    };
    const auto add = [&](float& total, float term) {
      term = GroupSum(term);
      if (Lane() == 0) total = row == 0 ? term : total + term;
    };

    checkpoint(0) = has_row ? p.initial.Load<float>(span.sequence, head, row, column) : 0;
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      checkpoint(chunk) = recent[run_chunk(chunk - 1)][threadIdx.x];
    }
    float grad = has_row ? p.last.Load<float>(span.sequence, head, row, column) : 0;
    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      for (int t = run_chunk(chunk) - 1; t >= 0; --t) {
        const int64_t at = index_of(span.begin + chunk * kInterval + t);
        const int64_t own = at * p.key_dim + column;
        const Channel c = params.channels[own];
        const RowTerms terms = terms_at(at);
        const float beta = params.betas[at], before = recent[t][threadIdx.x];
        const float decayed_dv = c.decay.Value() * beta * terms.z;
        grad += terms.dy * c.q;
        add(params.inner.q[own], float(p.scale) * recent[t + 1][threadIdx.x] * terms.dy);
        add(params.inner.k[own], beta * grad * terms.w - before * decayed_dv);
        grad = c.decay.MultiplyAdd(grad, -decayed_dv * c.k);
        add(params.log_decay_grads[own], grad * before);
      }
    }
  }
}

// A thread for each token and key head.
__global__ void __launch_bounds__(kThreads)
    FinishTokens(const __grid_constant__ Params params, int64_t threads) {
  const Problem& p = params.problem;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= threads) return;
  for (int64_t at = index * p.HeadsPerKey(); at < (index + 1) * p.HeadsPerKey(); ++at) {
    float beta_grad = 0, log_decay_grad = 0;
    for (int64_t i = at * p.value_dim; i < (at + 1) * p.value_dim; ++i) {
      beta_grad += params.terms[i].z * params.terms[i].w;
    }
    params.inner.beta[at] = beta_grad;
    if (p.per_channel) continue;
    for (int i = 0; i < p.key_dim; ++i)
      log_decay_grad += params.log_decay_grads[at * p.key_dim + i];
    params.inner.log_decay[at] = log_decay_grad;
  }
  params.inner.Finish(p, params.spans, index);
}

}  // namespace

void RunRecurrent(Context& context, const Problem& p, const Spans& spans) {
  const int64_t tokens = p.batch_size * p.seq_len, count = tokens * p.heads;
  Params params{p, spans, context.Workspace<Channel>(count * p.key_dim),
                context.Workspace<float>(count)};
  if (p.backward) {
    params.terms = context.Workspace<RowTerms>(count * p.value_dim);
    params.inner = InnerGrads<float>::Allocate(context, p);
    params.log_decay_grads =
        p.per_channel ? params.inner.log_decay : context.Workspace<float>(count * p.key_dim);
    params.checkpoints =
        context.Workspace<float>(spans.Slots(kInterval) * p.heads * p.key_dim * kWarpSize);
  }
  const auto launch = [&](auto kernel, int64_t tasks, int per_block, size_t shared_bytes = 0) {
    if (tasks == 0) return;
    Launch(context, kernel, {GridOf(CeilDiv(tasks, per_block)), dim3(kThreads), shared_bytes},
           params, tasks);
  };
  const size_t row_bytes = kWarps * p.key_dim * sizeof(float);
  launch(PrepareTokens, count, kWarps);
  launch(RunRows<false>, spans.count * p.heads * p.value_dim, kWarps, row_bytes);
  if (!p.backward) return;
  launch(RunRows<true>, spans.count * p.heads * p.value_dim, kWarps, row_bytes);
  if (p.summarises) return;
  launch(RunColumns, spans.count * p.heads * p.key_dim, kWarps);
  launch(FinishTokens, tokens * p.key_heads, kThreads);
  const auto sum = [&](const float* terms, int64_t channels, const TokenView& grad) {
    if (grad) SumPartials(context, terms, tokens, p.heads * channels, SumTargets<1>{{grad.values}});
  };
  sum(params.inner.beta, 1, p.grads.a_log);
  sum(params.inner.log_decay, p.GateDim(), p.grads.dt_bias);
}

}  // namespace seqfuse::gpu::gated_delta
