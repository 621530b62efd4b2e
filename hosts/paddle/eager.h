// An eager call as one Python function, since Python's checks cost more than a small kernel.
//
// A call that needs no gradient skips Paddle's custom-op machinery too, and reads strided inputs in
// place. One that is recorded for backward goes through it, and so does one that updates an input,
// whose version it counts. The function declines whatever is unusual or wrong, and Python then
// converts the arguments or names the fault.
#pragma once

#include <cstring>
#include <string>

#include "hosts/core/op.h"
#include "hosts/paddle/attributes.h"
#include "hosts/paddle/python.h"
#include "hosts/paddle/tensors.h"

namespace seqfuse::paddle_host::eager {

using namespace python;
using namespace paddle::pybind;

inline bool IsSet(PyObject* object, PyObject* name) {
  return Own(PyObject_GetAttr(object, name)).get() == &_Py_TrueStruct;
}

inline bool IsContiguous(PyObject* tensor) {
  return Own(PyObject_CallMethod(tensor, "is_contiguous", nullptr)).get() == &_Py_TrueStruct;
}

// Another build of Paddle may lack one of these.
inline bool IsLinked() {
  using namespace paddle::imperative;
  return PyCheckTensor && CastPyArg2Tensor && ToPyObject && GetCurrentTracer && &Tracer::HasGrad;
}

// The items of the tuples that python/_paddle/eager.py makes and explains.
enum Binding {
  kOpIndex,
  kConstant,
  kNames,
  kRunCustomOp,
  kFallback,
  kGpuCheck,
  kResults,
  kOtherwise
};

class EagerCall {
 public:
  // The arguments are the op's inputs, and then its attributes.
  EagerCall(PyObject* binding, PyObject* const* arguments)
      : binding_(binding), op_(AllOps()[PyLong_AsLongLong(Bound(kOpIndex))]), inputs_(arguments) {}

  // Null if it declines.
  Owned Run(size_t count) const {
    static PyObject *const kForced = Interned("forced"), *const kStops = Interned("stop_gradient");
    if (count != op_.inputs.size() + op_.attrs.size() || !IsLinked()) return {};
    const paddle::imperative::Tracer* tracer = paddle::imperative::GetCurrentTracer().get();
    if (!tracer || IsSet(Bound(kFallback), kForced)) return {};
    uint64_t absent = 0, tracked = 0;
    unsigned devices = 0;  // a bit for each kind
    for (size_t i = 0; i < op_.inputs.size(); ++i) {
      const bool given = !IsNone(inputs_[i]);
      if (given ? !IsPlain(inputs_[i]) : !op_.inputs[i].optional) return {};
      if (given && !op_.inputs[i].skip_transform) {
        devices |= 1 << DeviceOf(CastPyArg2Tensor(inputs_[i], i)).kind;
      }
      absent |= uint64_t{!given} << i;
      tracked |= uint64_t{given && !IsSet(inputs_[i], kStops)} << i;
    }
    if (__builtin_popcount(devices) > 1) return {};
    const bool recorded = tracked && tracer->HasGrad();
    bool updates = false;
    for (const OpDef::Output& output : op_.outputs) {
      if (output.overwrites < 0) continue;
      if (recorded || !IsContiguous(inputs_[output.overwrites])) return {};
      updates = true;
    }
    if (!recorded && !updates) return RunDirectly();
    if (Bits(Bound(kConstant)) & tracked) return {};
    PyObject* name = PyDict_GetItem(Bound(kNames), Own(PyLong_FromLongLong(absent)).get());
    const Owned settings = name ? Settings() : nullptr;
    return settings ? RunCustomOp(name, settings.get()) : nullptr;
  }

 private:
  PyObject* Bound(Binding item) const { return PyTuple_GetItem(binding_, item); }
  PyObject* Attr(size_t index) const { return inputs_[op_.inputs.size() + index]; }

  // Whether it is a dense tensor that lies where there are kernels, with no warning left to give.
  bool IsPlain(PyObject* input) const {
    if (!PyCheckTensor(input)) return false;
    const paddle::Tensor& tensor = CastPyArg2Tensor(input, 0);
    if (!tensor.is_dense_tensor() || !IsPresent(tensor)) return false;
    if (tensor.place().GetType() == phi::AllocationType::GPUPINNED) return false;
    const Device::Kind kind = DeviceOf(tensor).kind;
    if (kind != Device::kGpu) return kind == Device::kCpu;
    static PyObject* const kPending = Interned("pending");
    return !IsSet(Bound(kGpuCheck), kPending);
  }

  // `output(index)` makes a new reference.
  template <typename Output>
  Owned Results(const Output& output) const {
    PyObject* indices = Bound(kResults);
    if (IsExactly(indices, PyLong_Type)) return Own(output(PyLong_AsLongLong(indices)));
    const ssize_t size = PyTuple_Size(indices);
    Owned results = Own(PyTuple_New(size));
    for (ssize_t i = 0; i < size; ++i) {
      PyTuple_SetItem(results.get(), i,
                      Checked(output(PyLong_AsLongLong(PyTuple_GetItem(indices, i)))));
    }
    return results;
  }

