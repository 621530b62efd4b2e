"""Mamba-3."""

from __future__ import annotations

import math
from collections.abc import Iterator

import paddle
from paddle import Tensor
from paddle.nn.functional import sigmoid, silu

from seqfuse.incubate.nn import functional as F

from .show import Show

BATCH_SIZE, SEQ_LEN, HEADS, DIM, RANK = 4, 64, 4, 64, 2


def turned(x: Tensor, theta: Tensor) -> Tensor:
    a, b = x.unflatten(3, [-1, 2]).unbind(4)
    cos, sin = theta.cos(), theta.sin()
    return paddle.stack([a * cos - b * sin, b * cos + a * sin], 4).flatten(3)


def loop(*inputs: Tensor) -> list[Tensor]:
    q, k, v, adt, dt, trap, q_bias, k_bias, angles, d, z = inputs
    adt, dt, trap = (x.transpose([0, 2, 1]).unsqueeze(3) for x in (adt, dt, trap))
    theta = (math.pi * angles.tanh() * dt).cumsum(1)
    rows = turned(q + q_bias, theta), turned(k + k_bias, theta)
    columns = v, adt.exp(), sigmoid(trap) * dt, sigmoid(-trap) * dt
    tokens = [
        *(x.unsqueeze(3).unbind(1) for x in rows),
        *(x.unsqueeze(4).unbind(1) for x in columns),
    ]
    state = before = paddle.zeros([BATCH_SIZE, HEADS, DIM, DIM], v.dtype)
    outputs = []
    for query, key, value, decay, own, earlier in zip(*tokens, strict=True):
        product = value * key
        state, before = decay * (state + earlier * before) + own * product, product
        outputs.append((state * query).sum(3))
    return [(paddle.stack(outputs, 1) + d.unsqueeze(1) * v) * silu(z)]


def turned_halves(x: Tensor, theta: Tensor) -> Tensor:
    a, b = x.chunk(2, 4)
    cos, sin = theta.cos(), theta.sin()
    return paddle.concat([a * cos - b * sin, b * cos + a * sin], 4)


def multi_input_loop(*inputs: Tensor) -> list[Tensor]:
    """Here a token's head has a row for each rank."""
    q, k, v, adt, dt, trap, q_bias, k_bias, mimo_v, mimo_z, mimo_out, angles, d, z = inputs
    adt, dt, trap = (x.transpose([0, 2, 1]).unsqueeze([3, 4]) for x in (adt, dt, trap))
    theta = (math.pi * angles.unsqueeze(3).tanh() * dt).cumsum(1)
    q, k = (
        turned_halves(x.transpose([0, 1, 3, 2, 4]) + bias, theta)
        for x, bias in ((q, q_bias), (k, k_bias))
    )
    v = v.unsqueeze(3) * mimo_v
    tokens = [x.unbind(1) for x in (q, k, v, adt.exp(), sigmoid(trap) * dt, sigmoid(-trap) * dt)]
    state = before = paddle.zeros([BATCH_SIZE, HEADS, DIM, DIM], v.dtype)
    outputs = []
    for query, key, value, decay, own, earlier in zip(*tokens, strict=True):
        product = paddle.matmul(key, value, transpose_x=True)
        state, before = decay * (state + earlier * before) + own * product, product
        outputs.append(paddle.matmul(query, state))
    y = paddle.stack(outputs, 1) + d.unsqueeze([1, 2]) * v
    return [(y * silu(z.unsqueeze(3) * mimo_z) * mimo_out).sum(3)]


def weights(trap: Tensor, dt: Tensor) -> list[Tensor]:
    gamma, earlier = sigmoid(trap) * dt, sigmoid(-trap) * dt
    return [gamma + paddle.concat([earlier[:, :, 1:], paddle.zeros_like(dt[:, :, :1])], 2), gamma]


def shows() -> Iterator[Show]:
    yield Show("fused_trapezoid_weights", [[8, 32, 4096]] * 2, F.fused_trapezoid_weights, weights)
    keys, values = [BATCH_SIZE, SEQ_LEN, 1, DIM], [BATCH_SIZE, SEQ_LEN, HEADS, DIM]
    scalars, bias, angles = [BATCH_SIZE, HEADS, SEQ_LEN], [HEADS, DIM], [*values[:3], DIM // 2]
    shapes = [keys, keys, values, *[scalars] * 3, bias, bias, angles, [HEADS], values]
    yield Show("fused_mamba3_scan", shapes, lambda *x: F.fused_mamba3_scan(*x)[:1], loop, 0.1)
    keys, by_rank = [BATCH_SIZE, SEQ_LEN, RANK, 1, DIM], [HEADS, RANK, DIM]
    yield Show(
        "fused_mamba3_mimo_scan",
        [keys, keys, values, *[scalars] * 3, *[by_rank] * 5, angles, [HEADS], values],
        lambda *x: F.fused_mamba3_mimo_scan(*x)[:1],
        multi_input_loop,
        0.1,
    )
