// The recurrence as one matrix product and one pass over the cells for each step. It serves the
// CPU, and on the GPU whatever the persistent kernels cannot. staging.h describes the tasks' form.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/fusion/common/rnn/operands.h"

namespace seqfuse::rnn {

// What one step's tasks share. Its buffers have a row for each sequence.
template <typename T, typename O>
struct Step : Recurrence<T, O> {
  using Acc = AccumulatorOf<T>;
  int64_t step;
  O* operand;           // of U: h, or backward the recurrent sums' gradients
  Acc* product;         // of U
  O* narrow_operand;    // the same for the projection, or null
  Acc* narrow_product;  // only backward: forward, that product is `operand`

  struct Site {
    bool active, last;
    int64_t position;
    int64_t row;  // -1 past a packed sequence's end
  };

  SEQFUSE_HOST_DEVICE Site SiteOf(int64_t batch) const { return SiteOf(batch, step); }

  SEQFUSE_HOST_DEVICE Site SiteOf(int64_t batch, int64_t step) const {
    const int64_t length = this->lengths[batch], time = this->TimeOf(step, length);
    if (this->starts && step >= length) return {false, false, 0, -1};
    const int64_t position = this->PositionOf(time);
    return {step < length, step == length - 1, position, this->RowOf(batch, position)};
  }

  // The gradient that h gets from the next step, or at a sequence's last step from the final h.
  SEQFUSE_HOST_DEVICE const Acc* LaterGrad(int64_t batch, bool last) const {
    return (last ? this->h : product) + batch * this->output;
  }
};

// The pitch is by default the width.
template <typename Value, typename Loop>
SEQFUSE_HOST_DEVICE void ZeroRow(Value* rows, int64_t row, int64_t width, const Loop& loop,
                                 int64_t pitch = 0) {
  if (!rows || row < 0) return;
  loop(width, [&](int64_t i) { rows[row * (pitch ? pitch : width) + i] = Value(0); });
}

// The values of some neighbouring units, which move in one access.
template <typename Acc, int kUnits>
struct Units {
  Acc of[kUnits];

  template <typename T>
  SEQFUSE_HOST_DEVICE static Units Load(const T* from) {
    Units units;
    if constexpr (kUnits == 1) units.of[0] = Acc(*from);
    if constexpr (kUnits > 1) AlignedVector<T, kUnits>::Load(from).Widen(units.of);
    return units;
  }

  template <typename T>
  SEQFUSE_HOST_DEVICE void Store(T* to) const {
    if constexpr (kUnits == 1) *to = T(of[0]);
    if constexpr (kUnits > 1) AlignedVector<T, kUnits>::Round(of).Store(to);
  }
};

// Stores the projected h of the step before.
template <typename T, typename O>
struct EmitProjection {
  Step<T, O> s;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t batch, const Loop& loop) const {
    if (s.step == 0) return;
    const auto site = s.SiteOf(batch, s.step - 1);
    if (!site.active) return;
    const O* from = s.operand + batch * s.output;
    auto* h = s.h + batch * s.output;
    T* y = s.y + site.row * s.y_pitch;
    loop(s.output, [=](int64_t i) { y[i] = T(h[i] = from[i]); });
  }
};

