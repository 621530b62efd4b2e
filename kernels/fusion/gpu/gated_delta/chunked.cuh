// Launches the chunked kernels. The backward pass keeps nothing from the forward one: it prepares
// the chunks again, runs the state kernel in each direction, and then the gradient kernel.
#pragma once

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
    FindScalars(context_, p_, spans_, scalars_);
    if (int exponent; p_.backward && p_.scale != 0) {
      scalars_.grad_unit = 2 * std::frexp(p_.scale, &exponent);
      p_.scale = std::ldexp(1, exponent - 1);
    }
    Prepare();
    p_.backward ? RunBackward() : RunStates(/*backward=*/false, p_.y, nullptr);
    return true;
  }

 private:
  using Sizes = Shape<T, kKeys>;
  using Grads = GradBlock<T, kKeys>;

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

  void Prepare() {
    const int64_t slots = spans_.Slots(kChunk);
    prepared_.chunks = context_.Workspace<PreparedChunk<T, kKeys>>(slots * p_.heads);
    if (p_.per_channel)
      prepared_.operands = context_.Workspace<char>(slots * p_.heads * prepared_.kOperandBytes);
    Launch(context_,
           p_.per_channel ? PrepareKernel<T, kKeys, true> : PrepareKernel<T, kKeys, false>,
           {GridOf(slots * (p_.per_channel ? p_.heads : p_.key_heads)), dim3(kWarpgroupSize),
            size_t(PrepareBytes())},
           PrepareParams<T, kKeys>{p_, spans_, scalars_.chunks, prepared_});
  }

  void RunStates(bool backward, const TokenView& out, void* checkpoints) const {
    const auto kernel = StateKernel<T, kKeys>;
    // Two slices in a block share their loads, but one runs sooner.
    const bool fills_gpu = spans_.count * p_.heads * slices_ >
                           DeviceAttribute(cudaDevAttrMultiProcessorCount, context_.device.index);
    const int per_block =
        Sizes::kMostSlices > 1 && slices_ > 1 && fills_gpu && StateStages(2) > 0 ? 2 : 1;
    StateParams<T, kKeys> params{{},
                                 p_,
                                 scalars_,
                                 prepared_,
                                 {p_.in.q, p_.in.k, backward ? p_.y : p_.in.v},
                                 out,
                                 checkpoints,
                                 StateStages(per_block),
                                 StageBytes(per_block)};
    const bool on_hopper = RunsHopperCode(kernel);
    for (int i = p_.per_channel ? kValues : kQ; on_hopper && i < kOperands; ++i) {
      const int mapped = params.operands[i] ? i : kK;  // an absent dy is read outside any tensor
      params.maps[i] = {params.operands[mapped], p_.batch_size, p_.seq_len,
                        mapped == kValues ? p_.heads : p_.key_heads,
                        mapped == kValues ? p_.value_dim : p_.key_dim};
    }
    LaunchShape shape{dim3(1), dim3((per_block + 1) * kWarpgroupSize),
                      sizeof(PipelineMemory) + params.stages * params.stage_bytes};
    Pass pass{Segments::Plan(spans_, p_.heads * CeilDiv(slices_, per_block), kChunk,
                             ResidentBlocks(context_, kernel, shape), /*least=*/3),
              int(p_.heads), slices_, slices_ + Sizes::kExtraSummarySlices, backward};
    pass.slices_per_block = per_block;
    if (backward && !pass.segments.MayCut()) {  // beside the forward direction
      shape.grid = GridOf(pass.segments.Slots() * pass.heads * pass.BlocksPerHead());
      return LaunchDependent(context_, kernel, shape, pass, params);
    }
    LaunchPass<Sizes>(context_, kernel, shape, pass, params,
                      [&](const Pass& summarised) { LaunchChain<Sizes>(context_, summarised); });
  }

  void RunBackward() const {
    const int64_t slots = spans_.Slots(kChunk),
                  vectors = slots * p_.heads * slices_ * Sizes::kCheckpointVectors;
    T* w = context_.Workspace<T>(p_.batch_size * p_.seq_len * p_.heads * p_.value_dim);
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
    shape.grid =
        GridOf(std::min<int64_t>(slots * p_.key_heads, ResidentBlocks(context_, kernel, shape)));
    const GradViews views{{p_.in.q, p_.in.k, p_.grads.q, p_.grads.k,
                           p_.per_channel ? p_.in.g : TokenView{}, p_.grads.g,
                           TokenView::Dense({w, p_.dtype}, p_.seq_len, p_.heads, p_.value_dim),
                           p_.y, p_.grads.v}};
    const GradParams params{p_,
                            scalars_,
                            ListGradTasks(context_, p_, spans_, scalars_, views, shape.grid.x),
                            context_.Workspace<uint4>(vectors),
                            context_.Workspace<uint4>(vectors),
                            parts_of(p_.grads.dt_bias, slots * biases),
                            parts_of(p_.grads.a_log, a_log_rows * p_.heads),
                            slices_,
                            GradStages(),
                            gate_bytes_};
    RunStates(/*backward=*/false, views.of[kW], params.states);
    RunStates(/*backward=*/true, p_.grads.v, params.state_grads);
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
