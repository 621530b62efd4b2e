"""Subclasses of `torch.nn.LSTM` and `torch.nn.GRU` that run on SeqFuse's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..._layers.rnn_padding import RowOps
from ..._layers.rnn_stack import Stack, TensorOps, Weights, repr_suffix, split_states
from ..._layers.stand_in import StandIn
from ..._runtime.attributes import cannot_capture, wrong_type
from .. import _host, functional
from . import _drop_in, _packed
from ._script import ScriptedGRU, ScriptedLSTM, reordered


def _call(op: Any, x: Tensor, *arguments: Any, **options: Any) -> Any:
    lengths = options["sequence_length"]
    if isinstance(lengths, Tensor) and lengths.device != x.device:
        options["sequence_length"] = lengths.to(x.device)
    return _drop_in.twice_differentiable(op(x, *arguments, **options))


def _take(tensor: Tensor, rows: NDArray[np.int64]) -> Tensor:
    return tensor.index_select(0, torch.from_numpy(rows).to(tensor.device, non_blocking=True))


def _put(tensor: Tensor, rows: NDArray[np.int64], count: int) -> Tensor:
    indices = torch.from_numpy(rows).to(tensor.device, non_blocking=True)
    return tensor.new_zeros(count, *tensor.shape[1:]).index_copy_(0, indices, tensor)


def _read_lengths(x: Tensor, lengths: Any) -> tuple[NDArray[np.int64], bool] | None:
    """A compiled or traced graph must serve other lengths too."""
    if torch.compiler.is_compiling() or _host.is_tracing() or _host.is_transformed():
        return None
    is_plain = type(lengths) is Tensor and lengths.is_cpu and not lengths.is_floating_point()
    return (lengths.numpy(), x.is_cuda) if is_plain and type(x) is Tensor else None


_TORCH = TensorOps(
    functional,
    RowOps(_take, _put, lambda tensor: tensor.transpose(0, 1).contiguous(), torch.cat),
    torch.stack,
    lambda tensor, start, stop: tensor[start:stop],
    torch.nn.functional.dropout,
    _call,
    _read_lengths,
)


class _Recurrent(torch.nn.RNNBase, metaclass=StandIn):
    _kind = ""
    # A converted layer has only these defaults.
    drop_connect = 0.0
    precision = None

    def __init__(
        self, *args: Any, drop_connect: float = 0.0, precision: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.drop_connect, self.precision = drop_connect, precision
        self._settings(time_major=True).check()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_names" in state:  # version 0.1 pickled it
            names = [list(each.values()) for each in state.pop("_names")]
            flat = [name for each in names for name in each]
            weights = [state["_parameters"].get(name) for name in flat]
            state.update(_all_weights=names, _flat_weights_names=flat, _flat_weights=weights)
            state.update(mode=self._kind.removesuffix("_fullc"), dropout=float(state["dropout"]))
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels take the parameters wherever they are."""

    def extra_repr(self) -> str:
        return super().extra_repr() + repr_suffix(self.precision, self.drop_connect)

    def _settings(self, time_major: bool) -> Stack:
        sizes = self.input_size, self.hidden_size, self.num_layers, 2 if self.bidirectional else 1
        options = time_major, self.dropout, self.drop_connect, self.precision
        return Stack(self._kind, *sizes, self.proj_size, *options)

    def _forward(self, input: Any, hx: Any, lengths: Tensor | None) -> Any:
        if isinstance(self, torch.jit.ScriptModule):  # which has copied `forward`
            return (
                self._script_padded(input, hx)
                if _host.is_tensor(input)
                else self._script_packed(input, hx)
            )
        if isinstance(input, torch.fx.Proxy):
            return _drop_in.as_one_node(self, input, hx, lengths)
        if not isinstance(input, (Tensor, PackedSequence)):
            raise wrong_type(self._kind, "input", "a tensor or a PackedSequence", input)
        if lengths is None and self._is_for_pytorch(input):
            return super().forward(input, hx)
        states = split_states(self._kind, _host.is_tensor, hx)
        try:
            y, finals, cells = self._run(input, states, lengths)
        except (ValueError, TypeError) as error:
            raise _drop_in.InputError(str(error)) from None
        if self._kind == "GRU":
            return y, finals[0]
        return (y, tuple(finals)) if cells is None else (y, tuple(finals), cells)

    def _is_for_pytorch(self, input: Tensor | PackedSequence) -> bool:
        """That includes input without axes or steps, which PyTorch refuses in its own words."""
        if self._kind == "LSTM_fullc" or (self.training and self.drop_connect):
            return False
        if isinstance(input, PackedSequence):
            return _drop_in.is_for_pytorch(input.data)
        if _drop_in.is_for_pytorch(input) or input.dim() not in (2, 3):
            return True
        return input.shape[-2 if self.batch_first else 0] == 0

    def _run(
        self, input: Any, states: list[Tensor], lengths: Tensor | None
    ) -> tuple[Any, list[Tensor], Any]:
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
        if input.dim() != 2:
            return self._run_padded(input, states, lengths, not self.batch_first)
        batched = [state.unsqueeze(1) for state in states]
        y, finals, cells = self._run_padded(input.unsqueeze(1), batched, lengths, True)
        return (
            y.squeeze(1),
            [x.squeeze(1) for x in finals],
            None if cells is None else cells.squeeze(2),
        )

    def _weights(self) -> Sequence[Weights]:
        """A reparametrisation or a hook may have replaced any of them since the last call."""
        if torch.compiler.is_compiling():
            flat = [getattr(self, name) for name in self._flat_weights_names]
        else:
            self._update_flat_weights()
            flat = self._flat_weights
        count = len(self._all_weights[0])
        groups = [flat[first : first + count] for first in range(0, len(flat), count)]
        return groups if self.bias else [[*each[:2], None, None, *each[2:]] for each in groups]

    def _run_padded(
        self, x: Tensor, states: list[Tensor], lengths: Any, time_major: bool
    ) -> tuple[Tensor, list[Tensor], Any]:
        if isinstance(lengths, Tensor) and lengths.device != x.device and _host.is_capturing(x):
            raise cannot_capture(self._kind, "sequence_length")
        stack = self._settings(time_major)
        return stack.run(_TORCH, self._weights(), x, states, lengths, self.training)

    def _run_packed(
        self, packed: PackedSequence, states: list[Tensor]
    ) -> tuple[Any, list[Tensor], Any]:
        """The ops take the tokens as they lie, as one row, and the states in sorted order."""
        _packed.check(self._kind, packed, self.input_size, states)
        data, sizes, to_sorted, to_original = packed
        states = [reordered(state, to_sorted) for state in states]
        y, finals, cells = self._run_padded(data.unsqueeze(1), states, _packed.packing(sizes), True)
        return (
            packed._replace(data=y.squeeze(1)),
            [reordered(state, to_original) for state in finals],
            None if cells is None else reordered(_packed.padded_cells(cells, sizes), to_original),
        )