// A turn of its loop takes kUnits.
template <typename T, typename O, Cell kCell, bool kProjects, int kUnits>
struct StepCells {
  using Acc = AccumulatorOf<T>;
  Step<T, O> s;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t batch, const Loop& loop) const {
    const auto site = s.SiteOf(batch);
    if (site.active) {
      s.save ? Run<true>(batch, site.row, loop) : Run<false>(batch, site.row, loop);
      const Acc* state = s.state + batch * s.hidden;
      if (T* cells = s.cells) {
        loop(s.hidden, [&](int64_t i) { cells[site.row * s.cell_pitch + i] = T(state[i]); });
      }
    } else {
      ZeroRow(s.narrow_operand, batch, s.hidden, loop);
      ZeroRow(s.cells, site.row, s.hidden, loop, s.cell_pitch);
      ZeroRow(s.save ? s.gates : nullptr, site.row, kSaved * s.hidden, loop, s.gate_pitch);
      ZeroRow(s.y, site.row, s.output, loop, s.y_pitch);
    }
    if (kProjects) EmitProjection<T, O>{s}(batch, loop);
  }

  template <bool kSave, typename Loop>
  SEQFUSE_HOST_DEVICE void Run(int64_t batch, int64_t row, const Loop& loop) const {
    const int64_t hidden = s.hidden;
    const Acc *bias_ih = s.biases, *bias_hh = s.biases + s.GateWidth();
    const Acc* product = s.product + batch * s.GateWidth();
    Acc *state = s.state + batch * hidden, *h = s.h + batch * s.output;
    O* operand = (kProjects ? s.narrow_operand : s.operand) + batch * hidden;
    T *gates = s.gates + row * s.gate_pitch, *y = s.y + row * s.y_pitch;
    loop(hidden / kUnits, [=](int64_t turn) {
      using Some = Units<Acc, kUnits>;
      const int64_t unit = turn * kUnits;
      Acc input[kUnits][4], recurrent[kUnits][4];
      for (int gate = 0; gate < GatesOf(kCell); ++gate) {
        const int64_t at = gate * hidden + unit;
        const Some x = Some::Load(gates + at), of_x = Some::Load(bias_ih + at);
        const Some u = Some::Load(product + at), of_u = Some::Load(bias_hh + at);
        for (int i = 0; i < kUnits; ++i) {
          input[i][gate] = x.of[i] + of_x.of[i];
          recurrent[i][gate] = u.of[i] + of_u.of[i];
        }
      }
      Some states = Some::Load(state + unit), output, saved[kSaved];
      SEQFUSE_UNROLL
      for (int i = 0; i < kUnits; ++i) {
        Acc own[kSaved];
        output.of[i] = CellForward(kCell, input[i], recurrent[i], states.of[i], own);
        if (kSave) EncodeSaved<T>(kCell, own);
        for (int j = 0; j < kSaved; ++j) saved[j].of[i] = own[j];
      }
      states.Store(state + unit);
      output.Store(operand + unit);
      if (!kProjects) output.Store(h + unit);
      if (!kProjects) output.Store(y + unit);
      for (int j = 0; kSave && j < kSaved; ++j) saved[j].Store(gates + j * hidden + unit);
    });
  }
};

template <typename T, typename O>
struct CollectProjectionGrad {
  Step<T, O> s;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t batch, const Loop& loop) const {
    const auto site = s.SiteOf(batch);
    const auto* later = s.LaterGrad(batch, site.last);
    if (!site.active) {
      ZeroRow(s.narrow_operand, batch, s.output, loop);
      return ZeroRow(s.output_grads, site.row, s.output, loop);
    }
    const T* y_grad = s.y_grad.At(batch, site.position);
    loop(s.output, [&](int64_t i) {
      const O grad(later[i] + y_grad[i]);
      s.narrow_operand[batch * s.output + i] = s.output_grads[site.row * s.output + i] = grad;
    });
  }
};

template <typename T, typename O, Cell kCell, bool kProjects>
struct StepCellsBackward {
  using Acc = AccumulatorOf<T>;
  Step<T, O> s;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t batch, const Loop& loop) const {
    const auto site = s.SiteOf(batch);
    const int64_t hidden = s.hidden;
    if (!site.active) {
      ZeroRow(s.operand, batch, s.GateWidth(), loop);
      ZeroRow(s.unprojected, site.row, hidden, loop);
      return ZeroRow(s.gate_grads, site.row, s.grad_pitch, loop);
    }
    const Acc* later =
        kProjects ? s.narrow_product + batch * hidden : s.LaterGrad(batch, site.last);
    const T *y_grad = s.y_grad.At(batch, site.position),
            *cells_grad = s.cells_grad.At(batch, site.position);
    const T* gates = s.gates + site.row * s.gate_pitch;
    O* gate_grads = s.gate_grads + site.row * s.grad_pitch;
    O *operand = s.operand + batch * s.GateWidth(),
      *unprojected = s.unprojected + site.row * hidden;
    Acc* state = s.state + batch * hidden;
    loop(hidden, [=](int64_t unit) {
      Acc saved[kSaved], grads[kGateGrads];
      for (int i = 0; i < kSaved; ++i) saved[i] = gates[i * hidden + unit];
      DecodeSaved<T>(kCell, saved);
      state[unit] += cells_grad[unit];
      CellSlopes<Acc>::Of(kCell, saved)
          .Apply(kCell, later[unit] + (kProjects ? 0 : Acc(y_grad[unit])), state[unit], grads);
      for (int i = 0; i < kGateGrads; ++i) gate_grads[i * hidden + unit] = O(grads[i]);
      for (int gate = 0; gate < GatesOf(kCell); ++gate) {
        operand[gate * hidden + unit] = O(grads[RecurrentGrad(kCell, gate)]);
      }
      if (kProjects) unprojected[unit] = O(saved[3] * CellTanh(saved));
    });
  }
};

template <typename T, typename O>
struct KeepInitialGrad {
  Step<T, O> s;

  template <typename Loop>
  SEQFUSE_HOST_DEVICE void operator()(int64_t batch, const Loop& loop) const {
    const int64_t first = batch * s.output;
    loop(s.lengths[batch] ? s.output : 0,
         [&](int64_t i) { s.h[first + i] = s.product[first + i]; });
  }
};

