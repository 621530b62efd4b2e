// The rotary ops on the CPU. params.h has the maths.
//
// A task takes a run of tokens. It works out each token's rotation once, as one factor per channel,
// and passes the token's heads through small dense buffers, so that every loop vectorises.
#include <algorithm>
#include <vector>

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/parallel.h"
#include "kernels/fusion/common/rope/problem.h"

namespace seqfuse::cpu {
namespace {

using rope::kNormedParts;
using rope::Params;

// The split into tasks depends on the shape alone, so sums do not change with the thread count.
constexpr int64_t kMinTaskElements = 1 << 15;
constexpr int64_t kMaxTasks = 256;

template <typename T>
class Task {
 public:
  using Acc = AccumulatorOf<T>;
  static constexpr int kBuffers = 5 + kNormedParts;

  // `scratch` is [kBuffers, head_dim], `weights` is [kNormedParts, head_dim].
  Task(const Params& params, Acc* scratch, const Acc* weights)
      : params_(params),
        size_(params.head_dim),
        weights_(weights),
        weight_sums_(scratch),
        keep_(scratch + kNormedParts * size_),
        cross_(keep_ + size_),
        loaded_(cross_ + size_),
        rotated_(loaded_ + size_),
        input_(rotated_ + size_) {}

  void Run(int64_t begin, int64_t end) {
    std::fill_n(weight_sums_, kNormedParts * size_, 0);
    for (int64_t index = begin; index < end; ++index) {
      const rope::Token token = params_.TokenAt(index);
      PrepareRotation(token);
      for (int part = 0; part < rope::kParts; ++part) {
        for (int64_t head = 0; head < params_.parts[part].heads; ++head) RunHead(token, part, head);
      }
    }
  }

 private:
  void PrepareRotation(const rope::Token& token) {
    for (int64_t pair = 0; pair < params_.pairs; ++pair) {
      const Rotation<Acc> rotation = params_.RotationOf<Acc>(token, pair);
      const int64_t a = params_.ChannelA(pair), b = params_.ChannelB(pair);
      keep_[a] = rotation.keep_a;
      keep_[b] = rotation.keep_b;
      cross_[a] = rotation.cross_a;
      cross_[b] = rotation.cross_b;
    }
  }

  void RunHead(const rope::Token& token, int index, int64_t head) {
    const rope::Part& part = params_.parts[index];
    T* destination = part.destination.Head<T>(token, head);
    if (!part.source.data || params_.positions.sequences.IsPadding(token.step)) {
      std::fill_n(destination, size_, T(0));
      return;
    }
    Load(part.source, token, head, loaded_);
    if (part.weight && !params_.backward) Normalise(loaded_, weights_ + index * size_);
    if (part.rotated) Rotate(loaded_, rotated_);
    Acc* result = part.rotated ? rotated_ : loaded_;
    if (part.weight && params_.backward) {
      Load(part.input, token, head, input_);
      NormaliseBackward(result, input_, weights_ + index * size_, weight_sums_ + index * size_);
    }
#pragma omp simd
    for (int64_t i = 0; i < size_; ++i) destination[i] = T(result[i]);
  }

  void Load(const rope::HeadsView& view, const rope::Token& token, int64_t head, Acc* to) const {
    const T* from = view.Head<T>(token, head);
    if (view.channel_stride == 1) {
#pragma omp simd
      for (int64_t i = 0; i < size_; ++i) to[i] = from[i];
    } else {
      for (int64_t i = 0; i < size_; ++i) to[i] = from[i * view.channel_stride];
    }
  }

