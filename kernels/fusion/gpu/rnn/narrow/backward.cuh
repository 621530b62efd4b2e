// The narrow kernel's backward pass. A warp multiplies the gradients of all gates, which gives its
// own units' part of h's gradient.
//
// A row's first column has the gradients of gates 0 and 1, and its second those of gates 2 and 3.
// So one load serves all four products, each of which is right in one of the two columns. In TF32
// mode each warp's gradients of a row have a scale.
#pragma once

#include "kernels/fusion/gpu/rnn/narrow/sequence.cuh"

namespace seqfuse::gpu::persistent::narrow {

template <typename T, typename O, Precision kPrecision, int kTiles>
class Backward {
  static constexpr int kYGrad = rnn::kSaved, kCellsGrad = kYGrad + 1;  // after the saved values
  using Ring = InputRing<T, kCellsGrad + 1, 32 * kTiles>;

 public:
  struct SharedStorage {
    struct {
      FragmentPair grads[kTiles];
      alignas(16) float scales[kRows][kTiles];
    } steps[2];  // the even ones, and the odd ones
    Ring inputs;
  };

  __device__ __forceinline__ Backward(const rnn::Recurrence<T, O>& r, const FloatPointer& weight,
                                      SharedStorage& shared)
      : r_(r), sequence_(r), shared_(shared) {
    weights_.template Load<T, /*kBackward=*/true>(weight, r);
    Clear(shared.steps);
  }

  template <rnn::Cell kCell>
  __device__ __forceinline__ void Run() {
    // Prologue: the final state's gradient.
    const auto h = units_.Load(sequence_.exists, sequence_.Own(r_.h)),
               state = units_.Load(sequence_.exists, sequence_.Own(r_.state));
    for (int i = 0; i < 2; ++i) {
      h_grad_[i] = h[i];
      state_grad_[i] = state[i];
    }

    // Mainloop.
    const int last = sequence_.Steps() - 1;
    next_ = sequence_.At(last);
#pragma unroll 1
    for (int stage = 0; stage < Ring::kStages - 1; ++stage) Fetch(last - stage, stage);
    int stage = 0, free_stage = Ring::kStages - 1;
#pragma unroll 1
    for (int step = last; step >= 0; --step) {
      StoreGateGrads();
      Fetch(step - (Ring::kStages - 1), free_stage);
      CpAsyncWaitGroup<Ring::kStages - 1>();
      Step<kCell>(step, shared_.inputs.stages[stage]);
      free_stage = stage;
      stage = Ring::Next(stage);
    }
    StoreGateGrads();
    CpAsyncWaitAll();
    Multiply<kCell>(0);

    // Epilogue: the initial state's gradient, the sums for the biases, and the padding.
    const bool exists = sequence_.exists;
    units_.Store(exists, sequence_.Own(r_.h), [&](int i) { return h_grad_[i]; });
    units_.Store(exists, sequence_.Own(r_.state), [&](int i) { return state_grad_[i]; });
#pragma unroll
    for (int gate = 0; gate < rnn::kGateGrads; ++gate) {
      units_.Store(exists & (r_.gate_grad_sums != nullptr),
                   sequence_.Own(r_.gate_grad_sums, rnn::kGateGrads) + gate * sequence_.hidden,
                   [&](int i) { return grad_sums_[i][gate]; });
    }
    sequence_.ClearPadding(r_.gate_grads, r_.grad_pitch, rnn::kGateGrads);
  }

 private:
  static constexpr bool kScaled = kPrecision == Precision::kTf32;
  using Half = OperandOf<kPrecision>;

  template <rnn::Cell kCell>
  __device__ __forceinline__ void Step(int step, const typename Ring::Stage& stage) {
    // Read the inputs, which are zeros at a step that the row lacks.
    float pairs[rnn::kSaved][2], y_grad[2], cells_grad[2];
#pragma unroll
    for (int value = 0; value < rnn::kSaved; ++value) stage.Read(value, pairs[value]);
    stage.Read(kYGrad, y_grad);
    stage.Read(kCellsGrad, cells_grad);
    row_ = stage.rows[threadIdx.x];

    // Multiply the later step's gradients, and publish this one's.
    Multiply<kCell>(~step & 1);
    active_ = sequence_.Has(step);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float saved[rnn::kSaved], state_grad = state_grad_[i] + cells_grad[i];
      for (int value = 0; value < rnn::kSaved; ++value) saved[value] = pairs[value][i];
      rnn::DecodeSaved<T>(kCell, saved);
      rnn::CellSlopes<float>::Of<true>(kCell, saved)
          .Apply(kCell, h_grad_[i] + y_grad[i], state_grad, grads_[i]);
      state_grad_[i] = active_ ? state_grad : state_grad_[i];
    }
    Publish<kCell>(step & 1);
  }

