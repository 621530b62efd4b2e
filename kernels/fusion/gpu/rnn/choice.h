// Which kernel runs a layer's recurrence on the GPU. Each pass chooses for itself.
#pragma once

#include <string_view>
#include <variant>

#include "kernels/funcs/core/error.h"
#include "kernels/fusion/gpu/rnn/bulk/plan.h"
#include "kernels/fusion/gpu/rnn/cluster/plan.h"
#include "kernels/fusion/gpu/rnn/grid/plan.h"
#include "kernels/fusion/gpu/rnn/narrow/plan.h"
#include "kernels/fusion/gpu/rnn/slim/plan.h"

namespace seqfuse::gpu::persistent {

using AnyPlan = std::variant<narrow::Plan, cluster::Plan, grid::Plan, slim::Plan, bulk::Plan>;

// A user's SEQFUSE_RNN_PATH picks a kernel wherever it fits. A test's SEQFUSE_TEST_PATH, if it
// names an RNN kernel, allows no other.
struct ForcedRnnPath {
  std::string_view name;  // empty if neither is set
  bool by_test;

  static ForcedRnnPath Get();
  bool Allows(std::string_view kernel) const { return !by_test || name == kernel; }
  Error DoesNotFit(const rnn::Sizes& sizes) const;
};

// The quickest that fits the current device, unless another is forced. None means stepwise. With
// two directions, it takes half the GPU unless they are quicker in turns.
std::optional<AnyPlan> ChooseRnn(int device, const rnn::Sizes& sizes, rnn::Precision precision,
                                 bool backward, int directions);

}  // namespace seqfuse::gpu::persistent
