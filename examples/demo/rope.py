"""The rotary ops."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from seqfuse.incubate.nn import functional as F

from .show import Show

BATCH_SIZE, SEQ_LEN, HEADS, KV_HEADS, HEAD_DIM = 2, 512, 16, 4, 128


@functools.cache
def _tables(dtype: Any, program: Any) -> list[Tensor]:
    frequencies = 10000 ** (-np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = np.tile(np.outer(np.arange(SEQ_LEN), frequencies), 2)[None, :, None]
    return [paddle.to_tensor(table).astype(dtype) for table in (np.sin(angles), np.cos(angles))]


def tables(like: Tensor) -> list[Tensor]:
    """sin and cos, made once for eager mode and once for each static program."""
    program = None if paddle.in_dynamic_mode() else paddle.static.default_main_program()
    return _tables(like.dtype, program)


def turn(*heads: Tensor) -> list[Tensor]:
    sin, cos = tables(heads[0])
    halves = [x.split(2, -1) for x in heads]
    return [
        x * cos + paddle.concat([-b, a], -1) * sin for x, (a, b) in zip(heads, halves, strict=True)
    ]


def split_norm_turn(qkv: Tensor, q_norm: Tensor, k_norm: Tensor) -> list[Tensor]:
    q, k, v = qkv.reshape([BATCH_SIZE, SEQ_LEN, -1, HEAD_DIM]).split([HEADS, KV_HEADS, KV_HEADS], 2)
    q, k = (
        x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight
        for x, weight in ((q, q_norm), (k, k_norm))
    )
    return [*turn(q, k), v.clone()]


def with_tables(q: Tensor, k: Tensor) -> tuple[Any, ...]:
    sin, cos = tables(q)
    return F.fused_rotary_position_embedding(q, k, None, sin, cos, use_neox_rotary_style=False)[:2]


def packed(qkv: Tensor, q_norm: Tensor, k_norm: Tensor) -> tuple[Any, ...]:
    return F.fused_qkv_rope(qkv, HEADS, KV_HEADS, style="half", q_norm=q_norm, k_norm=k_norm)


def shows() -> Iterator[Show]:
    heads = [[BATCH_SIZE, SEQ_LEN, count, HEAD_DIM] for count in (HEADS, KV_HEADS)]
    yield Show("fused_rotary_position_embedding", heads, with_tables, turn)
    yield Show("fused_rope", heads, functools.partial(F.fused_rope, style="half"), turn)
    qkv = [BATCH_SIZE, SEQ_LEN, (HEADS + 2 * KV_HEADS) * HEAD_DIM]
    yield Show("fused_qkv_rope", [qkv, [HEAD_DIM], [HEAD_DIM]], packed, split_norm_turn)
