#include "kernels/funcs/sequence/padding.h"

namespace seqfuse::cpu {

void FillSpans(const Context&, const Spans& spans, const StateRows& rows,
               const TokenOutputs& outputs) {
  constexpr struct {
    int team = 0, teams = 1, lane = 0, lanes = 1;
  } kAll;
  for (const TokenOutput& output : outputs) {
    if (!output.view) continue;
    output.Fill(spans.Padding(), 0, kAll);
    for (int64_t i = 0; rows.sources && i < spans.count; ++i) {
      if (rows.sources[i] == PoolIndices::kSkipped) output.Fill(spans.Whole(i), 0, kAll);
    }
  }
}

}  // namespace seqfuse::cpu
