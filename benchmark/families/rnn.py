"""One LSTM or GRU layer against cuDNN, with as many inputs as hidden units."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import seqfuse
from seqfuse.torch import nn

from ..passes import replayed
from ..row import OURS, Row, Run

TITLE = "LSTM and GRU"
PACKAGES = ["torch", "nvidia-cudnn-cu13"]

_Shape = tuple[int, int, int]  # seq_len, batch_size, hidden_size

SHAPES: list[_Shape] = [
    (512, 1, 512),
    (512, 16, 256),
    (512, 16, 1024),
    (1024, 16, 768),
    (512, 64, 512),
    (512, 64, 1024),
    (256, 64, 1728),
    (256, 512, 512),
]
COLUMNS = [
    ("LSTM", "tf32", SHAPES),
    ("LSTM", "bf16", SHAPES),
    ("LSTM", "fp16", SHAPES[1:6]),
    ("LSTM", "fp32", SHAPES[:4]),
    ("GRU", "tf32", SHAPES),
    ("GRU", "bf16", SHAPES),
]
_DTYPES = {"tf32": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.half}
_TOLERANCES = {"tf32": 4e-3, "fp32": 2e-5, "bf16": 2e-2, "fp16": 4e-3}  # both sides round
EXCHANGE = 0.46  # microseconds for the quickest one on an H100: a barrier over eight blocks


def _contender(
    name: str, cell: str, mode: str, shape: _Shape, train: bool, lengths: Sequence[int]
) -> Run:
    hidden, dtype = shape[2], _DTYPES[mode]
    if name == OURS:
        precision = "fp32" if mode == "fp32" else "tf32"
        layer = getattr(nn, cell)(hidden, hidden, device="cuda", dtype=dtype, precision=precision)
    else:
        layer = getattr(torch.nn, cell)(hidden, hidden, device="cuda", dtype=dtype)
        torch.backends.cudnn.allow_tf32 = mode != "fp32"
    x, seed = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(2))
    layer.train(train)
    if lengths:
        packed, grad_outputs = (
            pack_padded_sequence(v, [*lengths], enforce_sorted=False) for v in (x, seed)
        )
        x, seed = packed.data, grad_outputs.data

    def run() -> Sequence[torch.Tensor]:
        with torch.set_grad_enabled(train):
            x.requires_grad_(train)
            y = layer(packed)[0].data if lengths else layer(x)[0]
        grads = torch.autograd.grad(y, [x, *layer.parameters()], seed) if train else ()
        return [y.detach(), *grads]

    return replayed(run) if name == "cuDNN, graph" else run


def row_for(
    table: str,
    name: str,
    cell: str,
    mode: str,
    shape: _Shape,
    train: bool,
    lengths: Sequence[int] = (),
) -> Row:
    """With `lengths`, the batch is packed."""
    precision = "fp32" if mode == "fp32" else "tf32"
    return Row(
        table,
        name,
        {
            key: partial(_contender, key, cell, mode, shape, train, lengths)
            for key in (OURS, "cuDNN", "cuDNN, graph")
        },
        _TOLERANCES[mode],
        latency=EXCHANGE * shape[0] * (2 if train else 1),
        note="stepwise"
        if shape[0] <= 2
        else seqfuse.rnn_path(
            cell.lower(), *shape[1:], dtype=str(_DTYPES[mode]), precision=precision
        ),
    )


def rows() -> Iterator[Row]:
    for (cell, mode, shapes), train in itertools.product(COLUMNS, [False, True]):
        table = f"{cell}, {mode}, {'training' if train else 'inference'}"
        for shape in shapes:
            yield row_for(table, ", ".join(map(str, shape)), cell, mode, shape, train)
