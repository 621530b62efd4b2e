// The squared ReLU on the CPU. A task takes a stretch of rows.
#include "kernels/fusion/common/rwkv7/squared_relu.h"

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/parallel.h"

namespace seqfuse::cpu {
namespace {

using squared_relu::Problem;

constexpr int64_t kLeastWork = 32768;  // elements that are worth a task

template <typename Acc>
SEQFUSE_VECTORISED void RunRow(const Problem& p, int64_t row, Acc* x) {
  Acc* out_grad = x + p.channels;
  p.Row(squared_relu::kX, row).LoadRow({}, 0, p.channels, x);
  p.Row(squared_relu::kOutGrad, row).LoadRow({}, 0, p.channels, out_grad);
  for (int64_t c = 0; c < p.channels; ++c) x[c] = p.Apply(x[c], out_grad[c]);
  TokenView{p.out}.StoreRow({}, row * p.channels, p.channels, x);
}

template <typename Acc>
void RunIn(Context& context, const Problem& p) {
  const int64_t tasks = std::min(p.rows, CeilDiv(p.rows * p.channels, kLeastWork));
  ParallelForWithScratch<Acc>(context, tasks, 2 * p.channels, [&](int64_t task, Acc* scratch) {
    for (int64_t row = p.rows * task / tasks; row < p.rows * (task + 1) / tasks; ++row)
      RunRow(p, row, scratch);
  });
}

void RunSquaredRelu(Context& context, const Problem& p) {
  (p.out.dtype == DType::kFloat64 ? RunIn<double> : RunIn<float>)(context, p);
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedSquaredRelu, RunSquaredRelu, squared_relu::Describe)

}  // namespace seqfuse::cpu
