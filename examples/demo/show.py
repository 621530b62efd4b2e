"""What a family of ops tells the demo."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Sequence[Any]]  # from Paddle tensors to Paddle tensors


@dataclass(frozen=True)
class Show:
    name: str
    shapes: list[list[int]]  # of the inputs, which are random and all get gradients
    fused: Function
    plain: Function  # in float64, it is also the reference
    spread: float = 1.0  # the inputs' standard deviation
    tolerance: float = 1e-5
