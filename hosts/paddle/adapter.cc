// Registers every op with Paddle. It is compiled against the installed Paddle on first use.
//
// Each custom op has one attribute, a list of "name=value" strings. That carries doubles, which
// Paddle 2.6 lacks, and lets an op gain attributes without breaking saved programs.
//
// A static program cannot leave out an output, or an input that gets a gradient. It has a
// placeholder of one element instead, and its list starts with "@absent=" and their names. The
// gradients of placeholders are placeholders too. No op sees any of them.
#include <array>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "hosts/core/op.h"
#include "hosts/paddle/eager.h"
#include "hosts/paddle/tensors.h"
#include "paddle/phi/api/ext/op_meta_info.h"

#ifdef SEQFUSE_PADDLE_2
#include "paddle/phi/core/enforce.h"
using phi::enforce::EnforceNotMet;
#else
#include "paddle/common/enforce.h"
using common::enforce::EnforceNotMet;
#endif

namespace seqfuse::paddle_host {
namespace {

struct Slot {
  const char* name;  // Paddle's
  int index;         // among the op's inputs or outputs, or -1 if the op does not read it
  bool refused;      // the op is a derivative that does not exist if this input is given
};

// codegen/paddle_registrations.py explains these.
struct Registration {
  const char* name;
  int order;
  const char* op;  // "" for a derivative that does not exist
  std::initializer_list<Slot> inputs, outputs;
};

constexpr Registration kRegistrations[] = {
#include "generated/registrations.inc"
};

using Attrs = std::vector<paddle::any>;
using Shapes = std::vector<std::vector<int64_t>>;
using DataTypes = std::vector<paddle::DataType>;

// Paddle makes a ValueError of this, from which python/_paddle/op.py recovers the kind and text.
template <typename Action>
auto Translating(const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    const char* const kinds[] = {"ValueError", "TypeError", "RuntimeError"};
    const std::string text = Concat("[SeqFuse ", kinds[error.kind()], "] ", error.what(), "\n");
    throw EnforceNotMet(common::ErrorSummary(common::ErrorCode::INVALID_ARGUMENT, text), "SeqFuse",
                        0);
  }
}

// A call, and which of its slots hold placeholders.
class SlottedCall {
 public:
  SlottedCall(const Registration& registration, const Attrs& attrs)
      : call(OpOf(registration)), registration_(registration) {
    constexpr std::string_view kAbsent = "@absent=";
    for (std::string_view setting :
         paddle::any_cast<const std::vector<std::string>&>(attrs.at(0))) {
      if (setting.substr(0, kAbsent.size()) == kAbsent) {
        absent_ = Concat(",", setting.substr(kAbsent.size()), ",");
      } else {
        call.SetAttribute(setting);
      }
    }
  }

  // `describe(position, index)` sets the op's input at `index` from Paddle's at `position`.
  template <typename Describe>
  void ReadInputs(const Describe& describe) {
    size_t position = 0;
    for (const Slot& slot : registration_.inputs) {
      if (slot.index >= 0 && !IsPlaceholder(slot)) {
        NamingOp(call.op, [&] { describe(position, slot.index); });
        if (slot.refused && call.inputs[slot.index]) Refuse(registration_);
      }
      ++position;
    }
  }

  bool IsPlaceholder(const Slot& slot) const {
    if (absent_.empty()) return false;
    const std::string_view name = slot.name;
    return absent_.find("," + std::string(name.substr(0, name.find('@'))) + ",") != absent_.npos;
  }

  static Tensor Placeholder() {
    Tensor placeholder;
    const int64_t size = 1;
    placeholder.SetShape(&size, 1);
    placeholder.dtype = DType::kFloat32;
    return placeholder;
  }

  Call call;

 private:
  [[noreturn]] static void Refuse(const Registration& registration) {
    throw RuntimeError(registration.name, ": this call has no ",
                       registration.order == 1 ? "gradient" : "second derivative");
  }

  static const OpDef& OpOf(const Registration& registration) {
    if (!*registration.op) Refuse(registration);
    return FindOp(registration.op);
  }

