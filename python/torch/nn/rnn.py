"""Drop-ins for `torch.nn.LSTM` and `torch.nn.GRU`.

They do not derive from those, since `torch.compile` refuses to trace their subclasses.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..._attributes import wrong_type
from ..._layers.rnn_stack import Framework, Stack
from .. import _host, functional
from . import _packed


def _stack(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0].unsqueeze(axis) if len(tensors) == 1 else torch.stack(tensors, axis)


def _swap_leading(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)


def _reordered(states: Tensor, order: Tensor | None) -> Tensor:
    """Along the batch, which is the last axis but one."""
    return states if order is None else states.index_select(-2, order)


_TORCH = Framework(
    functional, _host.is_tensor, torch.cat, _stack, torch.nn.functional.dropout, _swap_leading
)


class _Recurrent(torch.nn.Module):
    _kind: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        drop_connect: float = 0.0,
        precision: str = "tf32",
    ) -> None:
        super().__init__()
        if proj_size and self._kind == "GRU":
            raise ValueError(f"GRU: proj_size is for LSTM only, but is {proj_size}")
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.bidirectional, self.bias = num_layers, bidirectional, bias
        self.batch_first, self.precision = batch_first, precision
        self.dropout, self.drop_connect = dropout, drop_connect
        stack = self._settings(time_major=True)
        stack.check()

        self._names: list[dict[str, str]] = []  # for each layer and direction, by the op's name
        for layer, suffix in stack.suffixes():
            shapes = {k: v for k, v in stack.shapes(layer).items() if bias or "bias" not in k}
            if proj_size:
                shapes["weight_ho"] = [proj_size, hidden_size]
            self._names.append({name: name.replace("_ho", "_hr") + suffix for name in shapes})
            for name, shape in shapes.items():
                values = torch.empty(shape, device=device, dtype=dtype)
                self.register_parameter(self._names[-1][name], torch.nn.Parameter(values))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels take the parameters wherever they are."""

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names.values()] for names in self._names]

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"

    def _settings(self, time_major: bool) -> Stack:
        sizes = self.input_size, self.hidden_size, self.num_layers, 2 if self.bidirectional else 1
        options = time_major, self.dropout, self.drop_connect, self.precision
        return Stack(self._kind, *sizes, self.proj_size, *options)

    def _run(self, input: Any, hx: Any, lengths: Tensor | None) -> tuple[Any, list[Tensor], Any]:
        states = self._settings(time_major=True).split_states(_TORCH, hx)
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError(
                    f"{self._kind}: sequence_length must be None with a PackedSequence"
                )
            run = self._run_packed
            # Each batch's lengths would need a graph of their own.
            if torch.compiler.is_compiling():
                run = torch.compiler.disable(run)
            return run(input, states)
        if not isinstance(input, Tensor):
            raise wrong_type(self._kind, "input", "a tensor or a PackedSequence", input)
        if input.dim() != 2:
            return self._run_padded(input, states, lengths, not self.batch_first)
        batched = [state.unsqueeze(1) for state in states]
        y, finals, cells = self._run_padded(input.unsqueeze(1), batched, lengths, True)
        return (
            y.squeeze(1),
            [x.squeeze(1) for x in finals],
            None if cells is None else cells.squeeze(2),
        )

    def _weights(self) -> list[dict[str, Tensor]]:
        return [{key: getattr(self, name) for key, name in each.items()} for each in self._names]

    def _run_padded(
        self, x: Tensor, states: list[Tensor], lengths: Tensor | None, time_major: bool
    ) -> tuple[Tensor, list[Tensor], Any]:
        if isinstance(lengths, Tensor):
            lengths = lengths.to(x.device)
        stack = self._settings(time_major)
        return stack.run(_TORCH, self._weights(), x, states, lengths, self.training)

    def _check_packed(self, packed: PackedSequence, states: list[Tensor]) -> None:
        sizes = packed.batch_sizes
        if not len(sizes) or sizes[-1] < 1 or (sizes.diff() > 0).any():
            raise ValueError(
                f"{self._kind}: a PackedSequence's batch_sizes must be positive and never rise, "
                f"but are {sizes}"
            )
        wanted = [int(sizes.sum()), self.input_size]
        if list(packed.data.shape) != wanted:
            raise ValueError(
                f"{self._kind}: a PackedSequence's data must be [sum(batch_sizes), input_size] = "
                f"{wanted}, but its shape is {list(packed.data.shape)}"
            )
        for state in states:
            if state.dim() != 3 or state.shape[1] != sizes[0]:
                raise ValueError(
                    f"{self._kind}: an initial state must be [num_layers * directions, batch_size "
                    f"= {int(sizes[0])}, size], but its shape is {list(state.shape)}"
                )

    def _run_packed(
        self, packed: PackedSequence, states: list[Tensor]
    ) -> tuple[Any, list[Tensor], Any]:
        self._check_packed(packed, states)
        data, sizes, to_sorted, to_original = packed
        y, finals, cells = self._settings(time_major=True).run(
            _TORCH._replace(functional=_packed.PackedOps(sizes)),
            self._weights(),
            data.unsqueeze(1),
            [_reordered(state, to_sorted) for state in states],
            None,
            self.training,
        )
        return (
            packed._replace(data=y.squeeze(1)),
            [_reordered(state, to_original) for state in finals],
            None if cells is None else _reordered(_packed.padded_cells(cells, sizes), to_original),
        )


class LSTM(_Recurrent):
    """`torch.nn.LSTM` on SeqFuse's kernels, with its arguments, results and checkpoints.

    Args:
        drop_connect: The share of each `weight_hh` that is dropped, once per call in training.
        precision: Of the matrix products of float32 tensors on the GPU: "tf32", "fp32" or "bf16".
    """

    _kind = "LSTM"

    def forward(
        self, input: Any, hx: Any = None, sequence_length: Tensor | None = None
    ) -> tuple[Any, ...]:
        """Returns `y, (h, c)`. `sequence_length` gives ragged rows with no packing."""
        y, states, _ = self._run(input, hx, sequence_length)
        return y, tuple(states)


class LSTM_fullc(LSTM):
    """An `LSTM` that also returns every cell state, which is differentiable."""

    _kind = "LSTM_fullc"

    def forward(
        self, input: Any, hx: Any = None, sequence_length: Tensor | None = None
    ) -> tuple[Any, ...]:
        """Returns `y, (h, c), cells`: `[seq_len, layers * directions, batch_size, hidden_size]`."""
        y, states, cells = self._run(input, hx, sequence_length)
        return y, tuple(states), cells


class GRU(_Recurrent):
    """`torch.nn.GRU` on SeqFuse's kernels. `LSTM` describes the added arguments."""

    _kind = "GRU"

    def forward(
        self, input: Any, hx: Tensor | None = None, sequence_length: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        """Returns `y, h`. `sequence_length` gives ragged rows with no packing."""
        y, states, _ = self._run(input, hx, sequence_length)
        return y, states[0]
