// A host's tensor as InferMeta and the kernels see it. It owns nothing.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>

#include "kernels/funcs/core/dtype.h"

namespace seqfuse {

struct Device {
  enum Kind { kCpu, kGpu, kOther };

  Kind kind = kCpu;
  int index = 0;

  bool operator==(const Device& other) const { return kind == other.kind && index == other.index; }
  bool operator!=(const Device& other) const { return !(*this == other); }
};

inline std::ostream& operator<<(std::ostream& out, const Device& device) {
  if (device.kind == Device::kGpu) return out << "gpu:" << device.index;
  return out << (device.kind == Device::kCpu ? "cpu" : "a device that is neither CPU nor CUDA GPU");
}

// While a static graph is built, the dtype, the rank or single sizes may be unknown. Any negative
// size is unknown; hosts with symbolic shapes number their symbols from -2 downwards.
inline constexpr int kUnknown = -1;
inline bool IsKnown(int64_t size) { return size >= 0; }

struct Tensor {
  static constexpr int kMaxRank = 8;

  const char* name = "";
  bool defined = false;  // false for an absent optional tensor and an unused output's gradient
  bool is_pool = false;  // an input that the op updates in place
  DType dtype = DType::kUnknown;
  int rank = kUnknown;
  int64_t dims[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};  // in elements
  void* data = nullptr;
  Device device;

  explicit operator bool() const { return defined; }

  // A negative axis counts from the end. An axis that the tensor lacks has size kUnknown.
  int64_t dim(int axis) const { return Has(axis) ? dims[Wrap(axis)] : kUnknown; }

  // The stride to index with: 0 for an axis that is missing or of size 1, which broadcasts it.
  int64_t stride(int axis) const { return dim(axis) > 1 ? strides[Wrap(axis)] : 0; }

  int64_t numel() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= dims[axis];
    return count;
  }

  int64_t bytes() const { return numel() * SizeOf(dtype); }

  // Whether it is row-major with no gaps, and starts at a multiple of this many bytes.
  bool IsDense(int alignment) const {
    int64_t step = 1;
    for (int axis = rank - 1; axis >= 0; step *= dims[axis--]) {
      if (dims[axis] > 1 && strides[axis] != step) return false;
    }
    return reinterpret_cast<uintptr_t>(data) % alignment == 0;
  }

  // Makes this a dense row-major tensor of the given shape.
  void SetShape(const int64_t* sizes, int count) {
    if (count > kMaxRank) {
      throw ValueError(name, " must have at most ", kMaxRank, " dimensions, but has ", count);
    }
    defined = true;
    rank = count;
    uint64_t step = 1;  // unsigned, since unknown sizes may wrap
    for (int axis = count - 1; axis >= 0; --axis) {
      dims[axis] = sizes[axis];
      strides[axis] = static_cast<int64_t>(step);
      step *= sizes[axis];
    }
  }

  std::string ShapeString() const {
    std::string text = "[";
    for (int axis = 0; axis < rank; ++axis) {
      text += (axis ? ", " : "") + std::to_string(IsKnown(dims[axis]) ? dims[axis] : kUnknown);
    }
    return text + "]";
  }

 private:
  bool Has(int axis) const { return axis < rank && axis >= -rank && rank > 0; }
  int Wrap(int axis) const { return axis < 0 ? axis + rank : axis; }
};

}  // namespace seqfuse
