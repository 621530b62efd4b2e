// Key preparation, the value residual and the output, forward and backward: maps from one head of
// one token to the same.
//
// A map is written for one channel, and a driver for each device runs it over a head:
//
//   Activate(x)                     replaces inputs by their activations, before the other two
//   Add(round, x, p, sums, terms)   sets this channel's terms of the head's sums. Round 0 finds the
//                                   first kEarlySums, and round 1, which may use those, the rest
//   Finish(x, p, sums, y, dp)       sets the outputs, and adds to the parameters' gradients
//
// x holds the channel's inputs and p its parameters, in the order of their op's arguments.
#pragma once

#include <cmath>

#include "generated/ops.h"
#include "kernels/funcs/core/activations.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::rwkv7 {

template <typename Acc>
SEQFUSE_HOST_DEVICE Acc InverseRoot(Acc x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / std::sqrt(x);
#endif
}

// Each map uses some of these.
template <typename Acc>
struct MapOptions {
  Acc inverse_dim, eps;
  bool rate_is_logit;

  SEQFUSE_HOST_DEVICE Acc Rate(Acc given) const { return rate_is_logit ? Sigmoid(given) : given; }
  SEQFUSE_HOST_DEVICE void Activate(Acc*) const {}
};

template <typename Acc>
struct KeyMap : MapOptions<Acc> {
  enum { kKey, kRate, kInputs };
  enum { kKk, kKa, kParameters };
  enum { kSquares, kSums, kEarlySums = kSums, kOutputs = 3, kGrads = 0 };
  static constexpr Acc kLeastSquares = 1e-24;

  SEQFUSE_HOST_DEVICE static Acc InverseNorm(const Acc* sums) {
    return InverseRoot(sums[kSquares] < kLeastSquares ? kLeastSquares : sums[kSquares]);
  }

  SEQFUSE_HOST_DEVICE void Activate(Acc* x) const { x[kRate] = this->Rate(x[kRate]); }

  SEQFUSE_HOST_DEVICE void Add(int, const Acc* x, const Acc* p, const Acc*, Acc* terms) const {
    terms[kSquares] = (x[kKey] * p[kKk]) * (x[kKey] * p[kKk]);
  }

  SEQFUSE_HOST_DEVICE void Finish(const Acc* x, const Acc* p, const Acc* sums, Acc* y, Acc*) const {
    const Acc unit = x[kKey] * p[kKk] * InverseNorm(sums);
    y[0] = x[kKey] * (1 + (x[kRate] - 1) * p[kKa]);
    y[1] = -unit;
    y[2] = unit * x[kRate];
  }
};

template <typename Acc>
struct KeyGradMap : MapOptions<Acc> {
  enum { kKey, kRate, kKeyGrad, kAGrad, kBGrad, kInputs };
  enum { kKk, kKa, kParameters };
  enum { kSquares, kAlong, kSums, kEarlySums = kSums, kOutputs = 2, kGrads = 2 };

  SEQFUSE_HOST_DEVICE static Acc UnitGrad(const Acc* x) { return x[kBGrad] * x[kRate] - x[kAGrad]; }

  SEQFUSE_HOST_DEVICE void Activate(Acc* x) const { x[kRate] = this->Rate(x[kRate]); }

  SEQFUSE_HOST_DEVICE void Add(int, const Acc* x, const Acc* p, const Acc*, Acc* terms) const {
    const Acc scaled = x[kKey] * p[kKk];
    terms[kSquares] = scaled * scaled;
    terms[kAlong] = scaled * UnitGrad(x);
  }

  SEQFUSE_HOST_DEVICE void Finish(const Acc* x, const Acc* p, const Acc* sums, Acc* y,
                                  Acc* dp) const {
    const Acc inverse = KeyMap<Acc>::InverseNorm(sums), unit = x[kKey] * p[kKk] * inverse;
    const Acc along = sums[kSquares] < KeyMap<Acc>::kLeastSquares ? 0 : sums[kAlong] * inverse;
    const Acc scaled_grad = inverse * (UnitGrad(x) - unit * along);
    const Acc rate = x[kRate], slope = this->rate_is_logit ? rate * (1 - rate) : 1;
    y[0] = scaled_grad * p[kKk] + x[kKeyGrad] * (1 + (rate - 1) * p[kKa]);
    y[1] = slope * (x[kBGrad] * unit + x[kKeyGrad] * x[kKey] * p[kKa]);
    dp[kKk] += scaled_grad * x[kKey];
    dp[kKa] += x[kKeyGrad] * x[kKey] * (rate - 1);
  }
};

