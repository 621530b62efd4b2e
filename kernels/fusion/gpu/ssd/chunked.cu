// Launches the chunked kernels. workspace.cuh has the maths.
//
// The forward pass is the state kernel. The backward pass runs it forward again if it needs o, for
// the gate's gradient, or if it has no checkpoints. Then it runs it backward, and last comes the
// gradient kernel.
#include "kernels/fusion/common/ssd/prologue_epilogue.h"
#include "kernels/fusion/common/ssd/snapshots.h"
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
      float2 sum{};
      for (uint32_t split = 0; split < splits; ++split) {
        float part[2];
        parts[i].LoadSome<2>({batch, row, group * splits + split}, channel, part);
        sum = {sum.x + part[0], sum.y + part[1]};
      }
      if (!grads[i]) continue;
      const TokenView to = grads[i].Rank(layout.RankOf(row));
      const Coord coord{batch, row >> layout.rank_bits, group};
      to.Store(coord, layout.UserChannel(channel), sum.x);
      to.Store(coord, layout.UserChannel(channel + 1), sum.y);
    }
  }
};

// Finds do = dy silu(z). A task is one 16-byte vector.
template <typename T>
struct GateYGrad {
  static constexpr int kWidth = kWidestAccess / sizeof(T);
  using Vector = AlignedVector<T, kWidth>;

  TokenView y_grad, z, out_grad;
  uint32_t seq_len, heads, vectors;

