// The gated RMS norm's arithmetic on one channel. The gate scales either u or the result:
//
//   u = x inner        out = u rstd weight outer        rstd = 1 / sqrt(mean(u^2) + eps)
//   du = rstd (dn - u rstd^2 mean(dn u))                dn = dout weight outer
#pragma once

#include "kernels/funcs/core/activations.h"

namespace seqfuse::norm {

template <typename Acc>
class Element {
 public:
  struct Grads {
    Acc x, gate, weight;
  };

  SEQFUSE_HOST_DEVICE Element(Acc x, Acc gate, bool silu, bool norm_before_gate)
      : x_(x), norm_before_gate_(norm_before_gate) {
    const Acc sigmoid = Sigmoid(gate);
    activation_ = silu ? gate * sigmoid : sigmoid;
    slope_ = activation_ * (1 - sigmoid) + (silu ? sigmoid : 0);
  }

  SEQFUSE_HOST_DEVICE Acc Square() const { return U() * U(); }

  // `out / (rstd weight)`, which is the same for either place of the gate.
  SEQFUSE_HOST_DEVICE Acc Gated() const { return x_ * activation_; }

  // `projection` is `rstd^2 mean(dn u)`, where `dn u` is `dout weight Gated()`.
  SEQFUSE_HOST_DEVICE Grads Backward(Acc out_grad, Acc weight, Acc rstd, Acc projection) const {
    const Acc scaled = out_grad * rstd, direct = scaled * weight, pull = U() * rstd * projection;
    const Acc gated_grad = norm_before_gate_ ? direct : direct - pull;
    return {gated_grad * activation_ - (norm_before_gate_ ? pull : 0), gated_grad * x_ * slope_,
            scaled * Gated()};
  }

 private:
  SEQFUSE_HOST_DEVICE Acc U() const { return norm_before_gate_ ? x_ : Gated(); }

  Acc x_, activation_, slope_;
  bool norm_before_gate_;
};

}  // namespace seqfuse::norm
