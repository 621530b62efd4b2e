"""The scans on inputs that take another form of their kernels, each after its usual neighbour."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from ..row import OURS, Row
from . import gated_delta, mamba3, rwkv7

TITLE = "Other dtypes, decays and sizes of the scans"
PACKAGES = ["torch"]

TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}
RWKV7 = [
    *(((4, 4096, 32, 128), torch.bfloat16, log_decay) for log_decay in (-2, -4.9, -10)),
    *(((4, 4096, 32, 128), torch.float16, log_decay) for log_decay in (-2, -10)),
    *(((8, 4096, 64, 64), dtype, None) for dtype in (torch.bfloat16, torch.float32)),
]
GATED_DELTA = [
    replace(case, dtype=dtype) for case in gated_delta.SHAPES[::2] for dtype in TOLERANCES
]
MAMBA3 = [
    *(((4, 4096, 32, 64, 128), dtype) for dtype in TOLERANCES),
    ((4, 4096, 32, 64, 256), torch.bfloat16),
]


def _name(scan: str, shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return ", ".join([scan, *map(str, shape), str(dtype).removeprefix("torch.")])


def _rows(direction: str) -> Iterator[Row]:
    table, training = f"Without peers, {direction}", direction == "training"
    for shape, dtype, log_decay in RWKV7:
        yield Row(
            table,
            _name("RWKV-7", shape, dtype) + (f", log decay {log_decay}" if log_decay else ""),
            {OURS: partial(rwkv7.scan_of, OURS, shape, direction, dtype, log_decay=log_decay)},
            TOLERANCES[dtype],
            traffic=rwkv7.traffic_of(shape, training) * dtype.itemsize // 2,
            exact=(partial(rwkv7.exact_scan, shape, dtype, log_decay=log_decay), rwkv7.SAMPLE),
        )
    for case in GATED_DELTA:
        yield Row(
            table,
            str(case),
            {OURS: partial(gated_delta.scan_of, OURS, case, direction)},
            TOLERANCES[case.dtype],
            traffic=case.traffic(training),
            exact=(partial(gated_delta.exact_scan, case), gated_delta.SAMPLE),
        )
    for sizes, dtype in MAMBA3:
        yield Row(
            table,
            _name("Mamba-3", sizes, dtype),
            {OURS: partial(mamba3.scan_of, OURS, sizes, direction, dtype=dtype)},
            TOLERANCES[dtype],
            traffic=mamba3.traffic_of(sizes, training) * dtype.itemsize // 2,
            exact=(partial(mamba3.exact_first_output, sizes, dtype), (slice(1),)),
        )


def rows() -> Iterator[Row]:
    return itertools.chain(_rows("forward"), _rows("training"))