// The value residual needs no sum.
template <typename Acc>
struct ValueMap : MapOptions<Acc> {
  enum { kValue, kFirst, kLogit, kInputs };
  enum { kOffset, kParameters };
  enum { kEarlySums, kSums, kOutputs = 1, kGrads = 0 };

  SEQFUSE_HOST_DEVICE void Add(int, const Acc*, const Acc*, const Acc*, Acc*) const {}

  SEQFUSE_HOST_DEVICE void Finish(const Acc* x, const Acc* p, const Acc*, Acc* y, Acc*) const {
    y[0] = x[kValue] + (x[kFirst] - x[kValue]) * Sigmoid(p[kOffset] + x[kLogit]);
  }
};

template <typename Acc>
struct ValueGradMap : MapOptions<Acc> {
  enum { kValue, kFirst, kLogit, kOutGrad, kInputs };
  enum { kOffset, kParameters };
  enum { kEarlySums, kSums, kOutputs = 3, kGrads = 1 };

  SEQFUSE_HOST_DEVICE void Add(int, const Acc*, const Acc*, const Acc*, Acc*) const {}

  SEQFUSE_HOST_DEVICE void Finish(const Acc* x, const Acc* p, const Acc*, Acc* y, Acc* dp) const {
    const Acc share = Sigmoid(p[kOffset] + x[kLogit]);
    y[kValue] = x[kOutGrad] * (1 - share);
    y[kFirst] = x[kOutGrad] * share;
    y[kLogit] = y[kValue] * share * (x[kFirst] - x[kValue]);
    dp[kOffset] += y[kLogit];
  }
};

template <typename Acc>
struct OutputMap : MapOptions<Acc> {
  enum { kY, kR, kKey, kValue, kGate, kInputs };
  enum { kRk, kWeight, kBias, kParameters };
  enum { kTotal, kBonus, kEarlySums, kSquares = kEarlySums, kSums, kOutputs = 1, kGrads = 0 };
  using MapOptions<Acc>::inverse_dim, MapOptions<Acc>::eps;

  SEQFUSE_HOST_DEVICE void Add(int round, const Acc* x, const Acc* p, const Acc* sums,
                               Acc* terms) const {
    if (round == 0) {
      terms[kTotal] = x[kY];
      terms[kBonus] = x[kR] * x[kKey] * p[kRk];
    } else {
      const Acc centred = x[kY] - sums[kTotal] * inverse_dim;
      terms[kSquares] = centred * centred;
    }
  }

  SEQFUSE_HOST_DEVICE void Finish(const Acc* x, const Acc* p, const Acc* sums, Acc* y, Acc*) const {
    const Acc inverse = InverseRoot(sums[kSquares] * inverse_dim + eps);
    const Acc normed = (x[kY] - sums[kTotal] * inverse_dim) * inverse;
    y[0] = (normed * p[kWeight] + p[kBias] + sums[kBonus] * x[kValue]) * x[kGate];
  }
};

template <typename Acc>
struct OutputGradMap : MapOptions<Acc> {
  enum { kY, kR, kKey, kValue, kGate, kOutGrad, kInputs };
  enum { kRk, kWeight, kBias, kParameters };
  enum { kTotal, kBonus, kBonusGrad, kNormedGrads, kEarlySums };
  enum { kSquares = kEarlySums, kAlong, kSums, kOutputs = 5, kGrads = 3 };
  using MapOptions<Acc>::inverse_dim, MapOptions<Acc>::eps;

  SEQFUSE_HOST_DEVICE void Add(int round, const Acc* x, const Acc* p, const Acc* sums,
                               Acc* terms) const {
    const Acc gated = x[kOutGrad] * x[kGate];
    if (round == 0) {
      terms[kTotal] = x[kY];
      terms[kBonus] = x[kR] * x[kKey] * p[kRk];
      terms[kBonusGrad] = gated * x[kValue];
      terms[kNormedGrads] = gated * p[kWeight];
    } else {
      const Acc centred = x[kY] - sums[kTotal] * inverse_dim;
      terms[kSquares] = centred * centred;
      terms[kAlong] = gated * p[kWeight] * centred;
    }
  }

  SEQFUSE_HOST_DEVICE void Finish(const Acc* x, const Acc* p, const Acc* sums, Acc* y,
                                  Acc* dp) const {
    const Acc gated = x[kOutGrad] * x[kGate];
    const Acc inverse = InverseRoot(sums[kSquares] * inverse_dim + eps);
    const Acc normed = (x[kY] - sums[kTotal] * inverse_dim) * inverse;
    y[kY] = inverse * (gated * p[kWeight] - sums[kNormedGrads] * inverse_dim -
                       normed * (sums[kAlong] * inverse * inverse_dim));
    y[kR] = sums[kBonusGrad] * p[kRk] * x[kKey];
    y[kKey] = sums[kBonusGrad] * p[kRk] * x[kR];
    y[kValue] = gated * sums[kBonus];
    y[kGate] = x[kOutGrad] * (normed * p[kWeight] + p[kBias] + sums[kBonus] * x[kValue]);
    dp[kRk] += sums[kBonusGrad] * (x[kR] * x[kKey]);
    dp[kWeight] += gated * normed;
    dp[kBias] += gated;
  }
};

