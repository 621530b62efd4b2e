// Shape and dtype rules of the scans' summaries, and of their chain.
#include "infermeta/summary.h"

#include "generated/ops.h"

namespace seqfuse {
namespace {

void ExpectLike(const Tensor& tensor, const Tensor& reference) {
  ExpectDTypeOf(tensor, reference);
  Dim a{"dim_0"}, b{"dim_1"}, c{"dim_2"}, d{"dim_3"};
  for (const Tensor* each : {&reference, &tensor}) ExpectShape(*each, {a, b, c, d});
}

void Unset(Tensor& output) {
  const char* name = output.name;
  output = {};
  output.name = name;
}

// Like one rank's share of the gathered tensor.
void SetLikeOneRank(Tensor& output, const Tensor& gathered) {
  SetLike(output, gathered);
  if (gathered && gathered.rank > 0) output.SetShape(gathered.dims + 1, gathered.rank - 1);
}

}  // namespace

void SetSummary(const SummaryArgs& summary, const Tensor& cu_seqlens, Tensor& y,
                const Tensor& state, std::initializer_list<Tensor*> others, Tensor* transition,
                std::initializer_list<int64_t> last_dims) {
  if (!summary.wanted) return;
  if (cu_seqlens) throw ValueError("a summary takes no cu_seqlens");
  if (!state) throw ValueError("a summary needs the final state, but that is turned off");
  ExpectLike(summary.y_grad, y);
  ExpectLike(summary.state_grad, state);
  Unset(y);
  if (summary.y_grad) {
    for (Tensor* part : others) Unset(*part);
    return;
  }
  std::vector<int64_t> dims{state.dim(0), state.dim(1)};
  dims.insert(dims.end(), last_dims);
  transition->SetShape(dims.data(), dims.size());
  transition->dtype = state.dtype;
}

void ChainSummariesInferMeta(const ChainSummariesArgs& args, ChainSummariesOuts& outs) {
  Dim group{"group_size"}, batch_size{"batch_size"}, heads{"num_heads"}, ranks{"rank"};
  Dim key_dim{"key_dim"}, value_dim{"value_dim"}, angles{"num_angles"};
  Dim numbers{"3", kMambaTransitionSize};
  ExpectIndices(args.offsets);
  ExpectShape(args.offsets, {group});
  ExpectOneOf(args.states, {DType::kFloat32, DType::kFloat64}, "float32 or float64");
  ExpectShape(args.states, {group, batch_size, heads, args.keys_first ? key_dim : value_dim,
                            args.keys_first ? value_dim : key_dim});
  ExpectAnyShape(args.transitions, {{group, batch_size, heads, key_dim, key_dim},
                                    {group, batch_size, heads, numbers}});
  for (const Tensor* part : {&args.transitions, &args.thetas, &args.keys, &args.values})
    ExpectDTypeOf(*part, args.states);
  for (const Tensor* part : {&args.keys, &args.values}) {
    if (bool(*part) != bool(args.thetas))
      throw TypeError(part->name, " and thetas must be given together");
  }
  if (args.thetas && (args.reverse || args.transitions.rank == 5))
    throw ValueError("thetas are only for the forward chain of Mamba-3");
  ExpectShape(args.thetas, {group, batch_size, heads, angles});
  if (key_dim.known() && 2 * angles.size > key_dim.size)
    throw ValueError("thetas must have num_angles <= key_dim / 2, but has ", angles.size);
  if (args.mimo_v) ExpectShape(args.keys, {group, batch_size, ranks, heads, key_dim});
  if (!args.mimo_v) ExpectShape(args.keys, {group, batch_size, heads, key_dim});
  ExpectShape(args.values, {group, batch_size, heads, value_dim});
  ExpectFloating(args.mimo_v);
  ExpectShape(args.mimo_v, {heads, ranks, value_dim});
  SetLikeOneRank(outs.state, args.states);
  SetLikeOneRank(outs.theta, args.thetas);
  SetLikeOneRank(outs.k_prev, args.keys);
  SetLikeOneRank(outs.v_prev, args.values);
}

}  // namespace seqfuse
