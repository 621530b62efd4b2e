// Registers every op with Paddle. It is compiled against the installed Paddle on first use.
//
// Each custom op has one attribute, a list of "name=value" strings. That carries doubles, which
// Paddle 2.6 lacks, and lets an op gain attributes without breaking saved programs.
#include <string>
#include <utility>
#include <vector>

#include "hosts/core/op.h"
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
  int index;         // among the op's inputs or outputs
};

// codegen/paddle_variants.py explains these.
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

Call StartCall(const Registration& registration, const Attrs& attrs) {
  if (!*registration.op) {
    throw RuntimeError(registration.name, ": this call has no second derivative");
  }
  Call call(FindOp(registration.op));
  for (const std::string& setting :
       paddle::any_cast<const std::vector<std::string>&>(attrs.at(0))) {
    call.SetAttribute(setting);
  }
  return call;
}

void RunKernel(const Registration& registration, paddle::CustomOpKernelContext& kernel) {
  Call call = StartCall(registration, kernel.Attrs());
  std::vector<const paddle::Tensor*> given(call.inputs.size());
  size_t position = 0;
  for (const Slot& slot : registration.inputs) {
    given[slot.index] = &kernel.InputAt(kernel.InputRangeAt(position++).first);
    NamingOp(call.op, [&] { Read(*given[slot.index], call.inputs[slot.index]); });
  }
  PaddleContext context(*given[LeadingInput(call)], call.outputs.size());
  Run(context, call);

  position = 0;
  for (const Slot& slot : registration.outputs) {
    paddle::Tensor* result = kernel.MutableOutputAt(kernel.OutputRangeAt(position++).first);
    if (call.outputs[slot.index]) paddle::AssignTensorImpl(context.outputs[slot.index], result);
  }
}

// Paddle infers shapes and dtypes apart. `describe(position, input, optional)` sets what is known.
template <typename Describe, typename Extract>
auto Infer(const Registration& registration, const Attrs& attrs, const Describe& describe,
           const Extract& extract) {
  Call call = StartCall(registration, attrs);
  size_t position = 0;
  for (const Slot& slot : registration.inputs) {
    const bool optional = call.op.inputs[slot.index].optional;
    NamingOp(call.op, [&] { describe(position++, call.inputs[slot.index], optional); });
  }
  InferMeta(call);
  std::vector<decltype(extract(Tensor{}))> results;
  for (const Slot& slot : registration.outputs)
    results.push_back(extract(call.outputs[slot.index]));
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
struct Entries {
  static void Kernel(paddle::CustomOpKernelContext* kernel) {
    Translating([&] { RunKernel(kRegistrations[kIndex], *kernel); });
  }
  static Shapes Shape(const Shapes& shapes, const std::vector<Shapes>&, const Attrs& attrs) {
    return Translating([&] { return InferShapes(kRegistrations[kIndex], shapes, attrs); });
  }
  static DataTypes DType(const DataTypes& types, const std::vector<DataTypes>&,
                         const Attrs& attrs) {
    return Translating([&] { return InferDTypes(kRegistrations[kIndex], types, attrs); });
  }
};

void Register(const Registration& registration, paddle::KernelFunc kernel,
              paddle::InferShapeFunc shape, paddle::InferDtypeFunc dtype) {
  paddle::OpMetaInfoBuilder(registration.name, registration.order)
      .Inputs(NamesOf(registration.inputs))
      .Outputs(NamesOf(registration.outputs))
      .Attrs({"attributes: std::vector<std::string>"})
      .SetKernelFn(kernel)
      .SetInferShapeFn(shape)
      .SetInferDtypeFn(dtype);
}

template <size_t... kIndices>
bool RegisterAll(std::index_sequence<kIndices...>) {
  (Register(kRegistrations[kIndices], Entries<kIndices>::Kernel, Entries<kIndices>::Shape,
            Entries<kIndices>::DType),
   ...);
  return true;
}

[[maybe_unused]] const bool kRegistered =
    RegisterAll(std::make_index_sequence<std::size(kRegistrations)>());

}  // namespace
}  // namespace seqfuse::paddle_host
