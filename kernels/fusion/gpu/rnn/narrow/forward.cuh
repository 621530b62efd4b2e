// The narrow kernel's forward pass. Each warp multiplies, and then runs its own cells, with one
// barrier in a step. A row's two columns are the high and the low part of its h, which is thus as
// good as not rounded.
#pragma once

#include "kernels/fusion/gpu/rnn/narrow/sequence.cuh"

namespace seqfuse::gpu::persistent::narrow {

// With kExact, W x is in `input_sums`, and the tanh is accurate too.
template <typename T, typename O, Precision kPrecision, int kTiles, bool kExact>
class Forward {
  using Input = std::conditional_t<kExact, float, T>;
  using Ring = InputRing<Input, 4, 32 * kTiles>;

 public:
  struct SharedStorage {
    FragmentPair h[2][kTiles / 2];  // of the even steps, and of the odd ones
    Ring inputs;
  };

  __device__ __forceinline__ Forward(const rnn::Recurrence<T, O>& r, const FloatPointer& weight,
                                     SharedStorage& shared)
      : r_(r), sequence_(r), shared_(shared) {
    weights_.template Load<T, /*kBackward=*/false>(weight, r);
    Clear(shared.h);
  }

  template <rnn::Cell kCell>
  __device__ __forceinline__ void Run() {
    // Prologue: the biases and the initial state. Only a GRU's third recurrent bias cannot join the
    // input's.
    constexpr int kGates = rnn::GatesOf(kCell);
    const int hidden = sequence_.hidden;
    const auto load = [&](const float* from) { return units_.Load(sequence_.exists, from); };
    const auto h = load(sequence_.Own(r_.h)), state = load(sequence_.Own(r_.state));
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      const float* own = r_.biases + gate * hidden + FirstUnit();
      const auto of_input = load(own), recurrent = load(own + kGates * hidden);
      const bool gated = kCell == rnn::Cell::kGru && gate == 2;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        biases_[gate][i] = of_input[i] + (gated ? 0 : recurrent[i]);
        if (gated) biases_[3][i] = recurrent[i];
      }
    }
    for (int i = 0; i < 2; ++i) {
      h_[i] = h[i];
      state_[i] = state[i];
    }
    if constexpr (kScaled) FindScale();
    Publish(0);

    r_.save ? Mainloop<kCell, true>() : Mainloop<kCell, false>();

