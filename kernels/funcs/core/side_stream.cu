#include <map>

#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/core/side_stream.h"

namespace seqfuse::gpu {
namespace {

struct StreamAndEvent {
  cudaStream_t stream;
  cudaEvent_t event;

  StreamAndEvent() {
    Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  }

  StreamAndEvent(const StreamAndEvent&) = delete;

  ~StreamAndEvent() {
    cudaEventDestroy(event);
    cudaStreamDestroy(stream);
  }
};

cudaError_t Wait(void* waiting, void* other, void* event) {
  const auto marker = static_cast<cudaEvent_t>(event);
  if (const cudaError_t error = cudaEventRecord(marker, static_cast<cudaStream_t>(other)))
    return error;
  return cudaStreamWaitEvent(static_cast<cudaStream_t>(waiting), marker);
}

}  // namespace

SideStream::SideStream(Context& host) : host_(host), workspaces_(host) {
  // Each of the host's streams has its own, since one that joins a capture stays in it.
  thread_local std::map<std::pair<int, void*>, StreamAndEvent> known;
  const StreamAndEvent& own = known[{host.device.index, host.stream}];
  device = host.device;
  stream = own.stream;
  event_ = own.event;
  WaitForHost();
}

// An error stays with the runtime, where the next launch finds it.
SideStream::~SideStream() { Wait(host_.stream, stream, event_); }

// The memory may have served work that another thread has just put on the host's stream.
void* SideStream::AllocateWorkspace(int64_t bytes) {
  void* data = host_.Workspace<char>(bytes);
  WaitForHost();
  return data;
}

void SideStream::WaitForHost() const {
  Check(Wait(stream, host_.stream, event_), "forking a stream");
}

}  // namespace seqfuse::gpu
