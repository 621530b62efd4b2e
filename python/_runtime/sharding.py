"""Decides how one call is split over a mesh of devices, from the YAML's `sharding`.

Each axis of the mesh splits at most one of the op's dimensions. An input that lacks it is
replicated, and a gradient that lacks it is a partial sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .spec import Axis, Spec

Shape = Sequence[int]


class ShardDim(NamedTuple):
    """A dimension in one call."""

    inputs: tuple[int | None, ...]  # each tensor's axis, or None if it is absent or lacks one
    outputs: tuple[int | None, ...]
    max_shards: int  # the most equal shards that all those axes divide into


def shard_dims(
    spec: Spec,
    inputs: Sequence[Shape | None],
    outputs: Sequence[Shape | None],
    attrs: Sequence[Any],
) -> list[ShardDim]:
    flags = dict(zip(spec.attrs, attrs, strict=True))

    def place(axis: Axis | None, shape: Shape | None, single: bool = False) -> int | None:
        if axis is None or shape is None:
            return None
        index = axis.flagged if flags.get(axis.flag) else axis.plain
        if not -len(shape) <= index < len(shape):
            return None
        return None if axis.broadcasts and shape[index] == 1 and not single else index % len(shape)

    found = []
    for split in spec.splits:
        sizes = [
            shape[index]
            for axis, shape in zip(split.inputs, inputs, strict=True)
            if shape and (index := place(axis, shape)) is not None
        ]
        single = all(size == 1 for size in sizes)  # then nothing is broadcast
        found.append(
            ShardDim(
                tuple([place(*pair, single) for pair in zip(split.inputs, inputs, strict=True)]),
                tuple([place(*pair, single) for pair in zip(split.outputs, outputs, strict=True)]),
                math.gcd(*sizes),
            )
        )
    return found


def choose(
    spec: Spec,
    options: Sequence[ShardDim],
    mesh: Shape,
    sharded: Sequence[Sequence[int | None] | None],
) -> list[ShardDim | None]:
    """The dimension that each axis of the mesh splits, or None.

    `sharded` says for each input which of its axes lies along each axis of the mesh. The first
    input that is sharded along a dimension decides: those updated in place come first, then those
    of `kernel.data_type`.
    """
    order = [*spec.overwritten.values(), *spec.data_inputs, *range(len(sharded))]
    left = [dim.max_shards for dim in options]
    chosen: list[ShardDim | None] = []
    for position, size in enumerate(mesh):
        fitting = [
            number
            for index in order
            for number, dim in enumerate(options)
            if (axes := sharded[index])
            and axes[position] is not None
            and axes[position] == dim.inputs[index]
            if left[number] > 0 and left[number] % size == 0
        ]
        chosen.append(options[fitting[0]] if fitting else None)
        if fitting:
            left[fitting[0]] //= size
    return chosen
