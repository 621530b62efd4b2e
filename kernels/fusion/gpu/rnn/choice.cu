#include <cmath>

#include "kernels/funcs/core/options.h"
#include "kernels/fusion/gpu/rnn/choice.h"

namespace seqfuse::gpu {

std::string ForcedRnnPath() {
  const std::string_view text = Options::Get().rnn_path;
  for (const char* name : {"", "persistent", "cluster", "grid", "slim", "bulk", "stepwise"}) {
    if (text == name) return name;
  }
  throw ValueError(
      "SEQFUSE_RNN_PATH must be 'persistent', 'cluster', 'grid', 'slim', 'bulk' or 'stepwise', but "
      "is '",
      text, "'");
}

RnnChoice ChooseRnn(int device, const rnn::Sizes& sizes, rnn::Precision precision, bool projects,
                    bool backward) {
  const std::string forced = ForcedRnnPath();
  // A step or two do not repay laying the weights out.
  if (forced == "stepwise" || (forced.empty() && sizes.seq_len <= 2)) return {};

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
    consider("grid", tf32 ? 1.2 : 1.35,
             persistent::MakePlan(device, sizes.cell, persistent::ExchangedAs(precision, backward),
                                  batch_size, hidden));
    consider("slim", tf32 ? 1.7 : 1.4,
             slim::MakePlan(device, precision, batch_size, hidden, backward));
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
