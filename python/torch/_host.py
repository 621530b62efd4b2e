"""What the wrappers, which all hosts share, need from PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from .._runtime.precision import precision_for


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def traced(value: object) -> object:
    """A NumPy array as a tensor under `torch.compile`, which cannot read its values."""
    if isinstance(value, np.ndarray) and torch.compiler.is_dynamo_compiling():
        return torch.from_numpy(value)
    return value


def autocasts(tensor: torch.Tensor) -> bool:
    """Whether autocast is on for the tensor's device."""
    return (
        torch._C._is_any_autocast_enabled()
        and is_tensor(tensor)
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """A float32 tensor in the precision of autocast, if that is on."""
    if autocasts(tensor) and tensor.dtype == torch.float32:
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def default_precision(switch: str) -> str:
    """A compiled or traced graph holds the switch's name, and reads the switch when it runs."""
    if torch.compiler.is_compiling() or is_tracing():
        return switch
    return read_switch(switch)


def read_switch(switch: str) -> str:
    cudnn = switch == "rnn" and torch._C._get_cudnn_enabled()
    if hasattr(torch._C, "_get_fp32_precision_getter"):  # then reading `allow_tf32` can raise
        setting = torch._C._get_fp32_precision_getter("cuda", "rnn" if cudnn else "matmul")
        return precision_for(setting == "tf32")
    return precision_for((torch.backends.cudnn if cudnn else torch.backends.cuda.matmul).allow_tf32)


def is_capturing(like: torch.Tensor) -> bool:
    """Whether a CUDA graph is being captured, into which no values from the CPU can go."""
    return (
        like.is_cuda
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
    )


def is_tracing() -> bool:
    """Whether `torch.jit.trace` is at work."""
    return torch._C._get_tracing_state() is not None


def is_exporting_to_onnx() -> bool:
    traces = torch.compiler.is_compiling() or is_tracing()
    return traces and torch.onnx.is_in_onnx_export()


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a transform of `torch.func` is at work."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def expects_backward(tensors: Sequence[object]) -> bool:
    """A trace must be the same with gradients and without, so there the op decides when it runs."""
    if is_tracing():
        return True
    return torch.is_grad_enabled() and any(
        isinstance(tensor, torch.Tensor) and tensor.requires_grad for tensor in tensors
    )


def indices(values: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """An int64 tensor on the device of `like`."""
    return torch.tensor(values, dtype=torch.int64, device=like.device)


def is_half(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.float16, torch.bfloat16)


def upcast(tensor: Any) -> Any:
    """A half tensor in float32, and anything else unchanged."""
    return tensor.float() if is_half(tensor) else tensor


def unsqueeze(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return tensor.unsqueeze(axis)


def group_of(op: str, sequence_group: object) -> Any:
    from ._group import TorchGroup  # which imports this module

    return TorchGroup(op, sequence_group)
