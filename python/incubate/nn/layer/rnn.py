"""Subclasses of `paddle.nn.LSTM` and `paddle.nn.GRU` that run on SeqFuse's kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.nn.layer.rnn import RNNBase

from ...._layers.rnn_padding import RowOps
from ...._layers.rnn_stack import WEIGHTS, Stack, TensorOps, repr_suffix, split_states
from ...._layers.stand_in import StandIn
from ...._paddle import host
from ...._paddle.host import Tensor
from .. import functional
from .cells import GRUCell, LSTMCell, keywords_for, should_save, weights_of


def _stack(tensors: list[Tensor], axis: int) -> Tensor:
    with host.without_autocast():  # which would round a float32 state
        return paddle.stack(tensors, axis)


def _cut(tensor: Tensor, start: int, stop: int) -> Tensor:
    with host.without_autocast():
        return tensor[start:stop]


def _concat(tensors: list[Tensor], axis: int) -> Tensor:
    with host.without_autocast():
        return paddle.concat([each.astype(tensors[0].dtype) for each in tensors], axis)


def _swap_leading(tensor: Tensor) -> Tensor:
    with host.without_autocast():
        return tensor.transpose([1, 0, 2])


def _take(tensor: Tensor, rows: NDArray[np.int64]) -> Tensor:
    with host.without_autocast():
        return paddle.gather(tensor, paddle.to_tensor(rows, place=tensor.place))


def _put(tensor: Tensor, rows: NDArray[np.int64], count: int) -> Tensor:
    with host.without_autocast():
        zeros = paddle.zeros([count, *tensor.shape[1:]], tensor.dtype)
        return paddle.scatter(zeros, paddle.to_tensor(rows, place=tensor.place), tensor)


def _read_lengths(x: Tensor, lengths: Any) -> tuple[NDArray[np.int64], bool] | None:
    """A static program must serve other lengths too. Paddle's CPU cannot gather half types."""
    if not (paddle.in_dynamic_mode() and host.is_tensor(lengths) and host.is_tensor(x)):
        return None
    if not (lengths.place.is_cpu_place() or lengths.place.is_cuda_pinned_place()):
        return None
    on_gpu = x.place.is_gpu_place()
    if host.is_capturing(x) or (not on_gpu and (host.is_half(x) or host.autocasting())):
        return None
    return lengths.numpy(), on_gpu


_PADDLE = TensorOps(
    functional,
    RowOps(_take, _put, _swap_leading, _concat),
    _stack,
    _cut,
    paddle.nn.functional.dropout,
    lambda op, *arguments, **options: op(*arguments, **options),
    _read_lengths,
)
_DIRECTIONS = {"forward": 1, "bidirect": 2, "bidirectional": 2}


@host.public
def _run_stack(
    settings: tuple[Any, ...],
    weights: list[list[Tensor | None]],
    x: Tensor,
    initial_states: Any,
    lengths: Any,
    training: bool,
) -> list[Tensor]:
    """Returns y, the final states, and for LSTM_fullc the cells. To `to_static` it is one op."""
    stack = Stack(*settings)
    states = split_states(stack.name, host.is_tensor, initial_states)
    if host.is_tensor(lengths) and list(lengths.shape[1:]) == [1]:
        lengths = lengths.squeeze(1)
    given = [list(keywords_for(each).values()) for each in weights]
    y, finals, cells = stack.run(
        _PADDLE, given, x, states, lengths, training, should_save(training)
    )
    return [y, *finals] if cells is None else [y, *finals, cells]


