// A context whose work runs on the GPU beside that of the host's stream.
#pragma once

#include "kernels/funcs/core/context.h"

namespace seqfuse::gpu {

// Its work follows all that the host's stream has at the time of its latest workspace, so queue it
// before the work that it should overlap. At its end the host's stream waits for it, and only then
// has its workspaces back. All this can be captured in a CUDA graph.
class SideStream : public Context {
 public:
  explicit SideStream(Context& host);
  ~SideStream() override;

  void* CurrentStream() override { return stream; }
  void AllocateOutput(int index, Tensor& output) override { host_.AllocateOutput(index, output); }

 protected:
  void* AllocateWorkspace(int64_t bytes) override;
  void ReleaseWorkspace() override {}

 private:
  void WaitForHost() const;

  Context& host_;
  const Scope workspaces_;
  void* event_;  // a cudaEvent_t
};

}  // namespace seqfuse::gpu
