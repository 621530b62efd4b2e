"""What the wrappers, which all hosts share, need from JAX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from .._runtime.functional_host import *  # noqa: F403
from .._runtime.precision import precision_for
from ._group import JaxGroup

Tensor: TypeAlias = jax.Array

_WITHIN_TF32 = (None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")


def is_tensor(value: object) -> bool:
    """As in `jax.numpy`, a NumPy array counts too."""
    return isinstance(value, (jax.Array, np.ndarray))


def indices(values: Sequence[int], like: Tensor) -> Tensor:
    """A NumPy array, which the op narrows only if the values fit."""
    return np.array(values, "int64")  # type: ignore[return-value]


def is_half(tensor: Any) -> bool:
    return is_tensor(tensor) and tensor.dtype.name in ("float16", "bfloat16")


def upcast(tensor: Any) -> Any:
    """A half tensor in float32, and anything else unchanged."""
    return tensor.astype("float32") if is_half(tensor) else tensor


def default_precision(switch: str) -> str:
    """On a GPU, JAX multiplies float32 in TF32 unless it is asked for more."""
    asked = jax.default_matmul_precision.value
    return precision_for(asked in _WITHIN_TF32)


def unsqueeze(tensor: Tensor, axis: int) -> Tensor:
    return jax.numpy.expand_dims(tensor, axis)


def group_of(op: str, sequence_group: object) -> Any:
    return JaxGroup(op, sequence_group)
