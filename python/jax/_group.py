"""An axis of `shard_map`, as context parallelism needs it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._parallel.group import Group, Rule
from .._runtime.attributes import wrong_type
from ._arrays import JaxArrays
from ._kernel import varying_alike


class JaxGroup(Group):
    xp = JaxArrays()

    def __init__(self, op: str, axis: Any) -> None:
        if not isinstance(axis, (str, tuple)):
            raise wrong_type(op, "sequence_group", "the name of an axis of shard_map", axis)
        try:
            self._size = jax.lax.axis_size(axis)
        except NameError:
            problem = f"must name an axis of a shard_map around the call, but is {axis!r}"
            raise ValueError(f"{op}: sequence_group {problem}") from None
        self._axis = axis

    def offsets(self, like: jax.Array) -> jax.Array:
        return jnp.arange(self._size, dtype="int32") - jax.lax.axis_index(self._axis)

    def all_gather(self, vector: jax.Array) -> jax.Array:
        return jax.lax.all_gather(vector, self._axis)  # type: ignore[no-any-return]

    def all_reduce(self, x: jax.Array) -> jax.Array:
        return varying_alike((jax.lax.psum(x, self._axis), x))[0]  # type: ignore[no-any-return]

    def with_backward(
        self, rule: Rule, saved: Sequence[Any], outputs: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        return _node(rule, tuple(saved), tuple(outputs))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _node(rule: Rule, saved: Sequence[Any], outputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return outputs


_node.defvjp(
    lambda rule, saved, outputs: (outputs, saved),
    lambda rule, saved, grads: (None, tuple(rule(saved, grads))),
)
