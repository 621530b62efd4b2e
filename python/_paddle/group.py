"""A group of `paddle.distributed`, as context parallelism needs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group as ProcessGroup

from .._parallel.group import Group, Rule
from .._runtime.attributes import wrong_type
from . import host
from .arrays import PaddleArrays
from .host import Tensor


class PaddleGroup(Group):
    xp = PaddleArrays()
    without_autocast = staticmethod(host.without_autocast)

    def __init__(self, op: str, group: Any) -> None:
        if not isinstance(group, ProcessGroup) or group.rank < 0:
            raise wrong_type(op, "sequence_group", "a process group that has this rank", group)
        if not paddle.in_dynamic_mode():
            raise NotImplementedError(f"{op}: sequence_group needs Paddle's eager mode")
        self._group = group

    def offsets(self, like: Tensor) -> Tensor:
        return self.xp.arange(self._group.nranks, like) - self._group.rank

    def all_gather(self, vector: Tensor) -> Tensor:
        if self._group.nranks == 1:  # for which Paddle has no communicator
            return vector[None]
        rows: list[Tensor] = []
        dist.all_gather(rows, vector, self._group)
        return paddle.stack(rows)

    def all_reduce(self, x: Tensor) -> Tensor:
        total = self.xp.materialize(x)
        if self._group.nranks > 1:
            dist.all_reduce(total, group=self._group)
        return total

    def with_backward(
        self, rule: Rule, saved: Sequence[Any], outputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        if not host.expects_backward(outputs):
            return outputs
        return _Node.apply(lambda grads: rule(saved, grads), *outputs)  # type: ignore[no-any-return]


class _Node(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, rule: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # at which Paddle 2.6 would crash
        ctx.rule, ctx.metas = rule, [(y.shape, y.dtype) for y in outputs]
        # Views, since Paddle would take the tensors themselves for an update in place.
        return tuple([y.unsqueeze(0).squeeze(0) for y in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, ...]:
        pairs = zip(grads, ctx.metas, strict=True)
        like = next(grad for grad in grads if grad is not None)
        dense = [
            PaddleArrays().move(paddle.zeros(*meta), like) if grad is None else grad.detach()
            for grad, meta in pairs
        ]
        return tuple(ctx.rule(dense))
