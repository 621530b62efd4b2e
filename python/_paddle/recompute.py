"""Lets Paddle's default `recompute` take SeqFuse's layers.

It follows only the tensors at the top of a function's arguments and results. For those in a layer's
state it drops the gradient, or crashes. So it gets both as flat tuples.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed.fleet.recompute.recompute import RecomputeFunction
from paddle.utils import flatten, map_structure

_PACKAGE = __name__.partition(".")[0]


def _is_ours(function: Callable[..., Any]) -> bool:
    """Whether it is one of SeqFuse's layers, or a method of one."""
    classes = type(getattr(function, "__self__", function)).__mro__
    return any(cls.__module__.startswith(f"{_PACKAGE}.") for cls in classes)


def _is_state(x: Any) -> bool:
    return isinstance(x, (tuple, list)) and any(map(paddle.is_tensor, x))


def _apply(cls: Any, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    apply = super(RecomputeFunction, cls).apply
    if options or not _is_ours(function):
        return apply(function, *arguments, **options)
    # The first arguments are Paddle's own settings, whose number depends on its version.
    leaves = [leaf for x in arguments for leaf in (x if _is_state(x) else [x])]
    present = None

    def flat(*inputs: Any) -> tuple[Any, ...]:
        nonlocal present
        given, settings = iter(inputs), len(leaves) - len(inputs)
        nested = [
            tuple(next(given) for _ in x) if _is_state(x) else next(given)
            for x in arguments[settings:]
        ]
        results = function(*nested)
        present = map_structure(lambda y: y is not None, results)
        # Each result must be a tensor of its own, but a layer may return an input, or one twice.
        seen, own = set(map(id, inputs)), []
        for y in flatten(results):
            if y is not None:
                own.append(paddle.assign(y) if id(y) in seen else y)
                seen.add(id(y))
        return tuple(own)

    tensors = iter(flatten(apply(flat, *leaves)))
    return map_structure(lambda exists: next(tensors) if exists else None, present)


def flatten_states() -> None:
    RecomputeFunction.apply = classmethod(_apply)
