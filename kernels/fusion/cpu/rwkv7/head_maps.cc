// Runs the maps of common/rwkv7/head_maps.h on the CPU.
#include "kernels/fusion/common/rwkv7/head_maps.h"

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/parallel.h"

namespace seqfuse::cpu {
namespace {

using rwkv7::HeadProblem;

constexpr int64_t kMostGroups = 64;  // of tokens; it is fixed, and with it the order of the sums

// `rows` holds the inputs, the parameters and the outputs, and `grads` has a row for each `pitch`.
template <typename Map, typename Acc>
SEQFUSE_VECTORISED void MapHead(const Map& map, int64_t dim, Acc* rows, Acc* grads, int64_t pitch) {
  constexpr int kRead = Map::kInputs + Map::kParameters;
  Acc sums[Map::kSums] = {}, read[kRead];
  for (int round = 0; round < (int{Map::kSums} > int{Map::kEarlySums} ? 2 : 1); ++round) {
    Acc found[Map::kSums] = {};
    for (int64_t i = 0; i < dim; ++i) {
      Acc terms[Map::kSums] = {};
      for (int row = 0; row < kRead; ++row) read[row] = rows[row * dim + i];
      map.Activate(read);
      map.Add(round, read, read + Map::kInputs, sums, terms);
      for (int sum = 0; sum < Map::kSums; ++sum) found[sum] += terms[sum];
    }
    for (int sum = 0; sum < Map::kSums; ++sum) sums[sum] += found[sum];
  }
  for (int64_t i = 0; i < dim; ++i) {
    Acc outputs[Map::kOutputs], added[Map::kParameters] = {};
    for (int row = 0; row < kRead; ++row) read[row] = rows[row * dim + i];
    map.Activate(read);
    map.Finish(read, read + Map::kInputs, sums, outputs, added);
    for (int row = 0; row < Map::kOutputs; ++row) rows[(kRead + row) * dim + i] = outputs[row];
    for (int row = 0; row < Map::kGrads; ++row) grads[row * pitch + i] += added[row];
  }
}

template <typename Acc, template <typename> class MapOf>
void RunIn(Context& context, const HeadProblem<MapOf>& p) {
  using Map = MapOf<Acc>;
  const int64_t dim = p.head_dim, width = p.heads * dim, tokens = p.batch_size * p.seq_len;
  const int64_t groups = std::min(CeilDiv(tokens, 16), kMostGroups), pitch = Map::kGrads * width;
  Acc* partials = context.Workspace<Acc>(groups * pitch);
  std::fill_n(partials, groups * pitch, 0);
  const int64_t scratch = (Map::kInputs + Map::kParameters + Map::kOutputs) * dim;
  ParallelForWithScratch<Acc>(context, groups * p.heads, scratch, [&](int64_t task, Acc* rows) {
    const int64_t group = task / p.heads, head = task % p.heads;
    Acc *parameters = rows + Map::kInputs * dim, *outputs = parameters + Map::kParameters * dim;
    for (int i = 0; i < Map::kParameters; ++i) {
      p.parameters[i].LoadRow({0, 0, head}, 0, dim, parameters + i * dim);
    }
    for (int64_t token = tokens * group / groups; token < tokens * (group + 1) / groups; ++token) {
      const Coord coord{token / p.seq_len, token % p.seq_len, head};
      for (int i = 0; i < Map::kInputs; ++i) p.inputs[i].LoadRow(coord, 0, dim, rows + i * dim);
      MapHead(p.template MapIn<Acc>(), dim, rows, partials + group * pitch + head * dim, width);
      for (int i = 0; i < Map::kOutputs; ++i)
        p.outputs[i].StoreRow(coord, 0, dim, outputs + i * dim);
    }
  });
  for (int i = 0; i < Map::kGrads; ++i)
    SumRows(partials + i * width, groups, pitch, width, p.grads[i]);
}

template <template <typename> class Map>
void RunMap(Context& context, const HeadProblem<Map>& problem) {
  problem.dtype == DType::kFloat64 ? RunIn<double>(context, problem)
                                   : RunIn<float>(context, problem);
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedRwkv7Key, RunMap, rwkv7::Describe)
SEQFUSE_DEFINE_KERNELS(FusedRwkv7Value, RunMap, rwkv7::Describe)
SEQFUSE_DEFINE_KERNELS(FusedRwkv7Output, RunMap, rwkv7::Describe)

}  // namespace seqfuse::cpu
