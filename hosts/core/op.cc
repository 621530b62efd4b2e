#include "hosts/core/op.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "infermeta/check.h"
#include "kernels/funcs/core/gpu_runtime.h"

namespace seqfuse {
namespace {

void CheckAndInfer(Call& call) {
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!call.inputs[i] && !call.op.inputs[i].optional) {
      throw TypeError(call.inputs[i].name, " must be a tensor, but is None or holds no data");
    }
  }
  for (const OpDef::Output& output : call.op.outputs) {
    if (output.overwrites >= 0) call.inputs[output.overwrites].is_pool = true;
  }
  call.op.infer_meta(call);
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    if (const int pool = call.op.outputs[i].overwrites; pool >= 0)
      SetLike(call.outputs[i], call.inputs[pool]);
  }
}

void CheckDevices(const Call& call, const Tensor& primary) {
  if (primary.device.kind == Device::kOther) {
    throw ValueError(primary.name, " must be on the CPU or a CUDA GPU, but is on ", primary.device);
  }
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Tensor& input = call.inputs[i];
    if (!input || input.device == primary.device) continue;
    if (call.op.inputs[i].skip_transform && input.device.kind == Device::kCpu) continue;
    throw ValueError(input.name, " must be on ", primary.device, " like ", primary.name,
                     ", but is on ", input.device);
  }
}

void CheckWritable(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank && tensor.numel() > 0; ++axis) {
    if (tensor.dims[axis] == 1 || tensor.strides[axis] != 0) continue;
    throw ValueError(tensor.name, " is updated in place, so it must not be a broadcast view");
  }
}

bool Parse(std::string_view text, bool& value) {
  value = text == "True";
  return value || text == "False";
}

bool Parse(std::string_view text, std::string& value) {
  value = text;
  return true;
}

template <typename Number>
bool Parse(std::string_view text, Number& value) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size();
}

template <typename Number>
bool Parse(std::string_view text, std::vector<Number>& values) {
  values.clear();
  while (!text.empty()) {
    const std::string_view item = text.substr(0, text.find(','));
    if (!Parse(item, values.emplace_back())) return false;
    text.remove_prefix(std::min(item.size() + 1, text.size()));
  }
  return true;
}

void Print(bool value, std::string& text) { text += value ? "True" : "False"; }
void Print(const std::string& value, std::string& text) { text += value; }

// With the fewest digits that read back as the same value.
template <typename Number>
void Print(Number value, std::string& text) {
  char digits[32];
  text.append(digits, std::to_chars(digits, std::end(digits), value).ptr);
}

template <typename Number>
void Print(const std::vector<Number>& values, std::string& text) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (i > 0) text += ',';
    Print(values[i], text);
  }
}

}  // namespace

Call::Call(const OpDef& op) : op(op), inputs(op.inputs.size()), outputs(op.outputs.size()) {
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i].name = op.inputs[i].name;
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i].name = op.outputs[i].name;
  attrs.reserve(op.attrs.size());
  for (const OpDef::Attr& attr : op.attrs) attrs.push_back(attr.default_value);
}

void Call::SetAttribute(std::string_view setting) {
  const std::string_view name = setting.substr(0, setting.find('='));
  const std::string_view text = setting.substr(std::min(name.size() + 1, setting.size()));
  for (size_t i = 0; i < attrs.size(); ++i) {
    if (name != op.attrs[i].name) continue;
    if (std::visit([&](auto& value) { return Parse(text, value); }, attrs[i])) return;
    throw ValueError(op.name, ": cannot read the attribute '", setting, "'");
  }
  throw ValueError(op.name, ": there is no attribute '", name,
                   "'. If a newer SeqFuse saved this program, upgrade SeqFuse");
}

std::string SettingOf(const char* name, const Attribute& value) {
  std::string text = std::string(name) + '=';
  std::visit([&](const auto& held) { Print(held, text); }, value);
  return text;
}

const OpDef& FindOp(std::string_view name) {
  for (const OpDef& op : AllOps()) {
    if (name == op.name) return op;
  }
  throw ValueError("SeqFuse has no op named '", name, "'");
}

void InferMeta(Call& call) {
  NamingOp(call.op, [&] { CheckAndInfer(call); });
}

int PrimaryInput(const Call& call) {
  const char* first = nullptr;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!call.op.inputs[i].is_data) continue;
    if (call.inputs[i]) return i;
    if (!first) first = call.inputs[i].name;
  }
  throw TypeError(call.op.name, ": ", first, " must be a tensor, but is None or holds no data");
}

void Run(Context& context, Call& call) {
  const Tensor& primary = call.inputs[PrimaryInput(call)];
  NamingOp(call.op, [&] {
    CheckAndInfer(call);
    CheckDevices(call, primary);
    context.device = primary.device;
    const bool on_gpu = primary.device.kind == Device::kGpu;
    std::optional<gpu::DeviceGuard> guard;
    if (on_gpu) {
      guard.emplace(primary.device.index);
      context.stream = context.CurrentStream();
    }

    for (size_t i = 0; i < call.outputs.size(); ++i) {
      Tensor& output = call.outputs[i];
      if (!output) continue;
      if (const int index = call.op.outputs[i].overwrites; index >= 0) {
        CheckWritable(call.inputs[index]);
        output = call.inputs[index];
        continue;
      }
      output.device = primary.device;
      context.AllocateOutput(i, output);
      context.Poison(output.data, output.bytes());
    }
    (on_gpu ? call.op.gpu : call.op.cpu)(context, call);
  });
}

}  // namespace seqfuse
