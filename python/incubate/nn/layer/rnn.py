"""Drop-ins for `paddle.nn.LSTM` and `paddle.nn.GRU`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from paddle.nn import initializer

from ...._layers.rnn_stack import Framework, Stack
from ...._paddle import host
from ...._paddle.host import Tensor
from .. import functional

_PADDLE = Framework(
    functional,
    host.is_tensor,
    paddle.concat,
    paddle.stack,
    paddle.nn.functional.dropout,
    lambda tensor: tensor.transpose([1, 0, 2]),
)
_DIRECTIONS = {"forward": 1, "bidirect": 2, "bidirectional": 2}


class _Cell(paddle.nn.Layer):  # type: ignore[misc]
    """Holds one layer and direction's parameters, with the names and shapes of Paddle's cells."""

    def __init__(self, stack: Stack, layer: int, attrs: Mapping[str, Any]) -> None:
        super().__init__(name_scope="gru_cell" if stack.name == "GRU" else "lstm_cell")
        shapes = stack.shapes(layer)
        if stack.proj_size:
            shapes["weight_ho"] = [stack.hidden_size, stack.proj_size]
        bound = stack.hidden_size**-0.5
        for name, shape in shapes.items():
            attr, is_bias = attrs.get(name, attrs["weight_hh"]), name.startswith("bias")
            if attr is not False:
                start = initializer.Uniform(-bound, bound)
                parameter = self.create_parameter(shape, attr, None, is_bias, start)
            elif is_bias and paddle.__version__.startswith("2."):
                parameter = None
            else:  # Paddle 3 keeps a frozen constant, which its checkpoints hold
                start = initializer.Constant(0.0 if is_bias else 1.0)
                parameter = self.create_parameter(shape, None, None, is_bias, start)
                parameter.stop_gradient = True
            setattr(self, name, parameter)

    def weights(self) -> dict[str, Tensor]:
        weights = {
            name: getattr(self, name) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        }
        if hasattr(self, "weight_ho"):
            weights["weight_ho"] = self.weight_ho.transpose([1, 0])
        return weights


class _Recurrent(paddle.nn.LayerList):  # type: ignore[misc]
    _kind: str

    def __init__(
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
        precision: str,
    ) -> None:
        super().__init__()
        if direction not in _DIRECTIONS:
            raise ValueError(
                f"{self._kind}: direction must be one of {list(_DIRECTIONS)}, but is {direction!r}"
            )
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.num_directions = num_layers, _DIRECTIONS[direction]
        self.time_major, self.precision = time_major, precision
        self.dropout, self.drop_connect = dropout, drop_connect
        stack = self._stack()
        stack.check()

        by_name = dict(zip(stack.shapes(0), attrs, strict=True))
        for layer in range(num_layers):
            self.append(paddle.nn.Layer())
            for name in self._cell_names():
                self[layer].add_sublayer(name, _Cell(stack, layer, by_name))
        # As in Paddle, each parameter has a flat key too.
        for (_, suffix), cell in zip(stack.suffixes(), self._cells(), strict=True):
            for name, attr in by_name.items():
                if attr is not False or name.startswith("weight"):
                    setattr(self, name + suffix, getattr(cell, name))

    def _stack(self) -> Stack:
        sizes = self.input_size, self.hidden_size, self.num_layers, self.num_directions
        options = self.time_major, self.dropout, self.drop_connect, self.precision
        return Stack(self._kind, *sizes, self.proj_size, *options)

    def _cell_names(self) -> list[str]:
        return ["cell"] if self.num_directions == 1 else ["cell_fw", "cell_bw"]

    def _cells(self) -> list[_Cell]:
        return [getattr(layer, name) for layer in self for name in self._cell_names()]

    def _run(self, inputs: Tensor, initial_states: Any, sequence_length: Tensor | None) -> Any:
        stack = self._stack()
        states = stack.split_states(_PADDLE, initial_states)
        weights = [cell.weights() for cell in self._cells()]
        # A static program cannot tell whether a backward pass will be added to it.
        save = None if paddle.in_dynamic_mode() or self.training else False
        return stack.run(_PADDLE, weights, inputs, states, sequence_length, self.training, save)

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
        return f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}"


class LSTM(_Recurrent):
    """`paddle.nn.LSTM` on SeqFuse's kernels, with its arguments, results and checkpoints.

    Args:
        drop_connect: The share of each `weight_hh` that is dropped, once per call in training.
        precision: Of the matrix products of float32 tensors on the GPU: "tf32", "fp32" or "bf16".
    """

    _kind = "LSTM"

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
        precision: str = "tf32",
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        super().__init__(
            *sizes, direction, time_major, dropout, attrs, proj_size, drop_connect, precision
        )

    def forward(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: Tensor | None = None
    ) -> tuple[Any, ...]:
        """Returns `y, (h, c)`."""
        y, states, _ = self._run(inputs, initial_states, sequence_length)
        return y, tuple(states)


class LSTM_fullc(LSTM):
    """An `LSTM` that also returns every cell state, which is differentiable."""

    _kind = "LSTM_fullc"

    def forward(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: Tensor | None = None
    ) -> tuple[Any, ...]:
        """Returns `y, (h, c), cells`: `[seq_len, layers * directions, batch_size, hidden_size]`."""
        y, states, cells = self._run(inputs, initial_states, sequence_length)
        return y, tuple(states), cells


class GRU(_Recurrent):
    """`paddle.nn.GRU` on SeqFuse's kernels. `LSTM` describes the added arguments."""

    _kind = "GRU"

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
        precision: str = "tf32",
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        super().__init__(*sizes, direction, time_major, dropout, attrs, 0, drop_connect, precision)

    def forward(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns `y, h`."""
        y, states, _ = self._run(inputs, initial_states, sequence_length)
        return y, states[0]
