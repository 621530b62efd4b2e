"""The ops between a block's matrix products."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
from paddle import Tensor
from paddle.nn.functional import layer_norm, relu, sigmoid, softplus

from seqfuse.incubate.nn import functional as F

from .show import Show

TOKENS, HEADS, DIM = [4, 256], 8, 64


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    total = x + residual
    return [layer_norm(total, [HEADS * DIM], weight, bias), total]


def value(v: Tensor, v_first: Tensor, logit: Tensor, v0: Tensor) -> list[Tensor]:
    return [v + (v_first - v) * sigmoid(v0 + logit)]


def split(x: Tensor, dt_bias: Tensor, k_weight: Tensor, q_weight: Tensor) -> list[Tensor]:
    def normed(x: Tensor, weight: Tensor) -> Tensor:
        return (x * (x.square().mean(2, keepdim=True) + 1e-5).rsqrt() * weight).unsqueeze(2)

    k, q, dt, rate, trap, angles = paddle.split(x, [DIM, DIM, *[HEADS] * 4], 2)
    dt = softplus(dt + dt_bias)
    scalars = [y.transpose([0, 2, 1]) for y in (-dt * softplus(rate).clip(min=1e-4), dt, trap)]
    return [normed(q, q_weight), normed(k, k_weight), *scalars, angles.unsqueeze(2)]


def shows() -> Iterator[Show]:
    flat, heads = [*TOKENS, HEADS * DIM], [*TOKENS, HEADS, DIM]
    yield Show("fused_add_norm", [flat, flat, flat[2:], flat[2:]], F.fused_add_norm, add_norm)
    yield Show(
        "fused_squared_relu", [flat], lambda x: [F.fused_squared_relu(x)], lambda x: [relu(x) ** 2]
    )
    shapes = [heads, heads, heads, heads[2:]]
    yield Show("fused_rwkv7_value", shapes, lambda *x: [F.fused_rwkv7_value(*x)], value)
    shapes = [[*TOKENS, 2 * DIM + 4 * HEADS], [HEADS], [DIM], [DIM]]
    yield Show("fused_mamba3_split", shapes, F.fused_mamba3_split, split)
