#include <cmath>

#include "kernels/funcs/core/options.h"
#include "kernels/fusion/gpu/rnn/choice.h"

namespace seqfuse::gpu::persistent {

ForcedRnnPath ForcedRnnPath::Get() {
  const Options options = Options::Get();
  for (const char* name : {"cluster", "grid", "slim", "bulk", "wide", "token", "stepwise"}) {
    if (options.test_path == name) return {name, /*by_test=*/true};
  }
  for (const char* name : {"", "persistent", "cluster", "grid", "slim", "bulk", "stepwise"}) {
    if (options.rnn_path == name) return {name, /*by_test=*/false};
  }
  throw ValueError(
      "SEQFUSE_RNN_PATH must be 'persistent', 'cluster', 'grid', 'slim', 'bulk' or 'stepwise', but "
      "is '",
      options.rnn_path, "'");
}

Error ForcedRnnPath::DoesNotFit(const rnn::Sizes& sizes, bool projects) const {
  return ValueError(by_test ? "SEQFUSE_TEST_PATH" : "SEQFUSE_RNN_PATH", " is '", name,
                    "', but this GPU has no such kernel for batch_size ", sizes.batch_size,
                    " and hidden_size ", sizes.hidden, projects ? " with a projection" : "");
}

RnnChoice ChooseRnn(int device, const rnn::Sizes& sizes, rnn::Precision precision, bool projects,
                    bool backward) {
  const ForcedRnnPath forced = ForcedRnnPath::Get();
  // A step or two do not repay laying the weights out. The token kernel has no backward pass.
  if (forced.name == "stepwise" || forced.name == "token" ||
      (forced.name.empty() && sizes.seq_len <= 2))
    return {};

  RnnChoice choice;
  double least = INFINITY;
  // A backward step takes this many times as long as a plan's cost. The grid's plan knows of TF32.
  const bool tf32 = precision == rnn::Precision::kTf32;
  const auto consider = [&](const char* name, double backward_factor, const auto& plan) {
    if (!plan || !forced.Allows(name)) return;
    const double cost = forced.name == name ? 0 : plan->Cost() * (backward ? backward_factor : 1);
    if (cost < least) choice = *plan, least = cost;
  };
  if (!projects && sizes.Rows() < INT32_MAX / 2) {
    const int64_t batch_size = sizes.batch_size, hidden = sizes.hidden;
    consider("cluster", tf32 ? 1.45 : 1.15,
             cluster::MakePlan(device, precision, batch_size, hidden));
    consider("grid", tf32 ? 1.2 : 1.35,
             grid::MakePlan(device, sizes.cell, grid::ExchangedAs(precision, backward), batch_size,
                            hidden));
    consider("slim", tf32 ? 1.7 : 1.4,
             slim::MakePlan(device, precision, batch_size, hidden, backward));
    consider("bulk", tf32 ? 1.65 : 1.3,
             bulk::MakePlan(device, precision, batch_size, hidden, backward));
    if (least == INFINITY && precision == rnn::Precision::kFloat32 && forced.Allows("wide")) {
      if (const auto plan = wide::MakePlan(device, sizes.cell, batch_size, hidden)) return *plan;
    }
  }
  if (least == INFINITY && (forced.by_test || forced.name == "persistent"))
    throw forced.DoesNotFit(sizes, projects);
  return choice;
}

}  // namespace seqfuse::gpu::persistent
