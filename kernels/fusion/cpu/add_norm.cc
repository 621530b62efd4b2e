// The residual addition and its norm on the CPU. A task takes a stretch of rows.
#include "kernels/fusion/common/norm/add_norm.h"

#include <cmath>

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/mean.h"
#include "kernels/funcs/core/parallel.h"

namespace seqfuse::cpu {
namespace {

using add_norm::Problem;

constexpr int64_t kMostTasks = 64;     // it is fixed, and with it the order of the sums
constexpr int64_t kLeastWork = 16384;  // elements that are worth a task
constexpr int kScratchRows = 3;

// Replaces the total by c, and returns rstd.
template <typename Acc>
Acc Centre(const Problem& p, Acc* __restrict total, Acc* __restrict terms) {
  const Acc mean = p.rms ? 0 : Mean(total, p.channels);
  for (int64_t c = 0; c < p.channels; ++c) {
    total[c] -= mean;
    terms[c] = total[c] * total[c];
  }
  return 1 / std::sqrt(Mean(terms, p.channels) + Acc(p.eps));
}

template <typename Acc>
SEQFUSE_VECTORISED void Forward(const Problem& p, int64_t row, const Acc* weight, const Acc* bias,
                                Acc* scratch) {
  const int64_t channels = p.channels, first = row * channels;
  const TokenView totals{p.total, 0, 0, 0, 1};
  Acc *total = scratch, *x = total + channels;
  p.Row(add_norm::kX, row).LoadRow({}, 0, channels, x);
  p.Row(add_norm::kResidual, row).LoadRow({}, 0, channels, total);
  for (int64_t c = 0; c < channels; ++c) total[c] += x[c];
  totals.StoreRow({}, first, channels, total);
  totals.LoadRow({}, first, channels, total);
  const Acc rstd = Centre(p, total, x);
  for (int64_t c = 0; c < channels; ++c) x[c] = total[c] * rstd * weight[c] + bias[c];
  TokenView{p.out}.StoreRow({}, first, channels, x);
}

// `sums` has the weight's gradient and then the bias's.
template <typename Acc>
SEQFUSE_VECTORISED void Backward(const Problem& p, int64_t row, const Acc* weight, Acc* scratch,
                                 Acc* __restrict sums) {
  const int64_t channels = p.channels;
  Acc *centred = scratch, *grad = centred + channels, *terms = grad + channels;
  p.Row(add_norm::kTotal, row).LoadRow({}, 0, channels, centred);
  p.Row(add_norm::kOutGrad, row).LoadRow({}, 0, channels, grad);
  const Acc rstd = Centre(p, centred, terms);
  for (int64_t c = 0; c < channels; ++c) {
    sums[c] += grad[c] * centred[c] * rstd;
    sums[channels + c] += grad[c];
    grad[c] *= weight[c];
    terms[c] = grad[c] * centred[c];
  }
  const Acc mean = p.rms ? 0 : Mean(grad, channels), along = Mean(terms, channels) * rstd * rstd;
  p.Row(add_norm::kTotalGrad, row).LoadRow({}, 0, channels, terms);
  for (int64_t c = 0; c < channels; ++c) terms[c] += rstd * (grad[c] - mean - centred[c] * along);
  for (const FloatPointer& target : {p.out, p.total})
    TokenView{target}.StoreRow({}, row * channels, channels, terms);
}

template <typename Acc>
void RunIn(Context& context, const Problem& p) {
  const int64_t tasks = std::min({p.rows, CeilDiv(p.rows * p.channels, kLeastWork), kMostTasks});
  const int64_t pitch = 2 * p.channels, sums = p.backward ? tasks * pitch : 0;
  Acc* weight = context.Workspace<Acc>(pitch + sums);
  Acc *bias = weight + p.channels, *partials = weight + pitch;
  p.weight.LoadRow({}, 0, p.channels, weight);
  p.bias.LoadRow({}, 0, p.channels, bias);
  std::fill_n(partials, sums, 0);
  ParallelForWithScratch<Acc>(
      context, tasks, kScratchRows * p.channels, [&](int64_t task, Acc* scratch) {
        for (int64_t row = p.rows * task / tasks; row < p.rows * (task + 1) / tasks; ++row) {
          p.backward ? Backward(p, row, weight, scratch, partials + task * pitch)
                     : Forward(p, row, weight, bias, scratch);
        }
      });
  SumRows(partials, tasks, pitch, p.channels, p.weight_grad);
  SumRows(partials + p.channels, tasks, pitch, p.channels, p.bias_grad);
}

void RunAddNorm(Context& context, const Problem& p) {
  if (p.channels > 0) (p.out.dtype == DType::kFloat64 ? RunIn<double> : RunIn<float>)(context, p);
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedAddNorm, RunAddNorm, add_norm::Describe)

}  // namespace seqfuse::cpu
