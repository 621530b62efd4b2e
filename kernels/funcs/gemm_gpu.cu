// Uses whichever cuBLAS the framework brings. The few calls needed are the same from version 11 on,
// so they are declared here, and the build needs no cuBLAS.
#include <map>
#include <memory>
#include <mutex>

#include "kernels/funcs/gemm.h"
#include "kernels/funcs/launch.cuh"
#include "kernels/funcs/shared_library.h"

namespace seqfuse::gpu {
namespace {

constexpr int kComputeFloat = 68, kComputeTf32 = 77, kDefaultAlgorithm = -1;
constexpr int kNoReducedPrecisionSums = 16;
constexpr size_t kWorkspaceBytes = 8 << 20, kWorkspaceAlignment = 256;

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

}  // namespace

Gemm::Gemm(Context& context, bool tf32) : context_(context), tf32_(tf32) {
  size_t room = kWorkspaceBytes + kWorkspaceAlignment;
  workspace_ = context.Workspace<char>(room);
  std::align(kWorkspaceAlignment, kWorkspaceBytes, workspace_, room);
}

void Gemm::operator()(const Matrix& out, const Matrix& a, const Matrix& b) const {
  if (out.rows == 0 || out.columns == 0) return;
  if (a.columns == 0) {
    const size_t size = SizeOf(out.dtype);
    return Check(cudaMemset2DAsync(out.data, out.pitch * size, 0, out.columns * size, out.rows,
                                   static_cast<cudaStream_t>(context_.stream)),
                 "filling memory");
  }
  static Cublas cublas;
  const std::lock_guard lock(cublas.mutex);
  void* handle = cublas.HandleFor(context_.device.index);
  CheckBlas(cublas.set_stream(handle, context_.stream), "setting its stream");
  CheckBlas(cublas.set_workspace(handle, workspace_, kWorkspaceBytes), "setting its workspace");
  const float one = 1, zero = 0;
  const int compute = tf32_ && a.dtype == DType::kFloat32 ? kComputeTf32 : kComputeFloat;
  // cuBLAS is column-major, so it computes the transpose: b^T a^T.
  CheckBlas(cublas.gemm(handle, b.transposed, a.transposed, BlasSize(out.columns),
                        BlasSize(out.rows), BlasSize(a.columns), &one, b.data, TypeOf(b),
                        BlasSize(b.pitch), a.data, TypeOf(a), BlasSize(a.pitch), &zero, out.data,
                        TypeOf(out), BlasSize(out.pitch), compute, kDefaultAlgorithm),
            "multiplying matrices");
}

}  // namespace seqfuse::gpu
