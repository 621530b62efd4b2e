"""What the wrappers need from a host with no autocast and no gradient flags: JAX and Keras."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def traced(value: object) -> object:
    """A NumPy array as a list, since the framework would round it to float32."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def autocasts(tensor: Any) -> bool:
    return False


def autocast(tensor: Any) -> Any:
    """JAX has none, and a Keras layer's dtype policy has cast its inputs already."""
    return tensor


def expects_backward(tensors: Sequence[object]) -> bool:
    """It is not known yet. The op saves nothing unless it is differentiated."""
    return True


def is_capturing(like: Any) -> bool:
    """XLA captures whole programs, with their constants."""
    return False
