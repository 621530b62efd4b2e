// The gated RMS norm on the CPU. A task takes a stretch of rows.
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/mean.h"
#include "kernels/funcs/core/parallel.h"
#include "kernels/fusion/common/norm/element.h"
#include "kernels/fusion/common/norm/problem.h"

namespace seqfuse::cpu {
namespace {

using norm::Problem;

constexpr int64_t kMostTasks = 64;     // it is fixed, and with it the order of the sums
constexpr int64_t kLeastWork = 16384;  // elements that are worth a task
constexpr int kScratchRows = norm::kInputs + 1;

// It replaces x by the result, or x and the gate by their gradients. The options are constants, or
// else its loops would not vectorise.
template <typename Acc, bool kSilu, bool kNormBeforeGate>
void RunGroup(const Problem& p, const Acc* weight, Acc* __restrict x, Acc* __restrict gate,
              const Acc* out_grad, Acc* __restrict terms, Acc* __restrict weight_grad) {
  const int64_t size = p.group_size;
  const auto element = [&](int64_t c) {
    return norm::Element<Acc>(x[c], gate[c], kSilu, kNormBeforeGate);
  };
  for (int64_t c = 0; c < size; ++c) terms[c] = element(c).Square();
  const Acc rstd = 1 / std::sqrt(Mean(terms, size) + Acc(p.eps));
  if (!p.backward) {
    for (int64_t c = 0; c < size; ++c) x[c] = element(c).Gated() * rstd * weight[c];
    return;
  }
  for (int64_t c = 0; c < size; ++c) terms[c] = out_grad[c] * weight[c] * element(c).Gated();
  const Acc projection = Mean(terms, size) * rstd * rstd;
  for (int64_t c = 0; c < size; ++c) {
    const auto grads = element(c).Backward(out_grad[c], weight[c], rstd, projection);
    x[c] = grads.x;
    gate[c] = grads.gate;
    weight_grad[c] += grads.weight;
  }
}

template <typename Acc>
SEQFUSE_VECTORISED void RunRows(const Problem& p, int64_t begin, int64_t end, const Acc* weight,
                                Acc* scratch, Acc* weight_grad) {
  const int64_t channels = p.channels;
  Acc *x = scratch, *gate = x + channels, *out_grad = gate + channels, *terms = out_grad + channels;
  std::fill_n(weight_grad, channels, 0);
  for (int64_t row = begin; row < end; ++row) {
    p.Row(norm::kX, row).LoadRow({}, 0, channels, x);
    p.Row(norm::kGate, row).LoadRow({}, 0, channels, gate);
    if (p.backward) p.Row(norm::kOutGrad, row).LoadRow({}, 0, channels, out_grad);
    for (int64_t at = 0; at < channels; at += p.group_size) {
      const auto run = [&](auto silu, auto before) {
        RunGroup<Acc, silu, before>(p, weight + at, x + at, gate + at, out_grad + at, terms,
                                    weight_grad + at);
      };
      const auto run_with = [&](auto silu) {
        p.norm_before_gate ? run(silu, std::true_type{}) : run(silu, std::false_type{});
      };
      p.silu ? run_with(std::true_type{}) : run_with(std::false_type{});
    }
    TokenView{p.out}.StoreRow({}, row * channels, channels, x);
    if (p.backward) TokenView{p.gate_grad}.StoreRow({}, row * channels, channels, gate);
  }
}

template <typename Acc>
void RunIn(Context& context, const Problem& p) {
  const int64_t tasks = std::min({p.rows, CeilDiv(p.rows * p.channels, kLeastWork), kMostTasks});
  Acc* weight = context.Workspace<Acc>((1 + tasks) * p.channels);
  Acc* partials = weight + p.channels;
  p.weight.LoadRow({}, 0, p.channels, weight);
  ParallelForWithScratch<Acc>(context, tasks, kScratchRows * p.channels,
                              [&](int64_t task, Acc* scratch) {
                                RunRows(p, p.rows * task / tasks, p.rows * (task + 1) / tasks,
                                        weight, scratch, partials + task * p.channels);
                              });
  SumRows(partials, tasks, p.channels, p.channels, p.weight_grad);
}

void RunNorm(Context& context, const Problem& p) {
  if (p.channels > 0) (p.dtype == DType::kFloat64 ? RunIn<double> : RunIn<float>)(context, p);
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedGatedRmsNorm, RunNorm, norm::Describe)

}  // namespace seqfuse::cpu
