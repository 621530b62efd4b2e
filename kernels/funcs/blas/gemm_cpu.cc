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
constexpr int64_t kBlockRows = 1024, kBlockColumns = 256, kPanelColumns = 32;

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

// OpenBLAS would first copy the panel, which for so few rows takes longer than the product.
constexpr int kMostPlainRows = 3;

template <typename T>
SEQFUSE_VECTORISED void RowTimesPanel(const T* row, const T* panel, int64_t depth, T* out) {
  // Left to itself, the compiler would vectorise along the depth.
  typedef T Vector __attribute__((vector_size(32), aligned(sizeof(T)), may_alias));
  constexpr int kVectors = kPanelColumns * sizeof(T) / sizeof(Vector);
  Vector sums[kVectors] = {};
  for (int64_t i = 0; i < depth; ++i, panel += kPanelColumns) {
    for (int v = 0; v < kVectors; ++v)
      sums[v] += row[i] * reinterpret_cast<const Vector*>(panel)[v];
  }
  for (int v = 0; v < kVectors; ++v) reinterpret_cast<Vector*>(out)[v] = sums[v];
}

template <typename T>
void Multiply(const Context& context, const Matrix& out, const Matrix& a, const Panels& b) {
  static const auto gemm =
      OpenBlas().Find<GemmFunction<T>>(sizeof(T) == 4 ? "scipy_cblas_sgemm" : "scipy_cblas_dgemm");
  TouchBuffers(context, gemm);
  const int depth = BlasSize(a.columns), a_pitch = BlasSize(a.pitch);
  const int out_pitch = BlasSize(out.pitch), whole_pitch = BlasSize(b.whole.pitch);
  const int64_t width = b.data ? kPanelColumns : kBlockColumns,
                across = CeilDiv(out.columns, width);
  ParallelFor(context, CeilDiv(out.rows, kBlockRows) * across, [&](int64_t index) {
    const int64_t row = index / across * kBlockRows, column = index % across * width;
    const int rows = std::min(kBlockRows, out.rows - row);
    const int columns = std::min(width, out.columns - column);
    const Matrix block = out.Rows(row, rows).Columns(column, columns);
    const Matrix right = b.Columns(column, columns);
    const int b_pitch = b.data ? right.pitch : whole_pitch;
    const bool direct = out.dtype == a.dtype && a.columns > 0;
    if (direct && b.data && !a.transposed && rows <= kMostPlainRows && columns == kPanelColumns) {
      for (int i = 0; i < rows; ++i) {
        RowTimesPanel(static_cast<const T*>(a.Rows(row + i, 1).data),
                      static_cast<const T*>(right.data), depth,
                      static_cast<T*>(block.Rows(i, 1).data));
      }
      return;
    }
    std::vector<T> wide(direct ? 0 : rows * columns);
    if (a.columns > 0) {
      gemm(kRowMajor, a.transposed ? kTransposed : kPlain, right.transposed ? kTransposed : kPlain,
           rows, columns, depth, 1, static_cast<const T*>(a.Rows(row, rows).data), a_pitch,
           static_cast<const T*>(right.data), b_pitch, 0,
           direct ? static_cast<T*>(block.data) : wide.data(), direct ? out_pitch : columns);
    }
    const FloatPointer to{block.data, block.dtype};
    for (size_t i = 0; i < wide.size(); ++i)
      to.Store(i / columns * out.pitch + i % columns, wide[i]);
  });
}

}  // namespace

Panels Panels::For(Context& context, const Matrix& b, int64_t rows, int64_t products) {
  if (rows > 32 || products < 8) return {b};
  const int64_t count = CeilDiv(b.columns, kPanelColumns);
  const Panels panels{b, context.Workspace<char>(count * kPanelColumns * b.rows * SizeOf(b.dtype))};
  const int64_t down = b.transposed ? 1 : b.pitch, across = b.transposed ? b.pitch : 1;
  const auto fill = [&](auto* to, int64_t first) {
    const auto* from = static_cast<decltype(to)>(b.data) + first * across;
    for (int64_t row = 0; row < b.rows; ++row) {
      for (int64_t i = 0; i < std::min(kPanelColumns, b.columns - first); ++i)
        to[row * kPanelColumns + i] = from[row * down + i * across];
    }
  };
  ParallelFor(context, count, [&](int64_t index) {
    void* to = panels.Columns(index * kPanelColumns, kPanelColumns).data;
    b.dtype == DType::kFloat64 ? fill(static_cast<double*>(to), index * kPanelColumns)
                               : fill(static_cast<float*>(to), index * kPanelColumns);
  });
  return panels;
}

Matrix Panels::Columns(int64_t first, int64_t count) const {
  if (!data) return whole.Columns(first, count);
  return {static_cast<char*>(data) + first * whole.rows * SizeOf(whole.dtype), whole.dtype,
          whole.rows, count, kPanelColumns};
}

void Gemm(const Context& context, const Matrix& out, const Matrix& a, const Panels& b) {
  a.dtype == DType::kFloat64 ? Multiply<double>(context, out, a, b)
                             : Multiply<float>(context, out, a, b);
}

}  // namespace seqfuse::cpu
