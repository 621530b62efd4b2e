// Launches the chunked kernels. workspace.cuh has the maths.
//
// The forward pass is the state kernel. The backward pass runs it forward again if it needs o, for
// the gate's gradient, or if it has no checkpoints. Then it runs it backward, and last comes the
// gradient kernel.
#include "kernels/fusion/common/ssd/prologue_epilogue.h"
#include "kernels/fusion/gpu/scan/driver.cuh"
#include "kernels/fusion/gpu/ssd/backend.cuh"
#include "kernels/fusion/gpu/ssd/params.cuh"
#include "kernels/fusion/gpu/ssd/ranks.cuh"

namespace seqfuse::gpu::ssd {
namespace {

// Sums the splits' parts of dq and dk into the user's layout. A task is one pair of a row of each.
struct SumKeyGrads {
  Layout layout;
  uint32_t rows, groups, splits;
  TokenView parts[2];
  RankedView grads[2];

  __device__ void operator()(int64_t index) const {
    const uint32_t pairs = layout.key_dim / 2;
    const int64_t batch = index / (int64_t{rows} * groups * pairs);
    const int64_t row = index / (groups * pairs) - batch * rows;
    const uint32_t within = index - (batch * rows + row) * (groups * pairs);
    const uint32_t group = within / pairs, channel = within % pairs * 2;
    if (layout.RankOf(row) >= layout.ranks) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float* from = parts[i].At<float>({batch, row, group * splits}) + channel;
      float2 sum{};
      for (uint32_t split = 0; split < splits; ++split, from += layout.key_dim) {
        const float2 part = *reinterpret_cast<const float2*>(from);
        sum = {sum.x + part.x, sum.y + part.y};
      }
      if (!grads[i]) continue;
      const TokenView to = grads[i].Rank(layout.RankOf(row));
      const Coord coord{batch, row >> layout.rank_bits, group};
      to.Store(coord, layout.UserChannel(channel), sum.x);
      to.Store(coord, layout.UserChannel(channel + 1), sum.y);
    }
  }
};

Layout LayoutOf(const Problem& p) {
  Layout layout{};
  // Where the ranks' terms nearly cancel, the norm would magnify the roundings of 16-bit operands.
  layout.dtype = p.in.norm_weight ? DType::kFloat32 : p.dtype;
  layout.heads = p.heads;
  layout.heads_per_group = p.heads / p.groups;
  layout.key_dim = p.key_dim;
  layout.value_dim = p.value_dim;
  layout.ranks = p.ranks;
  while (1 << layout.rank_bits < p.ranks) ++layout.rank_bits;
  layout.slices = CeilDiv(p.value_dim, kSlice);
  layout.key_blocks = CeilDiv(p.key_dim, kKeyBlock);
  layout.angle_blocks = CeilDiv(p.angles, kBlockPairs);
  layout.masks = p.mask.data != nullptr;
  layout.pairs_halves = p.form == Form::kMimo;
  return layout;
}

class Launcher {
 public:
  Launcher(Context& context, const Problem& problem, const Spans& spans)
      : context_(context),
        backend_{context},
        layout_(LayoutOf(problem)),
        ranks_(context, w_, layout_),
        is_mimo_(problem.form == Form::kMimo),
        element_bytes_(SizeOf(layout_.dtype)),
        keys_(PaddedKeys(problem.key_dim)) {
    static_cast<Problem&>(w_) = problem;
    w_.spans = spans;
    const int limit = SharedLimit(context.device.index);
    while (stages_ > 0 && StateSharedBytes(keys_, element_bytes_, stages_) > limit) --stages_;
    if (w_.backward && GradSharedBytes(element_bytes_) > limit) stages_ = 0;
  }

