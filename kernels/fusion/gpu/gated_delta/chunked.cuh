// Launches the chunked kernels. The forward pass prepares the chunks and runs the state kernel. The
// backward pass runs that in reverse, and then the gradient kernel.
#pragma once

#include "kernels/funcs/core/side_stream.h"
#include "kernels/fusion/gpu/gated_delta/grads.cuh"
#include "kernels/fusion/gpu/gated_delta/prepare.cuh"
#include "kernels/fusion/gpu/gated_delta/state.cuh"
#include "kernels/fusion/gpu/scan/driver.cuh"

namespace seqfuse::gpu::gated_delta {

template <typename T, int kKeys>
class Launcher {
 public:
  Launcher(Context& context, const Problem& problem, const Spans& spans)
      : context_(context),
        p_(problem),
        spans_(spans),
        slices_(CeilDiv(p_.value_dim, kSlice)),
        gate_bytes_(p_.per_channel ? kChunk * kKeys * SizeOf(p_.in.g.values.dtype) : 0),
        shared_limit_(SharedLimit(context.device.index)) {}

  bool Run() {
    if (!FitsOffsets(p_.seq_len, p_.heads, slices_) || PrepareBytes() > shared_limit_ ||
        StateStages(1) < 1 || (p_.backward && GradStages() < 1))
      return false;
    const auto align = [&](TokenView& view, int64_t heads, int64_t channels) {
      view = WithVectors(context_, view, p_.batch_size, p_.seq_len, heads, channels);
    };
    align(p_.in.q, p_.key_heads, p_.key_dim);
    align(p_.in.k, p_.key_heads, p_.key_dim);
    align(p_.in.v, p_.heads, p_.value_dim);
    if (p_.per_channel) align(p_.in.g, p_.heads, p_.key_dim);
    if (p_.backward && p_.y) align(p_.y, p_.heads, p_.value_dim);
    int exponent;
    const float unit = p_.scale == 0 ? 1 : 2 * std::frexp(p_.scale, &exponent);
    if (p_.scale != 0) p_.scale = std::ldexp(1, exponent - 1);
    FindScalars(context_, p_, spans_, scalars_);
    scalars_.unit = unit;
    if (p_.summarises) {
      Prepare(/*only_unsaved=*/false);
      RunStates({}, p_.backward, {});
      return true;
    }
    const bool has_saved = p_.backward && p_.saved;
    if (p_.backward && !has_saved)
      p_.saved.data = context_.Workspace<char>(p_.saved.Bytes(p_.batch_size));
    Prepare(has_saved);
    if (!has_saved) RunStates({}, /*backward=*/false, p_.backward ? TokenView{} : p_.y);
    if (p_.backward) RunBackward();
    return true;
  }

 private:
  using Sizes = Shape<T, kKeys>;
  using Grads = GradBlock<T, kKeys>;

  static constexpr CutCost kCutCost{/*segments=*/2.25, /*tokens=*/1400, Sizes::kFirstRunsEarly};

  int PrepareBytes() const {
    return sizeof(PrepareMemory<kKeys>) + Matrix<T>::Bytes(2 * kKeys) + gate_bytes_;
  }
  int StageBytes(int slices) const { return Stage<T, kKeys>::Bytes(p_.per_channel, slices); }

  int StateStages(int slices) const {
    return std::min<int>((shared_limit_ - sizeof(PipelineMemory)) / StageBytes(slices),
                         kMostStages);
  }

  int GradBytes(int stages) const { return Grads::Bytes(stages) + gate_bytes_; }
  int GradStages() const {
    return (GradBytes(1) <= shared_limit_) + (GradBytes(2) <= shared_limit_);
  }

  void Prepare(bool only_unsaved) {
    if (only_unsaved && !spans_.bounds && p_.seq_len % kChunk == 0) return;
    const int64_t slots = spans_.Slots(kChunk);
    prepared_.others = context_.Workspace<char>((p_.saved ? spans_.count : slots) * p_.heads *
                                                kChunk * p_.saved.prepared_bytes);
    const int64_t chunks = only_unsaved ? spans_.count : slots;
    Launch(context_,
           p_.per_channel ? PrepareKernel<T, kKeys, true> : PrepareKernel<T, kKeys, false>,
           {GridOf(chunks * (p_.per_channel ? p_.heads : p_.key_heads)), dim3(kWarpgroupSize),
            size_t(PrepareBytes())},
           PrepareParams<T, kKeys>{p_, spans_, scalars_.chunks, prepared_, only_unsaved});
  }

  // What the backward direction writes, as in StateParams.
  struct Checkpoints {
    char *state_grads, *initial_states;
  };

  // A launch of the state kernel, but for its tasks.
  struct StateLaunch {
    Pass pass;
    StateParams<T, kKeys> params;

    LaunchShape Shape() const {
      return {dim3(1), dim3((pass.slices_per_block + 1) * kWarpgroupSize),
              sizeof(PipelineMemory) + params.stages * params.stage_bytes};
    }

    void Run(const Context& context, int64_t first, int64_t end) const {
      LaunchTasks(context, StateKernel<T, kKeys>, Shape(), pass, params, first, end);
    }
  };

  // Two slices in a block share their loads, but one runs sooner.
  void SetSlicesPerBlock(StateLaunch& launch, bool fills_gpu) const {
    const bool has_two = Sizes::kMostSlices > 1 && launch.pass.Slices() > 1 && StateStages(2) > 0;
    const int slices = fills_gpu && has_two ? 2 : 1;
    launch.pass.slices_per_block = slices;
    launch.params.stages = StateStages(slices);
    launch.params.stage_bytes = StageBytes(slices);
  }

