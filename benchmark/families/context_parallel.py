"""One rank's share of a long sequence against the whole, in bfloat16 and without communication."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqfuse.torch import functional as F
from seqfuse.torch._group import TorchGroup

from .. import measure
from ..passes import run_of
from ..row import Figures
from . import gated_delta, mamba2, mamba3, mamba3_mimo, rwkv7

TITLE = "Context parallelism"
PACKAGES = ["torch"]
SEQ_LEN, RANKS = 131072, 8

_Scan = tuple[Callable[[int], list[Tensor]], Callable[..., Any]]  # its inputs by seq_len, its call


class SilentGroup(TorchGroup):
    """It chains as many summaries as the last rank does forward, and the first rank backward."""

    def __init__(self) -> None:
        self._rank, self._size = RANKS - 1, 2 * RANKS - 1
        self.gathered: dict[int, Tensor] = {}  # by length: the rows of the first such call
        self.sent_bytes = 0

    def all_gather(self, vector: Tensor) -> Tensor:
        self.sent_bytes += vector.nbytes
        if len(vector) not in self.gathered:
            self.gathered[len(vector)] = vector.repeat(self._size, 1)
        return self.gathered[len(vector)]


def _gated_delta(per_channel: bool, key_heads: int) -> _Scan:
    def call(*x: Tensor, **options: Any) -> Any:
        options |= {"A_log": x[5], "dt_bias": x[6], **gated_delta.FUSED}
        return F.gated_delta_rule(x[0], x[1], x[2], x[3], x[4], **options)

    return lambda seq_len: gated_delta.Case(per_channel, 1, seq_len, key_heads).inputs(), call


def _mamba2(*x: Tensor, **options: Any) -> Any:
    options |= {"D": x[5], "dt_bias": x[6], "dt_softplus": True}
    return [F.fused_mamba2_scan(x[0], x[1], x[2], x[3], x[4], **options)]


SCANS: dict[str, _Scan] = {
    "`generalized_delta_rule`, 32, 64": (
        lambda seq_len: rwkv7.tokens_for((1, seq_len, 32, 64)),
        partial(F.generalized_delta_rule, decay="log"),
    ),
    "Gated DeltaNet, 16, 32, 128": _gated_delta(False, 16),
    "KDA, 32, 32, 128": _gated_delta(True, 32),
    "`fused_mamba2_scan`, 64, 64, 128, 1": (
        lambda seq_len: mamba2.inputs_for((1, seq_len, 64, 64, 128, 1)),
        _mamba2,
    ),
    "`fused_mamba3_scan`, 32, 64, 128": (
        lambda seq_len: mamba3.inputs_for((1, seq_len, 32, 64, 128)),
        F.fused_mamba3_scan,
    ),
    f"`fused_mamba3_mimo_scan`, 32, 64, 128, rank {mamba3_mimo.RANK}": (
        lambda seq_len: mamba3_mimo.inputs_for((1, seq_len, 32, 64, 128)),
        F.fused_mamba3_mimo_scan,
    ),
}


def _cells(scan: _Scan, direction: str) -> dict[str, str]:
    (inputs_for, call), group = scan, SilentGroup()
    torch.manual_seed(0)
    whole, stretch = inputs_for(SEQ_LEN), inputs_for(SEQ_LEN // RANKS)
    runs = {
        "Whole": run_of(lambda *x: call(*x)[:1], whole, direction),
        "Plain stretch": run_of(lambda *x: call(*x)[:1], stretch, direction),
        "One rank": run_of(lambda *x: call(*x, sequence_group=group)[:1], stretch, direction),
    }
    group.sent_bytes = 0
    if not all(result.isfinite().all() for result in runs["One rank"]()):
        raise ArithmeticError("one rank's results are not finite")
    sent, times = group.sent_bytes, measure.median_times(runs)
    return {
        **{name: f"{time:.0f}" for name, time in times.items()},
        "Of the whole": f"{times['One rank'] / times['Whole']:.1%}",
        "KiB sent by a rank": f"{sent / 1024:.0f}",
    }


def rows() -> Iterator[Figures]:
    for direction in ("forward", "training"):
        table = f"Microseconds for {SEQ_LEN} tokens on {RANKS} ranks, {direction}"
        for name, scan in SCANS.items():
            yield Figures(table, name, partial(_cells, scan, direction))
