"""What the Mamba and gated delta layers have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._runtime import attributes
from . import serving
from .toolkit import Constant, Factory, Init, Tensor, Toolkit, Uniform

State = tuple[Tensor, Tensor]  # the convolution's, and the scan's
_WIDEST_CONVOLUTION = 8


def linear(factory: Factory, inputs: int, outputs: int, bias: bool = False) -> Any:
    bound = inputs**-0.5
    weight = Uniform((outputs, inputs), bound)
    return factory.linear(weight, Uniform((outputs,), bound) if bias else None)


def log_rates(heads: int, least: float = 1, most: float = 16) -> NDArray[np.float64]:
    """The heads' first rates of decay lie evenly from least to most."""
    return np.log(np.linspace(least, most, 2 * heads + 1)[1::2])


def dt_bias(
    count: int, least: float = 0.001, most: float = 0.1, floor: float = 0.0
) -> NDArray[np.float64]:
    """Its softplus lies evenly on a log scale from least to most, but not below floor."""
    dt: NDArray[np.float64] = np.maximum(np.geomspace(least, most, 2 * count + 1)[1::2], floor)
    return dt + np.log(-np.expm1(-dt))


def check_dt_range(layer: str, dt_min: float, dt_max: float) -> None:
    if not 0 < dt_min <= dt_max:
        raise ValueError(f"{layer}: dt_min must be above 0 and at most dt_max, but is {dt_min}")


def check_width(layer: str, name: str, width: int) -> None:
    if not 1 <= attributes.as_int(layer, name, width) <= _WIDEST_CONVOLUTION:
        raise ValueError(f"{layer}: {name} must be 1 to {_WIDEST_CONVOLUTION}, but is {width}")


def states_of(layer: str, state: Sequence[Tensor] | None) -> State:
    if isinstance(state, (tuple, list)) and len(state) == 2:
        return state[0], state[1]
    if state is not None:
        raise attributes.wrong_type(layer, "state", "a pair of tensors", state)
    return None, None


class ShortConvolution:
    """A causal depthwise convolution and SiLU. Its weight has the shape of a `Conv1d`'s."""

    _kit: Toolkit

    def __init__(
        self,
        channels: int,
        width: int,
        bias: Init | None,
        factory: Factory,
        bound: float | None = None,
    ) -> None:
        super().__init__()
        self.channels, self.width, self.has_bias = channels, width, bias is not None
        bound = width**-0.5 if bound is None else bound
        factory.add(self, weight=Uniform((channels, 1, width), bound))
        if bias is not None:
            factory.add(self, bias=bias)

    def forward(self: Any, x: Tensor, state: Tensor | None, batch: serving.Batch) -> Any:
        tensors = x, self.weight.flatten(1), self.bias if self.has_bias else None
        options = {"activation": "silu"}
        return serving.run(self._kit, "causal_conv1d", tensors, options, state, batch)

    def extra_repr(self) -> str:
        return f"{self.channels}, width={self.width}, bias={self.has_bias}"


class GatedRMSNorm:
    """Normalises the last axis or each group of it, before or after a gate."""

    _kit: Toolkit

    def __init__(
        self,
        size: int,
        eps: float,
        activation: str,
        factory: Factory,
        group_size: int | None = None,
        norm_before_gate: bool = True,
    ) -> None:
        super().__init__()
        self.size, self.eps, self.activation = size, eps, activation
        self.group_size, self.norm_before_gate = group_size, norm_before_gate
        factory.add(self, weight=Constant((size,), 1.0))

    def forward(self: Any, x: Tensor, gate: Tensor) -> Tensor:
        return self._kit.functional.fused_gated_rms_norm(
            x,
            gate,
            self.weight,
            eps=self.eps,
            activation=self.activation,
            norm_before_gate=self.norm_before_gate,
            group_size=self.group_size,
        )

    def extra_repr(self) -> str:
        text = f"{self.size}, eps={self.eps}, activation={self.activation!r}"
        if self.group_size is None:
            return text
        return f"{text}, group_size={self.group_size}, norm_before_gate={self.norm_before_gate}"