  // Replaces h's gradient, if the row has had the step.
  template <rnn::Cell kCell>
  __device__ __forceinline__ void Multiply(int parity) {
    float totals[2] = {}, sums[2][2][4] = {};
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint4 grads = shared_.steps[parity].grads[tile].Load();
      float own[2][4] = {};
      float (&into)[2][4] = kScaled ? own : sums[tile % 2];
#pragma unroll
      for (int gate = 0; gate < rnn::GatesOf(kCell); ++gate) {
        Mma<Half>(into[gate / 2], weights_.of[gate][tile],
                  gate % 2 ? uint2{grads.z, grads.w} : uint2{grads.x, grads.y});
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float sum = into[0][2 * i] + into[1][2 * i + 1];
        if (kScaled) totals[i] += sum * shared_.steps[parity].scales[RowOf()][tile];
        if (!kScaled && tile >= kTiles - 2) totals[i] += sum;
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (active_) h_grad_[i] = kScaled ? totals[i] * weights_.unscale : totals[i];
    }
  }

  template <rnn::Cell kCell>
  __device__ __forceinline__ void Publish(int parity) const {
    constexpr int kGates = rnn::GatesOf(kCell);
    float scale = 1;
    if constexpr (kScaled) {
      float largest = 0;
#pragma unroll
      for (int at = 0; at < 2 * kGates; ++at)
        largest = fmaxf(largest, fabsf(grads_[at % 2][rnn::RecurrentGrad(kCell, at / 2)]));
      scale = ScaleFor(__float_as_uint(LargestInRow(largest)));
      if (PairOf() == 0) shared_.steps[parity].scales[RowOf()][WarpOf()] = Inverse(scale);
    }
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      const int own = rnn::RecurrentGrad(kCell, gate);
      shared_.steps[parity].grads[WarpOf()].Store(
          gate % 2, gate / 2, PackPair<Half>(scale * grads_[0][own], scale * grads_[1][own]));
    }
  }

  __device__ __forceinline__ void Fetch(int step, int stage) {
    typename Ring::Stage& to = shared_.inputs.stages[stage];
    const unsigned row = to.rows[threadIdx.x] = sequence_.RowAt(next_);
    const T* saved = sequence_.Place(r_.gates, row, r_.gate_pitch);
#pragma unroll
    for (int value = 0; value < rnn::kSaved; ++value)
      to.Copy(value, saved + value * sequence_.hidden, next_.active);
    to.Copy(kYGrad, r_.y_grad.At(sequence_.batch, next_.position) + FirstUnit(), next_.active);
    to.Copy(kCellsGrad, r_.cells_grad.At(sequence_.batch, next_.position) + FirstUnit(),
            next_.active);
    CpAsyncCommitGroup();
    next_ = sequence_.At(step - 1);
  }

  __device__ __forceinline__ void StoreGateGrads() {
    O* to = sequence_.Place(r_.gate_grads, row_, r_.grad_pitch);
#pragma unroll
    for (int gate = 0; gate < rnn::kGateGrads; ++gate) {
      units_.Store(active_, to + gate * sequence_.hidden, [&](int i) { return grads_[i][gate]; });
      for (int i = 0; i < 2; ++i) {
        if (active_) grad_sums_[i][gate] += grads_[i][gate];
      }
    }
  }

  const rnn::Recurrence<T, O>& r_;
  const Sequence<T, O> sequence_;
  SharedStorage& shared_;
  const TwoUnits units_{2};
  Weights<kPrecision, kTiles> weights_;
  float h_grad_[2], state_grad_[2];
  float grads_[2][rnn::kGateGrads] = {}, grad_sums_[2][rnn::kGateGrads] = {};
  Site next_;  // to be fetched
  // Of the step whose gradients were published last.
  bool active_ = false;
  unsigned row_ = 0;
};

}  // namespace seqfuse::gpu::persistent::narrow
