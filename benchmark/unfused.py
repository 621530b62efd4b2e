"""The ops around the scans in PyTorch's own ops, for the whole models' peers to compile."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as ops


def fused_add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool
) -> tuple[Tensor, Tensor]:
    total, shape = x + residual, list(weight.shape)
    if rms:
        return ops.rms_norm(total, shape, weight, eps), total
    return ops.layer_norm(total, shape, weight, bias, eps), total


def fused_squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


def fused_rwkv7_value(v: Tensor, v_first: Tensor, logit: Tensor, v0: Tensor) -> Tensor:
    return torch.lerp(v, v_first, (v0 + logit).sigmoid())


def fused_rwkv7_gates(*tensors: Tensor) -> list[Tensor]:
    x_w, x_a, x_g, w0, w1, w2, a0, a1, a2, g1, g2, *value = tensors
    results = [w0 + (x_w @ w1).tanh() @ w2, a0 + x_a @ a1 @ a2, (x_g @ g1).sigmoid() @ g2]
    if value:
        x_v, v, v_first, v0, v1, v2 = value
        results.append(fused_rwkv7_value(v, v_first, x_v @ v1 @ v2, v0))
    return results


def fused_mamba3_split(
    x: Tensor, dt_bias: Tensor, k_weight: Tensor, q_weight: Tensor, **options: Any
) -> list[Tensor]:
    """For one group, and the softplus."""
    widths = [len(k_weight)] * 2 + [len(dt_bias)] * 3
    k, q, dt, rate, trap, angles = x.split([*widths, x.shape[-1] - sum(widths)], -1)
    q, k = (
        ops.rms_norm(each, widths[:1], weight, options["eps"]).unsqueeze(2)
        for each, weight in ((q, q_weight), (k, k_weight))
    )
    dt = ops.softplus(dt.float() + dt_bias)
    adt = -dt * ops.softplus(rate.float()).clamp(min=options["A_floor"])
    return [q, k, *(each.mT.contiguous() for each in (adt, dt, trap)), angles.unsqueeze(2).float()]
