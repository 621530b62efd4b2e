"""What the LSTM and GRU layers of every framework share: checks, and the stack of fused ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._runtime import attributes

Tensor = Any  # the framework's
Weights = Mapping[str, Tensor]  # the fused op's keyword arguments for one layer and direction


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
    concat: Callable[[list[Tensor], int], Tensor]
    stack: Callable[[list[Tensor], int], Tensor]
    select: Callable[[Tensor, int], Tensor]  # along the first axis
    dropout: Callable[[Tensor, float], Tensor]
    call: Callable[..., Sequence[Tensor]]  # an op, with its arguments
    swap_leading: Callable[[Tensor], Tensor]  # swaps the first two of three axes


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
    ) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """Returns y, the final states, and for LSTM_fullc the cells."""
        for state in states:
            if len(state.shape) != 3 or state.shape[0] not in (-1, len(weights)):
                raise ValueError(
                    f"{self.name}: an initial state must be [num_layers * directions = "
                    f"{len(weights)}, batch_size, size], but its shape is {list(state.shape)}"
                )
        options = {
            "sequence_length": lengths,
            "time_major": self.time_major,
            "precision": self.precision,
            "save": save,
        }
        functional = ops.functional
        op = functional.fused_gru if self.name == "GRU" else functional.fused_lstm
        if self.name == "LSTM_fullc":
            options["return_cells"] = True

        results: list[Sequence[Tensor]] = []
        for layer in range(self.num_layers):
            if layer and training and self.dropout:
                x = ops.dropout(x, self.dropout)
            for direction in range(self.directions):
                given = dict(weights[len(results)])
                if training and self.drop_connect:
                    given["weight_hh"] = ops.dropout(given["weight_hh"], self.drop_connect)
                for index, state in enumerate(states):
                    given[("initial_h", "initial_c")[index]] = ops.select(state, len(results))
                results.append(ops.call(op, x, reverse=direction == 1, **given, **options))
            ys = [result[0] for result in results[-self.directions :]]
            x = ys[0] if len(ys) == 1 else ops.concat(ys, -1)

        count = 1 if self.name == "GRU" else 2
        finals = [ops.stack([result[1 + i] for result in results], 0) for i in range(count)]
        if self.name != "LSTM_fullc":
            return x, finals, None
        cells = [result[3] for result in results]
        if not self.time_major:
            cells = [ops.swap_leading(each) for each in cells]
        return x, finals, ops.stack(cells, 1)
