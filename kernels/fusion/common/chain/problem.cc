#include "kernels/fusion/common/chain/problem.h"

namespace seqfuse::chain {
namespace {

Stretches StretchesOf(const Tensor& gathered) {
  if (!gathered) return {};
  Tensor first = gathered;
  --first.rank;
  std::copy_n(gathered.dims + 1, first.rank, first.dims);
  std::copy_n(gathered.strides + 1, first.rank, first.strides);
  return {StateView::Of(first), gathered.stride(0) * SizeOf(gathered.dtype)};
}

}  // namespace

Problem Describe(const Context&, const ChainSummariesArgs& args, const ChainSummariesOuts& outs) {
  const Tensor& states = args.states;
  Problem p{states.dtype,
            states.dim(0),
            states.dim(1),
            states.dim(2),
            states.dim(args.keys_first ? 4 : 3),
            states.dim(args.keys_first ? 3 : 4),
            args.reverse,
            args.transitions.rank == 5,
            IndexPointer::To(args.offsets),
            StretchesOf(args.transitions),
            StretchesOf(states),
            {StateView::Of(outs.theta), StateView::Of(outs.state), StateView::Of(outs.k_prev),
             StateView::Of(outs.v_prev)}};
  if (!args.offsets.IsDense(1)) throw ValueError("offsets must be contiguous");
  if (p.reverse && p.has_matrices) p.transitions.first = p.transitions.first.Transposed();
  if (args.keys_first) {
    for (StateView* view : {&p.states.first, &p.out.s}) *view = view->Transposed();
  }
  if (!args.thetas) return p;
  p.angles = args.thetas.dim(-1);
  p.thetas = StretchesOf(args.thetas);
  p.keys = StretchesOf(args.keys);
  p.values = StretchesOf(args.values);
  if (const Tensor& weights = args.mimo_v) {
    p.ranks = weights.dim(1);
    p.mimo_v = ssd::WeightsOf(weights);
    for (StateView* view : {&p.keys.first, &p.out.k})
      std::swap(view->head_stride, view->row_stride);
  }
  return p;
}

}  // namespace seqfuse::chain
