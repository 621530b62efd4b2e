"""What the wrappers, which all hosts share, need from Paddle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import paddle

Tensor: TypeAlias = paddle.Tensor
TENSOR_TYPES = (
    paddle.Tensor,
    paddle.base.framework.Variable,
    paddle.pir.Value,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(function: _Function) -> _Function:
    """Has `to_static` call the function as it is, since it works in every mode."""
    if hasattr(paddle.jit, "marker"):
        paddle.jit.marker.unified(function)
    else:  # Paddle 2.6
        from paddle.jit.sot.utils.paddle_api_config import paddle_api_list

        paddle.jit.not_to_static(function)
        paddle_api_list.append(function)
    return function


def is_tensor(value: object) -> bool:
    return isinstance(value, TENSOR_TYPES)


def traced(value: object) -> object:
    """A NumPy array as a tensor if a compiler can pass it only so; here, always unchanged."""
    return value


def indices(values: Sequence[int], like: Tensor) -> Tensor:
    """An int64 tensor on the device of `like`."""
    place = like.place if paddle.in_dynamic_mode() else None
    return paddle.to_tensor(list(values), dtype="int64", place=place)