  __device__ void operator()(int64_t index) const {
    const int64_t token = index / (heads * vectors);
    const uint32_t within = index - token * (heads * vectors), channel = within % vectors * kWidth;
    const Coord coord{token / seq_len, token % seq_len, within / vectors};
    float grads[kWidth], gates[kWidth];
    Vector::LoadInput(y_grad.At<T>(coord) + channel).Widen(grads);
    Vector::LoadInput(z.At<T>(coord) + channel).Widen(gates);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) grads[i] *= Gate<float>(gates[i]).value;
    Vector::Round(grads).Store(out_grad.At<T>(coord) + channel);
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
    if (w_.summarises) return w_.backward ? SummariseGrad() : Summarise();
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
    end_ = rows_.count;
    q_ = is_mimo_ ? ranks_.KeyRows(w_.in.q) : aligned(w_.in.q, w_.groups, w_.key_dim);
    k_ = is_mimo_ ? ranks_.KeyRows(w_.in.k) : aligned(w_.in.k, w_.groups, w_.key_dim);
    v_ = is_mimo_ ? ranks_.NewValueRows() : w_.in.v;
    if (is_mimo_) ranks_.StoreValueRows(v_);
  }

  StateParams ParamsFor(const TokenView& values, const TokenView& out,
                        const StateView& from) const {
    StateParams params{layout_, {q_, k_, values, out}, w_.in.d};
    params.from = from;
    params.checkpoint_bytes = CheckpointSize();
    params.stages = stages_;
    params.first_sequence = first_;
    return params;
  }

  void RunStateKernel(bool backward, const StateParams& params) const {
    DispatchFloating</*kWithDouble=*/false>(layout_.dtype, [&](auto type) {
      RunStates<decltype(type)>(context_, PresentRows(), backward, params);
    });
  }

  // The multi-input form's o takes the place of its values.
  void RunForward() {
    StateParams params = ParamsFor(v_, is_mimo_ ? v_ : w_.y, w_.folded_initial);
    if (!is_mimo_) params.operands[kZ] = w_.in.z;
    params.to = w_.last.s;
    params.saved = saved_;
    params.snapshots = w_.snapshots.s;
    params.rows = w_.rows;
    params.rows.snapshot_every <<= layout_.rank_bits;
    RunStateKernel(/*backward=*/false, params);
    if (is_mimo_) ranks_.StoreY(v_);
    CompleteSnapshots(backend_, w_);
    EndSequences(backend_, w_);
  }

  void Summarise() {
    StateParams params = ParamsFor(v_, {}, w_.folded_initial);
    params.to = w_.last.s;
    params.only_summaries = true;
    params.transition = w_.transition;
    RunStateKernel(/*backward=*/false, params);
    ForSequences<StoreTransition</*kWithDecay=*/false>>(backend_, w_);
    EndSequences(backend_, w_);
  }

  void SummariseGrad() {
    GradParams grads{};
    grads.out_grad = NeedsOut() ? ranks_.NewValueRows() : w_.y;
    if (is_mimo_) {
      RunForwardAgain(grads);
    } else if (w_.in.z) {
      DispatchFloating</*kWithDouble=*/false>(w_.dtype, [&](auto type) {
        using Task = GateYGrad<decltype(type)>;
        const uint32_t vectors = w_.value_dim / Task::kWidth;
        backend_.ForEach(
            Tokens() * w_.heads * vectors,
            Task{w_.y, w_.in.z, grads.out_grad, uint32_t(w_.seq_len), uint32_t(w_.heads), vectors});
      });
    }
    StateParams params = ParamsFor(grads.out_grad, {}, w_.last_grad.s);
    params.to = w_.initial_grad.s;
    params.only_summaries = true;
    RunStateKernel(/*backward=*/true, params);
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
    params.checkpoint_bytes = CheckpointSize();
    params.has_wide_d = w_.d_width > 1;
    const int64_t d_rows = params.has_wide_d ? Slots() : Slots() * layout_.slices * 4;
    float* d_parts = params.d_parts = NewParts(bool(w_.grads.d), d_rows * w_.heads * w_.d_width);
    params.out_grad = NeedsOut() ? ranks_.NewValueRows() : w_.y;
    params.saved = saved_;
    if (saved_) params.first_states = NewCheckpoints(0, rows_.count);
    const int64_t at_once = SequencesAtOnce();
    PrepareGradKernel(params, at_once);
    for (first_ = 0; first_ < rows_.count; first_ = end_) {
      end_ = std::min(first_ + at_once, rows_.count);
      FindGrads(params,
                is_mimo_ ? mimo_parts + (mimo_rows - ranks_.Parts()) * mimo_width : nullptr);
    }
    SumBlocks(params);
    EndSequences(backend_, w_);
    SumInto(context_, d_parts, d_rows, w_.heads * w_.d_width, w_.grads.d);
    SumInto(context_, mimo_parts, mimo_rows, mimo_width, w_.grads.mimo_v);
    SumInto(context_, w_.a_parts, Slots(), w_.heads, w_.grads.a);
    SumInto(context_, w_.dt_bias_parts, Slots(), w_.heads, w_.grads.dt_bias);
  }

  // The checkpoints are most of the backward pass's memory. It takes a batch in halves where that
  // adds no wave of the state kernel's blocks.
  int64_t SequencesAtOnce() const {
    const auto waves = [&](int64_t sequences) {
      return CeilDiv(sequences * w_.heads * layout_.slices, Multiprocessors());
    };
    const int64_t all = rows_.count, half = CeilDiv(all, 2);
    return rows_.bounds || is_mimo_ || waves(half) + waves(all - half) > waves(all) ? all : half;
  }

  // Of the present sequences.
  void FindGrads(GradParams params, float* mimo_parts) {
    const Context::Scope checkpoints(context_);
    params.spans = PresentRows();
    params.first_slot = rows_.bounds ? 0 : rows_.FirstSlot(first_, kChunk);
    const int64_t end_slot = params.spans.Slots(kChunk);
    if (!saved_) params.states = NewCheckpoints(params.first_slot, end_slot);
    params.state_grads = NewCheckpoints(params.first_slot, end_slot);
    if (!saved_ || NeedsOut()) RunForwardAgain(params);
    CarryStateGrad(params, mimo_parts);
    DispatchFloating</*kWithDouble=*/false>(
        layout_.dtype, [&](auto type) { RunGrads<decltype(type)>(context_, params); });
  }

  // Stores do and the checkpoints of W.
  void RunForwardAgain(GradParams& grads) {
    StateParams params =
        ParamsFor(v_, NeedsOut() ? grads.out_grad : TokenView{}, w_.folded_initial);
    params.checkpoints = grads.states;
    if (w_.in.z && !is_mimo_) {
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

  // Stores dv, the initial state's gradient and the checkpoints of G. The multi-input form's rows
  // of dv pass through the place of its values.
  void CarryStateGrad(const GradParams& grads, float* mimo_parts) {
    StateParams params = ParamsFor(grads.out_grad, is_mimo_ ? v_ : w_.grads.v, w_.last_grad.s);
    params.to = w_.initial_grad.s;
    params.checkpoints = grads.state_grads;
    params.first_checkpoints = grads.first_states;
    params.initial = w_.folded_initial;
    RunStateKernel(/*backward=*/true, params);
    if (!is_mimo_) return;
    ranks_.StoreValueGrads(v_, mimo_parts);
    ranks_.StoreValueRows(v_);
  }

  // A block is the only reader of its rows of the multi-input form's q and k, unless it has only a
  // split of a group. So their gradients can take their place.
  void PrepareGradKernel(GradParams& params, int64_t sequences) {
    SplitGroups(params, Slots() * sequences / rows_.count);
    const int parts = params.groups * params.splits;
    const TokenView key_grads[] = {is_mimo_ ? q_ : w_.grads.q, is_mimo_ ? k_ : w_.grads.k};
    for (int i = 0; i < 2; ++i) {
      params.key_grads[i] =
          params.splits > 1 ? NewFloats(rows_.seq_len, parts, w_.key_dim) : key_grads[i];
      params.bias_parts[i] = NewParts(layout_.biases, BiasRows() * w_.heads * w_.WidthOf(kQBias));
    }
    params.angles = w_.in.angles;
    params.angle_count = w_.angles;
    params.shares_angles = w_.angle_heads == 1;
    params.angle_grads =
        HasAngleParts(params) ? NewFloats(w_.seq_len, parts, w_.angles) : w_.grads.angles;
    params.terms = w_.terms;
    params.term_stride = Tokens() * w_.heads;
    params.final_theta_grads = w_.final_theta_grads;
    params.last_key_grads = w_.last_grad.k;
  }

  // Adds up what the gradient kernel's blocks have left.
  void SumBlocks(const GradParams& params) {
    const TokenView bias_grads[] = {w_.grads.q_bias, w_.grads.k_bias};
    for (int i = 0; i < 2; ++i)
      SumInto(context_, params.bias_parts[i], BiasRows(), w_.heads * w_.WidthOf(kQBias),
              bias_grads[i]);
    if (is_mimo_ || params.splits > 1) {
      backend_.ForEach(w_.batch_size * rows_.seq_len * w_.groups * w_.key_dim / 2,
                       SumKeyGrads{layout_,
                                   uint32_t(rows_.seq_len),
                                   uint32_t(params.groups),
                                   uint32_t(params.splits),
                                   {params.key_grads[0], params.key_grads[1]},
                                   {w_.grads.q, w_.grads.k}});
    }
    if (HasAngleParts(params)) {
      backend_.ForEach(Tokens() * w_.angles, SumParts<float, 1>{params.angle_grads.At<float>({}),
                                                                params.groups * params.splits,
                                                                w_.angles, w_.grads.angles.values});
    }
  }

  // A block takes all heads of a group, unless that leaves too few blocks to fill the GPU.
  void SplitGroups(GradParams& params, int64_t slots) const {
    constexpr int kBlocksPerMultiprocessor = 3, kFewestHeads = 4;
    const int64_t splits = CeilDiv(kBlocksPerMultiprocessor * Multiprocessors(),
                                   slots * w_.groups * layout_.key_blocks);
    params.groups = w_.groups;
    params.heads_per_split =
        std::max<int64_t>(CeilDiv(layout_.heads_per_group, splits), kFewestHeads);
    params.splits = CeilDiv(layout_.heads_per_group, params.heads_per_split);
  }

  int64_t Tokens() const { return w_.batch_size * w_.seq_len; }
  int64_t Slots() const { return rows_.Slots(kChunk); }
  int64_t BiasRows() const { return Slots() * layout_.slices; }
  bool NeedsOut() const { return is_mimo_ || w_.in.z; }
  Spans PresentRows() const { return {rows_.bounds, end_, rows_.seq_len}; }

  bool HasAngleParts(const GradParams& params) const {
    return w_.grads.angles && params.shares_angles && params.groups * params.splits > 1;
  }

  int Multiprocessors() const {
    return DeviceAttribute(cudaDevAttrMultiProcessorCount, context_.device.index);
  }

  int CheckpointSize() const {
    const bool has_tail = saved_ || layout_.dtype == DType::kFloat16;
    return CheckpointBytes(keys_, element_bytes_) - (has_tail ? 0 : kTailBytes);
  }

  // For the slots from `first` to before `end`. The address is that which slot 0 would have.
  char* NewCheckpoints(int64_t first, int64_t end) const {
    const int64_t bytes = w_.heads * layout_.slices * CheckpointSize();
    return context_.Workspace<char>((end - first) * bytes) - first * bytes;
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
  int64_t first_ = 0, end_ = 0;  // the present sequences
  TokenView q_, k_, v_;          // with rows
};

}  // namespace

bool RunChunked(Context& context, const Problem& p, const Spans& spans) {
  if (spans.count == 0 || p.seq_len == 0) return false;
  if ((p.key_dim | p.value_dim) % 8 != 0 || p.key_dim > 256) return false;
  // A few tokens have only a few scalar gradients, in which rounded operands would stand out.
  if (p.backward && p.seq_len < 16) return false;
  Launcher launcher(context, p, spans);
  if (!launcher.Fits()) return false;
  launcher.Run();
  return true;
}

}  // namespace seqfuse::gpu::ssd
