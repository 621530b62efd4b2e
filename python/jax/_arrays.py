"""JAX's own ops, as the fallback needs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from .._fallback.arrays import Arrays, Step, Tensors
from ._kernel import varying_alike


class JaxArrays(Arrays):
    ops = jnp
    detach = staticmethod(jax.lax.stop_gradient)
    sigmoid = staticmethod(jax.nn.sigmoid)

    def dtype(self, x: jax.Array) -> str:
        return str(x.dtype.name)

    def cast(self, x: jax.Array, dtype: str) -> jax.Array:
        return jnp.asarray(x).astype(dtype)

    def constant(self, values: Sequence[float], dtype: str, like: jax.Array) -> jax.Array:
        return jnp.asarray(values, dtype)

    def arange(self, count: Any, like: jax.Array) -> jax.Array:
        return jnp.arange(count, dtype="int32")

    def read(self, x: jax.Array) -> NDArray[Any] | None:
        readable = not isinstance(x, jax.core.Tracer) and jax.default_backend() == "cpu"
        return np.asarray(x) if readable else None

    def has_float64(self, like: jax.Array) -> bool:
        return bool(jax.dtypes.canonicalize_dtype("float64") == "float64")

    def scan(self, step: Step, state: Tensors, tokens: Tensors) -> tuple[Tensors, Tensors]:
        return jax.lax.scan(step, varying_alike((*state, *tokens))[: len(state)], tokens)

    def pull_back(self, function: Callable[[Any], Tensors], x: jax.Array, grads: Tensors) -> Any:
        x, *alike = varying_alike((x, *grads))
        return jax.vjp(function, x)[1](tuple(alike))[0]