  const Registration& registration_;
  std::string absent_;  // names, each between commas
};

// Sharding may free a weight between the forward and the backward pass.
void ExpectMemory(const paddle::Tensor& given, const Tensor& read) {
  const bool is_gradient = std::string_view(read.name).find("_grad") != std::string_view::npos;
  if (read || is_gradient || !given.defined() || given.dims().size() < 1) return;
  throw ValueError(read.name, " has no memory: it was freed after the forward pass");
}

void RunKernel(const Registration& registration, paddle::CustomOpKernelContext& kernel) {
  SlottedCall slotted(registration, kernel.Attrs());
  Call& call = slotted.call;
  std::vector<const paddle::Tensor*> given(call.inputs.size());
  slotted.ReadInputs([&](size_t position, int index) {
    const auto [begin, end] = kernel.InputRangeAt(position);
    if (begin == end) {  // Paddle does not check this for a custom op
      throw RuntimeError(
          "an earlier backward pass has freed the saved tensors. Detach what is carried from one "
          "step to the next, or pass retain_graph=True to the earlier pass");
    }
    given[index] = &kernel.InputAt(begin);
    Read(*given[index], call.inputs[index]);
    if (registration.order > 0) ExpectMemory(*given[index], call.inputs[index]);
  });
  PaddleContext context(*given[PrimaryInput(call)], call.outputs.size());
  Run(context, call);

  size_t position = 0;
  for (const Slot& slot : registration.outputs) {
    paddle::Tensor* result = kernel.MutableOutputAt(kernel.OutputRangeAt(position++).first);
    Tensor& output = call.outputs[slot.index];
    if (call.op.outputs[slot.index].overwrites >= 0) continue;  // Paddle returns the input
    if (slotted.IsPlaceholder(slot)) {
      output = SlottedCall::Placeholder();
      context.AllocateOutput(slot.index, output);
      context.Fill(output.data, 0, output.bytes());  // or a check for NaN might find one
    }
    if (output) {
      paddle::AssignTensorImpl(context.outputs[slot.index], result);
    } else if (registration.order == 0) {
      SetAbsent(*result);
    }
  }
}

// Paddle infers shapes and dtypes apart. `describe(position, input, optional)` sets what is known.
template <typename Describe, typename Extract>
auto Infer(const Registration& registration, const Attrs& attrs, const Describe& describe,
           const Extract& extract) {
  SlottedCall slotted(registration, attrs);
  Call& call = slotted.call;
  slotted.ReadInputs([&](size_t position, int index) {
    describe(position, call.inputs[index], call.op.inputs[index].optional);
  });
  InferMeta(call);
  std::vector<decltype(extract(Tensor{}))> results;
  for (const Slot& slot : registration.outputs) {
    if (call.op.outputs[slot.index].overwrites >= 0) continue;
    const bool placeholder = slotted.IsPlaceholder(slot);
    results.push_back(extract(placeholder ? SlottedCall::Placeholder() : call.outputs[slot.index]));
  }
  return results;
}

Shapes InferShapes(const Registration& registration, const Shapes& shapes, const Attrs& attrs) {
  const auto describe = [&](size_t position, Tensor& input, bool optional) {
    const std::vector<int64_t>& shape = shapes.at(position);
    if (!optional || !shape.empty()) input.SetShape(shape.data(), shape.size());
  };
  return Infer(registration, attrs, describe, [](const Tensor& output) {
    return std::vector<int64_t>(output.dims, output.dims + std::max(output.rank, 0));
  });
}

DataTypes InferDTypes(const Registration& registration, const DataTypes& types,
                      const Attrs& attrs) {
  const auto describe = [&](size_t position, Tensor& input, bool optional) {
    input.dtype = FromPaddle(types.at(position));
    input.defined = !optional || input.dtype != DType::kUnknown;
  };
  return Infer(registration, attrs, describe,
               [](const Tensor& output) { return ToPaddle(output.dtype); });
}

std::vector<std::string> NamesOf(std::initializer_list<Slot> slots) {
  std::vector<std::string> names;
  for (const Slot& slot : slots) names.emplace_back(slot.name);
  return names;
}

// Paddle takes plain function pointers, so each registration needs functions of its own.
template <size_t kIndex>
void SetFunctionsOf(paddle::OpMetaInfoBuilder& op) {
  op.SetKernelFn([](paddle::CustomOpKernelContext* kernel) {
    Translating([&] { RunKernel(kRegistrations[kIndex], *kernel); });
  });
  op.SetInferShapeFn([](const Shapes& shapes, const std::vector<Shapes>&, const Attrs& attrs) {
    return Translating([&] { return InferShapes(kRegistrations[kIndex], shapes, attrs); });
  });
  op.SetInferDtypeFn([](const DataTypes& types, const std::vector<DataTypes>&, const Attrs& attrs) {
    return Translating([&] { return InferDTypes(kRegistrations[kIndex], types, attrs); });
  });
}

template <size_t... kIndices>
void SetFunctions(paddle::OpMetaInfoBuilder& op, size_t index, std::index_sequence<kIndices...>) {
  std::array{&SetFunctionsOf<kIndices>...}[index](op);
}

// Only forward ops work in place, and their slots are in the op's order.
std::unordered_map<std::string, std::string> InplaceMap(const Registration& registration) {
  std::unordered_map<std::string, std::string> pairs;
  if (registration.order > 0) return pairs;
  for (const Slot& slot : registration.outputs) {
    const int input = FindOp(registration.op).outputs[slot.index].overwrites;
    if (input >= 0) pairs[registration.inputs.begin()[input].name] = slot.name;
  }
  return pairs;
}

// Declares an op and its derivatives to Paddle under a name, or without one all ops under their
// own.
bool Declare(const char* op = nullptr, const char* name = nullptr) {
  for (size_t i = 0; i < std::size(kRegistrations); ++i) {
    const Registration& registration = kRegistrations[i];
    if (op && std::string_view(op) != registration.name) continue;
    paddle::OpMetaInfoBuilder builder(op ? name : registration.name, registration.order);
    builder.Inputs(NamesOf(registration.inputs))
        .Outputs(NamesOf(registration.outputs))
        .SetInplaceMap(InplaceMap(registration))
        .Attrs({"attributes: std::vector<std::string>"});
    SetFunctions(builder, i, std::make_index_sequence<std::size(kRegistrations)>());
  }
  return true;
}

[[maybe_unused]] const bool kDeclared = Declare();

}  // namespace
}  // namespace seqfuse::paddle_host

// python/_paddle/registry.py says why there are aliases.
extern "C" SEQFUSE_API void seqfuse_declare_alias(const char* op, const char* name) {
  seqfuse::paddle_host::Declare(op, name);
}

extern "C" SEQFUSE_API PyObject* seqfuse_eager_function(PyObject* binding) {
  return seqfuse::paddle_host::eager::FunctionFor(binding);
}
