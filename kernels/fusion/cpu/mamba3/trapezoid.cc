// Mamba-3's trapezoid weights on the CPU. common/mamba3/trapezoid.h has the maths.
#include "kernels/fusion/common/mamba3/trapezoid.h"

#include "kernels/funcs/core/parallel.h"
#include "kernels/funcs/sequence/padding.h"

namespace seqfuse::cpu {
namespace {

using namespace mamba3;

constexpr int kSpan = 1024;  // tokens

template <typename Acc>
SEQFUSE_VECTORISED void RunSpan(const TrapezoidProblem& p, const Span& span, int64_t head) {
  const Coord coord{span.batch, span.begin, head};
  const int count = span.end - span.begin;
  alignas(64) Acc trap[kSpan + 1], dt[kSpan + 1], dfactor[kSpan + 1], dgamma[kSpan],
      outputs[2][kSpan];
  trap[count] = dt[count] = dfactor[0] = 0;
  p.trap.LoadRow(coord, 0, count + !span.Ends(), trap);
  p.dt.LoadRow(coord, 0, count + !span.Ends(), dt);
  if (p.backward) {
    const int earlier = !span.Starts();
    p.dfactor.LoadRow(coord, -earlier, count + earlier, dfactor + 1 - earlier);
    p.dgamma.LoadRow(coord, 0, count, dgamma);
    for (int i = 0; i < count; ++i) {
      const Trapezoid<Acc> own(trap[i], dt[i]);
      outputs[0][i] = own.DtGrad(dfactor[i + 1] + dgamma[i], dfactor[i]);
      outputs[1][i] = own.TrapGrad(dfactor[i + 1] + dgamma[i], dfactor[i]);
    }
  } else {
    for (int i = 0; i < count; ++i) {
      outputs[1][i] = Trapezoid<Acc>(trap[i], dt[i]).Gamma();
      outputs[0][i] = outputs[1][i] + Trapezoid<Acc>(trap[i + 1], dt[i + 1]).ForEarlier();
    }
  }
  for (int i = 0; i < 2; ++i) p.outputs[i].StoreRow(coord, 0, count, outputs[i]);
}

void RunTrapezoid(Context& context, const TrapezoidProblem& p) {
  const Spans spans = SpansOf(context, p.packed, p.batch_size, p.seq_len);
  const bool wide = p.trap.values.dtype == DType::kFloat64 || p.dt.values.dtype == DType::kFloat64;
  ParallelFor(context, spans.Slots(kSpan) * p.heads, [&](int64_t task) {
    const Span span = spans.AtSlot(task / p.heads, kSpan);
    if (span.begin >= span.end) return;
    wide ? RunSpan<double>(p, span, task % p.heads) : RunSpan<float>(p, span, task % p.heads);
  });
  FillSpans(context, spans, {}, {{p.outputs[0], p.heads, 1}, {p.outputs[1], p.heads, 1}});
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedTrapezoidWeights, RunTrapezoid, mamba3::Describe)
SEQFUSE_DEFINE_KERNEL(BwdDtrapDdt, RunTrapezoid, mamba3::Describe)

}  // namespace seqfuse::cpu
