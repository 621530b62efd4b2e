// Runs an eager call that needs no gradient without Paddle's custom-op machinery, which costs more
// than a small kernel. It also reads strided inputs in place. A call that needs a gradient has only
// its inputs checked here, which takes Python several times as long.
#pragma once

#include <cstring>
#include <memory>

#include "hosts/core/op.h"
#include "hosts/paddle/tensors.h"

// The little that it needs of Python's stable interface and of paddle/utils/pybind.h. Declaring it
// here lets the adapter compile with no Python headers, and load where there is no Python.
#define SEQFUSE_WEAK __attribute__((weak, visibility("default")))
using PyObject = struct _object;

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject* const*, ssize_t);
  int flags;
  const char* doc;
};

extern "C" {
extern SEQFUSE_WEAK PyObject _Py_NoneStruct, *PyExc_ValueError, *PyExc_TypeError,
    *PyExc_RuntimeError, *PyExc_MemoryError;
SEQFUSE_WEAK PyObject* PyTuple_GetItem(PyObject*, ssize_t);
SEQFUSE_WEAK ssize_t PyTuple_Size(PyObject*);
SEQFUSE_WEAK PyObject* PyList_New(ssize_t);
SEQFUSE_WEAK int PyList_SetItem(PyObject*, ssize_t, PyObject*);
SEQFUSE_WEAK int PyObject_IsTrue(PyObject*);
SEQFUSE_WEAK PyObject* PyBool_FromLong(long);
SEQFUSE_WEAK long long PyLong_AsLongLong(PyObject*);
SEQFUSE_WEAK double PyFloat_AsDouble(PyObject*);
SEQFUSE_WEAK const char* PyUnicode_AsUTF8AndSize(PyObject*, ssize_t*);
SEQFUSE_WEAK PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
SEQFUSE_WEAK PyObject* PyErr_Occurred();
SEQFUSE_WEAK void PyErr_SetString(PyObject*, const char*);
SEQFUSE_WEAK void Py_IncRef(PyObject*);
SEQFUSE_WEAK struct _ts* PyEval_SaveThread();
SEQFUSE_WEAK void PyEval_RestoreThread(struct _ts*);
}

namespace paddle::pybind {
SEQFUSE_WEAK bool PyCheckTensor(PyObject*);
SEQFUSE_WEAK Tensor& CastPyArg2Tensor(PyObject*, ssize_t);
SEQFUSE_WEAK PyObject* ToPyObject(const Tensor&, bool none_if_uninitialised);
}  // namespace paddle::pybind

namespace seqfuse::paddle_host::direct {

// The bindings have checked the attributes' types.
inline void Convert(PyObject* from, bool& to) { to = PyObject_IsTrue(from); }
inline void Convert(PyObject* from, int64_t& to) { to = PyLong_AsLongLong(from); }
inline void Convert(PyObject* from, double& to) { to = PyFloat_AsDouble(from); }

inline void Convert(PyObject* from, std::string& to) {
  ssize_t size;
  if (const char* text = PyUnicode_AsUTF8AndSize(from, &size)) to.assign(text, size);
}

template <typename Number>
void Convert(PyObject* from, std::vector<Number>& to) {
  to.resize(std::max<ssize_t>(PyTuple_Size(from), 0));
  for (size_t i = 0; i < to.size(); ++i) Convert(PyTuple_GetItem(from, i), to[i]);
}

inline PyObject* None() {
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

// Whether each input in the tuple is a dense tensor that lies where there are kernels, or is an
// optional one left out.
inline bool ArePlain(const OpDef& op, PyObject* inputs) {
  using namespace paddle::pybind;
  if (!PyCheckTensor || !CastPyArg2Tensor || !ToPyObject) return false;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    PyObject* input = PyTuple_GetItem(inputs, i);
    if (input == &_Py_NoneStruct && op.inputs[i].optional) continue;
    if (!PyCheckTensor(input)) return false;
    const paddle::Tensor& tensor = CastPyArg2Tensor(input, i);
    if (!tensor.is_dense_tensor()) return false;
    if (IsPresent(tensor) && DeviceOf(tensor).kind == Device::kOther) return false;
  }
  return true;
}

inline PyObject* Check(const OpDef& op, PyObject* const* arguments) {
  return PyBool_FromLong(ArePlain(op, arguments[0]));
}

// Takes the tuples of inputs and attributes. Returns the list of outputs, or None unless the inputs
// are plain.
inline PyObject* Call(const OpDef& op, PyObject* const* arguments) {
  using namespace paddle::pybind;
  PyObject *const inputs = arguments[0], *const attrs = arguments[1];
  if (!ArePlain(op, inputs)) return None();
  seqfuse::Call call(op);
  std::vector<paddle::Tensor> given(call.inputs.size());  // these keep the memory alive
  for (size_t i = 0; i < given.size(); ++i) {
    PyObject* input = PyTuple_GetItem(inputs, i);
    if (input == &_Py_NoneStruct) continue;
    given[i] = CastPyArg2Tensor(input, i);
    NamingOp(op, [&] { Read(given[i], call.inputs[i]); });
  }
  for (size_t i = 0; i < call.attrs.size(); ++i)
    std::visit([&](auto& value) { Convert(PyTuple_GetItem(attrs, i), value); }, call.attrs[i]);
  if (PyErr_Occurred()) return nullptr;

  PaddleContext context(given[LeadingInput(call)], call.outputs.size());
  {
    const std::unique_ptr<_ts, void (*)(_ts*)> unlocked(PyEval_SaveThread(), PyEval_RestoreThread);
    Run(context, call);
  }
  PyObject* outputs = PyList_New(call.outputs.size());
  for (size_t i = 0; outputs && i < call.outputs.size(); ++i)
    PyList_SetItem(outputs, i, call.outputs[i] ? ToPyObject(context.outputs[i], false) : None());
  return outputs;
}

using Action = PyObject*(const OpDef&, PyObject* const*);

// An action, with errors as Python's.
template <Action* kAction>
PyObject* Raising(PyObject* index, PyObject* const* arguments, ssize_t) {
  try {
    return kAction(AllOps()[PyLong_AsLongLong(index)], arguments);
  } catch (const Error& error) {
    PyObject* const types[] = {PyExc_ValueError, PyExc_TypeError, PyExc_RuntimeError};
    PyErr_SetString(types[error.kind()], error.what());
  } catch (const std::exception& error) {  // Paddle's allocator has a type of its own
    const bool exhausted = dynamic_cast<const std::bad_alloc*>(&error) ||
                           std::strstr(error.what(), "ResourceExhausted");
    PyErr_SetString(exhausted ? PyExc_MemoryError : PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// An action as a Python function, for the op with this index in AllOps().
template <Action* kAction>
PyObject* FunctionFor(PyObject* index) {
  constexpr int kFastCall = 0x80;
  static PyMethodDef method{"direct", Raising<kAction>, kFastCall, nullptr};
  return PyCFunction_NewEx(&method, index, nullptr);
}

}  // namespace seqfuse::paddle_host::direct