// One call of a map. Parameters are views with no batch and no steps, and their gradients are
// dense.
template <template <typename> class Map>
struct HeadProblem {
  using Counts = Map<float>;

  DType dtype;
  int64_t batch_size, seq_len, heads, head_dim;
  double eps;
  bool rate_is_logit;
  TokenView inputs[Counts::kInputs], parameters[Counts::kParameters], outputs[Counts::kOutputs];
  FloatPointer grads[Counts::kParameters];

  HeadProblem(std::initializer_list<const Tensor*> x, std::initializer_list<const Tensor*> p,
              std::initializer_list<const Tensor*> y, std::initializer_list<const Tensor*> dp = {},
              double eps = 0, bool rate_is_logit = false)
      : eps(eps), rate_is_logit(rate_is_logit) {
    const Tensor& first = **x.begin();
    dtype = first.dtype;
    batch_size = first.dim(0);
    seq_len = first.dim(1);
    heads = first.dim(2);
    head_dim = first.dim(3);
    const auto view = [](const Tensor* tensor) { return TokenView::Of(*tensor); };
    std::transform(x.begin(), x.end(), inputs, view);
    std::transform(y.begin(), y.end(), outputs, view);
    std::transform(p.begin(), p.end(), parameters, view);
    for (TokenView& parameter : parameters) parameter.batch_stride = 0;
    std::transform(dp.begin(), dp.end(), grads,
                   [](const Tensor* x) { return FloatPointer::To(*x); });
  }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE Map<Acc> MapIn() const {
    return {{1 / Acc(head_dim), Acc(eps), rate_is_logit}};
  }
};

inline HeadProblem<KeyMap> Describe(const Context&, const FusedRwkv7KeyArgs& args,
                                    const FusedRwkv7KeyOuts& outs) {
  return {
      {&args.k, &args.rate}, {&args.k_k, &args.k_a}, {&outs.out_k, &outs.a, &outs.b}, {}, /*eps=*/0,
      args.rate_is_logit};
}

inline HeadProblem<KeyGradMap> Describe(const Context&, const FusedRwkv7KeyGradArgs& args,
                                        const FusedRwkv7KeyGradOuts& outs) {
  return {{&args.k, &args.rate, &args.out_k_grad, &args.a_grad, &args.b_grad},
          {&args.k_k, &args.k_a},
          {&outs.k_grad, &outs.rate_grad},
          {&outs.k_k_grad, &outs.k_a_grad},
          /*eps=*/0,
          args.rate_is_logit};
}

inline HeadProblem<ValueMap> Describe(const Context&, const FusedRwkv7ValueArgs& args,
                                      const FusedRwkv7ValueOuts& outs) {
  return {{&args.v, &args.v_first, &args.logit}, {&args.v0}, {&outs.out}};
}

inline HeadProblem<ValueGradMap> Describe(const Context&, const FusedRwkv7ValueGradArgs& args,
                                          const FusedRwkv7ValueGradOuts& outs) {
  return {{&args.v, &args.v_first, &args.logit, &args.out_grad},
          {&args.v0},
          {&outs.v_grad, &outs.v_first_grad, &outs.logit_grad},
          {&outs.v0_grad}};
}

inline HeadProblem<OutputMap> Describe(const Context&, const FusedRwkv7OutputArgs& args,
                                       const FusedRwkv7OutputOuts& outs) {
  return {{&args.y, &args.r, &args.k, &args.v, &args.g},
          {&args.r_k, &args.weight, &args.bias},
          {&outs.out},
          {},
          args.eps};
}

inline HeadProblem<OutputGradMap> Describe(const Context&, const FusedRwkv7OutputGradArgs& args,
                                           const FusedRwkv7OutputGradOuts& outs) {
  return {{&args.y, &args.r, &args.k, &args.v, &args.g, &args.out_grad},
          {&args.r_k, &args.weight, &args.bias},
          {&outs.y_grad, &outs.r_grad, &outs.k_grad, &outs.v_grad, &outs.g_grad},
          {&outs.r_k_grad, &outs.weight_grad, &outs.bias_grad},
          args.eps};
}

}  // namespace seqfuse::rwkv7
