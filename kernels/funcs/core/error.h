// The errors that an op raises. Hosts turn them into the Python exceptions of the same names.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "kernels/funcs/core/macros.h"

namespace seqfuse {

class SEQFUSE_API Error : public std::runtime_error {
 public:
  enum Kind { kValue, kType, kRuntime };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
Error ValueError(const Parts&... parts) {
  return {Error::kValue, Concat(parts...)};
}

template <typename... Parts>
Error TypeError(const Parts&... parts) {
  return {Error::kType, Concat(parts...)};
}

template <typename... Parts>
Error RuntimeError(const Parts&... parts) {
  return {Error::kRuntime, Concat(parts...)};
}

}  // namespace seqfuse
