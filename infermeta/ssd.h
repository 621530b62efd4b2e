// The dimensions and checks that Mamba-2 and Mamba-3 share.
#pragma once

#include "infermeta/check.h"
#include "kernels/fusion/common/ssd/problem.h"

namespace seqfuse {

class SsdDims {
 public:
  void ExpectS(const Tensor& state, Dim& rows) {
    ExpectStateDType(state, v_);
    ExpectShape(state, {rows, heads, value_dim, key_dim});
  }

  void SetS(Tensor& state, const Dim& rows) const {
    SetMeta(state, {rows.size, heads.size, value_dim.size, key_dim.size}, StateDType(v_));
  }

  void ExpectYGrad(const Tensor& y_grad) {
    ExpectDTypeOf(y_grad, v_);
    ExpectTokens(y_grad, heads, value_dim);
  }

  void ExpectMask(const Tensor& mask) {
    ExpectShape(mask, {batch_size, seq_len});
    ExpectMaskDType(mask);
  }

  void ExpectSaved(const Tensor& saved) {
    Dim width = SavedWidth();
    ExpectOneOf(saved, {DType::kFloat32}, "float32");
    ExpectShape(saved, {batch_size, heads, seq_len, width});
  }

  void SetSaved(Tensor& saved) const {
    SetMeta(saved, {batch_size.size, heads.size, seq_len.size, SavedWidth().size}, DType::kFloat32);
  }

  Dim batch_size{"batch_size"}, seq_len{"seq_len"}, groups{"num_groups"}, heads{"num_heads"};
  Dim key_dim{"key_dim"}, value_dim{"value_dim"};

 protected:
  // A step's tensors may lack the axis of seq_len.
  SsdDims(const Tensor& v, bool is_step) : v_(v), is_step_(is_step) {
    if (is_step) seq_len = {"1", 1};
  }

  void ExpectTokens(const Tensor& tensor, Axis count, Dim& width) {
    if (!is_step_) return ExpectShape(tensor, {batch_size, seq_len, count, width});
    ExpectAnyShape(tensor, {{batch_size, count, width}, {batch_size, seq_len, count, width}});
  }

  // `keys` names the argument that has the groups.
  void CheckSizes(const char* keys) const {
    for (const Dim& dim : {groups, heads, key_dim, value_dim}) {
      if (dim.size == 0) throw ValueError(dim.source, " must have ", dim.name, " > 0");
    }
    if (groups.known() && heads.known() && heads.size % groups.size != 0) {
      throw ValueError(keys, " must have a num_groups that divides num_heads = ", heads.size,
                       ", but has ", groups.size);
    }
  }

  const Tensor& v_;
  const bool is_step_;

 private:
  Dim SavedWidth() const {
    const bool known = key_dim.known() && value_dim.known();
    return {"checkpoint", known ? ssd::SavedWidth(key_dim.size, value_dim.size) : kUnknown};
  }
};

}  // namespace seqfuse
