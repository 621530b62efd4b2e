"""What the wrappers, which all hosts share, need from PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(function: _Function) -> _Function:
    """`torch.compile` traces into the function, so it needs no mark."""
    return function


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def traced(value: object) -> object:
    """A NumPy array as a tensor under `torch.compile`, which cannot read its values."""
    if isinstance(value, np.ndarray) and torch.compiler.is_dynamo_compiling():
        return torch.from_numpy(value)
    return value


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """A float32 tensor in the precision of autocast, if that is on."""
    if is_tensor(tensor) and tensor.dtype == torch.float32 and not tensor.is_meta:
        device = tensor.device.type
        return (
            tensor.to(torch.get_autocast_dtype(device))
            if torch.is_autocast_enabled(device)
            else tensor
        )
    return tensor


def expects_backward(tensors: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(tensor, torch.Tensor) and tensor.requires_grad for tensor in tensors
    )


def indices(values: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """An int64 tensor on the device of `like`."""
    return torch.tensor(values, dtype=torch.int64, device=like.device)


def is_half(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.float16, torch.bfloat16)


def widened(tensor: Any) -> Any:
    """A half tensor in float32, and anything else unchanged."""
    return tensor.float() if is_half(tensor) else tensor
