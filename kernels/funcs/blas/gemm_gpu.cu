// Uses whichever cuBLAS the framework brings. The few calls needed are the same from version 11 on,
// so they are declared here, and the build needs no cuBLAS.
#include <map>
#include <memory>
#include <mutex>

#include "kernels/funcs/blas/gemm.h"
#include "kernels/funcs/blas/shared_library.h"
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/launch.cuh"

namespace seqfuse::gpu {
namespace {

constexpr int kComputeFloat = 68, kComputeTf32 = 77, kDefaultAlgorithm = -1;
constexpr int kNoReducedPrecisionSums = 16;
constexpr size_t kWorkspaceAlignment = 256;

// Hopper's quick kernels need rows of whole, aligned 16 bytes. Copies repay that once the product
// has this many terms, and no side is short. The result passes through a buffer that stays in L2.
constexpr int64_t kTermsForCopies = int64_t{1} << 28, kFewRows = 32, kShortSide = 128,
                  kStagingBytes = 24 << 20;
// Nor do its others split a long inner dimension, as that of a small layer's weight gradients.
constexpr int64_t kLongDepth = 1024;
// Its TF32 kernels are up to twice as quick if b's columns are dense. That repays a transposing
// copy from these sizes on.
constexpr int64_t kTermsForTransposing = int64_t{1} << 32, kRowsForTransposing = 1536;
constexpr int kCopyThreads = 256, kTile = 64;

void CheckBlas(int status, const char* doing) {
  if (status != 0) throw RuntimeError("cuBLAS failed with status ", status, " while ", doing);
}

struct Cublas {
  SharedLibrary library{{"libcublas.so.13", "libcublas.so.12", "libcublas.so.11", "libcublas.so"},
                        "Run `pip install nvidia-cublas`, or put cuBLAS on LD_LIBRARY_PATH"};
  int (*create)(void**) = library.Find<int(void**)>("cublasCreate_v2");
  int (*set_math)(void*, int) = library.Find<int(void*, int)>("cublasSetMathMode");
  int (*set_stream)(void*, void*) = library.Find<int(void*, void*)>("cublasSetStream_v2");
  using SetWorkspace = int(void*, void*, size_t);
  SetWorkspace* set_workspace = library.Find<SetWorkspace>("cublasSetWorkspace_v2");
  using GemmEx = int(void*, int, int, int, int, int, const void*, const void*, cudaDataType, int,
                     const void*, cudaDataType, int, const void*, void*, cudaDataType, int, int,
                     int);
  GemmEx* gemm = library.Find<GemmEx>("cublasGemmEx");

  std::mutex mutex;  // guards the handles, and each one's stream until its work is queued
  std::map<int, void*> handles;

  void* HandleFor(int device) {
    void*& handle = handles[device];
    if (handle) return handle;
    // Creating it allocates, which is otherwise forbidden while a graph is being captured.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    void* created = nullptr;
    const int status = create(&created);
    cudaThreadExchangeStreamCaptureMode(&mode);
    CheckBlas(status, "starting");
    CheckBlas(set_math(created, kNoReducedPrecisionSums), "setting its precision");
    return handle = created;
  }
};

cudaDataType TypeOf(const Matrix& matrix) {
  if (matrix.dtype == DType::kFloat32) return CUDA_R_32F;
  return matrix.dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

bool IsAligned(const Matrix& matrix) {
  return (reinterpret_cast<uintptr_t>(matrix.data) | matrix.pitch * SizeOf(matrix.dtype)) % 16 == 0;
}

// A warp takes a row of `to`, in which what `from` lacks is 0.
template <typename Word>
__global__ void CopyRows(Matrix to, Matrix from, int size) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= to.rows) return;
  const auto words = [&](int64_t values) -> int64_t { return values * size / sizeof(Word); };
  Word* __restrict__ target = static_cast<Word*>(to.data) + words(row * to.pitch);
  const Word* __restrict__ source = static_cast<const Word*>(from.data) + words(row * from.pitch);
  const int wanted = words(to.columns), present = row < from.rows ? words(from.columns) : 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < wanted; i += 32) target[i] = i < present ? source[i] : Word{};
}

