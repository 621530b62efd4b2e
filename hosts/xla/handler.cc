// The one XLA FFI handler behind every op's target. It is compiled against the installed jaxlib on
// first use.
//
// A call has only the tensors that are present. Its attributes are the op's name, a bit for each
// input that is present, and the op's own attributes as lines of "name=value".
#include <map>
#include <memory>

#include "hosts/core/op.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace seqfuse::xla_host {
namespace {

constexpr std::pair<ffi::DataType, DType> kDataTypes[] = {
    {ffi::BF16, DType::kBFloat16}, {ffi::F16, DType::kFloat16}, {ffi::F32, DType::kFloat32},
    {ffi::F64, DType::kFloat64},   {ffi::S64, DType::kInt64},   {ffi::S32, DType::kInt32},
    {ffi::S16, DType::kInt16},     {ffi::S8, DType::kInt8},     {ffi::U8, DType::kUInt8},
    {ffi::PRED, DType::kBool},
};

void Read(const ffi::AnyBuffer& from, Device device, Tensor& to) {
  to.SetShape(from.dimensions().begin(), from.dimensions().size());
  to.dtype = DType::kOther;
  for (const auto& [theirs, ours] : kDataTypes) {
    if (theirs == from.element_type()) to.dtype = ours;
  }
  to.data = to.numel() > 0 ? from.untyped_data() : nullptr;
  to.device = device;
}

// XLA has allocated the outputs already.
class XlaContext : public Context {
 public:
  // `scratch` is null on the CPU.
  XlaContext(const Call& call, ffi::RemainingRets results, void* stream,
             ffi::ScratchAllocator* scratch)
      : call_(call), results_(results), stream_(stream), scratch_(scratch) {}

  void* CurrentStream() override { return stream_; }

  void AllocateOutput(int index, Tensor& output) override {
    size_t position = 0;
    for (int earlier = 0; earlier < index; ++earlier) position += bool(call_.outputs[earlier]);
    auto result = results_.get<ffi::AnyBuffer>(position);
    if (!result.has_value() || int64_t((*result)->size_bytes()) != output.bytes())
      throw RuntimeError("the program has no room for ", output.name, " of shape ",
                         output.ShapeString());
    if (output.numel() > 0) output.data = (*result)->untyped_data();
  }

 protected:
  void* AllocateWorkspace(int64_t bytes) override {
    if (!scratch_) return workspaces_.emplace_back(new char[bytes]).get();
    if (const auto fitting = spare_.lower_bound(bytes); fitting != spare_.end()) {
      lent_.push_back(*fitting);
      spare_.erase(fitting);
    } else if (const std::optional<void*> data = scratch_->Allocate(bytes, 16)) {
      lent_.emplace_back(bytes, *data);
    } else {
      throw RuntimeError("XLA has no ", bytes, " bytes of GPU memory left for a workspace");
    }
    return lent_.back().second;
  }

  // XLA takes GPU memory back only when the call ends, so later workspaces use it again.
  void ReleaseWorkspace() override {
    if (!scratch_) return workspaces_.pop_back();
    spare_.insert(lent_.back());
    lent_.pop_back();
  }

 private:
  const Call& call_;
  ffi::RemainingRets results_;
  void* stream_;
  ffi::ScratchAllocator* scratch_;
  std::vector<std::unique_ptr<char[]>> workspaces_;  // on the CPU
  std::vector<std::pair<int64_t, void*>> lent_;      // on the GPU, with their sizes
  std::multimap<int64_t, void*> spare_;
};

ffi::Error RunOn(Device device, void* stream, ffi::ScratchAllocator* scratch,
                 ffi::RemainingArgs arguments, ffi::RemainingRets results, std::string_view op,
                 int64_t present, std::string_view settings) try {
  Call call(FindOp(op));
  while (!settings.empty()) {
    const std::string_view line = settings.substr(0, settings.find('\n'));
    call.SetAttribute(line);
    settings.remove_prefix(std::min(line.size() + 1, settings.size()));
  }
  for (size_t i = 0, position = 0; i < call.inputs.size(); ++i) {
    if (!(present >> i & 1)) continue;
    const auto argument = arguments.get<ffi::AnyBuffer>(position++);
    if (!argument.has_value()) return argument.error();
    Read(*argument, device, call.inputs[i]);
  }
  XlaContext context(call, results, stream, scratch);
  Run(context, call);
  return ffi::Error::Success();
} catch (const Error& error) {
  return error.kind() == Error::kRuntime ? ffi::Error::Internal(error.what())
                                         : ffi::Error::InvalidArgument(error.what());
} catch (const std::exception& error) {
  return ffi::Error::Internal(Concat(op, ": ", error.what()));
}

template <typename Binding>
auto WithCall(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("op")
      .template Attr<int64_t>("present")
      .template Attr<std::string_view>("settings");
}

}  // namespace
}  // namespace seqfuse::xla_host

extern "C" SEQFUSE_API XLA_FFI_Error* seqfuse_xla_cpu(XLA_FFI_CallFrame* frame) {
  using namespace seqfuse::xla_host;
  static const auto* handler =
      WithCall(ffi::Ffi::Bind())
          .To([](auto... call) { return RunOn({}, nullptr, nullptr, call...); })
          .release();
  return handler->Call(frame);
}

extern "C" SEQFUSE_API XLA_FFI_Error* seqfuse_xla_cuda(XLA_FFI_CallFrame* frame) {
  using namespace seqfuse::xla_host;
  static const auto* handler =
      WithCall(ffi::Ffi::Bind()
                   .Ctx<ffi::DeviceOrdinal>()
                   .Ctx<ffi::PlatformStream<void*>>()
                   .Ctx<ffi::ScratchAllocator>())
          .To([](int32_t index, void* stream, ffi::ScratchAllocator scratch, auto... call) {
            return RunOn({seqfuse::Device::kGpu, index}, stream, &scratch, call...);
          })
          .release();
  return handler->Call(frame);
}
