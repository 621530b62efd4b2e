"""Mamba-2."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
from paddle import Tensor
from paddle.nn.functional import silu, softplus

from seqfuse.incubate.nn import functional as F

from .show import Show

BATCH_SIZE, SEQ_LEN, HEADS, DIM = 4, 64, 4, 64


def fused(*inputs: Tensor) -> list[Tensor]:
    x, dt, A_log, B, C, D, z, dt_bias = inputs
    y = F.fused_mamba2_scan(x, dt, -A_log.exp(), B, C, D=D, z=z, dt_bias=dt_bias, dt_softplus=True)
    return [y]


def loop(*inputs: Tensor) -> list[Tensor]:
    x, dt, A_log, B, C, D, z, dt_bias = inputs
    step = softplus(dt + dt_bias).unsqueeze(3)
    columns = step * x, (-A_log.exp().unsqueeze(1) * step).exp()
    tokens = [
        *(each.unsqueeze(3).unbind(1) for each in (B, C)),
        *(each.unsqueeze(4).unbind(1) for each in columns),
    ]
    state, outputs = paddle.zeros([BATCH_SIZE, HEADS, DIM, DIM], x.dtype), []
    for key, query, value, decay in zip(*tokens, strict=True):
        state = decay * state + value * key
        outputs.append((state * query).sum(3))
    return [(paddle.stack(outputs, 1) + D.unsqueeze(1) * x) * silu(z)]


def shows() -> Iterator[Show]:
    keys, values = [BATCH_SIZE, SEQ_LEN, 1, DIM], [BATCH_SIZE, SEQ_LEN, HEADS, DIM]
    shapes = [values, values[:3], [HEADS], keys, keys, [HEADS], values, [HEADS]]
    yield Show("fused_mamba2_scan", shapes, fused, loop)