    // Epilogue: the final state, and the padding.
    units_.Store(sequence_.exists, sequence_.Own(r_.h), [&](int i) { return h_[i]; });
    units_.Store(sequence_.exists, sequence_.Own(r_.state), [&](int i) { return state_[i]; });
    sequence_.ClearPadding(r_.y, r_.y_pitch, 1);
    sequence_.ClearPadding(r_.cells, r_.cell_pitch, 1);
    if (r_.save) sequence_.ClearPadding(r_.gates, r_.gate_pitch, rnn::kSaved);
  }

 private:
  static constexpr bool kScaled = kPrecision == Precision::kTf32;
  using Half = OperandOf<kPrecision>;

  // As in scales.cuh.
  __device__ __forceinline__ void FindScale() {
    float largest = 1;
    if (sequence_.batch < r_.batch_size) {
      const float* h = r_.h + int64_t{sequence_.batch} * sequence_.hidden;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int unit = min(8 * i + PairOf(), sequence_.hidden - 1);
        largest = fmaxf(largest, FiniteSize(h[unit]));
      }
    }
    scale_ = ScaleFor(__float_as_uint(LargestInRow(largest)));
    weights_.unscale *= Inverse(scale_);
  }

  template <rnn::Cell kCell, bool kSaves>
  __device__ __forceinline__ void Mainloop() {
    next_ = sequence_.At(0);
#pragma unroll 1
    for (int step = 0; step < Ring::kStages - 1; ++step) Fetch<kCell>(step, step);
    int stage = 0, free_stage = Ring::kStages - 1;
#pragma unroll 1
    for (int step = 0, steps = sequence_.Steps(); step < steps; ++step) {
      StoreOutputs<kCell, kSaves>();
      Fetch<kCell>(step + Ring::kStages - 1, free_stage);
      CpAsyncWaitGroup<Ring::kStages - 1>();
      __syncthreads();
      Step<kCell>(step, shared_.inputs.stages[stage]);
      free_stage = stage;
      stage = Ring::Next(stage);
    }
    StoreOutputs<kCell, kSaves>();
    CpAsyncWaitAll();
    __syncthreads();  // all warps have read the initial h
  }

  template <rnn::Cell kCell>
  __device__ __forceinline__ void Step(int step, const typename Ring::Stage& stage) {
    constexpr int kGates = rnn::GatesOf(kCell);

    // Multiply.
    float sums[kGates][4] = {}, inputs[kGates][2];
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      const uint4 h = shared_.h[step & 1][tile / 2].Load();
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate)
        Mma<Half>(sums[gate], weights_.of[gate][tile], {h.x, h.y});
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate)
        Mma<Half>(sums[gate], weights_.of[gate][tile + 1], {h.z, h.w});
    }
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) stage.Read(gate, inputs[gate]);

    // Run the cells, and publish h.
    active_ = sequence_.Has(step);
    row_ = stage.rows[threadIdx.x];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float input[4], recurrent[4], state = state_[i];
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        input[gate] = inputs[gate][i] + biases_[gate][i];
        recurrent[gate] = sums[gate][2 * i] + sums[gate][2 * i + 1];
        if (kScaled) recurrent[gate] *= weights_.unscale;
      }
      if (kCell == rnn::Cell::kGru) recurrent[2] += biases_[3][i];
      const float h = rnn::CellForward<!kExact>(kCell, input, recurrent, state, saved_[i]);
      h_[i] = active_ ? h : h_[i];
      state_[i] = active_ ? state : state_[i];
    }
    Publish(~step & 1);
  }

  __device__ __forceinline__ void Publish(int parity) const {
    const float first = kScaled ? scale_ * h_[0] : h_[0], second = kScaled ? scale_ * h_[1] : h_[1];
    const uint32_t high = PackPair<Half>(first, second);
    float rounded[2];
    UnpackPair<Half>(high, rounded[0], rounded[1]);
    FragmentPair& to = shared_.h[parity][WarpOf() / 2];
    to.Store(WarpOf() % 2, 0, high);
    to.Store(WarpOf() % 2, 1, PackPair<Half>(first - rounded[0], second - rounded[1]));
  }

  template <rnn::Cell kCell>
  __device__ __forceinline__ void Fetch(int step, int stage) {
    constexpr int kGates = rnn::GatesOf(kCell);
    typename Ring::Stage& to = shared_.inputs.stages[stage];
    const unsigned row = to.rows[threadIdx.x] = sequence_.RowAt(next_);
    const Input* all =
        kExact ? reinterpret_cast<Input*>(r_.input_sums) : reinterpret_cast<Input*>(r_.gates);
    const Input* from =
        sequence_.Place(all, row, kExact ? kGates * sequence_.hidden : r_.gate_pitch);
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate)
      to.Copy(gate, from + gate * sequence_.hidden, next_.active);
    CpAsyncCommitGroup();
    next_ = sequence_.At(step + 1);
  }

  template <rnn::Cell kCell, bool kSaves>
  __device__ __forceinline__ void StoreOutputs() {
    units_.Store(active_, sequence_.Place(r_.y, row_, r_.y_pitch), [&](int i) { return h_[i]; });
    if constexpr (kCell == rnn::Cell::kLstm) {
      units_.Store(active_ & (r_.cells != nullptr), sequence_.Place(r_.cells, row_, r_.cell_pitch),
                   [&](int i) { return state_[i]; });
    }
    if constexpr (kSaves) {
      T* gates = sequence_.Place(r_.gates, row_, r_.gate_pitch);
#pragma unroll
      for (int i = 0; i < 2; ++i) rnn::EncodeSaved<T>(kCell, saved_[i]);
#pragma unroll
      for (int value = 0; value < rnn::kSaved; ++value) {
        units_.Store(active_, gates + value * sequence_.hidden,
                     [&](int i) { return saved_[i][value]; });
      }
    }
  }

  const rnn::Recurrence<T, O>& r_;
  const Sequence<T, O> sequence_;
  SharedStorage& shared_;
  const TwoUnits units_{2};
  Weights<kPrecision, kTiles> weights_;
  float biases_[4][2] = {}, scale_ = 1;
  float h_[2], state_[2], saved_[2][rnn::kSaved] = {};
  Site next_;  // to be fetched
  // Of the step whose outputs are yet to be stored.
  bool active_ = false;
  unsigned row_ = 0;
};

}  // namespace seqfuse::gpu::persistent::narrow
