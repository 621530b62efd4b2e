"""Splits an op over a mesh as the YAML allows: by the types' explicit axes, or by the compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from .._runtime import sharding
from .._runtime.spec import Spec
from . import _kernel
from ._kernel import Tensors


class _Plan:
    """The PartitionSpecs of one call, from those that its inputs have."""

    def __init__(
        self,
        spec: Spec,
        attrs: Sequence[Any],
        inputs: Sequence[Any],
        mesh: Any,
        given: Sequence[Any],
    ) -> None:
        shapes, outputs = _kernel.shapes_of(spec, inputs, attrs)
        # An axis of a tensor that several of the mesh's split keeps their order.
        names = [name for each in given for entry in each or () for name in _names(entry)]
        names = list(dict.fromkeys([*names, *mesh.axis_names]))
        sharded = [
            each
            and [
                next((i for i, entry in enumerate(each) if name in _names(entry)), None)
                for name in names
            ]
            for each in given
        ]
        options = sharding.shard_dims(spec, shapes, outputs, attrs)
        chosen = sharding.choose(spec, options, [mesh.shape[name] for name in names], sharded)
        dims = {name: dim for name, dim in zip(names, chosen, strict=True) if dim}

        def spec_of(side: str, index: int, rank: int) -> PartitionSpec:
            axes = {name: getattr(dim, side)[index] for name, dim in dims.items()}
            entries = [tuple(name for name in axes if axes[name] == axis) for axis in range(rank)]
            return PartitionSpec(*(entry or None for entry in entries))

        def specs(side: str, shapes: Sequence[Any]) -> Tensors:
            return tuple(
                None if shape is None else spec_of(side, index, len(shape))
                for index, shape in enumerate(shapes)
            )

        self.inputs, self.outputs = specs("inputs", shapes), specs("outputs", outputs)
        # For each output, the mesh's axes over which it is a partial sum.
        self.partial = [
            tuple(name for name, dim in dims.items() if dim.outputs[index] is None)
            for index in range(len(outputs))
        ]


def _names(entry: Any) -> tuple[Any, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def explicit_mesh(inputs: Tensors) -> Any:
    """The mesh in the inputs' types, if it has explicit axes."""
    meshes = [jax.typeof(x).sharding.mesh for x in inputs if x is not None]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def run_explicitly(
    spec: Spec, attrs: tuple[Any, ...], call: Callable[[Tensors], Tensors], inputs: Tensors
) -> Tensors:
    """JAX differentiates around `call`, and so adds up the replicated inputs' gradients."""
    mesh = explicit_mesh(inputs)
    given = [None if x is None else jax.typeof(x).sharding.spec for x in inputs]
    plan = _Plan(spec, attrs, inputs, mesh, given)

    def on_shards(inputs: Tensors) -> Tensors:
        placed = tuple(
            None if x is None else jax.sharding.reshard(x, NamedSharding(mesh, own))
            for x, own in zip(inputs, plan.inputs, strict=True)
        )
        axes = set(mesh.explicit_axes)
        mapped = jax.shard_map(
            call, mesh=mesh, in_specs=(plan.inputs,), out_specs=plan.outputs, axis_names=axes
        )
        return mapped(placed)

    return jax.jit(on_shards)(inputs)  # type: ignore[no-any-return]


def run(spec: Spec, attrs: tuple[Any, ...], inputs: Tensors) -> Tensors:
    """The kernel, with the rule by which the compiler splits it over automatic axes."""
    symbolic = not all(isinstance(size, int) for x in inputs if x is not None for size in x.shape)
    if symbolic or jax.device_count() == 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return _kernel.run(spec, attrs, inputs)

    def partition(mesh: Any, arguments: Any, _: Any) -> Any:
        (structs,) = arguments
        given = [x and getattr(x.sharding, "spec", None) for x in structs]
        plan = _Plan(spec, attrs, structs, mesh, given)

        def on_shards(shards: Tensors) -> Tensors:
            results = zip(_kernel.run(spec, attrs, shards), plan.partial, strict=True)
            return tuple(
                jax.lax.psum(y, names) if names and y is not None else y for y, names in results
            )

        def placed(specs: Tensors) -> Tensors:
            return tuple(None if own is None else NamedSharding(mesh, own) for own in specs)

        return mesh, on_shards, placed(plan.outputs), (placed(plan.inputs),)

    partitioned: Any = custom_partitioning(lambda inputs: _kernel.run(spec, attrs, inputs))
    shapes, outputs = _kernel.shapes_of(spec, inputs, attrs)
    rule, options = _rule(sharding.shard_dims(spec, shapes, outputs, attrs), shapes, outputs)
    partitioned.def_partition(partition, sharding_rule=rule, **options)
    return partitioned(inputs)  # type: ignore[no-any-return]


def _rule(
    dims: list[sharding.ShardDim], inputs: list[Any], outputs: list[Any]
) -> tuple[str, dict[str, Any]]:
    """Shardy's rule. An axis that is a multiple of its dimension's shards has a second factor."""
    sizes: dict[str, int] = {}
    whole: list[str] = []

    def factors(side: str, index: int, axis: int, size: int) -> str:
        own = f"{side}{index}_{axis}"
        for number, dim in enumerate(dims):
            if dim.max_shards > 1 and size > 0 and getattr(dim, side)[index] == axis:
                if size == dim.max_shards:
                    sizes[f"dim{number}"] = 0
                    return f"dim{number}"
                sizes.setdefault(f"dim{number}", dim.max_shards)
                sizes[own] = size // dim.max_shards
                return f"(dim{number} {own})"
        whole.append(own)
        return own

    sides = [
        ", ".join(
            " ".join(factors(side, index, axis, size) for axis, size in enumerate(shape))
            for index, shape in enumerate(shapes)
            if shape is not None
        )
        for side, shapes in (("inputs", inputs), ("outputs", outputs))
    ]
    compound = {name: size for name, size in sizes.items() if size}  # the others' sizes are known
    return " -> ".join(sides), {"need_replication_factors": tuple(whole), **compound}
