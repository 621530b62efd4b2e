// The inputs of Mamba-3's scan from a block's projection, and that projection's gradient.
//
// k and q get an RMS norm, and each head's scalars are
//
//   dt = softplus(raw_dt + dt_bias)        adt = -dt max(activation(raw_a), floor)
#pragma once

#include "generated/ops.h"
#include "kernels/funcs/core/activations.h"
#include "kernels/funcs/sequence/mask.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::mamba3 {

// What x has for one head of one token.
template <typename T>
struct RawScalars {
  T dt, a, trap;
};

// What the scan gets of them, or the gradients of that.
template <typename T>
struct Scalars {
  AccumulatorOf<T> adt, dt;
  T trap;
};

struct SplitProblem {
  DType dtype;
  bool backward;
  int64_t batch_size, seq_len, groups, key_dim, heads, angle_count;
  bool heavy_tail;
  Mask heavy_tail_flag;  // which overrides that
  double floor, eps;
  TokenView x, dt_bias, weights[2];  // k's and q's

  // The outputs, or in the backward pass their gradients, which may be absent.
  TokenView normed[2], adt, dt, trap, angles;
  TokenView x_grad;
  FloatPointer dt_bias_grad, weight_grads[2];

  // Where the parts start among x's channels. `which` is 0 for k, and 1 for q.
  SEQFUSE_HOST_DEVICE int64_t NormStart(int which, int64_t group) const {
    return (which * groups + group) * key_dim;
  }
  SEQFUSE_HOST_DEVICE int64_t ScalarStart() const { return 2 * groups * key_dim; }
  SEQFUSE_HOST_DEVICE int64_t AngleStart() const { return ScalarStart() + 3 * heads; }

  SEQFUSE_HOST_DEVICE bool IsHeavyTail() const {
    return heavy_tail_flag.data ? heavy_tail_flag.Keeps(0, 0) : heavy_tail;
  }

  // The rest is for one head of one token. T is x's type.
  template <typename T>
  SEQFUSE_HOST_DEVICE RawScalars<T> LoadRaw(const Coord& coord) const {
    const T* from = x.At<T>(coord) + (ScalarStart() + coord.head) * x.channel_stride;
    const int64_t apart = heads * x.channel_stride;
    return {from[0], from[apart], from[2 * apart]};
  }

  template <typename T, typename Acc = AccumulatorOf<T>>
  SEQFUSE_HOST_DEVICE Scalars<T> LoadGrads(const Coord& coord) const {
    return {adt ? *adt.At<Acc>(coord) : 0, dt ? *dt.At<Acc>(coord) : 0,
            trap ? *trap.At<T>(coord) : T(0.f)};
  }

  template <typename T, typename Acc = AccumulatorOf<T>>
  SEQFUSE_HOST_DEVICE void StoreOutputs(const Coord& coord, const Scalars<T>& outputs) const {
    *adt.At<Acc>(coord) = outputs.adt;
    *dt.At<Acc>(coord) = outputs.dt;
    *trap.At<T>(coord) = outputs.trap;
  }

  // The forward pass sets `scalars`. The backward pass takes them as gradients, stores x's, and
  // returns that of dt_bias.
  template <typename T, typename Acc = AccumulatorOf<T>>
  SEQFUSE_HOST_DEVICE Acc MapScalars(bool is_backward, const Coord& coord, const RawScalars<T>& raw,
                                     Scalars<T>& scalars) const {
    const Acc biased = Acc(raw.dt) + dt_bias.Load<Acc>(coord, 0), a = raw.a;
    const bool is_heavy_tail = IsHeavyTail();
    const Acc tail = 1 / (1 - (a < 0 ? a : 0));
    const Acc activated = !is_heavy_tail ? Softplus(a) : a < 0 ? tail : 1 + a;
    const bool is_floored = activated < Acc(floor);
    const Acc step = Softplus(biased), rate = is_floored ? Acc(floor) : activated;
    if (!is_backward) {
      scalars = {-step * rate, step, raw.trap};
      return 0;
    }
    const Acc biased_grad = (scalars.dt - scalars.adt * rate) * Sigmoid(biased);
    const Acc slope = is_floored ? 0 : is_heavy_tail ? tail * tail : Sigmoid(a);
    T* to = x_grad.At<T>(coord) + ScalarStart() + coord.head;
    to[0] = T(biased_grad);
    to[heads] = T(-scalars.adt * step * slope);
    to[2 * heads] = scalars.trap;
    return biased_grad;
  }

  // An angle only changes its type.
  template <typename T, typename Acc = AccumulatorOf<T>>
  SEQFUSE_HOST_DEVICE Acc LoadAngle(bool is_backward, const Coord& token, int64_t angle) const {
    if (!is_backward) return x.At<T>(token)[(AngleStart() + angle) * x.channel_stride];
    return angles ? angles.At<Acc>(token)[angle * angles.channel_stride] : 0;
  }

  template <typename T, typename Acc>
  SEQFUSE_HOST_DEVICE void StoreAngle(bool is_backward, const Coord& token, int64_t angle,
                                      Acc value) const {
    if (is_backward) {
      x_grad.At<T>(token)[AngleStart() + angle] = T(value);
    } else {
      angles.At<Acc>(token)[angle] = value;
    }
  }
};

template <typename Args>
SplitProblem DescribeSplit(const Args& args, const Tensor& q, const Tensor& k, const Tensor& adt,
                           const Tensor& dt, const Tensor& trap, const Tensor& angles,
                           const Tensor& x_grad) {
  const auto channels = [](const Tensor& x) {
    return TokenView{FloatPointer::To(x), x.rank == 3 ? x.stride(0) : 0, x.stride(1), 0,
                     x.stride(-1)};
  };
  const int64_t key_dim = args.k_weight.dim(0), heads = args.dt_bias.dim(0);
  return {args.x.dtype,
          bool(x_grad),
          args.x.dim(0),
          args.x.dim(1),
          args.num_groups,
          key_dim,
          heads,
          args.x.dim(2) - 2 * args.num_groups * key_dim - 3 * heads,
          args.A_activation == "heavy_tail",
          Mask::Of(args.is_heavy_tail),
          args.A_floor,
          args.eps,
          channels(args.x),
          TokenView::OfParameters(args.dt_bias),
          {channels(args.k_weight), channels(args.q_weight)},
          {TokenView::Of(k), TokenView::Of(q)},
          TokenView::OfScalars(adt),
          TokenView::OfScalars(dt),
          TokenView::OfScalars(trap),
          TokenView::Of(angles),
          channels(x_grad),
          {},
          {}};
}

inline SplitProblem Describe(const Context&, const FusedMamba3SplitArgs& args,
                             const FusedMamba3SplitOuts& outs) {
  return DescribeSplit(args, outs.q, outs.k, outs.adt, outs.dt, outs.trap, outs.angles, Tensor{});
}

inline SplitProblem Describe(const Context&, const FusedMamba3SplitGradArgs& args,
                             const FusedMamba3SplitGradOuts& outs) {
  SplitProblem p = DescribeSplit(args, args.q_grad, args.k_grad, args.adt_grad, args.dt_grad,
                                 args.trap_grad, args.angles_grad, outs.x_grad);
  p.dt_bias_grad = FloatPointer::To(outs.dt_bias_grad);
  p.weight_grads[0] = FloatPointer::To(outs.k_weight_grad);
  p.weight_grads[1] = FloatPointer::To(outs.q_weight_grad);
  return p;
}

}  // namespace seqfuse::mamba3