_drop_in.let_dynamo_trace(_Recurrent)


class LSTM(_Recurrent, ScriptedLSTM, torch.nn.LSTM):
    """`torch.nn.LSTM` on SeqFuse's kernels, with its arguments, results and checkpoints.

    Args:
        drop_connect: The share of each `weight_hh` that is dropped, once per call in training.
        precision: Of the matrix products of float32 tensors on the GPU: "tf32", "fp32" or "bf16".
            By default it follows cuDNN's TF32 switch.
    """

    _kind, _stands_in_for = "LSTM", torch.nn.LSTM

    @torch.jit.ignore  # type: ignore[untyped-decorator]
    def forward(self, input: Any, hx: Any = None, sequence_length: Tensor | None = None) -> Any:
        """Returns `y, (h, c)`. `sequence_length` gives ragged rows with no packing."""
        return _Recurrent._forward(self, input, hx, sequence_length)


class LSTM_fullc(LSTM):
    """An `LSTM` that also returns every cell state, which is differentiable."""

    _kind = "LSTM_fullc"
    __overloads__ = {}  # noqa: RUF012  (TorchScript has no such op)

    def forward(self, input: Any, hx: Any = None, sequence_length: Tensor | None = None) -> Any:
        """Returns `y, (h, c), cells`: `[seq_len, layers * directions, batch_size, hidden_size]`."""
        return _Recurrent._forward(self, input, hx, sequence_length)


class GRU(_Recurrent, ScriptedGRU, torch.nn.GRU):
    """`torch.nn.GRU` on SeqFuse's kernels. `LSTM` describes the added arguments."""

    _kind, _stands_in_for = "GRU", torch.nn.GRU

    @torch.jit.ignore  # type: ignore[untyped-decorator]
    def forward(self, input: Any, hx: Any = None, sequence_length: Tensor | None = None) -> Any:
        """Returns `y, h`. `sequence_length` gives ragged rows with no packing."""
        return _Recurrent._forward(self, input, hx, sequence_length)
