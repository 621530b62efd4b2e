"""LSTM and GRU."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import paddle
from paddle import Tensor
from paddle.nn.functional import sigmoid

from seqfuse.incubate.nn import functional as F

from .show import Show

BATCH_SIZE, SEQ_LEN, HIDDEN = 16, 64, 128


def loop(gates: int, x: Tensor, weight_ih: Tensor, weight_hh: Tensor, bias: Tensor) -> list[Tensor]:
    h = c = paddle.zeros([BATCH_SIZE, HIDDEN], x.dtype)
    outputs = []
    for from_x in (paddle.matmul(x, weight_ih, transpose_y=True) + bias).unbind(1):
        from_h = paddle.matmul(h, weight_hh, transpose_y=True)
        if gates == 4:
            i, f, g, o = (from_x + from_h).split(4, 1)
            c = sigmoid(f) * c + sigmoid(i) * g.tanh()
            h = sigmoid(o) * c.tanh()
        else:
            (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.split(3, 1), from_h.split(3, 1)
            n = (x_n + sigmoid(x_r + h_r) * h_n).tanh()
            h = n + sigmoid(x_z + h_z) * (h - n)
        outputs.append(h)
    return [paddle.stack(outputs, 1)]


def fused(gates: int, *inputs: Tensor) -> list[Tensor]:
    op = F.fused_lstm if gates == 4 else F.fused_gru
    return [op(*inputs, precision="fp32")[0]]


def loop_both_ways(x: Tensor, *weights: Tensor) -> list[Tensor]:
    (forward,), (reverse,) = loop(4, x, *weights[:3]), loop(4, x.flip(1), *weights[3:])
    return [paddle.concat([forward, reverse.flip(1)], -1)]


def fused_both_ways(x: Tensor, *weights: Tensor) -> list[Tensor]:
    directions = [weights[:3], weights[3:]]
    return [F.fused_rnn_stack(x, directions, bidirectional=True, precision="fp32")[0]]


def shows() -> Iterator[Show]:
    for name, gates in (("fused_lstm", 4), ("fused_gru", 3)):
        weight = [gates * HIDDEN, HIDDEN]
        shapes = [[BATCH_SIZE, SEQ_LEN, HIDDEN], weight, weight, weight[:1]]
        yield Show(name, shapes, partial(fused, gates), partial(loop, gates), spread=0.05)
    weight = [4 * HIDDEN, HIDDEN]
    shapes = [[BATCH_SIZE, SEQ_LEN, HIDDEN], *2 * [weight, weight, weight[:1]]]
    yield Show("fused_rnn_stack", shapes, fused_both_ways, loop_both_ways, spread=0.05)
