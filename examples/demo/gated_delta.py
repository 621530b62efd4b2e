"""Gated DeltaNet and KDA."""

from __future__ import annotations

from collections.abc import Iterator

import paddle
from paddle import Tensor

from seqfuse.incubate.nn import functional as F

from .show import Show

BATCH_SIZE, SEQ_LEN, HEADS, DIM = 4, 64, 4, 64


def fused(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A_log: Tensor) -> list[Tensor]:
    y, _ = F.gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        A_log=A_log,
        use_beta_sigmoid_in_kernel=True,
    )
    return [y]


def loop(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A_log: Tensor) -> list[Tensor]:
    q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    g = g if g.ndim == 4 else g.unsqueeze(3)
    decay = (-A_log.exp().unsqueeze(1) * paddle.nn.functional.softplus(g)).exp()
    beta = paddle.nn.functional.sigmoid(beta).unsqueeze(3)
    columns = [x.unsqueeze(4).unbind(1) for x in (q, k, decay, beta)]
    state, outputs = paddle.zeros([BATCH_SIZE, HEADS, DIM, DIM], v.dtype), []
    for query, key, kept, rate, value in zip(*columns, v.unsqueeze(3).unbind(1), strict=True):
        state = kept * state
        state = state + key * (rate * (value - (state * key).sum(2, keepdim=True)))
        outputs.append((state * query).sum(2))
    return [paddle.stack(outputs, 1) * DIM**-0.5]


def shows() -> Iterator[Show]:
    vectors, scalars = [BATCH_SIZE, SEQ_LEN, HEADS, DIM], [BATCH_SIZE, SEQ_LEN, HEADS]
    for name, g in (("gated_delta_rule", scalars), ("gated_delta_rule, KDA", vectors)):
        yield Show(name, [vectors, vectors, vectors, g, scalars, [HEADS]], fused, loop)
