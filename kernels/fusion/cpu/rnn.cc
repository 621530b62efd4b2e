// LSTM and GRU on the CPU: the stepwise recurrence, with all products in float32 or float64.
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/parallel.h"
#include "kernels/fusion/common/rnn/layer.h"
#include "kernels/fusion/common/rnn/passes.h"

namespace seqfuse::cpu {
namespace {

constexpr int64_t kMinTaskElements = 4096;

struct VectorLoop {
  template <typename Body>
  void operator()(int64_t count, const Body& body) const {
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) body(i);
  }
};

template <typename Task>
SEQFUSE_VECTORISED void RunRows(const Task& task, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) task(row, VectorLoop{});
}

struct Backend {
  Context& context;

  void Gemm(const Matrix& out, const Matrix& a, const Panels& b) { cpu::Gemm(context, out, a, b); }

  Panels Hold(const Matrix& b, int64_t rows, int64_t products) {
    return Panels::For(context, b, rows, products);
  }

  Matrix Share(const Matrix& b, int64_t) const { return b; }

  // In tokens of padding: each span packs the weights again.
  int64_t CutCost(const rnn::Sizes&) const { return 64; }

  template <typename Task>
  void ForRows(int64_t rows, int64_t columns, const Task& task) {
    const int64_t run = CeilDiv(kMinTaskElements, std::max<int64_t>(columns, 1));
    ParallelFor(context, CeilDiv(rows, run), [&](int64_t index) {
      RunRows(task, index * run, std::min(rows, (index + 1) * run));
    });
  }

  template <typename Recurrence>
  bool RunPersistent(const Recurrence&, const rnn::Problem&) {
    return false;
  }
};

void RunRnn(Context& context, const rnn::Problem& problem) {
  Backend backend{context};
  DispatchFloating(problem.dtype, [&](auto type) {
    using T = decltype(type);
    using Acc = AccumulatorOf<T>;
    const auto forward = [&](const rnn::Problem& p) {
      rnn::Layer<Backend, Acc, Acc> layer(backend, p);
      rnn::IsOneToken(p) ? layer.Decode() : layer.Forward();
    };
    rnn::RunWithSaved(context, problem, [&](const rnn::Problem& p) {
      if (p.backward) return rnn::Layer<Backend, T, Acc>(backend, p).Backward();
      if constexpr (sizeof(T) == 2) return rnn::ForwardInFloat32<T>(backend, p, forward);
      forward(p);
    });
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedGru, RunRnn, rnn::Describe)
SEQFUSE_DEFINE_KERNELS(FusedLstm, RunRnn, rnn::Describe)

}  // namespace seqfuse::cpu
