// Chains summaries on the CPU, where a task is one row of a head's state.
#include "kernels/funcs/core/parallel.h"
#include "kernels/fusion/common/chain/problem.h"

namespace seqfuse::cpu {
namespace {

using chain::Problem;

template <typename Acc>
void ChainRow(const Problem& p, int64_t task, Acc* values) {
  const int64_t row = task % p.value_dim, head = task / p.value_dim % p.heads;
  const int64_t batch = task / p.value_dim / p.heads;
  Acc* next = values + p.key_dim;
  std::fill_n(values, p.key_dim, 0);
  p.ForEachStretch([&](int64_t stretch, bool is_first) {
    const StateView added = p.states[stretch], map = p.transitions[stretch];
    for (int64_t j = 0; j < p.key_dim; ++j) next[j] = added.At<Acc>(batch, head, row, j);
    for (int64_t i = 0; !is_first && i < p.key_dim; ++i) {
      for (int64_t j = 0; j < p.key_dim; ++j) next[j] += values[i] * map.At<Acc>(batch, head, i, j);
    }
    std::swap(values, next);
  });
  for (int64_t j = 0; j < p.key_dim; ++j) p.out.s.At<Acc>(batch, head, row, j) = values[j];
}

template <typename Acc>
void RunIn(Context& context, const Problem& p) {
  ParallelForWithScratch<Acc>(context, p.batch_size * p.heads * p.value_dim, 2 * p.key_dim,
                              [&](int64_t task, Acc* scratch) {
                                if (p.has_matrices) return ChainRow(p, task, scratch);
                                for (int64_t pair = 0; pair < p.Pairs(); ++pair)
                                  chain::ChainPair<Acc>(p, task * p.Pairs() + pair);
                              });
}

void RunChain(Context& context, const Problem& p) {
  p.dtype == DType::kFloat64 ? RunIn<double>(context, p) : RunIn<float>(context, p);
}

}  // namespace

SEQFUSE_DEFINE_KERNEL(ChainSummaries, RunChain, chain::Describe)

}  // namespace seqfuse::cpu
