// Reads an op's attributes from Python values of their exact types.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "hosts/core/op.h"
#include "hosts/paddle/python.h"

namespace seqfuse::python {

// These return false for a value that python/_runtime/attributes.py has to convert, or to refuse.
inline bool Convert(PyObject* from, bool& to) {
  if (!IsExactly(from, PyBool_Type)) return false;
  to = from == &_Py_TrueStruct;
  return true;
}

inline bool Convert(PyObject* from, int64_t& to) {
  if (!IsExactly(from, PyLong_Type)) return false;
  int overflow;
  to = PyLong_AsLongLongAndOverflow(from, &overflow);
  return !overflow && to != INT64_MIN;
}

inline bool Convert(PyObject* from, double& to) {
  if (int64_t whole; !IsExactly(from, PyFloat_Type) && !Convert(from, whole)) return false;
  to = PyFloat_AsDouble(from);
  return true;
}

inline bool Convert(PyObject* from, std::string& to) {
  if (!IsExactly(from, PyUnicode_Type)) return false;
  ssize_t size;
  const char* text = Checked(PyUnicode_AsUTF8AndSize(from, &size));
  to.assign(text, size);
  return true;
}

template <typename Number>
bool Convert(PyObject* from, std::vector<Number>& to) {
  if (!IsExactly(from, PyTuple_Type)) return false;
  to.resize(PyTuple_Size(from));
  for (size_t i = 0; i < to.size(); ++i) {
    if (!Convert(PyTuple_GetItem(from, i), to[i])) return false;
  }
  return true;
}

inline bool Convert(PyObject* from, Attribute& to) {
  return std::visit([&](auto& value) { return Convert(from, value); }, to);
}

}  // namespace seqfuse::python
