#include <cmath>

#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/gpu/rnn/choice.h"

namespace seqfuse::gpu::persistent {

int Share::Multiprocessors() const {
  return DeviceAttribute(cudaDevAttrMultiProcessorCount, device) / parts;
}

ForcedRnnPath ForcedRnnPath::Get() {
  const Options options = Options::Get();
  for (const char* name : {"narrow", "cluster", "grid", "slim", "bulk", "token", "stepwise"}) {
    if (options.test_path == name) return {name, /*by_test=*/true};
  }
  for (const char* name :
       {"", "persistent", "narrow", "cluster", "grid", "slim", "bulk", "stepwise"}) {
    if (options.rnn_path == name) return {name, /*by_test=*/false};
  }
  throw ValueError(
      "SEQFUSE_RNN_PATH must be 'persistent', 'narrow', 'cluster', 'grid', 'slim', 'bulk' or "
      "'stepwise', but is '",
      options.rnn_path, "'");
}

Error ForcedRnnPath::DoesNotFit(const rnn::Sizes& sizes) const {
  return ValueError(by_test ? "SEQFUSE_TEST_PATH" : "SEQFUSE_RNN_PATH", " is '", name,
                    "', but this GPU has no such kernel for batch_size ", sizes.batch_size,
                    " and hidden_size ", sizes.hidden);
}

std::optional<AnyPlan> ChooseRnn(int device, const rnn::Sizes& sizes, Precision precision,
                                 bool backward, int directions) {
  const ForcedRnnPath forced = ForcedRnnPath::Get();
  // The token kernel leaves the backward pass to the stepwise path.
  if (forced.name == "stepwise" || forced.name == "token") return {};
  if (forced.name.empty() && sizes.seq_len <= 2) return {};  // too few to repay packing the weights

  const int64_t batch_size = sizes.batch_size, hidden = sizes.hidden;
  // The kernels' indices have 32 bits.
  const bool fits = sizes.Rows() < INT32_MAX / 2 && std::max(batch_size, hidden) <= (1 << 24);
  std::optional<AnyPlan> choice;
  if (fits && forced.Allows("narrow")) choice = narrow::MakePlan(precision, hidden);
  if (choice && (forced.name.empty() || forced.name == "narrow" || forced.name == "persistent"))
    return choice;

  // A forced kernel comes before any cost.
  std::pair<bool, double> least{true, choice ? 0 : INFINITY};
  for (Share share{device, directions}; fits && share.parts > 0; --share.parts) {
    // A backward step takes this many times as long as a plan's cost. The grid's plan knows of
    // TF32.
    const bool tf32 = precision == Precision::kTf32;
    const auto consider = [&](const char* name, double backward_factor, const auto& plan) {
      if (!plan || !forced.Allows(name)) return;
      const std::pair cost{forced.name != name,
                           plan->Cost() * (backward ? backward_factor : 1) / share.parts};
      if (cost >= least) return;
      choice = *plan;
      least = cost;
    };
    consider("cluster", tf32 ? 1.45 : 1.15,
             cluster::MakePlan(share, precision, batch_size, hidden));
    consider("grid", tf32 ? 1.2 : 1.35,
             grid::MakePlan(share, sizes.cell, grid::ExchangedAs(precision, backward), batch_size,
                            hidden));
    consider("slim", tf32 ? 1.7 : 1.4,
             slim::MakePlan(share, precision, batch_size, hidden, backward));
    consider("bulk", tf32 ? 1.65 : 1.3,
             bulk::MakePlan(share, precision, batch_size, hidden, backward));
  }
  if (choice || !(forced.by_test || forced.name == "persistent")) return choice;
  throw forced.DoesNotFit(sizes);
}

}  // namespace seqfuse::gpu::persistent
