"""The convolution before a recurrence, and the norm after it."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
from paddle import Tensor

from seqfuse.incubate.nn import functional as F

from .show import Show

BATCH_SIZE, SEQ_LEN, HEADS, DIM, WIDTH = 4, 256, 8, 64, 4


def fused_conv(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    return [F.causal_conv1d(x, weight, bias, activation="silu")[0]]


def plain_conv(x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    padded = paddle.concat([paddle.zeros_like(x[:, : WIDTH - 1]), x], 1)
    z = sum((padded[:, tap : tap + SEQ_LEN] * weight[:, tap] for tap in range(WIDTH)), bias)
    return [paddle.nn.functional.silu(z)]


def fused_norm(x: Tensor, gate: Tensor, weight: Tensor) -> list[Tensor]:
    return [F.fused_gated_rms_norm(x, gate, weight)]


def plain_norm(x: Tensor, gate: Tensor, weight: Tensor) -> list[Tensor]:
    normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return [normed * weight * paddle.nn.functional.silu(gate)]


def shows() -> Iterator[Show]:
    channels, heads = HEADS * DIM, [BATCH_SIZE, SEQ_LEN, HEADS, DIM]
    shapes = [[BATCH_SIZE, SEQ_LEN, channels], [channels, WIDTH], [channels]]
    yield Show("causal_conv1d", shapes, fused_conv, plain_conv)
    yield Show("fused_gated_rms_norm", [heads, heads, [DIM]], fused_norm, plain_norm)