  bool Fits() const {
    // The gradient kernel counts the bytes from one token's angles to the next in 32 bits.
    const int64_t angle_stride = std::max(std::abs(w_.in.angles.step_stride), w_.heads * w_.angles);
    return stages_ > 0 && angle_stride < 1 << 29 && layout_.rank_bits <= kMostRankBits &&
           (!is_mimo_ || w_.value_dim <= kWidestRankedValues) &&
           FitsOffsets(w_.seq_len << layout_.rank_bits, w_.heads, layout_.slices);
  }

  void Run() {
    // `saved` has room only for 16-bit checkpoints, and only up to a key_dim of 128.
    if (element_bytes_ == 2 && SavedDim(w_.key_dim, w_.value_dim)) {
      saved_ = static_cast<char*>(w_.saved.data);
    } else {
      w_.ClearSaved(context_);
    }
    BeginSequences(backend_, w_);
    FillTables(context_, w_, layout_);
    FindRows();
    w_.backward ? RunBackward() : RunForward();
  }

 private:
  void FindRows() {
    const auto aligned = [&](const TokenView& view, int64_t heads, int64_t channels) {
      return WithVectors(context_, view, w_.batch_size, w_.seq_len, heads, channels);
    };
    w_.in.v = aligned(w_.in.v, w_.heads, w_.value_dim);
    w_.in.z = aligned(w_.in.z, w_.heads, w_.value_dim);
    if (w_.backward) w_.y = aligned(w_.y, w_.heads, w_.value_dim);
    rows_ = is_mimo_ ? ranks_.RowSpans() : w_.spans;
    q_ = is_mimo_ ? ranks_.KeyRows(w_.in.q) : aligned(w_.in.q, w_.groups, w_.key_dim);
    k_ = is_mimo_ ? ranks_.KeyRows(w_.in.k) : aligned(w_.in.k, w_.groups, w_.key_dim);
    v_ = is_mimo_ ? ranks_.ValueRows() : w_.in.v;
  }

  StateParams ParamsFor(const TokenView& values, const TokenView& out,
                        const StateView& from) const {
    StateParams params{layout_, {q_, k_, values, out}, w_.in.d};
    params.from = from;
    params.stages = stages_;
    return params;
  }

  void RunStateKernel(bool backward, const StateParams& params) const {
    DispatchTokens(layout_.dtype, [&](auto type) {
      RunStates<decltype(type)>(context_, rows_, backward, params);
    });
  }

  // The multi-input form's o takes the place of its values.
  void RunForward() {
    StateParams params = ParamsFor(v_, is_mimo_ ? v_ : w_.y, w_.folded_initial);
    if (!is_mimo_) params.operands[kZ] = w_.in.z;
    params.to = w_.last.s;
    params.saved = saved_;
    RunStateKernel(/*backward=*/false, params);
    if (is_mimo_) ranks_.StoreY(v_);
    EndSequences(backend_, w_);
  }

  void RunBackward() {
    w_.slices = layout_.slices * layout_.key_blocks;
    w_.span_length = w_.seq_len + 1;
    w_.terms = context_.Workspace<float>(w_.slices * kTerms * Tokens() * w_.heads);
    const int64_t mimo_width = w_.heads * w_.WidthOf(kMimoV);
    float* mimo_parts = nullptr;
    int64_t mimo_rows = 0;
    if (is_mimo_) {  // the initial v_prev adds parts of its own
      const int64_t of_states = w_.initial.k ? w_.spans.Slots(w_.span_length) * w_.slices : 0;
      mimo_rows = of_states + ranks_.Parts();
      mimo_parts = context_.Workspace<float>(mimo_rows * mimo_width);
      context_.Fill(mimo_parts, 0, of_states * mimo_width * sizeof(float));
      w_.parameter_parts[kMimoV] = mimo_parts;
    }
    w_.a_parts = NewParts(w_.form == Form::kMamba2, Slots() * w_.heads);
    w_.dt_bias_parts = NewParts(w_.form == Form::kMamba2, Slots() * w_.heads);

    GradParams params{layout_, rows_, q_, k_, v_};
    params.checkpoint_bytes = CheckpointBytes(keys_, element_bytes_);
    params.has_wide_d = w_.d_width > 1;
    const int64_t d_rows = params.has_wide_d ? Slots() : Slots() * layout_.slices * 4;
    float* d_parts = params.d_parts = NewParts(bool(w_.grads.d), d_rows * w_.heads * w_.d_width);
    RunForwardAgain(params);
    CarryStateGrad(params,
                   is_mimo_ ? mimo_parts + (mimo_rows - ranks_.Parts()) * mimo_width : nullptr);
    RunGradKernel(params);
    EndSequences(backend_, w_);
    SumInto(context_, d_parts, d_rows, w_.heads * w_.d_width, w_.grads.d);
    SumInto(context_, mimo_parts, mimo_rows, mimo_width, w_.grads.mimo_v);
    SumInto(context_, w_.a_parts, Slots(), w_.heads, w_.grads.a);
    SumInto(context_, w_.dt_bias_parts, Slots(), w_.heads, w_.grads.dt_bias);
  }

