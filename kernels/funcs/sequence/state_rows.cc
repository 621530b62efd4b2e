#include "kernels/funcs/sequence/state_rows.h"

namespace seqfuse::cpu {

// Bad indices have raised.
StateRows RowsOf(Context& context, const Serving& serving, const Spans& spans) {
  const StateRowTables tables(context, serving, spans);
  for (int64_t i = 0; tables.sources && i < spans.count; ++i) tables.Set(i, serving.pool.At(i));
  if (int64_t* bounds = tables.snapshot_bounds) {
    bounds[0] = bounds[spans.count + 1] = 0;
    for (int64_t i = 0; i < spans.count; ++i) bounds[i + 1] = bounds[i] + tables.SnapshotsOf(i);
  }
  return tables.Rows();
}

}  // namespace seqfuse::cpu
