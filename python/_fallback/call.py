"""One call of the fallback: its framework, device and precision, and helpers that need them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from .arrays import Arrays, Tensor


@dataclass(frozen=True)
class Call:
    xp: Arrays
    op: str
    like: Tensor  # on the device
    dtype: str  # of the widened inputs

    def constant(self, values: Sequence[float]) -> Tensor:
        return self.xp.constant(values, self.dtype, self.like)

    def arange(self, count: Any) -> Tensor:
        return self.xp.arange(count, self.like)

    def zeros(self, *shape: Any) -> Tensor:
        return self.xp.ops.broadcast_to(self.constant([0]), list(shape))

    def reshape(self, x: Tensor, *shape: Any) -> Tensor:
        return self.xp.ops.reshape(x, list(shape))

    def dot(self, x: Tensor, y: Tensor) -> Tensor:
        """Along the last axis, which stays."""
        return self.xp.ops.sum(x * y, -1)[..., None]

    def mean(self, x: Tensor) -> Tensor:
        """Along the last axis, which stays. Paddle 2.6 would round plain numbers to float32."""
        return self.xp.ops.sum(x, -1)[..., None] / self.constant([x.shape[-1]])

    def root_mean_square(self, x: Tensor, eps: float) -> Tensor:
        return self.xp.ops.sqrt(self.mean(x * x) + self.constant([eps]))

    def where(self, condition: Tensor, x: Tensor, otherwise: Tensor = None) -> Tensor:
        """By default zeros where the condition fails, whose axes are the first of x."""
        ops, condition = self.xp.ops, _with_rank_of(x, condition)
        return ops.where(condition, x, ops.zeros_like(x) if otherwise is None else otherwise)

    def nan_unless(self, valid: Tensor, x: Tensor) -> Tensor:
        """NaN where `valid` fails, in x and in its gradient."""
        ones = self.xp.ops.zeros_like(self.xp.cast(valid, self.dtype)) + 1
        return x * _with_rank_of(x, self.xp.ops.where(valid, ones, ones * math.nan))

    def count(self, condition: Tensor, axis: int) -> Tensor:
        """How often it holds along an axis, in int32."""
        return self.xp.cast(self.xp.ops.sum(self.xp.cast(condition, "int32"), axis), "int32")

    def indices(self, values: Tensor, valid: Tensor) -> Tensor:
        """In int32, with 0 for those that are not valid."""
        return self.xp.cast(self.where(valid, values), "int32")

    def check(self, indices: Tensor, problem: Callable[[NDArray[Any]], str | None]) -> None:
        """Raises on bad index values, if they can be read."""
        values = self.xp.read(indices)
        if values is not None and (text := problem(values)):
            raise ValueError(f"{self.op}: {text}")

    def check_range(self, indices: Tensor, least: int, end: Any, rule: str) -> Tensor:
        """Returns which are valid."""

        def problem(values: NDArray[Any]) -> str | None:
            bad = values[(values < least) | (values >= int(end))]
            wanted = rule.format(end=int(end), last=int(end) - 1)
            return f"{wanted}, but has {bad[0]}" if bad.size else None

        self.check(indices, problem)
        end = end if isinstance(end, int) else self.xp.cast(end, self.xp.dtype(indices))
        return (indices >= least) & (indices < end)


def _with_rank_of(x: Tensor, leading: Tensor) -> Tensor:
    """Appends axes of size 1."""
    for _ in range(len(x.shape) - len(leading.shape)):
        leading = leading[..., None]
    return leading
