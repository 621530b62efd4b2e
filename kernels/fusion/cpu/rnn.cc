// LSTM and GRU on the CPU: the stepwise recurrence, with all products in float32 or float64.
#include <omp.h>

#include <optional>

#include "kernels/funcs/blas/packed_matrix.h"
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/options.h"
#include "kernels/funcs/core/parallel.h"
#include "kernels/funcs/core/simd.h"
#include "kernels/fusion/common/rnn/float32_forward.h"
#include "kernels/fusion/common/rnn/layer.h"
#include "kernels/fusion/common/rnn/one_token.h"
#include "kernels/fusion/common/rnn/stack.h"

namespace seqfuse::cpu {
namespace {

constexpr int64_t kMinTaskElements = 4096, kTaskRows = 96;
constexpr int64_t kFewestPackedSteps = 4;
// A thread repays its barriers with this many weights, and reading all weights with this many rows.
constexpr int64_t kFewestWeights = 40'000, kFewestRows = 12;

struct VectorLoop {
  template <typename Body>
  void operator()(int64_t count, const Body& body) const {
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) body(i);
  }
};

template <typename Task>
void RunRows(const Task& task, int64_t begin, int64_t end) {
  WithWidestVectors([&](auto) {
    for (int64_t row = begin; row < end; ++row) task(row, VectorLoop{});
  });
}

// A weight, packed if it serves enough products to repay that.
struct Held {
  Matrix whole;
  std::optional<PackedMatrix> packed;
};

// One of the threads that run all steps together. Either each has its own sequences and waits for
// none, or each has its own part of the weights, which then stays in its cache.
struct Team {
  bool shares_weights;
  int64_t member = omp_get_thread_num(), size = omp_get_num_threads();

  void Gemm(const Matrix& out, const Matrix& a, const Held& b) const {
    const int64_t panels = b.packed->Panels();
    if (!shares_weights) {
      const int64_t count = End(out.rows) - Begin(out.rows);
      return b.packed->Multiply(out.Rows(Begin(out.rows), count), a.Rows(Begin(a.rows), count), 0,
                                panels);
    }
#pragma omp barrier
    b.packed->Multiply(out, a, Begin(panels), End(panels));
#pragma omp barrier
  }

  // A thread always has the same rows, so only the products need barriers.
  template <typename Task>
  void ForRows(int64_t rows, int64_t, const Task& task) const {
    RunRows(task, Begin(rows), End(rows));
  }

 private:
  int64_t Begin(int64_t count) const { return count * member / size; }
  int64_t End(int64_t count) const { return count * (member + 1) / size; }
};

struct Backend {
  static constexpr int kUnits = 1;  // the compiler vectorises the loops

  Context& context;
  bool invariant;  // whether this is a forward pass whose bits must not depend on the batch

  void Gemm(const Matrix& out, const Matrix& a, const Matrix& b, bool adds = false) {
    if (!invariant) return cpu::Gemm(context, out, a, b, adds);
    const Context::Scope panels(context);
    const PackedMatrix packed(context, b);
    ParallelFor(context, CeilDiv(out.rows, kTaskRows), [&](int64_t task) {
      const int64_t first = task * kTaskRows, count = std::min(kTaskRows, out.rows - first);
      packed.Multiply(out.Rows(first, count), a.Rows(first, count), 0, packed.Panels());
    });
  }
  void Gemm(const Matrix& out, const Matrix& a, const Held& b) { Gemm(out, a, b.whole); }

  Held Hold(const Matrix& b, int64_t products) {
    if (products < kFewestPackedSteps) return {b, {}};
    return {b, PackedMatrix(context, b)};
  }

  template <typename Body>
  void ForSteps(const rnn::Sizes& sizes, const Body& body) {
    if (sizes.seq_len < kFewestPackedSteps) return body(*this);
    const int64_t most = ThreadCount(context), rows = sizes.batch_size;
    const int64_t sharers = std::min(most, sizes.GateWidth() * sizes.output / kFewestWeights);
    const bool shares_weights = sharers > 1 && rows < kFewestRows * sharers;
    const int threads = shares_weights ? sharers : std::clamp<int64_t>(rows, 1, most);
#pragma omp parallel num_threads(threads)
    {
      const Team team{shares_weights};
      body(team);
    }
  }

  Matrix Share(const Matrix& b, int64_t) const { return b; }

  // In tokens of padding: each span packs the weights again.
  int64_t CutCost(const rnn::Problem&) const { return 64; }

  template <typename Task>
  void ForRows(int64_t rows, int64_t columns, const Task& task) {
    const int64_t run = CeilDiv(kMinTaskElements, std::max<int64_t>(columns, 1));
    ParallelFor(context, CeilDiv(rows, run), [&](int64_t index) {
      RunRows(task, index * run, std::min(rows, (index + 1) * run));
    });
  }

  template <typename Body>
  void ForBoth(const Body& body) {
    for (int direction = 0; direction < 2; ++direction) body(*this, direction);
  }

  bool Folds(const rnn::Problem&) const { return false; }
  bool WantsInputSums(const rnn::Problem&) const { return false; }

  template <typename Recurrence>
  bool RunPersistent(const Recurrence&, const rnn::View&, const rnn::View&, bool) {
    return false;
  }
};

template <typename T>
void RunPass(Backend& backend, const rnn::Stack& stack) {
  using Acc = AccumulatorOf<T>;
  if (rnn::IsOneToken(stack.problems[0]) && !backend.invariant) {
    for (const rnn::Problem& p : stack.problems) rnn::Decode<Acc>(backend, p);
    return;
  }
  const auto forward = [&](const rnn::Directions<Acc>& layer) {
    rnn::RunLayer<Acc, Acc>(backend, layer);
  };
  rnn::RunLayers<Acc>(backend, stack, [&](const rnn::Directions<Acc>& layer) {
    if (layer[0].backward) return rnn::RunLayer<T, Acc>(backend, layer);
    if constexpr (sizeof(T) == 2) return rnn::ForwardInFloat32<T>(backend, layer, forward);
    forward(layer);
  });
}

void RunRnn(Context& context, const rnn::Stack& stack) {
  Backend backend{context, Options::Get().batch_invariant && !stack.problems[0].backward};
  DispatchFloating(stack.problems[0].dtype, [&](auto type) {
    rnn::RunConnected(backend, stack, [&](const rnn::Stack& connected) {
      RunPass<decltype(type)>(backend, connected);
    });
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedGru, RunRnn, rnn::Describe)
SEQFUSE_DEFINE_KERNELS(FusedLstm, RunRnn, rnn::Describe)
SEQFUSE_DEFINE_KERNELS(FusedRnnStack, RunRnn, rnn::Describe)

}  // namespace seqfuse::cpu
