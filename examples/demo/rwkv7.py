"""RWKV-7."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
from paddle import Tensor

from seqfuse.incubate.nn import functional as F

from .show import Show

BATCH_SIZE, SEQ_LEN, HEADS, DIM = 4, 64, 4, 64


def loop(*inputs: Tensor) -> list[Tensor]:
    state, outputs = paddle.zeros([BATCH_SIZE, HEADS, DIM, DIM], inputs[0].dtype), []
    for r, w, k, v, a, b in zip(*(x.unsqueeze(3).unbind(1) for x in inputs), strict=True):
        removed = (state * a).sum(3, keepdim=True) * b
        state = state * (-w.exp()).exp() + removed + v.transpose([0, 1, 3, 2]) * k
        outputs.append((state * r).sum(3))
    return [paddle.stack(outputs, 1)]


def shift(x: Tensor, *mus: Tensor) -> list[Tensor]:
    change = paddle.concat([paddle.zeros_like(x[:, :1]), x[:, :-1]], 1) - x
    return [x + change * mu for mu in mus]


def key(k: Tensor, rate: Tensor, k_k: Tensor, k_a: Tensor) -> list[Tensor]:
    unit = paddle.nn.functional.normalize(k * k_k, axis=3)
    return [k * (1 + (rate - 1) * k_a), -unit, unit * rate]


def output(*inputs: Tensor) -> list[Tensor]:
    y, r, k, v, g, r_k, weight, bias = inputs
    centred = y - y.mean(3, keepdim=True)
    normed = centred * (centred.square().mean(3, keepdim=True) + 64e-5).rsqrt() * weight + bias
    return [(normed + (r * k * r_k).sum(3, keepdim=True) * v) * g]


def shows() -> Iterator[Show]:
    scanned = [[BATCH_SIZE, SEQ_LEN, HEADS, DIM]] * 6
    yield Show(
        "generalized_delta_rule", scanned, lambda *x: F.generalized_delta_rule(*x)[:1], loop, 0.1
    )
    tokens, parameter = [BATCH_SIZE, 256, 16, DIM], [16, DIM]
    flat = [[BATCH_SIZE, 256, 1024], *[[1024]] * 6]
    yield Show("fused_token_shift", flat, lambda x, *mus: F.fused_token_shift(x, mus)[0], shift)
    yield Show("fused_rwkv7_key", [tokens] * 2 + [parameter] * 2, F.fused_rwkv7_key, key)
    shapes = [tokens] * 5 + [parameter] * 3
    yield Show("fused_rwkv7_output", shapes, lambda *x: [F.fused_rwkv7_output(*x)], output)
