"""What the wrappers, which all hosts share, need from Keras."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from .._runtime.functional_host import *  # noqa: F403

Tensor: TypeAlias = Any  # the backend's, a variable, a NumPy array, or a symbolic KerasTensor


def is_tensor(value: object) -> bool:
    return isinstance(
        value, (keras.KerasTensor, keras.Variable, np.ndarray)
    ) or keras.ops.is_tensor(value)


def dtype_name(tensor: Tensor) -> str:
    name = str(getattr(tensor.dtype, "name", tensor.dtype))
    return name.removeprefix("torch.")


def indices(values: Sequence[int], like: Tensor) -> Tensor:
    """In 64 bits only where they need it, since not every backend has that type."""
    return np.array(values, "int32" if all(abs(value) < 2**31 for value in values) else "int64")


def is_half(tensor: Any) -> bool:
    return is_tensor(tensor) and dtype_name(tensor) in ("float16", "bfloat16")


def upcast(tensor: Any) -> Any:
    """A half tensor in float32, and anything else unchanged."""
    return keras.ops.cast(tensor, "float32") if is_half(tensor) else tensor


def default_precision(switch: str) -> str:
    """The switch's name. A saved model reads the backend's switch whenever it runs."""
    return switch


def unsqueeze(tensor: Tensor, axis: int) -> Tensor:
    return tensor[(*[slice(None)] * axis, None)]


def group_of(op: str, sequence_group: object) -> Any:
    raise NotImplementedError(
        f"{op}: Keras has no sequence_group. Call the op of seqfuse.jax or seqfuse.torch instead"
    )