class _Recurrent(RNNBase, metaclass=StandIn):  # type: ignore[misc]
    _kind: str
    # A converted layer has only these defaults.
    drop_connect: float = 0.0
    precision: str | None = None
    _is_converted, _lacks_a_bias = True, False

    def _create(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        direction: str,
        time_major: bool,
        dropout: float,
        attrs: tuple[Any, ...],
        proj_size: int,
        drop_connect: float,
        precision: str | None,
    ) -> None:
        """Makes what Paddle's constructor makes, which fails on a missing bias or a projection."""
        paddle.nn.LayerList.__init__(self)
        if direction not in _DIRECTIONS:
            raise ValueError(
                f"{self._kind}: direction must be one of {list(_DIRECTIONS)}, but is {direction!r}"
            )
        self.mode, self.state_components = ("GRU", 1) if self._kind == "GRU" else ("LSTM", 2)
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.num_directions = num_layers, _DIRECTIONS[direction]
        self.time_major, self.precision, self._is_converted = time_major, precision, False
        self.dropout, self.drop_connect = dropout, drop_connect
        self.could_use_cudnn = not proj_size
        self._lacks_a_bias = attrs[2] is False or attrs[3] is False
        Stack(*self._settings()).check()

        def cell(inputs: int) -> paddle.nn.Layer:
            if self._kind == "GRU":
                return GRUCell(inputs, hidden_size, *attrs)
            return LSTMCell(inputs, hidden_size, *attrs, proj_size=proj_size)  # type: ignore[misc]

        for layer in range(num_layers):
            inputs = self.num_directions * (proj_size or hidden_size) if layer else input_size
            if self.num_directions == 1:
                self.append(paddle.nn.RNN(cell(inputs), False, time_major))
            else:
                self.append(paddle.nn.BiRNN(cell(inputs), cell(inputs), time_major))
        # As in Paddle, each parameter has a flat key too.
        for suffix, each in zip(self._suffixes(), self._cells(), strict=True):
            for name, attr in zip(WEIGHTS, attrs, strict=True):
                if attr is not False or name.startswith("weight"):
                    setattr(self, name + suffix, getattr(each, name))

    def _settings(self) -> tuple[Any, ...]:
        """The fields of `Stack`."""
        sizes = self.input_size, self.hidden_size, self.num_layers, self.num_directions
        options = bool(self.time_major), self.dropout, self.drop_connect, self.precision
        return self._kind, *sizes, getattr(self, "proj_size", 0), *options

    def _suffixes(self) -> list[str]:
        """Of the flat keys, for each layer and direction."""
        ends = ["", "_reverse"][: self.num_directions]
        return ["_l" + str(layer) + end for layer in range(self.num_layers) for end in ends]

    def _cells(self) -> list[paddle.nn.Layer]:
        names = ["cell"] if self.num_directions == 1 else ["cell_fw", "cell_bw"]
        layers = [getattr(self, str(layer)) for layer in range(self.num_layers)]
        return [getattr(layer, name) for layer in layers for name in names]

    def _weights(self) -> list[list[Tensor | None]]:
        """As in Paddle, the flat keys count where it would use cuDNN, and else the cells' keys."""
        if self._lacks_a_bias or not self.could_use_cudnn:
            return [weights_of(cell) for cell in self._cells()]
        return [
            [*[getattr(self, name + end) for name in WEIGHTS], None] for end in self._suffixes()
        ]

    def _calls_its_cells(self, lengths: Tensor | None) -> bool:
        """Where Paddle's layer would, if a program can tell.

        It then runs the cells' hooks, and leaves their outputs in the padding.
        """
        if self.could_use_cudnn or self._kind == "LSTM_fullc" or self.drop_connect:
            return False
        if host.is_tensor(lengths):  # Paddle's default tracer stops at a tensor's `is None`
            return self._is_converted
        return (
            sum([len(x._forward_pre_hooks) + len(x._forward_post_hooks) for x in self._cells()]) > 0
        )

    def _run(self, inputs: Tensor, initial_states: Any, lengths: Tensor | None) -> list[Tensor]:
        if self._calls_its_cells(lengths):
            return list(
                paddle.utils.flatten(RNNBase.forward(self, inputs, initial_states, lengths))
            )
        return _run_stack(
            self._settings(), self._weights(), inputs, initial_states, lengths, self.training
        )

    def set_state_dict(
        self, state_dict: Mapping[str, Any], use_structured_name: bool = True
    ) -> Any:
        """Takes each tensor by its cell's key, or failing that by its flat key.

        With a projection or a missing bias, Paddle's own flat keys name the wrong tensors.
        """
        resolved = dict(state_dict)
        keys: dict[int, list[str]] = {}
        for key, parameter in self.state_dict().items() if use_structured_name else ():
            keys.setdefault(id(parameter), []).append(key)
        for aliases in keys.values():  # the flat key comes first
            if present := [key for key in aliases if key in state_dict]:
                resolved.update(dict.fromkeys(aliases, state_dict[present[-1]]))
        return super().set_state_dict(resolved, use_structured_name)

    set_dict = load_dict = set_state_dict

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels take the parameters wherever they are."""

    def extra_repr(self) -> str:
        return str(super().extra_repr()) + repr_suffix(self.precision, self.drop_connect)


class LSTM(_Recurrent, paddle.nn.LSTM):  # type: ignore[misc]
    """`paddle.nn.LSTM` on SeqFuse's kernels, with its arguments, results and checkpoints.

    Args:
        drop_connect: The share of each `weight_hh` that is dropped, once per call in training.
        precision: Of the matrix products of float32 tensors on the GPU: "tf32", "fp32" or "bf16".
            By default it follows cuDNN's TF32 switch.
    """

    _kind, _stands_in_for = "LSTM", paddle.nn.LSTM

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: Any = None,
        weight_hh_attr: Any = None,
        bias_ih_attr: Any = None,
        bias_hh_attr: Any = None,
        proj_size: int = 0,
        name: str | None = None,
        drop_connect: float = 0.0,
        precision: str | None = None,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        self._create(
            *sizes, direction, time_major, dropout, attrs, proj_size, drop_connect, precision
        )

    def forward(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: Tensor | None = None
    ) -> tuple[Any, ...]:
        """Returns `y, (h, c)`."""
        y, h, c = self._run(inputs, initial_states, sequence_length)
        return y, (h, c)


class LSTM_fullc(LSTM):
    """An `LSTM` that also returns every cell state, which is differentiable."""

    _kind = "LSTM_fullc"

    def forward(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: Tensor | None = None
    ) -> tuple[Any, ...]:
        """Returns `y, (h, c), cells`: `[seq_len, layers * directions, batch_size, hidden_size]`."""
        y, h, c, cells = self._run(inputs, initial_states, sequence_length)
        return y, (h, c), cells


class GRU(_Recurrent, paddle.nn.GRU):  # type: ignore[misc]
    """`paddle.nn.GRU` on SeqFuse's kernels. `LSTM` describes the added arguments."""

    _kind, _stands_in_for = "GRU", paddle.nn.GRU

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: Any = None,
        weight_hh_attr: Any = None,
        bias_ih_attr: Any = None,
        bias_hh_attr: Any = None,
        name: str | None = None,
        drop_connect: float = 0.0,
        precision: str | None = None,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        self._create(*sizes, direction, time_major, dropout, attrs, 0, drop_connect, precision)

    def forward(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns `y, h`."""
        y, h = self._run(inputs, initial_states, sequence_length)
        return y, h
