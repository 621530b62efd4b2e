"""The two ends of the scale: the host's time for a tiny call, and growth with the length."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from .. import measure
from ..row import OURS, Figures, Run
from . import mamba3, rnn, rope, rwkv7

TITLE = "Small and long calls"
PACKAGES = ["torch", "triton", "liger-kernel"]


def _host_microseconds(run: Run) -> float:
    """The kernels are so short that the host never waits for them."""
    rounds = []
    for _ in range(8):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            run()
        rounds.append((time.perf_counter() - start) / 200 * 1e6)
    return statistics.median(rounds[1:])


def _host_cells(direction: str) -> dict[str, str]:
    contenders = rope.row_for("", rope.Shape(1, 1, 4, 2, 64), "half", direction).contenders
    cells = {}
    for name in (OURS, "Liger"):
        try:
            cells[name] = f"{_host_microseconds(contenders[name]()):.1f}"
        except ImportError:
            cells[name] = "missing"
    return cells


def _growth_cells(make: Callable[[int], Run], seq_len: int) -> dict[str, str]:
    runs = {"short": make(seq_len), "long": make(10 * seq_len)}
    times = measure.median_times(runs)
    memory = measure.peak_bytes(runs["long"]) / measure.peak_bytes(runs["short"])
    return {
        "Length": str(seq_len),
        "Time": f"{times['long'] / times['short']:.2f}",
        "Memory": f"{memory:.2f}",
    }


def rows() -> Iterator[Figures]:
    for direction in ("forward", "training"):
        table = "Host time of an eager call in PyTorch"
        yield Figures(table, f"`fused_rope`, {direction}", partial(_host_cells, direction))
    makers: dict[str, Callable[[int], Run]] = {
        "`fused_rope`, 4, T, 32, 8, 128": lambda t: rope.row_for(
            "", rope.Shape(4, t, 32, 8, 128), "half", "training"
        ).contenders[OURS](),
        "LSTM, bf16, T, 16, 1024": lambda t: rnn.row_for(
            "", "", "LSTM", "bf16", (t, 16, 1024), True
        ).contenders[OURS](),
        "`generalized_delta_rule`, 2, T, 64, 64": lambda t: rwkv7.scan_of(
            OURS, (2, t, 64, 64), "training"
        ),
        "`fused_mamba3_scan`, 4, T, 32, 64, 128": lambda t: mamba3.scan_of(
            OURS, (4, t, 32, 64, 128), "training"
        ),
    }
    for name, make in makers.items():
        yield Figures(
            "Growth at ten times the length, in training", name, partial(_growth_cells, make, 2048)
        )