  static uint64_t Bits(PyObject* number) { return PyLong_AsLongLong(number); }

  // The list of those that differ from their defaults, or null if it declines.
  Owned Settings() const {
    Owned settings = Own(PyList_New(0));
    for (size_t i = 0; i < op_.attrs.size(); ++i) {
      Attribute value = op_.attrs[i].default_value;
      if (!Convert(Attr(i), value)) return {};
      if (value == op_.attrs[i].default_value) continue;
      const std::string text = SettingOf(op_.attrs[i].name, value);
      if (PyList_Append(settings.get(),
                        Own(PyUnicode_FromStringAndSize(text.data(), text.size())).get()))
        throw Raised{};
    }
    return settings;
  }

  Owned RunDirectly() const {
    Call call(op_);
    for (size_t i = 0; i < call.attrs.size(); ++i) {
      if (!Convert(Attr(i), call.attrs[i])) return {};
    }
    std::vector<paddle::Tensor> given(call.inputs.size());  // these keep the memory alive
    for (size_t i = 0; i < given.size(); ++i) {
      if (IsNone(inputs_[i])) continue;
      given[i] = CastPyArg2Tensor(inputs_[i], i);
      NamingOp(op_, [&] { Read(given[i], call.inputs[i]); });
    }
    PaddleContext context(given[PrimaryInput(call)], call.outputs.size());
    {
      const std::unique_ptr<_ts, void (*)(_ts*)> unlocked(PyEval_SaveThread(),
                                                          PyEval_RestoreThread);
      seqfuse::Run(context, call);
    }
    return Results(
        [&](size_t i) { return call.outputs[i] ? ToPyObject(context.outputs[i], false) : None(); });
  }

  Owned RunCustomOp(PyObject* name, PyObject* settings) const {
    const Owned arguments = Own(PyTuple_New(op_.inputs.size() + 2));
    ssize_t next = 0;
    const auto pass = [&](PyObject* item) {
      PyTuple_SetItem(arguments.get(), next++, NewReference(item));
    };
    pass(name);
    for (size_t i = 0; i < op_.inputs.size(); ++i) pass(inputs_[i]);
    pass(settings);
    Owned outputs(PyObject_CallObject(Bound(kRunCustomOp), arguments.get()));
    if (!outputs) {
      if (!PyErr_ExceptionMatches(PyExc_ValueError)) throw Raised{};
      PyErr_Clear();  // Paddle has wrapped our error
      return {};
    }
    return Results([&](size_t i) {
      PyObject* output = PyList_GetItem(outputs.get(), i);
      return IsNone(output) || IsPresent(CastPyArg2Tensor(output, i)) ? NewReference(output)
                                                                      : None();
    });
  }

  PyObject* const binding_;
  const OpDef& op_;
  PyObject* const* const inputs_;
};

// Hands the arguments and the tuple of keywords, which name the last of them, to Python.
inline PyObject* Decline(PyObject* binding, PyObject* const* arguments, ssize_t count,
                         PyObject* keywords) {
  PyObject* otherwise = PyTuple_GetItem(binding, kOtherwise);
  if (IsNone(otherwise)) return None();
  if (keywords) count += PyTuple_Size(keywords);
  const Owned all(PyTuple_New(count));
  if (!all) return nullptr;
  for (ssize_t i = 0; i < count; ++i) PyTuple_SetItem(all.get(), i, NewReference(arguments[i]));
  return PyObject_CallFunctionObjArgs(otherwise, all.get(), keywords, nullptr);
}

inline PyObject* Entry(PyObject* binding, PyObject* const* arguments, ssize_t count,
                       PyObject* keywords) {
  try {
    Owned results = keywords ? nullptr : EagerCall(binding, arguments).Run(count);
    if (results) return results.release();
  } catch (const Raised&) {
    return nullptr;
  } catch (const Error& error) {
    if (error.kind() != Error::kType) {  // Python retries a TypeError, which auto_cast may avoid
      PyErr_SetString(error.kind() == Error::kValue ? PyExc_ValueError : PyExc_RuntimeError,
                      error.what());
      return nullptr;
    }
  } catch (const std::exception& error) {  // Paddle's allocator has a type of its own
    const bool exhausted = dynamic_cast<const std::bad_alloc*>(&error) ||
                           std::strstr(error.what(), "ResourceExhausted");
    PyErr_SetString(exhausted ? PyExc_MemoryError : PyExc_RuntimeError, error.what());
    return nullptr;
  }
  return Decline(binding, arguments, count, keywords);
}

inline PyObject* FunctionFor(PyObject* binding) {
  constexpr int kFastCall = 0x80, kKeywords = 0x2;
  static PyMethodDef method{"eager", Entry, kFastCall | kKeywords, nullptr};
  return PyCFunction_NewEx(&method, binding, nullptr);
}

}  // namespace seqfuse::paddle_host::eager
