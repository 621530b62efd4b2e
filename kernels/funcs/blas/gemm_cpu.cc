// OpenBLAS runs on one thread, on blocks that our own threads share out. Two pools of threads would
// fight over the processors, and blocks that depend on the shape alone keep results repeatable.
#include <vector>

#include "kernels/funcs/blas/gemm.h"
#include "kernels/funcs/blas/shared_library.h"
#include "kernels/funcs/core/any_pointer.h"
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/parallel.h"

namespace seqfuse::cpu {
namespace {

constexpr int kRowMajor = 101, kPlain = 111, kTransposed = 112;  // CBLAS's constants
constexpr int64_t kBlockColumns = 256, kMostRows = 1024, kFewestRows = 128, kFewestBlocks = 16;

template <typename T>
using GemmFunction = void(int, int, int, int, int, int, T, const T*, int, const T*, int, T, T*,
                          int);

const SharedLibrary& OpenBlas() {
  static const SharedLibrary library = [] {
    SharedLibrary opened({"libscipy_openblas.so", "libscipy_openblas.dylib"},
                         "Run `pip install scipy-openblas32`");
    opened.Find<void(int)>("scipy_openblas_set_num_threads")(1);
    return opened;
  }();
  return library;
}

// OpenBLAS's kernels prefetch far past a narrow block's end in their buffers. Where that memory has
// never been touched, each prefetch walks the page tables, which makes a product three times slower
// in a virtual machine. So one wide product runs in each thread's buffer first.
template <typename T>
void TouchBuffers(const Context& context, GemmFunction<T>* gemm) {
  constexpr int kRows = 256, kColumns = 1024, kDepth = 384;
  static std::atomic<int> touched = 0;
  const int threads = ThreadCount(context);
  if (touched.load(std::memory_order_relaxed) >= threads) return;
  touched = threads;
  const std::vector<T> zeros(kColumns * kDepth);
  ParallelFor(context, threads, [&](int64_t) {
    std::vector<T> out(kRows * kColumns);
    gemm(kRowMajor, kPlain, kPlain, kRows, kColumns, kDepth, 1, zeros.data(), kDepth, zeros.data(),
         kColumns, 0, out.data(), kColumns);
  });
}

template <typename T>
void Multiply(const Context& context, const Matrix& out, const Matrix& a, const Matrix& b,
              bool adds) {
  static const auto gemm =
      OpenBlas().Find<GemmFunction<T>>(sizeof(T) == 4 ? "scipy_cblas_sgemm" : "scipy_cblas_dgemm");
  TouchBuffers(context, gemm);
  const int depth = BlasSize(a.columns), a_pitch = BlasSize(a.pitch);
  const int out_pitch = BlasSize(out.pitch), b_pitch = BlasSize(b.pitch);
  const int64_t across = CeilDiv(out.columns, kBlockColumns);
  // A small result, such as a weight's gradient, is cut finer, so that it has work for each thread.
  const int64_t down = std::max(CeilDiv(out.rows, kMostRows),
                                std::min(CeilDiv(kFewestBlocks, std::max<int64_t>(across, 1)),
                                         CeilDiv(out.rows, kFewestRows)));
  ParallelFor(context, down * across, [&](int64_t index) {
    const int64_t row = index / across * out.rows / down, column = index % across * kBlockColumns;
    const int rows = (index / across + 1) * out.rows / down - row;
    const int columns = std::min(kBlockColumns, out.columns - column);
    const Matrix block = out.Rows(row, rows).Columns(column, columns);
    const Matrix right = b.Columns(column, columns);
    const bool direct = out.dtype == a.dtype && a.columns > 0;
    std::vector<T> wide(direct ? 0 : rows * columns);
    if (a.columns > 0) {
      gemm(kRowMajor, a.transposed ? kTransposed : kPlain, right.transposed ? kTransposed : kPlain,
           rows, columns, depth, 1, static_cast<const T*>(a.Rows(row, rows).data), a_pitch,
           static_cast<const T*>(right.data), b_pitch, direct && adds,
           direct ? static_cast<T*>(block.data) : wide.data(), direct ? out_pitch : columns);
    }
    const FloatPointer to{block.data, block.dtype};
    for (size_t i = 0; i < wide.size(); ++i) {
      const int64_t at = i / columns * out.pitch + i % columns;
      to.Store(at, adds ? to.Load<T>(at) + wide[i] : wide[i]);
    }
  });
}

}  // namespace

void Gemm(const Context& context, const Matrix& out, const Matrix& a, const Matrix& b, bool adds) {
  a.dtype == DType::kFloat64 ? Multiply<double>(context, out, a, b, adds)
                             : Multiply<float>(context, out, a, b, adds);
}

}  // namespace seqfuse::cpu
