"""Mamba-2 in bfloat16, against the Triton kernels of mamba_ssm.

As in a model's layer, the calls have D, dt_bias and the softplus, and leave z to the norm. The peer
runs at several chunk sizes, each as a contender of its own, so the speed-up is over the best.
"""

from __future__ import annotations

import itertools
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

TITLE = "Mamba-2"
PACKAGES = ["torch", "triton", "mamba-ssm"]
PEER = "mamba_ssm"
CHUNKS = {f"{PEER}, chunks of {size}": size for size in (64, 128, 256)}

# batch_size, seq_len, num_heads, value_dim, key_dim, num_groups
_Shape = tuple[int, int, int, int, int, int]

SHAPES: list[_Shape] = [
    (4, 4096, 64, 64, 128, 8),
    (4, 4096, 48, 64, 256, 1),
    (1, 32768, 64, 64, 128, 1),
]
STEP_SHAPES: list[_Shape] = [(128, 1, 64, 64, 128, 8), (128, 1, 48, 64, 256, 1)]


def inputs_for(shape: _Shape) -> list[Tensor]:
    """x, dt, A, B, C, D and dt_bias. The rates and steps are those of a fresh model."""
    batch_size, seq_len, heads, _, key_dim, groups = shape
    B, C = (randn(batch_size, seq_len, groups, key_dim) for _ in range(2))
    x, dt, D = randn(*shape[:4]), randn(*shape[:3]), randn(heads, wide=True)
    A, steps = -1 - 15 * torch.rand_like(D), 10 ** (-1 - 2 * torch.rand_like(D))
    return [x, dt, A, B, C, D, steps.expm1().log()]


def _scan(name: str) -> Function:
    scan: Any = F.fused_mamba2_scan
    if name != OURS:
        scan = mamba_peer.load("ops.triton.ssd_combined").mamba_chunk_scan_combined
    size = CHUNKS.get(name)
    return lambda *x: [scan(*x[:5], size, D=x[5], dt_bias=x[6], dt_softplus=True)]


def scan_of(name: str, shape: _Shape, direction: str) -> Run:
    return run_of(_scan(name), inputs_for(shape), direction)


def exact_scan(shape: _Shape) -> Sequence[Tensor]:
    inputs = inputs_for(shape)
    return exact_results(_scan(OURS), inputs, inputs[0])


def _step(name: str, shape: _Shape) -> Run:
    """Both update a pool in place, and return only y."""
    batch_size, _, heads, value_dim, key_dim, _ = shape
    x, dt, A, B, C, D, dt_bias = (x[:, 0] if x.ndim > 1 else x for x in inputs_for(shape))
    pool = randn(batch_size, heads, value_dim, key_dim, wide=True)
    rows = torch.arange(batch_size, dtype=torch.int32, device=x.device)
    if name == OURS:
        step = partial(F.fused_mamba2_step, x, dt, A, B, C, D, None, dt_bias, dt_softplus=True)
        return lambda: step(state=pool, state_indices=rows)[:1]
    update = mamba_peer.load("ops.triton.selective_state_update").selective_state_update
    # It takes a value for each channel, and is fastest when their strides are 0.
    dt, D, dt_bias = (each[..., None].expand(*each.shape, value_dim) for each in (dt, D, dt_bias))
    A = A[:, None, None].expand(pool.shape[1:])
    return lambda: [update(pool, x, dt, A, B, C, D, None, dt_bias, True, rows)]


def traffic_of(shape: _Shape, training: bool) -> int:
    batch_size, seq_len, heads, value_dim, key_dim, groups = shape
    inputs, output = 2 * groups * key_dim + heads * (value_dim + 1), heads * value_dim
    return 2 * batch_size * seq_len * (3 * inputs + 2 * output if training else inputs + output)


def warm_up() -> None:
    for name, shape, direction in itertools.product(CHUNKS, SHAPES, ["forward", "training"]):
        scan_of(name, (shape[0], 1024, *shape[2:]), direction)()


def rows() -> Iterator[Row]:
    for direction, shape in itertools.product(["forward", "training"], SHAPES):
        training = direction == "training"
        yield Row(
            f"`fused_mamba2_scan`, {direction}",
            ", ".join(map(str, shape)),
            {name: partial(scan_of, name, shape, direction) for name in (OURS, *CHUNKS)},
            tolerance=1e-2 if training else 2e-2,  # in the latter both sides round
            traffic=traffic_of(shape, training),
            exact=(partial(exact_scan, shape), ()) if training else None,
        )
    for shape in STEP_SHAPES:
        yield Row(
            "`fused_mamba2_step`",
            f"{', '.join(map(str, shape))}, pool",
            {name: partial(_step, name, shape) for name in (OURS, PEER)},
            tolerance=1e-2,
            traffic=8 * math.prod(shape[:5]) + traffic_of(shape, False),
        )