  void RunStates(const Checkpoints& checkpoints, bool backward, const TokenView& out) const {
    const auto kernel = StateKernel<T, kKeys>;
    StateLaunch main{
        {{}, int(p_.heads), slices_, slices_ + Sizes::kExtraSummarySlices, backward, p_.summarises},
        {{},
         p_,
         scalars_,
         prepared_,
         {p_.in.q, p_.in.k, backward ? p_.y : p_.in.v},
         out,
         backward ? TokenView{} : p_.saved.Values(p_.dtype),
         checkpoints.state_grads,
         checkpoints.initial_states}};
    auto& [pass, params] = main;
    const bool on_hopper = RunsHopperCode(kernel);
    for (int i = p_.per_channel ? kValues : kQ; on_hopper && i < kOperands; ++i) {
      const int mapped = params.operands[i] ? i : kK;  // an absent dy is read outside any tensor
      params.maps[i] = {params.operands[mapped], p_.batch_size, p_.seq_len,
                        mapped == kValues ? p_.heads : p_.key_heads,
                        mapped == kValues ? p_.value_dim : p_.key_dim};
    }
    pass.only_summaries = p_.summarises;
    pass.rows = p_.rows;
    const int processors = DeviceAttribute(cudaDevAttrMultiProcessorCount, context_.device.index);
    SetSlicesPerBlock(main, p_.summarises || spans_.count * p_.heads * slices_ > processors);
    pass.segments = Segments::Plan(spans_, p_.heads * pass.BlocksPerHead(), kChunk,
                                   ResidentBlocks(context_, kernel, main.Shape()),
                                   p_.summarises ? CutCost{1} : kCutCost);
    const auto chain = [&](const Pass& summarised) {
      LaunchChain<Sizes>(context_, summarised, p_);
    };
    if (p_.summarises || !pass.segments.MayCut())
      return LaunchPass<Sizes>(context_, kernel, main.Shape(), pass, params, chain);

    // The first segments need no summary, so they run beside those of the middle ones.
    const Context::Scope workspaces(context_);
    pass.summaries = NewSummaries<Sizes>(context_, pass);
    const int64_t sequences = pass.segments.Sequences(), tasks = pass.segments.Tasks();
    StateLaunch summaries = main;
    summaries.pass.summarising = true;
    SetSlicesPerBlock(summaries, /*fills_gpu=*/true);
    {
      const SideStream side(context_);
      main.Run(context_, 0, sequences);
      summaries.Run(side, sequences, tasks);
    }
    chain(pass);
    main.Run(context_, sequences, tasks);
  }

  void RunBackward() const {
    constexpr int kSliceBytes = Checkpoint<T, kKeys>::kSliceBytes;
    const int64_t slots = spans_.Slots(kChunk), of_heads = p_.heads * slices_ * kSliceBytes;
    const Checkpoints checkpoints{context_.Workspace<char>(slots * of_heads),
                                  context_.Workspace<char>(spans_.count * of_heads)};
    RunStates(checkpoints, /*backward=*/true, p_.grads.v);

    const int64_t a_log_rows = slots * (p_.per_channel ? kKeys / 16 : 1),
                  biases = p_.heads * p_.GateDim();
    const auto parts_of = [&](const TokenView& grad, int64_t count) -> float* {
      if (!grad) return nullptr;
      float* parts = context_.Workspace<float>(count);
      context_.Fill(parts, 0, count * sizeof(float));
      return parts;
    };
    const auto kernel = p_.per_channel ? GradKernel<T, kKeys, true> : GradKernel<T, kKeys, false>;
    LaunchShape shape{dim3(1), dim3(Grads::kThreads), size_t(GradBytes(GradStages()))};
    // A block's scratch lies in shared memory if that costs no resident blocks.
    const int64_t scratch_bytes = Grads::ScratchBytes(p_.HeadsPerKey(), slices_);
    const bool is_on_chip =
        shape.shared_bytes + scratch_bytes <= (shared_limit_ - 1024) * Grads::kThreads / 256;
    if (is_on_chip) shape.shared_bytes += scratch_bytes;
    const int blocks = std::min<int64_t>(spans_.Slots(kCheckpointTokens) * p_.key_heads,
                                         ResidentBlocks(context_, kernel, shape));
    shape.grid = GridOf(blocks);
    const GradSources sources{
        {p_.in.q, p_.in.k, p_.grads.q, p_.grads.k, p_.per_channel ? p_.in.g : TokenView{},
         p_.grads.g, p_.saved.Values(p_.dtype), p_.y, p_.grads.v},
        checkpoints.initial_states};
    const GradParams params{p_,
                            scalars_,
                            ListGradTasks(context_, p_, spans_, scalars_, sources, blocks),
                            checkpoints.state_grads,
                            is_on_chip ? nullptr : context_.Workspace<char>(blocks * scratch_bytes),
                            parts_of(p_.grads.dt_bias, slots * biases),
                            parts_of(p_.grads.a_log, a_log_rows * p_.heads),
                            slices_,
                            GradStages(),
                            gate_bytes_};
    Launch(context_, kernel, shape, params);
    if (params.bias_parts)
      SumPartials(context_, params.bias_parts, slots, biases,
                  SumTargets<1>{{p_.grads.dt_bias.values}});
    if (params.a_log_parts)
      SumPartials(context_, params.a_log_parts, a_log_rows, p_.heads,
                  SumTargets<1>{{p_.grads.a_log.values}});
  }

  Context& context_;
  Problem p_;
  const Spans& spans_;
  const int slices_, gate_bytes_, shared_limit_;
  Scalars scalars_;
  Prepared<T, kKeys> prepared_{};
};

template <typename T, int kKeys>
bool RunPadded(Context& context, const Problem& problem, const Spans& spans) {
  return Launcher<T, kKeys>(context, problem, spans).Run();
}

}  // namespace seqfuse::gpu::gated_delta
