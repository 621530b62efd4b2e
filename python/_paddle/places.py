"""Brings an eager call's inputs to one GPU, as Paddle does for its own ops."""

from __future__ import annotations

from typing import Any

import paddle

from .._runtime.spec import Spec
from .host import Tensor, expects_backward


class _Copy(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Paddle's own copies between places have no gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, place: Any) -> Tensor:
        context.place = x.place
        return x._copy_to(place, True)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return grad._copy_to(context.place, True)


def _target(places: list[Any]) -> Any:
    """The first GPU among them; or for pinned memory the current GPU, if there is one; or None."""
    if any(place.is_cuda_pinned_place() for place in places):
        places = [*places, paddle.base.libpaddle.Place()]
        places[-1].set_place(paddle.base.framework._current_expected_place())
    return next((place for place in places if place.is_gpu_place()), None)


def on_one_place(spec: Spec, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A pool stays where it is, since a copy would take the update."""
    target = _target([x.place for x in inputs if x is not None])
    if target is None:
        return inputs
    moved = list(inputs)
    for index, (name, x) in enumerate(zip(spec.inputs, inputs, strict=True)):
        if x is None or index in spec.overwritten.values():
            continue
        may_stay = name in spec.skip_transform
        if x.place.is_cuda_pinned_place() or (x.place.is_cpu_place() and not may_stay):
            moved[index] = (
                _Copy.apply(x, target) if expects_backward([x]) else x._copy_to(target, True)
            )
    return tuple(moved)
