"""The short convolution that comes before each linear attention layer's recurrence."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import functional as F

_WIDEST = 8


def why_not_convert(layer: Any) -> str | None:
    if layer.activation not in ("silu", "swish"):
        return f"its activation is {layer.activation!r}, and the kernel has only silu"
    weight = layer.conv1d.weight
    if (width := weight.shape[-1]) > _WIDEST:
        return f"its convolution spans {width} tokens, and the kernel's {_WIDEST}"
    if weight.is_cuda and weight.dtype == torch.float64:
        return "the GPU kernels do not take float64"
    return None


def step(conv: Any, x: Tensor, pool: Tensor, rows: Tensor) -> Tensor:
    weight = conv.weight.squeeze(1)
    return F.causal_conv1d_step(
        x, weight, conv.bias, state=pool, activation="silu", state_indices=rows
    )[0]


def convolve(
    conv: Any, parts: list[Tensor], window: Tensor | None, cu_seqlens: Tensor | None
) -> list[Tensor]:
    """The channels do not mix, so the parts need not be joined."""
    weight, widths = conv.weight.squeeze(1), [part.shape[-1] for part in parts]

    def split(tensor: Tensor | None, axis: int) -> Any:
        if tensor is None or len(parts) == 1:
            return [tensor] * len(parts)
        return tensor.split(widths, axis)

    operands = zip(parts, split(weight, 0), split(conv.bias, 0), split(window, 1), strict=True)
    return [
        F.causal_conv1d(x, w, b, activation="silu", initial_state=state, cu_seqlens=cu_seqlens)[0]
        for x, w, b, state in operands
    ]
