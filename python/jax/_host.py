"""What the wrappers, which all hosts share, need from JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

Tensor: TypeAlias = jax.Array

_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(function: _Function) -> _Function:
    """JAX's transforms trace into the function, so it needs no mark."""
    return function


def is_tensor(value: object) -> bool:
    """As in `jax.numpy`, a NumPy array counts too."""
    return isinstance(value, (jax.Array, np.ndarray))


def traced(value: object) -> object:
    """A NumPy array as a list, since JAX would round it to float32."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def autocast(tensor: Tensor) -> Tensor:
    """JAX has none."""
    return tensor


def expects_backward(tensors: Sequence[object]) -> bool:
    """That shows only later, and the op then saves nothing unless it is differentiated."""
    return True


def indices(values: Sequence[int], like: Tensor) -> Tensor:
    """A NumPy array, which the op narrows only if the values fit."""
    return np.array(values, "int64")  # type: ignore[return-value]


def is_half(tensor: Any) -> bool:
    return is_tensor(tensor) and tensor.dtype.name in ("float16", "bfloat16")


def widened(tensor: Any) -> Any:
    """A half tensor in float32, and anything else unchanged."""
    return tensor.astype("float32") if is_half(tensor) else tensor
