"""What a layer that is written once needs from its framework, besides the tensors' own methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _attributes as attributes

Tensor = Any  # the framework's


class Uniform(NamedTuple):
    """Random values from -bound to bound, from the framework's generator."""

    shape: tuple[int, ...]
    bound: float


Start: TypeAlias = Uniform | NDArray[np.floating[Any]]  # a parameter's first values


class Toolkit(NamedTuple):
    functional: Any  # SeqFuse's
    ops: Any  # the framework's `nn.functional`
    is_tensor: Callable[[object], bool]
    parameter: Callable[[Start], Tensor]
    linear: Callable[[Start], Any]  # a layer with a `weight` of [out, in], and no bias
    holder: Callable[..., Any]  # a layer that only holds parameters, from their starts by name
    widened: Callable[[Tensor], Tensor]
    cast_like: Callable[[Tensor, Tensor], Tensor]
    split: Callable[[Tensor, list[int]], Any]  # along the last axis
    swap_last: Callable[[Tensor], Tensor]  # swaps the last two of three axes


def check_sizes(layer: str, least: int = 1, **sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and attributes.as_int(layer, name, size) < least:
            raise ValueError(f"{layer}: {name} must be at least {least}, but is {size}")


def check_divides(layer: str, name: str, size: int, whole_name: str, whole: int) -> None:
    if whole % size:
        raise ValueError(f"{layer}: {name} must divide {whole_name} = {whole}, but is {size}")


def check_tokens(kit: Toolkit, layer: str, name: str, x: Tensor, width: int) -> None:
    if not kit.is_tensor(x):
        raise attributes.wrong_type(layer, name, "a tensor", x)
    if len(x.shape) != 3 or x.shape[2] not in (width, -1):
        wanted = f"[batch_size, seq_len, {width}]"
        raise ValueError(f"{layer}: {name} must be {wanted}, but its shape is {list(x.shape)}")