  // Sets do and the checkpoints of W.
  void RunForwardAgain(GradParams& grads) {
    const bool needs_out = is_mimo_ || w_.in.z;
    grads.out_grad = needs_out ? ranks_.NewValueRows() : w_.y;
    grads.saved = saved_;
    if (saved_ && !needs_out) return;
    StateParams params = ParamsFor(v_, needs_out ? grads.out_grad : TokenView{}, w_.folded_initial);
    if (!saved_) grads.states = params.checkpoints = NewCheckpoints(Slots());
    if (needs_out && !is_mimo_) {
      params.finds_gate_grads = true;
      params.operands[kZ] = w_.in.z;
      params.operands[kYGrad] = w_.y;
      params.operands[kZGrad] = w_.grads.z;
      // A head's one long sum may nearly cancel, so it takes do before that is rounded.
      if (!grads.has_wide_d) std::swap(params.d_parts, grads.d_parts);
    }
    RunStateKernel(/*backward=*/false, params);
    if (is_mimo_) ranks_.FindOutGrads(grads.out_grad);
  }

  // Stores dv and the initial state's gradient, and sets the checkpoints of G.
  void CarryStateGrad(GradParams& grads, float* mimo_parts) {
    StateParams params = ParamsFor(grads.out_grad, w_.grads.v, w_.last_grad.s);
    params.to = w_.initial_grad.s;
    grads.state_grads = params.checkpoints = NewCheckpoints(Slots());
    if (saved_) grads.first_states = params.first_checkpoints = NewCheckpoints(rows_.count);
    params.initial = w_.folded_initial;
    const Context::Scope scope(context_);
    if (is_mimo_) params.operands[kOut] = ranks_.NewValueRows();
    RunStateKernel(/*backward=*/true, params);
    if (is_mimo_) ranks_.StoreValueGrads(params.operands[kOut], mimo_parts);
  }

