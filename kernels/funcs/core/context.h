// What a kernel gets from its host: a device, a stream, threads and memory.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/funcs/core/tensor.h"

namespace seqfuse {

class SEQFUSE_API Context {
 public:
  Device device;
  void* stream = nullptr;  // a cudaStream_t
  int threads = 0;         // the host's limit on CPU threads, or 0 if it has none

  virtual ~Context() = default;

  // The stream that the host is using on `device`, a GPU that has been made current.
  virtual void* CurrentStream() = 0;

  // Sets `output.data` to dense memory that the host returns as the op's output number `index`.
  virtual void AllocateOutput(int index, Tensor& output) = 0;

  // Uninitialised memory, aligned to 16 bytes, for the work that this call puts on the stream.
  template <typename T>
  T* Workspace(int64_t count) {
    return static_cast<T*>(WorkspaceBytes(count * sizeof(T)));
  }

  // The workspaces that are made while a scope lasts serve only the work that is queued by its end.
  // Then the host has them back.
  class Scope {
   public:
    explicit Scope(Context& context) : context_(context), held_(context.held_) {}
    Scope(const Scope&) = delete;
    ~Scope() {
      for (; context_.held_ > held_; --context_.held_) context_.ReleaseWorkspace();
    }

   private:
    Context& context_;
    const int64_t held_;
  };

  // Sets every byte, in stream order.
  void Fill(void* data, int byte, int64_t bytes) const;

  // With SEQFUSE_POISON=1, sets fresh memory to NaN, so that a missed write shows in a test.
  void Poison(void* data, int64_t bytes) const;

  // Whether to read index tensors and raise on bad values: always on the CPU, and on the GPU with
  // SEQFUSE_CHECK=1 unless a graph is being captured.
  bool ChecksIndices() const;

  // The values of an int32 or int64 tensor in row-major order. It waits for the stream.
  std::vector<int64_t> ReadIndices(const Tensor& indices) const;

 protected:
  virtual void* AllocateWorkspace(int64_t bytes) = 0;

  // Takes back the latest workspace. Queued work may still use it, so it is only for the same
  // stream.
  virtual void ReleaseWorkspace() = 0;

 private:
  void* WorkspaceBytes(int64_t bytes);

  int64_t held_ = 0;  // workspaces
};

}  // namespace seqfuse
