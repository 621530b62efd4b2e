#include "kernels/funcs/blas/packed_matrix.h"

#include <cstring>

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/parallel.h"
#include "kernels/funcs/core/simd.h"

namespace seqfuse::cpu {
namespace {

constexpr int kLineBytes = 64;
// These rows of a stay in the cache while all panels pass, and these panels while the rows do.
constexpr int kBlockRows = 96, kBlockPanels = 4;

template <typename T>
inline constexpr int kPanelColumns = kLineBytes / sizeof(T);

template <typename T>
void Pack(const Matrix& b, int64_t panel, T* to) {
  const int64_t down = b.transposed ? 1 : b.pitch, across = b.transposed ? b.pitch : 1;
  const int64_t first = panel * kPanelColumns<T>;
  const int columns = std::min<int64_t>(kPanelColumns<T>, b.columns - first);
  const T* from = static_cast<const T*>(b.data) + first * across;
  to += first * b.rows;
  for (int64_t row = 0; row < b.rows; ++row, from += down, to += kPanelColumns<T>) {
    for (int i = 0; i < columns; ++i) to[i] = from[i * across];
    for (int i = columns; i < kPanelColumns<T>; ++i) to[i] = 0;
  }
}

template <typename T, int kVectorBytes>
struct Product {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T)), may_alias));
  static constexpr int kLanes = kVectorBytes / sizeof(T), kPerLine = kLineBytes / kVectorBytes;
  // The registers that hold sums: most of AVX-512's 32, or of the others' 16.
  static constexpr int kSums = kVectorBytes == 64 ? 24 : 12;
  static constexpr int kMostRows = kVectorBytes == 16 ? 3 : 6;

  T* out;
  const T *a, *b;
  int64_t out_pitch, a_pitch, depth, columns;

  // Fewer rows take more panels at once, so that enough sums are in flight.
  template <int kRows = kMostRows>
  void Run(int64_t row, int64_t end_row, int64_t first_panel, int64_t end_panel) const {
    constexpr int kRoom = kSums / kRows / kPerLine;
    constexpr int kPanels = kRoom >= kBlockPanels ? kBlockPanels : kRoom >= 2 ? 2 : 1;
    const int64_t rest = end_row - (end_row - row) % kRows;
    int64_t panel = first_panel;
    for (; row < rest && panel + kPanels <= end_panel; panel += kPanels) {
      for (int64_t i = row; i < rest; i += kRows) Tile<kRows, kPanels>(i, panel);
    }
    for (; row < rest && panel < end_panel; ++panel) {
      for (int64_t i = row; i < rest; i += kRows) Tile<kRows, 1>(i, panel);
    }
    if constexpr (kRows > 1) Run<kRows - 1>(rest, end_row, first_panel, end_panel);
  }

  template <int kRows, int kPanels>
  void Tile(int64_t row, int64_t panel) const {
    constexpr int kVectors = kPanels * kPerLine;
    const T *left = a + row * a_pitch, *right = b + panel * kPanelColumns<T> * depth;
    Vector sums[kRows][kVectors] = {};
    for (int64_t k = 0; k < depth; ++k, right += kPanelColumns<T>) {
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int v = i % kVectors;
        const T* line = right + v / kPerLine * kPanelColumns<T> * depth;
        sums[i / kVectors][v] +=
            left[i / kVectors * a_pitch + k] * reinterpret_cast<const Vector*>(line)[v % kPerLine];
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int64_t column = panel * kPanelColumns<T> + i % kVectors * kLanes;
      T* to = out + (row + i / kVectors) * out_pitch + column;
      const Vector sum = sums[i / kVectors][i % kVectors];
      if (column + kLanes <= columns) {
        *reinterpret_cast<Vector*>(to) = sum;
      } else if (column < columns) {
        std::memcpy(to, &sum, (columns - column) * sizeof(T));
      }
    }
  }
};

template <typename T>
void MultiplyIn(const Matrix& out, const Matrix& a, const void* b, int64_t first_panel,
                int64_t end_panel) {
  WithWidestVectors([&](auto bytes) {
    const Product<T, bytes> product{static_cast<T*>(out.data),
                                    static_cast<const T*>(a.data),
                                    static_cast<const T*>(b),
                                    out.pitch,
                                    a.pitch,
                                    a.columns,
                                    out.columns};
    for (int64_t row = 0; row < out.rows; row += kBlockRows) {
      for (int64_t panel = first_panel; panel < end_panel; panel += kBlockPanels) {
        product.Run(row, std::min(row + kBlockRows, out.rows), panel,
                    std::min(panel + kBlockPanels, end_panel));
      }
    }
  });
}

}  // namespace

PackedMatrix::PackedMatrix(Context& context, const Matrix& b)
    : panels_(CeilDiv(b.columns * SizeOf(b.dtype), kLineBytes)) {
  char* memory = context.Workspace<char>((panels_ * b.rows + 1) * kLineBytes);
  data_ = memory + -reinterpret_cast<uintptr_t>(memory) % kLineBytes;
  ParallelFor(context, panels_, [&](int64_t panel) {
    b.dtype == DType::kFloat64 ? Pack(b, panel, static_cast<double*>(data_))
                               : Pack(b, panel, static_cast<float*>(data_));
  });
}

void PackedMatrix::Multiply(const Matrix& out, const Matrix& a, int64_t first_panel,
                            int64_t end_panel) const {
  (a.dtype == DType::kFloat64 ? MultiplyIn<double> : MultiplyIn<float>)(out, a, data_, first_panel,
                                                                        end_panel);
}

}  // namespace seqfuse::cpu
