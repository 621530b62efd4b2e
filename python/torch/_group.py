"""A process group of `torch.distributed`, as context parallelism needs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._parallel.group import Group, Rule
from .._runtime.attributes import wrong_type
from ._arrays import TorchArrays

# Its older name is deprecated where it has the newer one.
_all_gather: Any = getattr(dist, "all_gather_single", getattr(dist, "all_gather_into_tensor", None))


class TorchGroup(Group):
    xp = TorchArrays()

    def __init__(self, op: str, group: Any) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise wrong_type(op, "sequence_group", "a process group that has this rank", group)
        self._group = group
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)

    def offsets(self, like: Tensor) -> Tensor:
        return torch.arange(-self._rank, self._size - self._rank, device=like.device)

    def all_gather(self, vector: Tensor) -> Tensor:
        rows = vector.new_empty(self._size * len(vector))
        _all_gather(rows, vector, self._group)
        return rows.view(self._size, len(vector))

    def all_reduce(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._group)
        return total

    def with_backward(
        self, rule: Rule, saved: Sequence[Any], outputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        return _Node.apply(rule, saved, *outputs)  # type: ignore[no-any-return,no-untyped-call,unused-ignore]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, saved: Sequence[Any], *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.rule = rule
        ctx.save_for_backward(*saved)
        return tuple([y.detach() for y in outputs])  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a call with sequence_group has no second derivative")
        return None, None, *ctx.rule(ctx.saved_tensors, grads)
