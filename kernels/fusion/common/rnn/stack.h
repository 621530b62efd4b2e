// A whole call: it connects the layers, and moves the states of all of them in one task each way.
// staging.h describes the tasks' form, and layer.h a backend.
#pragma once

#include "kernels/fusion/common/rnn/operands.h"
#include "kernels/fusion/common/rnn/packing.h"

namespace seqfuse::rnn {

// Fills each problem's h and state by batch row, and in one row more its biases and zeros. A
// sequence with a bad length runs to the end from a state of NaN.
template <typename Acc>
struct LoadStates {
  Sizes sizes;
  IndexPointer lengths;
  int64_t lengths_stride;
  struct {
    Carried<Acc> to;
    View h, state, bias_ih, bias_hh;
  } problems[kMostProblems];

  // Each problem has a row for each sequence, and then two for each gate: b_ih's and b_hh's.
  SEQFUSE_HOST_DEVICE int64_t Rows() const { return sizes.batch_size + 2 * GatesOf(sizes.cell); }

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t row, const Loop& loop) const {
    const int64_t index = row / Rows(), batch = row % Rows();
    const auto& own = problems[index];
    if (const int64_t bias_row = batch - sizes.batch_size; bias_row >= 0) {
      if (index == 0 && bias_row == 0)
        loop(sizes.hidden + sizes.output, [&](int64_t i) { own.to.zeros[i] = 0; });
      const View& bias = bias_row % 2 ? own.bias_hh : own.bias_ih;
      const int64_t first = bias_row / 2 * sizes.hidden;
      Acc* to = own.to.biases + bias_row % 2 * sizes.GateWidth() + first;
      return loop(sizes.hidden, [&](int64_t i) { to[i] = bias.At<Acc>(0, first + i); });
    }
    const int64_t length = lengths ? lengths[batch * lengths_stride] : sizes.seq_len;
    const bool valid = length >= 0 && length <= sizes.seq_len;
    loop(index == 0, [&](int64_t) { own.to.lengths[batch] = valid ? length : sizes.seq_len; });
    const auto load = [&](Acc* to, const View& from, int64_t width) {
      loop(width, [&](int64_t i) { to[batch * width + i] = valid ? from.At<Acc>(batch, i) : NAN; });
    };
    load(own.to.h, own.h, sizes.output);
    load(own.to.state, own.state, sizes.hidden);
  }
};

template <typename Acc>
struct StoreStates {
  Sizes sizes;
  bool sums;  // whether h gets the sum of the two
  struct {
    Carried<Acc> from;
    FloatPointer h, state;  // either may be null
  } problems[kMostProblems];

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t row, const Loop& loop) const {
    const auto& own = problems[row / sizes.batch_size];
    const int64_t batch = row % sizes.batch_size;
    loop(own.h ? sizes.output : 0, [&](int64_t i) {
      const int64_t at = batch * sizes.output + i;
      own.h.Store(at, own.from.h[at] + (sums ? own.from.state[at] : 0));
    });
    loop(own.state ? sizes.hidden : 0, [&](int64_t i) {
      const int64_t at = batch * sizes.hidden + i;
      own.state.Store(at, own.from.state[at]);
    });
  }
};

// Sets what the problems pass to each other. Whatever is not saved takes turns in two workspaces.
inline void Connect(Context& context, Stack& stack) {
  const Problem first = stack.problems[0];
  const int count = stack.problems.size(), directions = stack.directions;
  const int layers = count / directions;
  const int64_t saved = kSaved * first.sizes.hidden, output = first.sizes.output;
  View between[2];
  for (int i = 0; i < std::min(layers - 1, 2) && (first.backward || !stack.saved); ++i)
    between[i] = NewSequence(context, first.sizes, first.dtype, directions * output);
  const auto y_of = [&](int layer) {
    if (layer == layers - 1) return stack.y;
    if (!stack.saved) return between[layer % 2];
    return stack.saved.From(count * saved + layer * directions * output);
  };
  for (int index = 0; index < count; ++index) {
    Problem& p = stack.problems[index];
    const int layer = index / directions;
    const int64_t column = index % directions * output;
    if (layer > 0) p.x = y_of(layer - 1);
    p.y = y_of(layer).From(column);
    p.saved = stack.saved.From(index * saved);
    if (!p.backward) continue;
    p.y_grad = (layer == layers - 1 ? stack.y_grad : between[layer % 2]).From(column);
    p.x_grad = layer == 0 ? stack.x_grad : between[(layer - 1) % 2].values;
  }
}

