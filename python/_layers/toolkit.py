"""What a layer that is written once needs from its framework, besides the tensors' own methods."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._runtime import attributes

Tensor = Any  # the framework's


class Constant(NamedTuple):
    shape: tuple[int, ...]
    value: float


class Uniform(NamedTuple):
    """Random values from -bound to bound, from the framework's generator."""

    shape: tuple[int, ...]
    bound: float


class Orthogonal(NamedTuple):
    """A random matrix whose singular values all equal gain, from the framework's generator."""

    shape: tuple[int, int]
    gain: float


# A parameter's first values.
Init: TypeAlias = Constant | Uniform | Orthogonal | NDArray[np.floating[Any]]


class Factory(Protocol):
    """Makes parameters of one device and dtype, whose first values `reset_parameters` restores."""

    def add(self, layer: Any, **inits: Init) -> None:
        """Gives the layer a parameter for each name."""

    def linear(self, init: Init, bias: Init | None = None) -> Any:
        """A layer with a `weight` of [out, in], and a `bias` if its first values are given."""

    def zeros(self, shape: list[int]) -> Tensor:
        """A tensor that is no parameter."""


class Toolkit(NamedTuple):
    functional: Any  # SeqFuse's
    ops: Any  # the framework's `nn.functional`
    is_tensor: Callable[[object], bool]
    factory: Callable[[str, Any, Any], Factory]  # from the layer's name, the device and the dtype
    upcast: Callable[[Tensor], Tensor]
    cast_like: Callable[[Tensor, Tensor], Tensor]
    split: Callable[[Tensor, list[int]], Any]  # along the last axis
    split_heads: Callable[[Tensor, list[int]], Tensor]  # makes axes of the last of three
    affine: Callable[[Tensor, Tensor, Tensor], Tensor]  # x @ matrix + bias, in one product
    expects_backward: Callable[[list[Tensor]], bool]
    autocasts: Callable[[Tensor], bool]
    concat: Callable[[list[Tensor]], Tensor]  # along the last axis
    keep: Callable[[Tensor, Tensor], Tensor]  # the second's tokens, or 0 where the first is 0
    steps: Callable[[Tensor, Tensor], Tensor]  # [1, the first's seq_len], in the second's dtype
    device_of: Callable[[Tensor], Any]


def check_sizes(layer: str, least: int = 1, **sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and attributes.as_int(layer, name, size) < least:
            raise ValueError(f"{layer}: {name} must be at least {least}, but is {size}")


def check_divides(layer: str, name: str, size: int, whole_name: str, whole: int) -> None:
    if whole % size:
        raise ValueError(f"{layer}: {name} must divide {whole_name} = {whole}, but is {size}")


def as_eps(layer: str, value: float) -> float:
    eps = attributes.as_float(layer, "norm_eps", value)
    if not 0 < eps < math.inf:
        raise ValueError(f"{layer}: norm_eps must be finite and above 0, but is {eps}")
    return eps


def check_tokens(kit: Toolkit, layer: str, name: str, x: Tensor, width: int) -> None:
    if not kit.is_tensor(x):
        raise attributes.wrong_type(layer, name, "a tensor", x)
    if len(x.shape) != 3 or x.shape[2] not in (width, -1):
        wanted = f"[batch_size, seq_len, {width}]"
        raise ValueError(f"{layer}: {name} must be {wanted}, but its shape is {list(x.shape)}")
