"""Mamba-3 in bfloat16, against the Triton kernels of mamba_ssm."""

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
from ..passes import exact_results, randn, run_of
from ..row import OURS, Row, Run

TITLE = "Mamba-3"
PACKAGES = ["torch", "triton", "mamba-ssm"]
PEER = "mamba_ssm"

_Shape = tuple[int, int, int, int, int]  # batch_size, seq_len, num_heads, value_dim, key_dim

SHAPES: list[_Shape] = [(4, 4096, 32, 64, 128), (1, 16384, 32, 64, 128)]
STEP_SHAPE: _Shape = (128, 1, 32, 64, 128)
TRAPEZOID_SHAPE = (16, 32, 8192)
ANGLES = 32
_PEER_CHUNK = 16  # its fastest for bwd_dtrap_ddt


def inputs_for(shape: _Shape, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    batch_size, seq_len, heads, _, key_dim = shape
    q, k = (randn(batch_size, seq_len, 1, key_dim) for _ in range(2))
    rate, dt, trap = (randn(batch_size, heads, seq_len, wide=i < 2) for i in range(3))
    dt = torch.nn.functional.softplus(dt - 4)
    adt = -dt * torch.nn.functional.softplus(rate)
    biases = [randn(heads, key_dim, wide=True) for _ in range(2)]
    angles, d = randn(*shape[:3], ANGLES, wide=True), randn(heads, wide=True)
    inputs = [q, k, randn(*shape[:4]), adt, dt, trap, *biases, angles, d, randn(*shape[:4])]
    return [x if x.dtype == torch.float32 else x.to(dtype) for x in inputs]


def scan_of(
    name: str,
    shape: _Shape,
    direction: str,
    bounds: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Run:
    scan: Any = F.fused_mamba3_scan
    inputs = inputs_for(shape, dtype)
    if name == OURS:
        return run_of(lambda *x: scan(*x, cu_seqlens=bounds)[:1], inputs, direction)
    scan = mamba_peer.kernel("mamba3_siso_combined", "mamba3_siso_combined")
    return run_of(lambda *x: [scan(*x, cu_seqlens=bounds)], inputs, direction)


def exact_scan(shape: _Shape, bounds: Tensor | None = None) -> Sequence[Tensor]:
    """The results of a training row, from the CPU kernel in float64."""
    inputs, on_cpu = inputs_for(shape), None if bounds is None else bounds.cpu()
    scan: Any = F.fused_mamba3_scan
    return exact_results(lambda *x: scan(*x, cu_seqlens=on_cpu)[:1], inputs, inputs[2])


def exact_first_output(shape: _Shape, dtype: torch.dtype = torch.bfloat16) -> Sequence[Tensor]:
    """The same for a forward row's first sequence."""
    batched = [0, 1, 2, 3, 4, 5, 8, 10]
    inputs = [x[:1] if i in batched else x for i, x in enumerate(inputs_for(shape, dtype))]
    scan: Any = F.fused_mamba3_scan
    return [scan(*(x.cpu().double() for x in inputs))[0].cuda()]


def _step(name: str, in_place: bool) -> Run:
    batch_size, _, heads, value_dim, key_dim = STEP_SHAPE
    inputs = mamba_peer.step_inputs(inputs_for(STEP_SHAPE))
    widths = [(ANGLES,), (value_dim, key_dim), (key_dim,), (value_dim,)]
    state = [randn(batch_size, heads, *width, wide=True) for width in widths]
    rows = torch.arange(batch_size, device="cuda") if in_place else None
    if name == OURS:
        step = partial(F.fused_mamba3_step, *inputs, state=state, state_indices=rows)
    else:
        step = partial(mamba_peer.kernel("mamba3_siso_step", "mamba3_siso_step"), *inputs, state)

    def run() -> Sequence[Tensor]:
        y, after = step()
        return y, after[1], after[2]

    return run


def _trapezoid_inputs() -> list[Tensor]:
    return [randn(*TRAPEZOID_SHAPE, wide=index > 0) for index in range(4)]


def _trapezoid(name: str) -> Run:
    if name == OURS:
        return partial(F.bwd_dtrap_ddt, *_trapezoid_inputs())
    backward = mamba_peer.kernel("mamba3_mimo_utils", "bwd_dtrap_ddt_triton")
    return partial(backward, *_trapezoid_inputs(), _PEER_CHUNK)


def _exact_trapezoid() -> Sequence[Tensor]:
    return [x.cuda() for x in F.bwd_dtrap_ddt(*(x.cpu().double() for x in _trapezoid_inputs()))]


def traffic_of(shape: _Shape, training: bool) -> int:
    inputs = 2 * 2 * shape[4] + shape[2] * (2 * 2 * shape[3] + 4 * ANGLES + 10)
    output = 2 * shape[2] * shape[3]
    return shape[0] * shape[1] * (3 * inputs + 2 * output if training else inputs + output)


def warm_up() -> None:
    for shape, direction in itertools.product(SHAPES, ["forward", "training"]):
        scan_of(PEER, (shape[0], 1024, *shape[2:]), direction)()
    _step(PEER, False)()


def rows() -> Iterator[Row]:
    for direction, shape in itertools.product(["forward", "training"], SHAPES):
        training = direction == "training"
        yield Row(
            f"`fused_mamba3_scan`, {direction}",
            ", ".join(map(str, shape)),
            {name: partial(scan_of, name, shape, direction) for name in (OURS, PEER)},
            tolerance=1e-2 if training else 2e-2,  # in the latter both sides round
            traffic=traffic_of(shape, training),
            exact=(partial(exact_scan, shape), ()) if training else None,
        )
    batch_size, _, heads, value_dim, key_dim = STEP_SHAPE
    state = batch_size * heads * 4 * (value_dim * key_dim + value_dim + key_dim + ANGLES)
    for in_place in (False, True):
        yield Row(
            "`fused_mamba3_step`",
            f"{', '.join(map(str, STEP_SHAPE))}, {'pool' if in_place else 'new state'}",
            {name: partial(_step, name, in_place) for name in (OURS, PEER)},
            tolerance=1e-2,
            traffic=2 * state + traffic_of(STEP_SHAPE, False),
        )
    yield Row(
        "`bwd_dtrap_ddt`",
        ", ".join(map(str, TRAPEZOID_SHAPE)),
        {name: partial(_trapezoid, name) for name in (OURS, PEER)},
        tolerance=1e-2,
        traffic=20 * math.prod(TRAPEZOID_SHAPE),
        exact=(_exact_trapezoid, ()),
    )
