// The split of Mamba-3's projection on the CPU. A task takes a stretch of tokens.
#include "kernels/fusion/common/mamba3/split.h"

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/mean.h"
#include "kernels/funcs/core/parallel.h"

namespace seqfuse::cpu {
namespace {

using mamba3::SplitProblem;

constexpr int64_t kMostTasks = 64;  // it is fixed, and with it the order of the sums
constexpr int64_t kLeastTokens = 32;
constexpr int kScratchRows = 4;

// Of k or q, at a coord whose head is the group.
template <typename Acc>
SEQFUSE_VECTORISED void MapNorm(const SplitProblem& p, int which, const Coord& coord, Acc* x,
                                Acc* __restrict weight_grad) {
  const int64_t size = p.key_dim, start = p.NormStart(which, coord.head);
  Acc *weight = x + size, *grad = weight + size, *terms = grad + size;
  p.x.LoadRow(coord, start, size, x);
  p.weights[which].LoadRow({}, 0, size, weight);
  for (int64_t c = 0; c < size; ++c) terms[c] = x[c] * x[c];
  const Acc rstd = 1 / std::sqrt(Mean(terms, size) + Acc(p.eps));
  if (!p.backward) {
    for (int64_t c = 0; c < size; ++c) x[c] = x[c] * rstd * weight[c];
    return p.normed[which].StoreRow(coord, 0, size, x);
  }
  p.normed[which].LoadRow(coord, 0, size, grad);
  for (int64_t c = 0; c < size; ++c) {
    x[c] *= rstd;
    weight_grad[c] += grad[c] * x[c];
    terms[c] = grad[c] * weight[c] * x[c];
  }
  const Acc along = Mean(terms, size);
  for (int64_t c = 0; c < size; ++c) x[c] = rstd * (grad[c] * weight[c] - x[c] * along);
  p.x_grad.StoreRow(coord, start, size, x);
}

// Returns the gradient of dt_bias.
template <typename T>
AccumulatorOf<T> MapHead(const SplitProblem& p, const Coord& coord) {
  mamba3::Scalars<T> scalars = p.backward ? p.LoadGrads<T>(coord) : mamba3::Scalars<T>{};
  const auto bias_grad = p.MapScalars(p.backward, coord, p.LoadRaw<T>(coord), scalars);
  if (!p.backward) p.StoreOutputs(coord, scalars);
  return bias_grad;
}

template <typename T>
void RunIn(Context& context, const SplitProblem& p) {
  using Acc = AccumulatorOf<T>;
  const int64_t tokens = p.batch_size * p.seq_len, pitch = 2 * p.key_dim + p.heads;
  const int64_t tasks = std::min(CeilDiv(tokens, kLeastTokens), kMostTasks);
  Acc* partials = context.Workspace<Acc>(tasks * pitch);
  std::fill_n(partials, tasks * pitch, 0);
  ParallelForWithScratch<Acc>(
      context, tasks, kScratchRows * p.key_dim, [&](int64_t task, Acc* scratch) {
        Acc* sums = partials + task * pitch;
        for (int64_t token = tokens * task / tasks; token < tokens * (task + 1) / tasks; ++token) {
          const int64_t batch = token / p.seq_len, step = token % p.seq_len;
          for (int64_t i = 0; i < 2 * p.groups; ++i)
            MapNorm(p, i % 2, {batch, step, i / 2}, scratch, sums + i % 2 * p.key_dim);
          for (int64_t head = 0; head < p.heads; ++head)
            sums[2 * p.key_dim + head] += MapHead<T>(p, {batch, step, head});
          for (int64_t angle = 0; angle < p.angle_count; ++angle) {
            const Coord coord{batch, step, 0};
            p.StoreAngle<T>(p.backward, coord, angle, p.LoadAngle<T>(p.backward, coord, angle));
          }
        }
      });
  for (int which = 0; which < 2; ++which)
    SumRows(partials + which * p.key_dim, tasks, pitch, p.key_dim, p.weight_grads[which]);
  SumRows(partials + 2 * p.key_dim, tasks, pitch, p.heads, p.dt_bias_grad);
}

void RunSplit(Context& context, const SplitProblem& p) {
  DispatchFloating(p.dtype, [&](auto type) { RunIn<decltype(type)>(context, p); });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedMamba3Split, RunSplit, mamba3::Describe)

}  // namespace seqfuse::cpu
