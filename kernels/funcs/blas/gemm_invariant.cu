// A plain tiled product. Each entry is one float32 sum, whose terms come in the order of the depth.
#include "kernels/funcs/blas/gemm.h"
#include "kernels/funcs/core/any_pointer.h"
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/launch.cuh"

namespace seqfuse::gpu {
namespace {

// A block takes a tile of `out`, and a thread kOwn rows and columns of it, which lie kSide apart.
constexpr int kSide = 16, kOwn = 2, kTile = kSide * kOwn, kThreads = kSide * kSide, kDepth = 64;

using Tile = float[kTile][kDepth + 1];

// What lies outside the matrix is 0.
template <typename T>
__device__ void LoadTile(const Matrix& from, int64_t first_row, int64_t first_column, Tile& tile) {
  const int64_t down = from.transposed ? 1 : from.pitch, across = from.transposed ? from.pitch : 1;
#pragma unroll
  for (int i = 0; i < kTile; i += kThreads / kDepth) {
    const int y = i + threadIdx.x / kDepth, x = threadIdx.x % kDepth;
    const int64_t row = first_row + y, column = first_column + x;
    const bool exists = row < from.rows && column < from.columns;
    tile[y][x] = exists ? static_cast<const T*>(from.data)[row * down + column * across] : T{};
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    Multiply(const Matrix out, const Matrix a, const Matrix b_transposed, unsigned across) {
  __shared__ Tile left, right;
  const int64_t first_row = int64_t{blockIdx.x / across} * kTile;
  const int64_t first_column = int64_t{blockIdx.x % across} * kTile;
  const int y = threadIdx.x / kSide, x = threadIdx.x % kSide;
  float sums[kOwn * kOwn] = {};
  for (int64_t first = 0; first < a.columns; first += kDepth) {
    LoadTile<T>(a, first_row, first, left);
    LoadTile<T>(b_transposed, first_column, first, right);
    __syncthreads();
#pragma unroll 16
    for (int k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kOwn * kOwn; ++i)
        sums[i] = fmaf(left[y + i / kOwn * kSide][k], right[x + i % kOwn * kSide][k], sums[i]);
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwn * kOwn; ++i) {
    const int64_t row = first_row + y + i / kOwn * kSide,
                  column = first_column + x + i % kOwn * kSide;
    if (row < out.rows && column < out.columns)
      FloatPointer{out.data, out.dtype}.Store(row * out.pitch + column, sums[i]);
  }
}

}  // namespace

void InvariantGemm(const Context& context, const Matrix& out, const Matrix& a, const Matrix& b) {
  if (out.rows == 0 || out.columns == 0) return;
  const int64_t across = CeilDiv(out.columns, kTile);
  const LaunchShape shape{GridOf(CeilDiv(out.rows, kTile) * across), dim3(kThreads)};
  DispatchFloating</*kWithDouble=*/false>(a.dtype, [&](auto type) {
    Launch(context, Multiply<decltype(type)>, shape, out, a, b.Transposed(), unsigned(across));
  });
}

}  // namespace seqfuse::gpu
