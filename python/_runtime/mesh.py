"""Runs an op on PyTorch's or Paddle's distributed tensors, each rank on the shards it holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import sharding
from .spec import Meta, Spec

Tensor = Any


class Engine(NamedTuple):
    """A framework's distributed tensors."""

    shard: Any  # the placements' classes
    replicate: Any
    partial: Callable[[], Any]
    mesh_of: Callable[[Tensor], Any]  # None for a plain tensor
    axis_of: Callable[[Any], int | None]  # the tensor's axis, if a placement shards one evenly
    redistribute: Callable[[Tensor, Any, list[Any]], Tensor]
    to_local: Callable[[Tensor, Any, list[Any]], Tensor]  # takes the placements of the gradient
    from_local: Callable[[Tensor, Any, list[Any]], Tensor]


def run(
    engine: Engine,
    spec: Spec,
    call: Callable[[tuple[Tensor, ...], Any], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    attrs: Sequence[Any],
    metas: Sequence[Meta | None],
) -> list[Tensor]:
    """`metas` are the whole outputs'. A plain tensor counts as replicated."""
    meshes = [None if x is None else engine.mesh_of(x) for x in inputs]
    named = [
        (name, mesh) for name, mesh in zip(spec.inputs, meshes, strict=True) if mesh is not None
    ]
    first, mesh = named[0]
    for name, other in named:
        if not other == mesh:
            raise ValueError(
                f"{spec.public_name}: {name} must be on the mesh of {first}, but is on {other}"
            )

    shapes = [None if x is None else tuple(x.shape) for x in inputs]
    sharded = [
        None if own is None else [engine.axis_of(placement) for placement in x.placements]
        for x, own in zip(inputs, meshes, strict=True)
    ]
    options = sharding.shard_dims(spec, shapes, [meta and meta[0] for meta in metas], attrs)
    chosen = sharding.choose(spec, options, mesh.shape, sharded)

    def placements(side: str, index: int, otherwise: Callable[[], Any]) -> list[Any]:
        def along(dim: sharding.ShardDim) -> Any:
            axis = getattr(dim, side)[index]
            return otherwise() if axis is None else engine.shard(axis)

        return [engine.replicate() if dim is None else along(dim) for dim in chosen]

    def local_shard(index: int, x: Tensor) -> Tensor:
        wanted = placements("inputs", index, engine.replicate)
        if meshes[index] is None:
            x = engine.from_local(x, mesh, [engine.replicate() for _ in chosen])
        if list(x.placements) != wanted:
            if index in spec.overwritten.values():
                raise ValueError(
                    f"{spec.public_name}: {spec.inputs[index]} is updated in place, so its "
                    f"placements must be {wanted}, but are {list(x.placements)}"
                )
            x = engine.redistribute(x, mesh, wanted)
        return engine.to_local(x, mesh, placements("inputs", index, engine.partial))

    outputs = call(
        tuple([None if x is None else local_shard(i, x) for i, x in enumerate(inputs)]), attrs
    )
    return [
        inputs[spec.overwritten[index]]
        if index in spec.overwritten
        else None
        if y is None
        else engine.from_local(y, mesh, placements("outputs", index, engine.partial))
        for index, y in enumerate(outputs)
    ]
