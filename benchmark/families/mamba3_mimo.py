"""Multi-input Mamba-3 in bfloat16, against the TileLang kernels of mamba_ssm.

The peer runs at two chunk sizes, each as a contender of its own, so the speed-up is over the
better. The step has no peer here, and is compared with a copy of its bytes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqfuse.torch import functional as F

from .. import mamba_peer
from ..passes import Function, exact_results, randn, run_of
from ..row import OURS, Row, Run
from . import mamba3

TITLE = "Multi-input Mamba-3"
PACKAGES = ["torch", "triton", "tilelang", "mamba-ssm"]
RANK = 4
# It takes chunks of at least 8 tokens, and advises at most 64 rows for its shared memory.
CHUNKS = {f"{mamba3.PEER}, chunks of {size}": size for size in (8, 64 // RANK)}

_Shape = tuple[int, int, int, int, int]  # batch_size, seq_len, num_heads, value_dim, key_dim

SHAPE: _Shape = (4, 4096, 32, 64, 128)
STEP_SHAPE: _Shape = (128, 1, 32, 64, 128)


def inputs_for(shape: _Shape) -> list[Tensor]:
    batch_size, seq_len, heads, value_dim, key_dim = shape
    _, _, v, adt, dt, trap, _, _, angles, d, z = mamba3.inputs_for(shape)
    q, k = (randn(batch_size, seq_len, RANK, 1, key_dim) for _ in range(2))
    widths = [key_dim] * 2 + [value_dim] * 3
    weights = [randn(heads, RANK, width, wide=True) for width in widths]
    return [q, k, v, adt, dt, trap, *weights, angles, d, z]


def _scan(name: str, shape: _Shape) -> Function:
    scan: Any = F.fused_mamba3_mimo_scan
    if name == OURS:
        return lambda *x: scan(*x)[:1]
    scan = mamba_peer.load("ops.tilelang.mamba3.mamba3_mimo").mamba3_mimo
    return lambda *x: [scan(*x, CHUNKS[name], shape[4] // mamba3.ANGLES, torch.bfloat16)]


def scan_of(name: str, shape: _Shape, direction: str) -> Run:
    return run_of(_scan(name, shape), inputs_for(shape), direction)


def exact_scan(shape: _Shape, training: bool) -> Sequence[Tensor]:
    inputs, scan = inputs_for(shape), _scan(OURS, shape)
    if training:
        return exact_results(scan, inputs, inputs[2])
    return [y.to(inputs[2].device) for y in scan(*(x.cpu().double() for x in inputs))]


def _state_shapes(shape: _Shape) -> list[tuple[int, ...]]:
    batch_size, _, heads, value_dim, key_dim = shape
    return [
        (batch_size, heads, mamba3.ANGLES),
        (batch_size, heads, value_dim, key_dim),
        (batch_size, RANK, heads, key_dim),
        (batch_size, heads, value_dim),
    ]


def _step(shape: _Shape) -> Run:
    inputs, pools = inputs_for(shape), [randn(*each, wide=True) for each in _state_shapes(shape)]
    rows = torch.arange(shape[0], device=inputs[0].device)
    step: Any = partial(F.fused_mamba3_mimo_step, *inputs, state=pools, state_indices=rows)
    return lambda: step()[:1]


def traffic_of(shape: _Shape, training: bool) -> int:
    further_ranks = shape[0] * shape[1] * (RANK - 1) * 2 * 2 * shape[4]
    return mamba3.traffic_of(shape, training) + further_ranks * (3 if training else 1)


def rows() -> Iterator[Row]:
    for direction in ("forward", "training"):
        training = direction == "training"
        yield Row(
            f"`fused_mamba3_mimo_scan`, {direction}",
            f"{', '.join(map(str, SHAPE))}, rank {RANK}",
            {name: partial(scan_of, name, SHAPE, direction) for name in (OURS, *CHUNKS)},
            tolerance=1e-2,
            traffic=traffic_of(SHAPE, training),
            exact=(partial(exact_scan, SHAPE, training), ()),
        )
    yield Row(
        "`fused_mamba3_mimo_step`",
        f"{', '.join(map(str, STEP_SHAPE))}, rank {RANK}, pool",
        {OURS: partial(_step, STEP_SHAPE)},
        tolerance=1e-2,
        traffic=8 * sum(map(math.prod, _state_shapes(STEP_SHAPE))) + traffic_of(STEP_SHAPE, False),
    )
