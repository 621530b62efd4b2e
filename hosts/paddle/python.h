// The little that eager calls need of Python's stable interface and of Paddle's eager mode.
// Declaring it here lets the adapter compile with no Python headers, and load where there is no
// Python.
#pragma once

#include <memory>

#include "paddle/phi/api/include/tensor.h"

#define SEQFUSE_WEAK __attribute__((weak, visibility("default")))
using PyObject = struct _object;

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject* const*, ssize_t, PyObject* keywords);
  int flags;
  const char* doc;
};

extern "C" {
extern SEQFUSE_WEAK PyObject _Py_NoneStruct, _Py_TrueStruct, PyBool_Type, PyLong_Type, PyFloat_Type,
    PyUnicode_Type, PyTuple_Type, *PyExc_ValueError, *PyExc_RuntimeError, *PyExc_MemoryError;
SEQFUSE_WEAK PyObject* PyTuple_New(ssize_t);
SEQFUSE_WEAK PyObject* PyTuple_GetItem(PyObject*, ssize_t);
SEQFUSE_WEAK int PyTuple_SetItem(PyObject*, ssize_t, PyObject*);
SEQFUSE_WEAK ssize_t PyTuple_Size(PyObject*);
SEQFUSE_WEAK PyObject* PyList_New(ssize_t);
SEQFUSE_WEAK int PyList_Append(PyObject*, PyObject*);
SEQFUSE_WEAK PyObject* PyList_GetItem(PyObject*, ssize_t);
SEQFUSE_WEAK PyObject* PyDict_GetItem(PyObject*, PyObject*);
SEQFUSE_WEAK PyObject* PyLong_FromLongLong(long long);
SEQFUSE_WEAK PyObject* PyObject_Type(PyObject*);
SEQFUSE_WEAK PyObject* PyObject_GetAttr(PyObject*, PyObject*);
SEQFUSE_WEAK PyObject* PyObject_CallObject(PyObject*, PyObject*);
SEQFUSE_WEAK PyObject* PyObject_CallMethod(PyObject*, const char*, const char*, ...);
SEQFUSE_WEAK PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
SEQFUSE_WEAK long long PyLong_AsLongLong(PyObject*);
SEQFUSE_WEAK long long PyLong_AsLongLongAndOverflow(PyObject*, int*);
SEQFUSE_WEAK double PyFloat_AsDouble(PyObject*);
SEQFUSE_WEAK PyObject* PyUnicode_InternFromString(const char*);
SEQFUSE_WEAK PyObject* PyUnicode_FromStringAndSize(const char*, ssize_t);
SEQFUSE_WEAK const char* PyUnicode_AsUTF8AndSize(PyObject*, ssize_t*);
SEQFUSE_WEAK PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
SEQFUSE_WEAK int PyErr_ExceptionMatches(PyObject*);
SEQFUSE_WEAK void PyErr_SetString(PyObject*, const char*);
SEQFUSE_WEAK void PyErr_Clear();
SEQFUSE_WEAK void Py_IncRef(PyObject*);
SEQFUSE_WEAK void Py_DecRef(PyObject*);
SEQFUSE_WEAK struct _ts* PyEval_SaveThread();
SEQFUSE_WEAK void PyEval_RestoreThread(struct _ts*);
}

namespace paddle::pybind {
SEQFUSE_WEAK bool PyCheckTensor(PyObject*);
SEQFUSE_WEAK Tensor& CastPyArg2Tensor(PyObject*, ssize_t);
SEQFUSE_WEAK PyObject* ToPyObject(const Tensor&, bool none_if_uninitialised);
}  // namespace paddle::pybind

namespace paddle::imperative {
class Tracer {
 public:
  SEQFUSE_WEAK bool HasGrad() const;
};
// This thread's, which is null while it builds a static program.
SEQFUSE_WEAK const std::shared_ptr<Tracer>& GetCurrentTracer();
}  // namespace paddle::imperative

namespace seqfuse::python {

// Thrown when Python's error is already set.
struct Raised {};

template <typename Pointer>
Pointer Checked(Pointer result) {
  if (!result) throw Raised{};
  return result;
}

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned Own(PyObject* result) { return Owned(Checked(result)); }

inline PyObject* NewReference(PyObject* object) {
  Py_IncRef(object);
  return object;
}

inline PyObject* Interned(const char* text) { return Checked(PyUnicode_InternFromString(text)); }

inline PyObject* None() { return NewReference(&_Py_NoneStruct); }
inline bool IsNone(PyObject* object) { return object == &_Py_NoneStruct; }

inline bool IsExactly(PyObject* object, PyObject& type) {
  return Owned(PyObject_Type(object)).get() == &type;
}

}  // namespace seqfuse::python