void Copy(const Context& context, const Matrix& to, const Matrix& from) {
  if (to.transposed) return Copy(context, to.Transposed(), from.Transposed());
  const int size = SizeOf(to.dtype);
  const uintptr_t all = reinterpret_cast<uintptr_t>(to.data) |
                        reinterpret_cast<uintptr_t>(from.data) |
                        (to.pitch | from.pitch | to.columns | from.columns) * size;
  const dim3 block(32, kCopyThreads / 32);
  Launch(context,
         all % 8 == 0   ? CopyRows<uint2>
         : all % 4 == 0 ? CopyRows<uint32_t>
                        : CopyRows<uint16_t>,
         {GridOf(CeilDiv(to.rows, block.y)), block}, to, from, size);
}

// A block takes a tile of `to`, which is transposed, and in which what `from` lacks is 0.
__global__ void __launch_bounds__(kCopyThreads)
    TransposeFloats(Matrix to, Matrix from, int across) {
  __shared__ float tile[kTile][kTile + 1];
  const int64_t row = int64_t{blockIdx.x / across} * kTile,
                column = int64_t{blockIdx.x % across} * kTile;
  const int own = threadIdx.x % kTile, first = threadIdx.x / kTile;
  constexpr int kStep = kCopyThreads / kTile;
  const float* source = static_cast<const float*>(from.data) + row * from.pitch + column + own;
#pragma unroll
  for (int i = 0; i < kTile; i += kStep) {
    const bool present = row + first + i < from.rows && column + own < from.columns;
    tile[first + i][own] = present ? source[(first + i) * from.pitch] : 0;
  }
  __syncthreads();
  float* target = static_cast<float*>(to.data) + column * to.pitch + row + own;
#pragma unroll
  for (int i = 0; i < kTile; i += kStep) {
    if (row + own < to.rows && column + first + i < to.columns)
      target[(first + i) * to.pitch] = tile[own][first + i];
  }
}

}  // namespace

Gemm::Gemm(Context& context, bool tf32, size_t workspace_bytes)
    : context_(context), tf32_(tf32), workspace_bytes_(workspace_bytes) {
  size_t room = workspace_bytes_ + kWorkspaceAlignment;
  workspace_ = context.Workspace<char>(room);
  std::align(kWorkspaceAlignment, workspace_bytes_, workspace_, room);
}

Matrix Gemm::Resized(const Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.transposed) return Resized(matrix.Transposed(), columns, rows).Transposed();
  char* data = context_.Workspace<char>(rows * columns * SizeOf(matrix.dtype));
  return {data, matrix.dtype, rows, columns, columns};
}

bool Gemm::RepaysTransposing(const Matrix& b, int64_t rows) const {
  return tf32_ && b.dtype == DType::kFloat32 && !b.transposed && b.rows % 4 == 0 &&
         rows >= kRowsForTransposing && double(rows) * b.rows * b.columns >= kTermsForTransposing;
}

Matrix Gemm::ByColumns(const Matrix& b, int64_t columns) {
  const Matrix copy = Resized(b, columns, b.rows).Transposed();
  const int across = BlasSize(CeilDiv(columns, kTile));
  Launch(context_, TransposeFloats, {GridOf(across * CeilDiv(b.rows, kTile)), dim3(kCopyThreads)},
         copy, b, across);
  return copy;
}

Matrix Gemm::Share(const Matrix& b, int64_t rows) {
  return RepaysTransposing(b, rows) && b.columns % 4 == 0 ? ByColumns(b, b.columns) : b;
}

