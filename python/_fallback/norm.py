"""The norms."""

from __future__ import annotations

from .arrays import Tensor, Tensors
from .call import Call


def fused_gated_rms_norm(
    call: Call,
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    activation: str,
    norm_before_gate: bool,
    group_size: int,
) -> Tensors:
    def norm(u: Tensor) -> Tensor:
        if not group_size:
            return u / call.root_mean_square(u, eps)
        shape = call.xp.shape(u)
        groups = call.reshape(u, *shape[:-1], shape[-1] // group_size, group_size)
        return call.reshape(groups / call.root_mean_square(groups, eps), *shape)

    factor = call.xp.sigmoid(gate) * gate if activation == "silu" else call.xp.sigmoid(gate)
    return (norm(x) * weight * factor if norm_before_gate else norm(x * factor) * weight,)


def fused_add_norm(
    call: Call, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float, rms: bool
) -> Tensors:
    total = residual + x
    centred = total if rms else total - call.mean(total)
    out = centred / call.root_mean_square(centred, eps) * weight
    return out if bias is None else out + bias, total
