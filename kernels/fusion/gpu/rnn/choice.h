// Which kernel runs a layer's recurrence on the GPU. Each pass chooses for itself.
#pragma once

#include <string>
#include <variant>

#include "kernels/fusion/gpu/rnn/bulk/plan.h"
#include "kernels/fusion/gpu/rnn/cluster/plan.h"
#include "kernels/fusion/gpu/rnn/slim/plan.h"

namespace seqfuse::gpu {

struct Stepwise {};

using RnnChoice =
    std::variant<Stepwise, cluster::Plan, persistent::Plan, slim::Plan, bulk::Plan, wide::Plan>;

// SEQFUSE_RNN_PATH, which is empty if it is not set.
std::string ForcedRnnPath();

// The quickest that fits the current device, unless SEQFUSE_RNN_PATH names another.
RnnChoice ChooseRnn(int device, const rnn::Sizes& sizes, rnn::Precision precision, bool projects,
                    bool backward);

}  // namespace seqfuse::gpu
