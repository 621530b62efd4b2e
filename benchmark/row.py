"""What a family of ops tells the benchmark."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

OURS = "SeqFuse"


def speedup_cell(ratio: float) -> str:
    """A row that we lose stands in bold."""
    return f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**"


# Does the work once, and returns the results that are compared between contenders.
Run = Callable[[], Sequence["torch.Tensor"]]
# Makes the inputs, from the same seed for all contenders. It raises ImportError if it is missing.
Contender = Callable[[], Run]


@dataclass(frozen=True)
class Row:
    table: str  # the heading that it stands under
    name: str
    contenders: Mapping[str, Contender]  # OURS, and the peers
    tolerance: float  # of the relative L2 difference from `exact`, or else from each peer
    traffic: int = 0  # the bytes that a memory-bound op cannot avoid moving
    latency: float = 0  # or the microseconds that a serial op cannot avoid waiting
    note: str = ""  # such as the path that our op takes
    peers_may_decline: bool = False  # with NotImplementedError, when they first run
    # Makes a part of each result in float64, from the contenders' seed; and the index of that part.
    exact: tuple[Run, tuple[slice, ...]] | None = None

    def limit(self, bytes_per_microsecond: float) -> float:
        """The least microseconds that the row could take."""
        return max(self.traffic / bytes_per_microsecond, self.latency)


@dataclass(frozen=True)
class Figures:
    """A row that is no race on the GPU's clock, and so measures itself."""

    table: str
    name: str
    cells: Callable[[], dict[str, str]]  # by column

    def record(self) -> dict[str, Any]:
        return {"table": self.table, "name": self.name, "cells": self.cells()}