// A pass's first step, with new buffers. Backward, operands and products swap their widths.
template <typename T, typename O>
Step<T, O> FirstStep(Context& context, const Recurrence<T, O>& r, bool projects, bool backward) {
  using Acc = AccumulatorOf<T>;
  const int64_t rows = r.batch_size, h = rows * r.output, gates = rows * r.GateWidth();
  Step<T, O> s{r, backward ? r.seq_len - 1 : 0, nullptr, nullptr, nullptr, nullptr};
  s.operand = context.Workspace<O>(backward ? gates : h);
  s.product = context.Workspace<Acc>(backward ? h : gates);
  if (projects) s.narrow_operand = context.Workspace<O>(backward ? h : rows * r.hidden);
  if (projects && backward) s.narrow_product = context.Workspace<Acc>(rows * r.hidden);
  return s;
}

template <int kUnits, typename Team, typename T, typename O>
void RunCells(Team& team, const Step<T, O>& s) {
  const int64_t turns = s.hidden / kUnits;
  if (s.narrow_operand) {
    team.ForRows(s.batch_size, turns, StepCells<T, O, Cell::kLstm, true, kUnits>{s});
  } else if (s.cell == Cell::kLstm) {
    team.ForRows(s.batch_size, turns, StepCells<T, O, Cell::kLstm, false, kUnits>{s});
  } else {
    team.ForRows(s.batch_size, turns, StepCells<T, O, Cell::kGru, false, kUnits>{s});
  }
}

// `projection` is null without one.
template <typename Backend, typename T, typename O>
void StepForward(Backend& backend, const Recurrence<T, O>& r, const Matrix& weight_hh,
                 const Matrix* projection, bool has_initial_h) {
  using Acc = AccumulatorOf<T>;
  const int64_t rows = r.batch_size;
  const Step<T, O> first = FirstStep(backend.context, r, projection, /*backward=*/false);
  const View h{{r.h, DTypeOf<Acc>()}, r.output, 0, 1};
  backend.ForRows(rows, r.output, StageMatrix<O>{h, first.operand, r.output});
  const auto weight = backend.Hold(weight_hh.Transposed(), r.seq_len);
  const auto narrow = projection ? backend.Hold(projection->Transposed(), r.seq_len) : weight;
  if (!has_initial_h) backend.context.Fill(first.product, 0, rows * r.GateWidth() * sizeof(Acc));
  backend.ForSteps(r, [&](auto& team) {
    Step<T, O> s = first;
    for (; s.step < r.seq_len; ++s.step) {
      const Matrix operand = Dense(s.operand, rows, r.output);
      if (s.step > 0 || has_initial_h)
        team.Gemm(Dense(s.product, rows, r.GateWidth()), operand, weight);
      r.hidden % Backend::kUnits == 0 ? RunCells<Backend::kUnits>(team, s) : RunCells<1>(team, s);
      if (projection) team.Gemm(operand, Dense(s.narrow_operand, rows, r.hidden), narrow);
    }
    if (projection) team.ForRows(rows, r.output, EmitProjection<T, O>{s});
  });
}

template <typename Backend, typename T, typename O>
void StepBackward(Backend& backend, const Recurrence<T, O>& r, const Matrix& weight_hh,
                  const Matrix* projection, bool has_initial_h) {
  const int64_t rows = r.batch_size;
  const Step<T, O> first = FirstStep(backend.context, r, projection, /*backward=*/true);
  const auto weight = backend.Hold(weight_hh, r.seq_len);
  const auto narrow = projection ? backend.Hold(*projection, r.seq_len) : weight;
  backend.ForSteps(r, [&](auto& team) {
    for (Step<T, O> s = first; s.step >= 0; --s.step) {
      if (projection) {
        team.ForRows(rows, r.output, CollectProjectionGrad<T, O>{s});
        team.Gemm(Dense(s.narrow_product, rows, r.hidden), Dense(s.narrow_operand, rows, r.output),
                  narrow);
        team.ForRows(rows, r.hidden, StepCellsBackward<T, O, Cell::kLstm, true>{s});
      } else if (r.cell == Cell::kLstm) {
        team.ForRows(rows, r.hidden, StepCellsBackward<T, O, Cell::kLstm, false>{s});
      } else {
        team.ForRows(rows, r.hidden, StepCellsBackward<T, O, Cell::kGru, false>{s});
      }
      if (s.step == 0 && !has_initial_h) return;
      team.Gemm(Dense(s.product, rows, r.output), Dense(s.operand, rows, r.GateWidth()), weight);
    }
    team.ForRows(rows, r.output, KeepInitialGrad<T, O>{first});
  });
}

}  // namespace seqfuse::rnn