  void RunGradKernel(GradParams& params) {
    const Context::Scope scope(context_);
    SplitGroups(params);
    const int parts = params.groups * params.splits;
    const bool has_key_parts = is_mimo_ || params.splits > 1;
    const RankedView key_grads[] = {w_.grads.q, w_.grads.k};
    const TokenView bias_grads[] = {w_.grads.q_bias, w_.grads.k_bias};
    const int64_t bias_rows = Slots() * layout_.slices, bias_width = w_.heads * w_.WidthOf(kQBias);
    for (int i = 0; i < 2; ++i) {
      params.key_grads[i] =
          has_key_parts ? NewFloats(rows_.seq_len, parts, w_.key_dim) : TokenView(key_grads[i]);
      params.bias_parts[i] = NewParts(layout_.biases, bias_rows * bias_width);
    }
    params.angles = w_.in.angles;
    params.angle_count = w_.angles;
    params.shares_angles = w_.angle_heads == 1;
    const bool has_angle_parts = w_.grads.angles && params.shares_angles && parts > 1;
    params.angle_grads =
        has_angle_parts ? NewFloats(w_.seq_len, parts, w_.angles) : w_.grads.angles;
    params.terms = w_.terms;
    params.term_stride = Tokens() * w_.heads;
    params.final_theta_grads = w_.final_theta_grads;
    params.last_key_grads = w_.last_grad.k;

    DispatchTokens(layout_.dtype, [&](auto type) { RunGrads<decltype(type)>(context_, params); });

    for (int i = 0; i < 2; ++i)
      SumInto(context_, params.bias_parts[i], bias_rows, bias_width, bias_grads[i]);

    if (has_key_parts) {
      backend_.ForEach(w_.batch_size * rows_.seq_len * w_.groups * w_.key_dim / 2,
                       SumKeyGrads{layout_,
                                   uint32_t(rows_.seq_len),
                                   uint32_t(params.groups),
                                   uint32_t(params.splits),
                                   {params.key_grads[0], params.key_grads[1]},
                                   {key_grads[0], key_grads[1]}});
    }
    if (has_angle_parts) {
      backend_.ForEach(Tokens() * w_.angles,
                       SumParts<float, 1>{params.angle_grads.At<float>({}), parts, w_.angles,
                                          w_.grads.angles.values});
    }
  }

  // A block takes all heads of a group, unless that leaves too few blocks to fill the GPU.
  void SplitGroups(GradParams& params) const {
    constexpr int kBlocksPerMultiprocessor = 3, kFewestHeads = 4;
    const int wanted = kBlocksPerMultiprocessor *
                       DeviceAttribute(cudaDevAttrMultiProcessorCount, context_.device.index);
    const int64_t splits = CeilDiv(wanted, Slots() * w_.groups * layout_.key_blocks);
    params.groups = w_.groups;
    params.heads_per_split =
        std::max<int64_t>(CeilDiv(layout_.heads_per_group, splits), kFewestHeads);
    params.splits = CeilDiv(layout_.heads_per_group, params.heads_per_split);
  }

  int64_t Tokens() const { return w_.batch_size * w_.seq_len; }
  int64_t Slots() const { return rows_.Slots(kChunk); }

  char* NewCheckpoints(int64_t count) const {
    return context_.Workspace<char>(count * w_.heads * layout_.slices *
                                    CheckpointBytes(keys_, element_bytes_));
  }

  TokenView NewFloats(int64_t rows, int64_t heads, int64_t channels) const {
    float* data = context_.Workspace<float>(w_.batch_size * rows * heads * channels);
    return TokenView::Dense({data, DType::kFloat32}, rows, heads, channels);
  }

  // Parts for each slot, of which a packed batch leaves some out. Null unless `wanted`.
  float* NewParts(bool wanted, int64_t count) const {
    if (!wanted) return nullptr;
    float* parts = context_.Workspace<float>(count);
    if (rows_.bounds) context_.Fill(parts, 0, count * sizeof(float));
    return parts;
  }

  Context& context_;
  Backend backend_;
  Work<float> w_{};
  Layout layout_;
  const Ranks ranks_;
  const bool is_mimo_;
  const int element_bytes_, keys_;
  int stages_ = kMostStages;  // 0 if shared memory is too small
  char* saved_ = nullptr;
  Spans rows_;
  TokenView q_, k_, v_;  // with rows
};

}  // namespace

bool RunChunked(Context& context, const Problem& p, const Spans& spans) {
  if (spans.count == 0 || p.seq_len == 0 || p.pool.indices) return false;
  if ((p.key_dim | p.value_dim) % 8 != 0 || p.key_dim > 256) return false;
  // A few tokens have only a few scalar gradients, in which rounded operands would stand out.
  if (p.backward && p.seq_len < 16) return false;
  Launcher launcher(context, p, spans);
  if (!launcher.Fits()) return false;
  launcher.Run();
  return true;
}

}  // namespace seqfuse::gpu::ssd
