"""A YAML op in JAX. From the outside in: explicit sharding, its gradient, `vmap`, the kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from .. import _fallback
from .._runtime.specs import SPECS
from . import _batching, _host, _kernel, _partitioning
from ._arrays import JaxArrays
from ._kernel import Tensors


class Op:
    def __init__(self, name: str) -> None:
        self._spec = SPECS[name]
        self._compiled = functools.lru_cache(maxsize=256)(self._compile)
        self._differentiated: Any = jax.custom_vjp(self._primal, nondiff_argnums=(0, 1))
        self._differentiated.defvjp(self._forward, self._backward, symbolic_zeros=True)

    def call(self, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> Tensors:
        spec = self._spec
        spec.check_inputs(inputs, _host.is_tensor, "a JAX array")
        arrays = tuple(
            None if x is None else as_array(spec.public_name, name, x)
            for name, x in zip(spec.inputs, inputs, strict=True)
        )
        if _partitioning.explicit_mesh(arrays) is None:
            return self._call_locally(attrs, arrays)
        return _partitioning.run_explicitly(
            spec, attrs, functools.partial(self._call_locally, attrs), arrays
        )

    def _call_locally(self, attrs: tuple[Any, ...], inputs: Tensors) -> Tensors:
        inputs = _kernel.varying_alike(inputs)
        if not _fallback.forced and _has_kernels():
            return self._differentiated(attrs, False, inputs)  # type: ignore[no-any-return]
        return self._fall_back(attrs, "", inputs)

    def _fall_back(self, attrs: tuple[Any, ...], cause: str, inputs: Tensors) -> Tensors:
        spec = self._spec
        metas = _kernel.infer(spec, inputs, attrs)
        _fallback.warn_once(spec.public_name, jax.default_backend(), cause)
        return tuple(_fallback.run(JaxArrays(), spec, inputs, attrs, metas))

    def _primal(self, attrs: tuple[Any, ...], saves: bool, inputs: Tensors) -> Tensors:
        """Only with `saves` are the intermediates made, and returned."""
        if saves:
            return self._compiled(attrs)(inputs)  # type: ignore[no-any-return]
        return self._visible(self._compiled(self._spec.without_saving(attrs))(inputs))

    def _forward(
        self, attrs: tuple[Any, ...], saves: bool, primals: Tensors
    ) -> tuple[Tensors, Any]:
        gradient, inputs = self._spec.gradient, tuple(x and x.value for x in primals)
        for index in self._spec.learnable:
            if primals[index] and primals[index].perturbed:
                cause = f"{self._spec.inputs[index]} needs a gradient"
                return jax.vjp(functools.partial(self._fall_back, attrs, cause), inputs)
        outputs = self._differentiated(attrs, True, inputs)  # which a second derivative meets again
        saved = (
            gradient.saved(inputs, outputs) if gradient and gradient.exists_for(inputs) else None
        )
        return outputs if saves else self._visible(outputs), saved

    def _backward(
        self, attrs: tuple[Any, ...], saves: bool, saved: Any, grads: Tensors
    ) -> tuple[Tensors]:
        if callable(saved):  # the fallback's own backward pass
            dense = [
                jnp.zeros(g.shape, g.dtype) if isinstance(g, SymbolicZero) else g for g in grads
            ]
            return saved(tuple(dense))  # type: ignore[no-any-return]
        gradient, results = self._spec.gradient, [None] * len(self._spec.inputs)
        grads = tuple(None if isinstance(grad, SymbolicZero) else grad for grad in grads)
        if any(grad is not None for grad in grads):
            if not gradient or saved is None:
                raise self._spec.no_gradient()
            inputs = _kernel.varying_alike(tuple(gradient.completed(saved, grads)))
            outputs = op_named(gradient.op)._differentiated(attrs, False, inputs)
            for target, grad in zip(gradient.targets, outputs, strict=True):
                if target is not None:
                    results[target] = grad
        return (tuple(results),)

    def _visible(self, outputs: Tensors) -> Tensors:
        pairs = zip(self._spec.outputs, outputs, strict=True)
        return tuple(None if name in self._spec.intermediate else y for name, y in pairs)

    def _compile(self, attrs: tuple[Any, ...]) -> Any:
        def run(inputs: Tensors) -> Tensors:
            return _partitioning.run(self._spec, attrs, inputs)

        def rule(size: int, mapped: Any, inputs: Tensors) -> tuple[Tensors, Tensors]:
            outputs = _batching.run(self._spec, attrs, batchable, size, mapped[0], inputs)
            return outputs, tuple(None if y is None else True for y in outputs)

        run.__name__ = self._spec.name
        batchable = jax.custom_batching.custom_vmap(run)
        batchable.def_vmap(rule)
        return jax.jit(batchable)


op_named = functools.cache(Op)


def as_array(op: str, name: str, x: Any) -> jax.Array:
    """Unless x64 is on, JAX would cut NumPy's integers to 32 bits without a word."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        if (lost := x[x != x.astype(dtype)]).size:
            raise ValueError(
                f"{op}: {name} must fit in {dtype} while jax_enable_x64 is off, but holds {lost[0]}"
            )
    return jnp.asarray(x)


def _has_kernels() -> bool:
    platform = jax.default_backend()
    return platform == "cpu" or (
        platform == "gpu" and "cuda" in jax.devices()[0].client.platform_version
    )