  void Rotate(const Acc* x, Acc* y) const {
    const int64_t pairs = params_.pairs;
    const auto rotate = [&](int64_t a, int64_t b) {
      y[a] = x[a] * keep_[a] + x[b] * cross_[a];
      y[b] = x[b] * keep_[b] + x[a] * cross_[b];
    };
    if (params_.interleaved) {
#pragma omp simd
      for (int64_t i = 0; i < pairs; ++i) rotate(2 * i, 2 * i + 1);
    } else {
#pragma omp simd
      for (int64_t i = 0; i < pairs; ++i) rotate(i, i + pairs);
    }
    std::copy(x + 2 * pairs, x + size_, y + 2 * pairs);
  }

  Acc MeanProduct(const Acc* x, const Acc* y) const {
    Acc sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < size_; ++i) sum += x[i] * y[i];
    return sum / size_;
  }

  Acc InverseRms(const Acc* x) const {
    return 1 / std::sqrt(MeanProduct(x, x) + static_cast<Acc>(params_.norm_eps));
  }

  void Normalise(Acc* x, const Acc* weight) const {
    const Acc inverse = InverseRms(x);
#pragma omp simd
    for (int64_t i = 0; i < size_; ++i) x[i] = x[i] * inverse * weight[i];
  }

  void NormaliseBackward(Acc* grad, Acc* x, const Acc* weight, Acc* weight_sum) const {
    const Acc inverse = InverseRms(x);
#pragma omp simd
    for (int64_t i = 0; i < size_; ++i) {
      x[i] *= inverse;
      weight_sum[i] += grad[i] * x[i];
      grad[i] *= weight[i];
    }
    const Acc along = MeanProduct(grad, x);
#pragma omp simd
    for (int64_t i = 0; i < size_; ++i) grad[i] = inverse * (grad[i] - x[i] * along);
  }

  const Params& params_;
  const int64_t size_;
  const Acc* const weights_;
  Acc *const weight_sums_, *const keep_, *const cross_;
  Acc *const loaded_, *const rotated_, *const input_;
};

template <typename T, typename Acc>
SEQFUSE_VECTORISED void RunTask(const Params& params, Acc* scratch, const Acc* weights,
                                int64_t begin, int64_t end) {
  Task<T>(params, scratch, weights).Run(begin, end);
}

template <typename T>
void Rotate(Context& context, const Params& params) {
  using Acc = AccumulatorOf<T>;
  const int64_t tokens = params.Tokens(), size = params.head_dim;
  const int64_t tasks =
      std::min({CeilDiv(tokens * params.Heads() * size, kMinTaskElements), tokens, kMaxTasks});

  std::vector<Acc> weights(kNormedParts * size);
  for (int index = 0; index < kNormedParts; ++index) {
    const rope::Part& part = params.parts[index];
    for (int64_t i = 0; part.weight && i < size; ++i) {
      weights[index * size + i] = part.weight.Load<Acc>(i * part.weight_stride);
    }
  }

  const int64_t pitch = Task<T>::kBuffers * size + 16;  // keeps tasks off each other's cache lines
  std::vector<Acc> scratch(tasks * pitch);
  ParallelFor(context, tasks, [&](int64_t task) {
    RunTask<T>(params, &scratch[task * pitch], weights.data(), tokens * task / tasks,
               tokens * (task + 1) / tasks);
  });

  for (int index = 0; index < kNormedParts; ++index) {
    for (int64_t i = 0; params.weight_grads[index] && i < size; ++i) {
      double sum = 0;
      for (int64_t task = 0; task < tasks; ++task) sum += scratch[task * pitch + index * size + i];
      params.weight_grads[index].Store(i, sum);
    }
  }
}

void RunRope(Context& context, const rope::Problem& problem) {
  const Params& params = problem.params;
  DispatchFloating(params.dtype, [&](auto type) { Rotate<decltype(type)>(context, params); });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedQkvRope, RunRope, rope::Describe)
SEQFUSE_DEFINE_KERNELS(FusedRope, RunRope, rope::Describe)
SEQFUSE_DEFINE_KERNELS(FusedRotaryPositionEmbedding, RunRope, rope::Describe)

}  // namespace seqfuse::cpu
