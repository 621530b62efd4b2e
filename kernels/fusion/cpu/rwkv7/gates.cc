// RWKV-7's low-rank branches on the CPU. A task takes one branch of a few tokens.
#include "kernels/fusion/common/rwkv7/gates.h"

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/parallel.h"

namespace seqfuse::cpu {
namespace {

using rwkv7::GatesProblem;

constexpr int64_t kTokens = 8;

// out += x matrix, for `count` tokens whose rows are `pitch` apart. `row` is scratch.
template <typename Acc>
SEQFUSE_VECTORISED void AddProduct(const Acc* x, const TokenView& matrix, int64_t rows,
                                   int64_t columns, int64_t count, int64_t pitch,
                                   Acc* __restrict row, Acc* __restrict out) {
  for (int64_t i = 0; i < rows; ++i) {
    matrix.LoadRow({0, 0, i}, 0, columns, row);
    for (int64_t token = 0; token < count; ++token) {
      const Acc factor = x[token * pitch + i];
      for (int64_t c = 0; c < columns; ++c) out[token * pitch + c] += factor * row[c];
    }
  }
}

template <typename Acc>
void RunIn(Context& context, const GatesProblem& p) {
  const int64_t pitch = std::max(p.channels, p.largest_rank);
  const auto run = [&](int64_t task, Acc* wide) {
    const int index = task % p.count;
    const auto& branch = p.branches[index];
    const int64_t first = task / p.count * kTokens, count = std::min(kTokens, p.tokens - first);
    Acc *hidden = wide + kTokens * pitch, *row = hidden + kTokens * pitch, *v_first = row + pitch;
    for (int64_t t = 0; t < count; ++t)
      branch.x.LoadRow(p.CoordOf(first + t), 0, p.channels, wide + t * pitch);
    std::fill_n(hidden, count * pitch, 0);
    AddProduct(wide, branch.down, p.channels, branch.rank, count, pitch, row, hidden);
    for (int64_t t = 0; t < count; ++t) {
      Acc* own = hidden + t * pitch;
      for (int64_t i = 0; i < branch.rank; ++i) own[i] = p.Inner(index, own[i]);
      branch.offset.LoadRow({}, 0, p.channels, wide + t * pitch);
    }
    AddProduct(hidden, branch.up, branch.rank, p.channels, count, pitch, row, wide);
    for (int64_t t = 0; t < count; ++t) {
      Acc* own = wide + t * pitch;
      p.v.LoadRow(p.CoordOf(first + t), 0, p.channels, row);
      p.v_first.LoadRow(p.CoordOf(first + t), 0, p.channels, v_first);
      for (int64_t c = 0; c < p.channels; ++c) own[c] = p.Outer(index, own[c], row[c], v_first[c]);
      TokenView{branch.out}.StoreRow({}, (first + t) * p.channels, p.channels, own);
    }
  };
  ParallelForWithScratch<Acc>(context, CeilDiv(p.tokens, kTokens) * p.count,
                              (2 * kTokens + 2) * pitch, run);
}

void RunGates(Context& context, const GatesProblem& p) {
  (p.dtype == DType::kFloat64 ? RunIn<double> : RunIn<float>)(context, p);
}

}  // namespace

SEQFUSE_DEFINE_KERNEL(FusedRwkv7Gates, RunGates, rwkv7::Describe)

}  // namespace seqfuse::cpu
