"""The gated RMS norm of the linear attention layers."""

from __future__ import annotations

from typing import Any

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