// Calls `run` with the connected stack. A forward pass that expected no backward pass has saved
// nothing, so it runs again first.
template <typename Backend, typename Run>
void RunConnected(Backend& backend, Stack stack, const Run& run) {
  Context& context = backend.context;
  const Problem& first = stack.problems[0];
  const Sizes& sizes = first.sizes;
  const int count = stack.problems.size(), size = SizeOf(first.dtype);
  const int64_t values = SavedValues(count, stack.directions, sizes.hidden, sizes.output),
                width = SavedWidth(count, stack.directions, sizes.hidden, sizes.output);
  if (first.backward && !stack.saved) {
    stack.saved = NewSequence(context, sizes, first.dtype, width);
    const Context::Scope outputs(context);
    Stack forward = stack;
    for (Problem& p : forward.problems) p.backward = false;
    forward.y = NewSequence(context, sizes, first.dtype, stack.directions * sizes.output);
    Connect(context, forward);
    run(forward);
  } else if (!first.backward && stack.saved && width > values) {
    char* bytes = static_cast<char*>(stack.saved.values.data);
    backend.ForRows(sizes.Rows(), 8, ClearMargins<char>{bytes, values * size, width * size});
  }
  Connect(context, stack);
  run(stack);
}

// Calls `run_layer` with each layer's directions, in the pass's order.
template <typename Acc, typename Backend, typename RunLayer>
void RunLayers(Backend& backend, Stack stack, const RunLayer& run_layer) {
  Context& context = backend.context;
  const Problem& first = stack.problems[0];
  const Sizes sizes = first.sizes;
  const int count = stack.problems.size();
  const int64_t rows = sizes.batch_size;

  // One workspace has the lengths, a packed batch's layout, and all problems' aligned buffers.
  const auto aligned = [](int64_t values) { return CeilDiv(values, 4) * 4; };
  const int64_t indices = aligned(rows + (sizes.packed_rows ? rows + sizes.seq_len : 0));
  const int64_t biases = aligned(2 * sizes.GateWidth()), h = aligned(rows * sizes.output);
  const int64_t each = biases + h + aligned(rows * sizes.hidden);
  const int64_t floats = count * each + aligned(sizes.hidden + sizes.output);
  int64_t* lengths = context.Workspace<int64_t>(indices + floats * sizeof(Acc) / sizeof(int64_t));
  const auto carried = [&](int index) {
    Acc *all = reinterpret_cast<Acc*>(lengths + indices), *own = all + index * each;
    return Carried<Acc>{lengths, own, all + count * each, own + biases, own + biases + h};
  };
  if (sizes.packed_rows) {
    LayOut(backend, StretchesOf(*first.packing), lengths + 2 * rows, lengths + rows);
    for (Problem& p : stack.problems) {
      p.sizes.starts = lengths + 2 * rows;
      p.lengths = {lengths + rows, /*wide=*/true};
      p.lengths_stride = 1;
    }
  }

  const bool is_gru = sizes.cell == Cell::kGru;
  LoadStates<Acc> load{sizes, first.lengths, first.lengths_stride, {}};
  StoreStates<Acc> store{sizes, first.backward && is_gru, {}};
  for (int index = 0; index < count; ++index) {
    const Problem& p = stack.problems[index];
    if (p.backward) {
      load.problems[index] = {carried(index), p.final_h_grad, p.final_c_grad, {}, {}};
      store.problems[index] = {carried(index), p.initial_h_grad, p.initial_c_grad};
    } else {
      const View& state = is_gru ? p.initial_h : p.initial_c;
      load.problems[index] = {carried(index), p.initial_h, state, p.bias_ih, p.bias_hh};
      store.problems[index] = {carried(index), p.final_h, p.final_c};
    }
  }

  backend.ForRows(count * load.Rows(), sizes.hidden, load);
  for (int done = 0; done < count; done += stack.directions) {
    const int begin = first.backward ? count - stack.directions - done : done;
    Directions<Acc> directions;
    for (int index = begin; index < begin + stack.directions; ++index)
      directions.push_back({stack.problems[index], carried(index)});
    const Context::Scope buffers(context);
    run_layer(directions);
  }
  if (store.problems[0].h || store.problems[0].state)
    backend.ForRows(count * rows, sizes.hidden, store);
}

}  // namespace seqfuse::rnn
