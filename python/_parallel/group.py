"""The little that context parallelism needs from a framework's distributed engine."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from .._fallback.arrays import Arrays, Tensor

# Takes the saved tensors and the outputs' gradients, and returns what the latter become.
Rule = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


class Group:
    """The ranks that share a sequence. A host fills in what is abstract."""

    xp: Arrays

    def offsets(self, like: Tensor) -> Tensor:
        """Each rank's number less this one's, on the device of `like`."""
        raise NotImplementedError

    def all_gather(self, vector: Tensor) -> Tensor:
        """With a row for each rank."""
        raise NotImplementedError

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks."""
        raise NotImplementedError

    def with_backward(
        self, rule: Rule, saved: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The same outputs, whose gradients pass through `rule`. `saved` is detached, or None."""
        raise NotImplementedError

    def without_autocast(self) -> contextlib.AbstractContextManager[Any]:
        """For a framework whose autocast would reach copies and elementwise ops."""
        return contextlib.nullcontext()

    def gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Gives tensors of one dtype a first axis of ranks, in one all-gather."""
        ops, sizes = self.xp.ops, [math.prod(x.shape) for x in parts]
        vectors = [ops.reshape(x, [size]) for x, size in zip(parts, sizes, strict=True)]
        rows = self.all_gather(self.xp.concat(vectors, 0))
        found, start = [], 0
        for x, size in zip(parts, sizes, strict=True):
            found.append(ops.reshape(rows[:, start : start + size], [rows.shape[0], *x.shape]))
            start += size
        return found

    def where(self, condition: Tensor, x: Tensor, otherwise: Tensor = None) -> Tensor:
        """By default zeros where the condition fails, whose axes are the first of x."""
        ops = self.xp.ops
        for _ in range(len(x.shape) - len(condition.shape)):
            condition = condition[..., None]
        return ops.where(condition, x, ops.zeros_like(x) if otherwise is None else otherwise)


def group_for(
    host: Any, op: str, sequence_group: object, cu_seqlens: object, serving: Sequence[object]
) -> Group:
    """`serving` has state_indices, has_initial_state, snapshot_every and any save_indices."""
    names = "cu_seqlens", "state_indices", "has_initial_state", "snapshot_every", "save_indices"
    for name, value in zip(names, (cu_seqlens, *serving), strict=False):
        if value is not None:
            raise ValueError(f"{op}: sequence_group and {name} cannot be given together")
    if isinstance(sequence_group, Group):  # such as the benchmark's, which sends nothing
        return sequence_group
    group: Group = host.group_of(op, sequence_group)
    return group