void Gemm::operator()(const Matrix& out, const Matrix& a, const Matrix& b, bool adds) {
  if (out.rows == 0 || out.columns == 0 || (adds && a.columns == 0)) return;
  if (a.columns == 0) {
    const size_t size = SizeOf(out.dtype);
    return Check(cudaMemset2DAsync(out.data, out.pitch * size, 0, out.columns * size, out.rows,
                                   static_cast<cudaStream_t>(context_.stream)),
                 "filling memory");
  }
  const bool on_tensor_cores = tf32_ || a.dtype != DType::kFloat32;
  const bool is_large = std::min(out.columns, a.columns) >= kShortSide &&
                        double(out.rows) * out.columns * a.columns >= kTermsForCopies;
  const bool is_long = a.columns >= kLongDepth && a.transposed && !tf32_;
  if (!on_tensor_cores || out.rows < kFewRows || !(is_large || is_long))
    return Call(out, a, b, adds);
  // A side is padded with zeros if some matrix has it along its rows in memory.
  const int64_t whole = 16 / SizeOf(a.dtype);
  const auto padded = [&](int64_t side, bool inner) {
    return inner ? CeilDiv(side, whole) * whole : side;
  };
  const int64_t depth = padded(a.columns, !a.transposed || b.transposed);
  // An a with margins is padded with its neighbours. They meet b's zeros, or give rows that are
  // left out.
  const bool widens = a.margins && (a.transposed ? depth == a.columns : IsAligned(a));
  const int64_t lead = widens ? reinterpret_cast<uintptr_t>(a.data) % 16 / SizeOf(a.dtype) : 0;
  const int64_t end = lead + out.rows;
  const int64_t rows = padded(end, a.transposed), columns = padded(out.columns, true);
  const auto suits = [](const Matrix& matrix, int64_t rows, int64_t columns) {
    return IsAligned(matrix) && matrix.rows == rows && matrix.columns == columns;
  };
  const auto operand = [&](const Matrix& matrix, int64_t rows, int64_t columns) {
    if (suits(matrix, rows, columns)) return matrix;
    const Matrix copy = Resized(matrix, rows, columns);
    Copy(context_, copy, matrix);
    return copy;
  };
  const Context::Scope copies(context_);
  const Matrix left = widens ? a.Rows(-lead, rows).Columns(0, depth) : operand(a, rows, depth);
  const Matrix right =
      RepaysTransposing(b, rows) ? ByColumns(b, columns) : operand(b, depth, columns);
  if (suits(out, rows, columns)) return Call(out, left, right, adds);
  const int64_t passes = CeilDiv(rows * columns * SizeOf(out.dtype), kStagingBytes);
  const int64_t step = CeilDiv(rows, passes * kShortSide) * kShortSide;
  const Matrix staging = Resized(out, std::min(step, rows), columns);
  for (int64_t first = 0; first < end; first += step) {
    const int64_t count = std::min(step, rows - first);
    const int64_t from = std::max(first, lead), kept = std::min(first + step, end) - from;
    const Matrix part = out.Rows(from - lead, kept), staged = staging.Rows(from - first, kept);
    if (adds) Copy(context_, staged, part);
    Call(staging.Rows(0, count), left.Rows(first, count), right, adds);
    Copy(context_, part, staged);
  }
}

void Gemm::Call(const Matrix& out, const Matrix& a, const Matrix& b, bool adds) const {
  static Cublas cublas;
  const std::lock_guard lock(cublas.mutex);
  void* handle = cublas.HandleFor(context_.device.index);
  CheckBlas(cublas.set_stream(handle, context_.stream), "setting its stream");
  CheckBlas(cublas.set_workspace(handle, workspace_, workspace_bytes_), "setting its workspace");
  const float one = 1, kept = adds;
  const int compute = tf32_ && a.dtype == DType::kFloat32 ? kComputeTf32 : kComputeFloat;
  // cuBLAS is column-major, so it computes the transpose: b^T a^T.
  CheckBlas(cublas.gemm(handle, b.transposed, a.transposed, BlasSize(out.columns),
                        BlasSize(out.rows), BlasSize(a.columns), &one, b.data, TypeOf(b),
                        BlasSize(b.pitch), a.data, TypeOf(a), BlasSize(a.pitch), &kept, out.data,
                        TypeOf(out), BlasSize(out.pitch), compute, kDefaultAlgorithm),
            "multiplying matrices");
}

}  // namespace seqfuse::gpu
