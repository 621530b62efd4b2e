#include <cmath>
#include <cstdlib>

#include "kernels/fusion/gpu/rnn/choice.h"

namespace seqfuse::gpu {

RnnChoice ChooseRnn(int device, const rnn::Sizes& sizes, rnn::Precision precision, bool projects,
                    bool backward) {
  const char* text = std::getenv("SEQFUSE_RNN_PATH");
  const std::string forced = text ? text : "";
  // A step or two do not repay laying the weights out.
  if (forced == "stepwise" || (forced.empty() && sizes.seq_len <= 2)) return {};
  if (!forced.empty() && forced != "persistent" && forced != "cluster" && forced != "grid" &&
      forced != "bulk") {
    throw ValueError(
        "SEQFUSE_RNN_PATH must be 'persistent', 'cluster', 'grid', 'bulk' or 'stepwise', but is '",
        forced, "'");
  }

  RnnChoice choice;
  double least = INFINITY;
  // A backward step takes this many times as long as a plan's cost. The grid's plan knows of TF32.
  const bool tf32 = precision == rnn::Precision::kTf32;
  const auto consider = [&](const char* name, double backward_factor, const auto& plan) {
    if (!plan) return;
    const double cost = forced == name ? 0 : plan->Cost() * (backward ? backward_factor : 1);
    if (cost < least) choice = *plan, least = cost;
  };
  if (!projects && sizes.Rows() < INT32_MAX / 2) {
    const int64_t batch_size = sizes.batch_size, hidden = sizes.hidden;
    consider("cluster", tf32 ? 1.45 : 1.15,
             cluster::MakePlan(device, precision, batch_size, hidden));
    consider("grid", tf32 ? 1.1 : 1.3,
             persistent::MakePlan(device, sizes.cell, persistent::ExchangedAs(precision, backward),
                                  batch_size, hidden));
    consider("bulk", tf32 ? 1.65 : 1.3,
             bulk::MakePlan(device, precision, batch_size, hidden, backward));
    if (least == INFINITY && precision == rnn::Precision::kFloat32) {
      if (const auto plan = wide::MakePlan(device, sizes.cell, batch_size, hidden)) return *plan;
    }
  }
  if (least < INFINITY || forced != "persistent") return choice;
  throw ValueError(
      "SEQFUSE_RNN_PATH is 'persistent', but this GPU has no such kernel for batch_size ",
      sizes.batch_size, " and hidden_size ", sizes.hidden, projects ? " with a projection" : "");
}

}  // namespace seqfuse::gpu
