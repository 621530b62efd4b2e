"""Subclasses of `paddle.nn.LSTMCell` and `paddle.nn.GRUCell` that run on the one-token kernel."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import initializer

from ...._layers.rnn_stack import WEIGHTS, check_precision, repr_suffix, split_states
from ...._layers.stand_in import StandIn
from ...._layers.toolkit import check_sizes
from ...._paddle import host
from ...._paddle.host import Tensor
from .. import functional


def weights_of(cell: Any) -> list[Tensor | None]:
    """In the order of `WEIGHTS`, and then the projection."""
    projection = cell.weight_ho if getattr(cell, "proj_size", 0) else None
    return [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh, projection]


def keywords_for(weights: list[Tensor | None]) -> dict[str, Tensor | None]:
    """The ops take the projection as `[out, in]`."""
    keywords = dict(zip(WEIGHTS, weights, strict=False))
    if weights[4] is not None:
        keywords["weight_ho"] = weights[4].transpose([1, 0])
    return keywords


def should_save(training: bool) -> bool | None:
    """A static program cannot tell whether a backward pass will be added to it."""
    return None if paddle.in_dynamic_mode() or training else False


@host.public
def _step(
    kind: str,
    x: Tensor,
    states: Any,
    weights: list[Tensor | None],
    precision: str | None,
    training: bool,
) -> list[Tensor]:
    """Returns h, or h and c. To `to_static` it is one op."""
    if kind == "LSTMCell" and host.is_tensor(states) and states.shape[0] == 2:
        states = paddle.unstack(states)
    tensors = [x, *split_states(kind, host.is_tensor, states)]
    rows = {each.shape[0] if len(each.shape) == 2 else None for each in tensors}
    broadcasts = None in rows or (1 in rows and len(rows) > 1)
    precision = precision or host.default_precision("matmul")
    options = {**keywords_for(weights), "precision": precision, "save": should_save(training)}
    return (_broadcast_step if broadcasts else _fused_step)(kind, tensors, options)


def _fused_step(kind: str, tensors: list[Tensor], options: dict[str, Any]) -> list[Tensor]:
    op: Any = functional.fused_gru if kind == "GRUCell" else functional.fused_lstm
    states = dict(zip(("initial_h", "initial_c"), tensors[1:], strict=False))
    return list(op(tensors[0].unsqueeze(1), **states, **options)[1:3])


def _broadcast_step(kind: str, tensors: list[Tensor], options: dict[str, Any]) -> list[Tensor]:
    """Paddle's cells take any leading axes, and broadcast them."""
    with host.without_autocast():
        zeros = sum(paddle.zeros_like(each[..., :1], "float32") for each in tensors)
        rows = [
            (each + paddle.cast(zeros, each.dtype)).reshape([-1, each.shape[-1]])
            for each in tensors
        ]
    finals, leading = _fused_step(kind, rows, options), paddle.shape(zeros)[:-1]
    with host.without_autocast():
        return [h.reshape(paddle.concat([leading, paddle.shape(h)[1:]])) for h in finals]


class _Cell(paddle.nn.RNNCellBase, metaclass=StandIn):  # type: ignore[misc]
    precision: str | None = None  # a converted cell has only this default

    def _create(
        self,
        gates: int,
        sizes: tuple[int, int, int],
        attrs: tuple[Any, ...],
        precision: str | None,
    ) -> None:
        """Makes what Paddle 3's constructor makes. That of Paddle 2.6 has no projection."""
        paddle.nn.RNNCellBase.__init__(self)
        name, (inputs, hidden, projected) = type(self).__name__, sizes
        check_sizes(name, input_size=inputs, hidden_size=hidden)
        check_precision(name, precision)
        if not 0 <= projected < hidden:
            problem = f"must be from 0 to hidden_size - 1 = {hidden - 1}, but is {projected}"
            raise ValueError(f"{name}: proj_size {problem}")
        self.input_size, self.hidden_size, self.precision = inputs, hidden, precision
        self._gate_activation, self._activation = paddle.nn.functional.sigmoid, paddle.tanh

        rows = gates * hidden
        shapes = [[rows, inputs], [rows, projected or hidden], [rows], [rows]]
        parameters = list(zip(WEIGHTS, shapes, attrs, strict=True))
        if projected:
            parameters.append(("weight_ho", [hidden, projected], attrs[1]))
        for key, shape, attr in parameters:
            is_bias, frozen = key.startswith("bias"), attr is False
            start = initializer.Uniform(-(hidden**-0.5), hidden**-0.5)
            if frozen:
                attr, start = None, initializer.Constant(0.0 if is_bias else 1.0)
            setattr(self, key, self.create_parameter(shape, attr, None, is_bias, start))
            if frozen:
                getattr(self, key).stop_gradient = True

    def extra_repr(self) -> str:
        return str(super().extra_repr()) + repr_suffix(self.precision)


class LSTMCell(_Cell, paddle.nn.LSTMCell):  # type: ignore[misc]
    """`paddle.nn.LSTMCell` in one launch, with its arguments, results and checkpoints.

    Args:
        precision: Of the matrix products of float32 tensors on the GPU: "tf32", "fp32" or "bf16".
            By default it follows the TF32 switch of Paddle's matrix products.
    """

    _stands_in_for = paddle.nn.LSTMCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: Any = None,
        weight_hh_attr: Any = None,
        bias_ih_attr: Any = None,
        bias_hh_attr: Any = None,
        proj_size: int = 0,
        name: str | None = None,
        *,
        precision: str | None = None,
    ) -> None:
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        self._create(4, (input_size, hidden_size, proj_size), attrs, precision)
        self.proj_size = proj_size

    @property
    def state_shape(self) -> tuple[tuple[int], tuple[int]]:
        """Of h and c. Paddle's own has them the wrong way round with a projection."""
        return (getattr(self, "proj_size", 0) or self.hidden_size,), (self.hidden_size,)

    def forward(self, inputs: Tensor, states: Any = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Returns `h, (h, c)`."""
        h, c = _step("LSTMCell", inputs, states, weights_of(self), self.precision, self.training)
        return h, (h, c)


class GRUCell(_Cell, paddle.nn.GRUCell):  # type: ignore[misc]
    """`paddle.nn.GRUCell` in one launch. `LSTMCell` describes the added argument."""

    _stands_in_for = paddle.nn.GRUCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: Any = None,
        weight_hh_attr: Any = None,
        bias_ih_attr: Any = None,
        bias_hh_attr: Any = None,
        name: str | None = None,
        *,
        precision: str | None = None,
    ) -> None:
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        self._create(3, (input_size, hidden_size, 0), attrs, precision)

    def forward(self, inputs: Tensor, states: Any = None) -> tuple[Tensor, Tensor]:
        """Returns `h, h`."""
        h = _step("GRUCell", inputs, states, weights_of(self), self.precision, self.training)[0]
        return h, h
