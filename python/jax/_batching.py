"""`vmap` of an op: one larger call where the mapped axis can join a dimension, and else a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._runtime import sharding
from .._runtime.spec import Spec
from . import _kernel
from ._kernel import Tensors


def run(
    spec: Spec,
    attrs: tuple[Any, ...],
    call: Callable[[Tensors], Tensors],
    size: int,
    mapped: Sequence[bool | None],
    inputs: Tensors,
) -> Tensors:
    """The mapped inputs have that axis first, and so have all outputs."""
    singles = [
        None if x is None else jax.ShapeDtypeStruct(x.shape[1:] if each else x.shape, x.dtype)
        for x, each in zip(inputs, mapped, strict=True)
    ]
    input_shapes, shapes = _kernel.shapes_of(spec, singles, attrs)
    batched = [*mapped, *(shape is not None for shape in shapes)]
    for dim in sharding.shard_dims(spec, input_shapes, shapes, attrs):
        axes = zip(batched, (*dim.inputs, *dim.outputs), strict=True)
        if any(each and axis is None for each, axis in axes):
            continue
        joined = tuple(
            x if axis is None else _join(x if each else jnp.broadcast_to(x, (size, *x.shape)), axis)
            for x, each, axis in zip(inputs, mapped, dim.inputs, strict=True)
        )
        try:
            _kernel.infer(spec, joined, attrs)
        except ValueError:  # a packed batch, for one, must keep its size of 1
            continue
        return tuple(
            None if shape is None or axis is None else _part(y, size, shape, axis)
            for y, shape, axis in zip(call(joined), shapes, dim.outputs, strict=True)
        )

    def call_one(own: Tensors) -> Tensors:
        return call(tuple(y if each else x for x, y, each in zip(inputs, own, mapped, strict=True)))

    outputs: Tensors = jax.lax.map(
        call_one, tuple(x if each else None for x, each in zip(inputs, mapped, strict=True))
    )
    return outputs


def _join(x: jax.Array, axis: int) -> jax.Array:
    return jax.lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)


def _part(y: jax.Array, size: int, shape: Sequence[int], axis: int) -> jax.Array:
    return jnp.moveaxis(y.reshape(*shape[:axis], size, *shape[axis:]), axis, 0)
