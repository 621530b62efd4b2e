// The one interface that every host calls: find an op, infer its outputs, run it.
#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/funcs/core/context.h"

namespace seqfuse {

using Attribute =
    std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>>;

struct Call;

// An op or a backward op as the YAML declares it.
struct OpDef {
  struct Input {
    const char* name;
    bool optional;
    bool is_data;         // named in `kernel.data_type`: the first one given sets the device
    bool skip_transform;  // may stay on the CPU when the op runs on a GPU
  };
  struct Output {
    const char* name;
    int overwrites;  // the index of the input that it updates in place, or -1
  };
  struct Attr {
    const char* name;
    Attribute default_value;  // which also gives the type
  };
  using Kernel = void (*)(Context&, Call&);

  const char* name;
  const char* public_name;  // for errors
  std::vector<Input> inputs;
  std::vector<Attr> attrs;
  std::vector<Output> outputs;
  void (*infer_meta)(Call&);
  Kernel cpu;
  Kernel gpu;  // null in a build without nvcc
};

// One call's arguments in the YAML's order. It starts with absent tensors and default attributes.
struct SEQFUSE_API Call {
  explicit Call(const OpDef& op);

  // Takes "name=value", with the value as Python prints it and a list's items between commas.
  void SetAttribute(std::string_view setting);

  const OpDef& op;
  std::vector<Tensor> inputs;
  std::vector<Attribute> attrs;
  std::vector<Tensor> outputs;
};

// What Call::SetAttribute reads.
SEQFUSE_API std::string SettingOf(const char* name, const Attribute& value);

SEQFUSE_API const std::vector<OpDef>& AllOps();  // generated
SEQFUSE_API const OpDef& FindOp(std::string_view name);

// Checks the inputs, as far as they are known, and sets the outputs' shapes and dtypes.
SEQFUSE_API void InferMeta(Call& call);

// The index of the input whose device the op runs on.
SEQFUSE_API int PrimaryInput(const Call& call);

// Checks the inputs, allocates the outputs and runs the kernel on the context's device.
SEQFUSE_API void Run(Context& context, Call& call);

// Puts the op's name in front of whatever `action` raises.
template <typename Action>
void NamingOp(const OpDef& op, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    throw Error(error.kind(), Concat(op.public_name, ": ", error.what()));
  }
}

}  // namespace seqfuse
