"""The public form of the gated RMS norm."""

from __future__ import annotations

from . import _ops
from ._ops import Tensor, host, wrapper


@wrapper
def fused_gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    norm_before_gate: bool = True,
    group_size: int | None = None,
) -> Tensor:
    size = 0 if group_size is None else group_size
    return _ops.fused_gated_rms_norm(
        host.autocast(x), host.autocast(gate), weight, eps, activation, norm_before_gate, size
    )
