// seqfuse._core: runs any op on DLPack tensors, with the caller's stream and allocator.
// python/_core.pyi describes the interface.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "hosts/core/op.h"
#include "hosts/dlpack/dlpack.h"
#include "kernels/funcs/blas/shared_library.h"
#include "kernels/funcs/core/gpu_runtime.h"
#include "kernels/funcs/core/options.h"
#include "kernels/funcs/sequence/scan_path.h"
#include "kernels/fusion/common/rnn/path.h"

namespace py = pybind11;

namespace seqfuse {
namespace {

py::tuple ShapeOf(const Tensor& tensor) {
  py::tuple shape(tensor.rank);
  for (int axis = 0; axis < tensor.rank; ++axis) shape[axis] = tensor.dims[axis];
  return shape;
}

DType DTypeNamed(const std::string& name) {
  for (size_t index = 0; index < std::size(kDTypes); ++index) {
    if (name == kDTypes[index].name) return static_cast<DType>(index);
  }
  return DType::kOther;
}

// Kernels run without the interpreter lock, so each call back to Python takes it.
class PythonContext : public Context {
 public:
  PythonContext(py::handle allocate, uintptr_t stream, size_t output_count)
      : allocate_(allocate), stream_(stream), outputs_(output_count, py::none()) {}

  void* CurrentStream() override { return reinterpret_cast<void*>(stream_); }

  void AllocateOutput(int index, Tensor& output) override {
    py::gil_scoped_acquire lock;
    output.data = Allocate(ShapeOf(output), output.dtype, outputs_[index]);
  }

  py::tuple Outputs() const { return py::tuple(py::cast(outputs_)); }

 protected:
  void* AllocateWorkspace(int64_t bytes) override {
    py::gil_scoped_acquire lock;
    return Allocate(py::make_tuple(bytes), DType::kUInt8, workspaces_.emplace_back());
  }

  void ReleaseWorkspace() override {
    py::gil_scoped_acquire lock;
    workspaces_.pop_back();
  }

 private:
  void* Allocate(const py::tuple& shape, DType dtype, py::object& owner) {
    const py::tuple made = allocate_(shape, NameOf(dtype));
    owner = made[0];
    return reinterpret_cast<void*>(made[1].cast<uintptr_t>());
  }

  py::handle allocate_;
  uintptr_t stream_;
  std::vector<py::object> outputs_, workspaces_;
};

Call StartCall(const OpDef& op, const py::sequence& inputs, const py::sequence& attrs) {
  if (inputs.size() != op.inputs.size() || attrs.size() != op.attrs.size()) {
    throw TypeError(op.name, " takes ", op.inputs.size(), " tensors and ", op.attrs.size(),
                    " attributes, but got ", inputs.size(), " and ", attrs.size());
  }
  Call call(op);
  for (size_t i = 0; i < call.attrs.size(); ++i) {
    const py::object given = attrs[i];
    if (given.is_none()) continue;
    std::visit([&](auto& value) { value = given.cast<std::decay_t<decltype(value)>>(); },
               call.attrs[i]);
  }
  return call;
}

py::tuple RunOp(const OpDef& op, const py::sequence& inputs, const py::sequence& attrs,
                py::handle allocate, uintptr_t stream, int threads) {
  Call call = StartCall(op, inputs, attrs);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const py::object capsule = inputs[i];
    if (capsule.is_none()) continue;
    const void* tensor = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (!tensor) throw py::error_already_set();
    NamingOp(op,
             [&] { dlpack::Read(*static_cast<const dlpack::DLTensor*>(tensor), call.inputs[i]); });
  }
  PythonContext context(allocate, stream, op.outputs.size());
  context.threads = threads;
  {
    py::gil_scoped_release unlock;
    Run(context, call);
  }
  return context.Outputs();
}

py::list InferOp(const OpDef& op, const py::sequence& inputs, const py::sequence& attrs) {
  Call call = StartCall(op, inputs, attrs);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const py::object meta = inputs[i];
    if (meta.is_none()) continue;
    const auto given = meta.cast<std::pair<std::vector<int64_t>, std::string>>();
    NamingOp(op, [&] { call.inputs[i].SetShape(given.first.data(), given.first.size()); });
    call.inputs[i].dtype = DTypeNamed(given.second);
  }
  InferMeta(call);
  py::list outputs;
  for (const Tensor& output : call.outputs) {
    outputs.append(output ? py::make_tuple(ShapeOf(output), NameOf(output.dtype))
                          : py::object(py::none()));
  }
  return outputs;
}

bool RnnRunsPersistently(int device, bool lstm, int64_t batch_size, int64_t hidden,
                         const std::string& dtype, const std::string& precision) {
  const rnn::Cell cell = lstm ? rnn::Cell::kLstm : rnn::Cell::kGru;
  return gpu::RnnRunsPersistently(device, cell, batch_size, hidden, DTypeNamed(dtype), precision);
}

void TranslateError(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* const types[] = {PyExc_ValueError, PyExc_TypeError, PyExc_RuntimeError};
    PyErr_SetString(types[error.kind()], error.what());
  }
}

}  // namespace
}  // namespace seqfuse

PYBIND11_MODULE(_core, module) {
  using namespace seqfuse;
  py::register_local_exception_translator(TranslateError);
  py::class_<OpDef>(module, "Op")
      .def_readonly("name", &OpDef::name)
      .def_readonly("public_name", &OpDef::public_name)
      .def("run", RunOp)
      .def("infer_meta", InferOp);
  module.def("find_op", FindOp, py::return_value_policy::reference);
  module.def("all_ops", AllOps, py::return_value_policy::reference);
  module.def("set_library_folders", SetLibraryFolders);
  module.def("rnn_runs_persistently", RnnRunsPersistently);
  module.def("set_batch_invariant", SetBatchInvariant);
  module.def("last_scan_path", LastScanPath);
  module.def("describe_build", gpu::DescribeBuild);
  module.def("describe_devices", gpu::DescribeDevices);
}
