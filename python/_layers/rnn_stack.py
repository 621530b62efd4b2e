"""What the LSTM and GRU layers of every framework share: checks, and the stack of fused ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._runtime import attributes
from .rnn_padding import Results, RowOps, repays_packing, run_packed

Tensor = Any  # the framework's
Weights = Sequence[Tensor | None]  # of one layer and direction, as fused_rnn_stack takes them

WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")  # all but the projection


def check_precision(layer: str, precision: object) -> None:
    if precision not in (None, "tf32", "fp32", "bf16"):
        wanted = "None, 'tf32', 'fp32' or 'bf16'"
        raise ValueError(f"{layer}: precision must be {wanted}, but is {precision!r}")


def repr_suffix(precision: str | None, drop_connect: float = 0) -> str:
    """What a layer's `repr` has beyond the framework's."""
    dropping = f", drop_connect={drop_connect}" if drop_connect else ""
    return dropping + (f", precision={precision!r}" if precision else "")


def split_states(layer: str, is_tensor: Callable[[object], bool], states: Any) -> list[Tensor]:
    """h, or h and c, as a list; empty for None."""
    if states is None:
        return []
    parts = list(states) if isinstance(states, (tuple, list)) else [states]
    count, wanted = (1, "a tensor") if "GRU" in layer else (2, "a pair of tensors (h, c)")
    if len(parts) != count or not all(is_tensor(part) for part in parts):
        raise attributes.wrong_type(layer, "the initial state", wanted, states)
    return parts


class TensorOps(NamedTuple):
    functional: Any  # SeqFuse's
    rows: RowOps
    stack: Callable[[list[Tensor], int], Tensor]
    cut: Callable[[Tensor, int, int], Tensor]  # a range of the first axis
    dropout: Callable[[Tensor, float], Tensor]
    call: Callable[..., Sequence[Tensor]]  # an op, with its arguments
    # For x and its lengths: their values if that needs no wait, and whether x is on a GPU.
    read_lengths: Callable[[Tensor, Any], tuple[NDArray[np.int64], bool] | None]


class Stack(NamedTuple):
    """A layer's settings. It is made for each call, so that changes to the layer take effect."""

    name: str  # "GRU", "LSTM" or "LSTM_fullc"
    input_size: int
    hidden_size: int
    num_layers: int
    directions: int
    proj_size: int
    time_major: bool
    dropout: float
    drop_connect: float
    precision: str | None

    def check(self) -> None:
        for field, least in (
            ("input_size", 1),
            ("hidden_size", 1),
            ("num_layers", 1),
            ("proj_size", 0),
        ):
            if (size := attributes.as_int(self.name, field, getattr(self, field))) < least:
                raise ValueError(f"{self.name}: {field} must be at least {least}, but is {size}")
        if self.proj_size >= self.hidden_size:
            raise ValueError(
                f"{self.name}: proj_size must be below hidden_size = {self.hidden_size}, "
                f"but is {self.proj_size}"
            )
        for field in ("dropout", "drop_connect"):
            if not 0 <= (rate := attributes.as_float(self.name, field, getattr(self, field))) <= 1:
                raise ValueError(f"{self.name}: {field} must be from 0 to 1, but is {rate}")
        check_precision(self.name, self.precision)

    def run(
        self,
        ops: TensorOps,
        weights: Sequence[Weights],
        x: Tensor,
        states: list[Tensor],
        lengths: Tensor | None,
        training: bool,
        save: bool | None = None,
    ) -> Results:
        """Returns y, the final states, and for LSTM_fullc the cells."""
        for state in states:
            if len(state.shape) != 3 or state.shape[0] not in (-1, len(weights)):
                raise ValueError(
                    f"{self.name}: an initial state must be [num_layers * directions = "
                    f"{len(weights)}, batch_size, size], but its shape is {list(state.shape)}"
                )

        if (values := self._lengths_to_pack(ops, x, states, lengths)) is None:
            y, finals, cells = self._run_layers(ops, weights, x, states, lengths, training, save)
        else:

            def run(tokens: Tensor, initial: list[Tensor], packing: list[int]) -> Results:
                packed = ops.functional.rnn.Packing(packing)
                return self._run_layers(ops, weights, tokens, initial, packed, training, save)

            y, finals, cells = run_packed(ops.rows, run, x, states, values, self.time_major)
        if cells is None:
            return y, finals, None
        if not self.time_major:
            cells = ops.rows.swap_leading(cells)
        size = self.hidden_size
        each = [cells[:, :, index * size : (index + 1) * size] for index in range(len(weights))]
        return y, finals, ops.stack(each, 1)

    def _lengths_to_pack(
        self, ops: TensorOps, x: Tensor, states: list[Tensor], lengths: Any
    ) -> NDArray[np.int64] | None:
        if lengths is None or not (read := ops.read_lengths(x, lengths)) or len(x.shape) != 3:
            return None
        shape = x.shape[:2][:: -1 if self.time_major else 1]
        if any(state.shape[1] != shape[0] for state in states):
            return None
        width = (3 if self.name == "GRU" else 4) * self.hidden_size
        work = self.num_layers * self.directions * width * (self.input_size + self.hidden_size)
        return read[0] if repays_packing(read[0], shape, work, read[1]) else None

    def _run_layers(
        self,
        ops: TensorOps,
        weights: Sequence[Weights],
        x: Tensor,
        states: list[Tensor],
        lengths: Any,
        training: bool,
        save: bool | None,
    ) -> Results:
        """The framework draws the dropout between two layers, so that each is then a call."""
        drops = training and self.dropout
        at_once = self.directions if drops else ops.functional.rnn.MOST_WEIGHTS
        results: list[Sequence[Tensor]] = []
        for first in range(0, len(weights), at_once):
            own, initial = weights[first : first + at_once], states
            if first and drops:
                x = ops.dropout(x, self.dropout)
            if training and self.drop_connect:
                own = [(w[0], ops.dropout(w[1], self.drop_connect), *w[2:]) for w in own]
            if len(own) < len(weights):
                initial = [ops.cut(state, first, first + len(own)) for state in states]
            results.append(
                ops.call(
                    ops.functional.fused_rnn_stack,
                    x,
                    own,
                    *initial,
                    cell="gru" if self.name == "GRU" else "lstm",
                    bidirectional=self.directions == 2,
                    sequence_length=lengths,
                    time_major=self.time_major,
                    precision=self.precision,
                    return_cells=self.name == "LSTM_fullc",
                    save=save,
                )
            )
            x = results[-1][0]

        def joined(index: int, axis: int) -> Tensor:
            parts = [result[index] for result in results]
            return parts[0] if len(parts) == 1 else ops.rows.concat(parts, axis)

        finals = [joined(1, 0)] if self.name == "GRU" else [joined(1, 0), joined(2, 0)]
        return x, finals, joined(3, 2) if self.name == "LSTM_fullc" else None
