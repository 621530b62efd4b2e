"""The gated RMS norms of the linear attention layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import functional as F
from .functions import unknown_code

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    eps, activation = self.variance_epsilon, _ACTIVATIONS[self.activation]
    return F.fused_gated_rms_norm(hidden_states, gate, self.weight, eps=eps, activation=activation)


def why_not_convert(layer: Any) -> str | None:
    if reason := unknown_code("RMSNormGated.forward", type(layer).forward):
        return reason
    if layer.activation not in _ACTIVATIONS:
        return f"its activation is {layer.activation!r}, and the kernel has silu and sigmoid"
    return None


def mamba2_forward(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
    """Mamba-2's norm comes after the gate, except where Falcon-H1's config says otherwise."""
    x, eps = hidden_states, self.variance_epsilon
    size = getattr(self, "group_size", x.shape[-1] // getattr(self, "n_groups", 1))
    if gate is None:
        groups = torch.nn.functional.rms_norm(x.unflatten(-1, (-1, size)), [size], eps=eps)
        return (groups.flatten(-2) * self.weight).to(x.dtype)
    first = bool(getattr(self, "norm_before_gate", False))
    gate = gate.to(x.dtype)  # a layer that was left alone scans in float32
    return F.fused_gated_rms_norm(
        x, gate, self.weight, eps=eps, norm_before_gate=first, group_size=size
    )


def why_not_convert_mamba2(layer: Any) -> str | None:
    return unknown_code("Mamba2RMSNormGated.forward", type(layer).forward)


def spans_all_groups(norm: Any) -> bool:
    """Whether this is the Mamba-2 norm of older versions, which knows no groups."""
    knows_groups = hasattr(norm, "group_size") or hasattr(norm, "n_groups")
    return type(norm).__name__.endswith("RMSNormGated") and not knows_groups
