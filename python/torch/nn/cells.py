"""Subclasses of `torch.nn.LSTMCell` and `torch.nn.GRUCell` that run on the one-token kernel.

TorchScript compiles their `forward`, so its annotations are no strings.
"""

from typing import Any

import torch
from torch import Tensor

from ..._layers.rnn_stack import check_precision, repr_suffix, split_states
from ..._layers.stand_in import StandIn, original_of
from .. import _host, functional
from . import _drop_in
from ._script import ScriptedCell


class _Cell(ScriptedCell, metaclass=StandIn):
    _kind = ""
    precision = None  # a converted cell has only this default

    def __init__(self, *args: Any, precision: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_precision(self._kind, precision)
        self.precision = precision

    def __setattr__(self, name: str, value: Any) -> None:
        """PyTorch's quantisers mark the cells that they will replace, and take only their own."""
        super().__setattr__(name, value)
        if name == "qconfig" and value is not None and (original := original_of(type(self))):
            self.__class__ = original

    def extra_repr(self) -> str:
        return super().extra_repr() + repr_suffix(self.precision)

    def _forward(self, input: Any, hx: Any) -> Any:
        if isinstance(input, torch.fx.Proxy):
            return _drop_in.as_one_node(self, input, hx)
        if _drop_in.is_for_pytorch(input) or input.dim() not in (1, 2) or not self.hidden_size:
            return super().forward(input, hx)
        states, batched = split_states(self._kind, _host.is_tensor, hx), input.dim() == 2
        if not batched:
            input, states = input[None], [state[None] for state in states]
        op: Any = functional.fused_gru if self._kind == "GRUCell" else functional.fused_lstm
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        precision = self.precision or _host.default_precision("matmul")
        try:
            outputs = op(input.unsqueeze(1), *weights, *states, precision=precision)
        except (ValueError, TypeError) as error:
            raise _drop_in.InputError(str(error)) from None
        finals = _drop_in.twice_differentiable(outputs)[1:3]
        finals = finals if batched else [state[0] for state in finals]
        return finals[0] if self._kind == "GRUCell" else tuple(finals)


class LSTMCell(_Cell, torch.nn.LSTMCell):
    """`torch.nn.LSTMCell` in one launch, with its arguments, results and checkpoints.

    Args:
        precision: Of the matrix products of float32 tensors on the GPU: "tf32", "fp32" or "bf16".
            By default it follows the TF32 switch of PyTorch's matrix products.
    """

    _kind, _stands_in_for = "LSTMCell", torch.nn.LSTMCell

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns `h, c`."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            h, c = self._script(input, [] if hx is None else list(hx))
            return h, c
        else:
            return self._forward(input, hx)  # type: ignore[no-any-return]


class GRUCell(_Cell, torch.nn.GRUCell):
    """`torch.nn.GRUCell` in one launch. `LSTMCell` describes the added argument."""

    _kind, _stands_in_for = "GRUCell", torch.nn.GRUCell

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """Returns h."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._script(input, [] if hx is None else [hx])[0]
        else:
            return self._forward(input, hx)  # type: ignore[no-any-return]
