// Which kernel runs a layer's recurrence on the GPU. Each pass chooses for itself.
#pragma once

#include <string_view>
#include <variant>

#include "kernels/funcs/core/error.h"
#include "kernels/fusion/gpu/rnn/bulk/plan.h"
#include "kernels/fusion/gpu/rnn/cluster/plan.h"
#include "kernels/fusion/gpu/rnn/grid/plan.h"
#include "kernels/fusion/gpu/rnn/slim/plan.h"
#include "kernels/fusion/gpu/rnn/wide/plan.h"

namespace seqfuse::gpu::persistent {

using AnyPlan = std::variant<cluster::Plan, grid::Plan, slim::Plan, bulk::Plan, wide::Plan>;

// A user's SEQFUSE_RNN_PATH picks a kernel wherever it fits. A test's SEQFUSE_TEST_PATH, if it
// names an RNN kernel, allows no other.
struct ForcedRnnPath {
  std::string_view name;  // empty if neither is set
  bool by_test;

  static ForcedRnnPath Get();
  bool Allows(std::string_view kernel) const { return !by_test || name == kernel; }
  Error DoesNotFit(const rnn::Sizes& sizes, bool projects) const;
};

// The quickest that fits the current device, unless another is forced. None means stepwise.
std::optional<AnyPlan> ChooseRnn(int device, const rnn::Sizes& sizes, rnn::Precision precision,
                                 bool projects, bool backward);

}  // namespace seqfuse::gpu::persistent
