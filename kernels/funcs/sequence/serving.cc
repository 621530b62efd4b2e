#include "kernels/funcs/sequence/serving.h"

#include <unordered_map>

namespace seqfuse {
namespace {

void CheckRange(const Tensor& indices, int64_t row, int64_t pool_size) {
  if (row >= PoolIndices::kSkipped && row < pool_size) return;
  throw ValueError(indices.name, " must be -1, or at least 0 and below pool_size = ", pool_size,
                   ", but has ", row);
}

// A row is written once at most, and then no other sequence reads it.
void CheckIndices(const Context& context, const ServingArgs& args, int64_t pool_size) {
  const Tensor& written = args.save_indices ? args.save_indices : args.state_indices;
  const std::vector<int64_t> sources = context.ReadIndices(args.state_indices),
                             targets = context.ReadIndices(written);
  for (const int64_t row : sources) CheckRange(args.state_indices, row, pool_size);
  std::unordered_map<int64_t, size_t> writers;
  for (size_t i = 0; i < targets.size(); ++i) {
    const size_t sequence = i / (targets.size() / sources.size());
    if (sources[sequence] == PoolIndices::kSkipped || targets[i] == PoolIndices::kSkipped) continue;
    CheckRange(written, targets[i], pool_size);
    if (!writers.emplace(targets[i], sequence).second)
      throw ValueError(written.name, " must not repeat a row, but has ", targets[i], " twice");
  }
  for (size_t sequence = 0; sequence < sources.size(); ++sequence) {
    const auto writer = writers.find(sources[sequence]);
    if (writer == writers.end() || writer->second == sequence) continue;
    throw ValueError(written.name, " must not name a row that another sequence starts from, but ",
                     "has ", writer->first);
  }
}

}  // namespace

Serving Serving::From(const Context& context, const ServingArgs& args, const Tensor& pool) {
  if (args.state_indices && context.ChecksIndices()) CheckIndices(context, args, pool.dim(0));
  return {PoolIndices::Of(args.state_indices, pool.dim(0)),
          PoolIndices::Of(args.save_indices, pool.dim(0)), Mask::Of(args.has_initial_state),
          args.snapshot_every};
}

}  // namespace seqfuse
