"""Runs ops through JAX, with float64 switched on and four CPU devices."""

import functools
import os

import numpy as np

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other hosts share the GPU

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, PartitionSpec

from seqfuse import _core
from seqfuse.jax import functional

from .base import BaseRunner


def missing_gpu():
    if jax.default_backend() != "gpu":
        return "JAX finds no GPU"
    return None if _core.describe_build() else "SeqFuse was built without nvcc"


def with_gradients(function, wrt, tensors, seeds):
    """The outputs and the gradients. An output without a seed gets no cotangent at all."""

    def used_outputs(sources):
        outputs = function(**{**tensors, **sources})
        return [y for y, seed in zip(outputs, seeds, strict=False) if seed is not None], outputs

    if not wrt:
        return function(**tensors), {}
    _, backward, outputs = jax.vjp(
        used_outputs, {name: tensors[name] for name in wrt}, has_aux=True
    )
    return outputs, backward([seed for seed in seeds if seed is not None])[0]


class Runner(BaseRunner):
    host = "jax"
    F = functional

    def kernel_error(self, kind):
        return ValueError, jax.errors.JaxRuntimeError

    @property
    def place(self):
        return jax.devices(self.device)[0]

    def tf32(self, allowed):
        return jax.default_matmul_precision("default" if allowed else "highest")

    def tensor(self, array, requires_grad=False):
        return jax.device_put(np.array(array), self.place)

    def array(self, tensor):
        return np.asarray(tensor)

    def run_eager(self, function, inputs, wrt, output_grads, transform=lambda whole: whole):
        """`transform` wraps the forward and the backward pass together."""
        tensors = self.tensors(inputs, wrt)
        seeds = [None if grad is None else self.tensor(grad) for grad in output_grads]
        whole = transform(functools.partial(with_gradients, function, wrt))
        try:
            outputs, grads = jax.block_until_ready(whole(tensors, seeds))
        except jax.errors.JaxRuntimeError as error:  # a kernel found a bad index
            if "INVALID_ARGUMENT" not in str(error):
                raise
            raise ValueError(str(error)) from None
        for name, array in inputs.items():
            assert self.array(tensors[name]).tobytes() == array.tobytes(), f"{name} is wrong now"
        return self.arrays(outputs), {name: self.array(grads[name]) for name in wrt}

    def run_jit(self, *arguments):
        return self.run_eager(*arguments, jax.jit)

    def run_fallback(self, function, inputs, wrt, output_grads):
        """Each of its many ops would be compiled apart, but only so can it check indices."""
        if any(array.dtype.kind in "iu" for array in inputs.values()) and not wrt:
            return self.run_eager(function, inputs, wrt, output_grads)
        return self.run_jit(function, inputs, wrt, output_grads)

    def run_checkpoint(self, function, *rest):
        return self.run_jit(lambda **x: jax.checkpoint(lambda x: function(**x))(x), *rest)

    def run_vmap(self, *arguments):
        """The first of two examples is halved, and the floating-point inputs alone are mapped."""

        def transform(whole):
            def both(*arrays):
                axes = jax.tree.map(
                    lambda x: 0 if jnp.issubdtype(x.dtype, jnp.floating) else None, arrays
                )
                stacked = jax.tree.map(
                    lambda x: jnp.stack([x / 2, x]) if jnp.issubdtype(x.dtype, jnp.floating) else x,
                    arrays,
                )
                return jax.tree.map(lambda y: y[1], jax.vmap(whole, axes)(*stacked))

            return jax.jit(both)

        return self.run_eager(*arguments, transform)

    def run_scan(self, function, *rest):
        def scanned(**tensors):
            _, outputs = jax.lax.scan(lambda *_: (None, function(**tensors)), None, length=2)
            return jax.tree.map(lambda y: y[1], outputs)

        return self.run_jit(scanned, *rest)

    def run_shard_map(self, function, inputs, *rest):
        """Each device gets the first input whole, as its own shard. The others are replicated."""
        devices, first = jax.devices(self.device)[:2], next(iter(inputs))
        mesh = jax.make_mesh([len(devices)], ["x"], (AxisType.Auto,), devices=devices)
        specs = {name: PartitionSpec("x") if name == first else PartitionSpec() for name in inputs}

        def on_shard(tensors):
            return jax.tree.map(
                lambda y: y[None], function(**{**tensors, first: tensors[first][0]})
            )

        def mapped(**tensors):
            tensors[first] = jnp.stack([tensors[first]] * len(devices))
            outputs = jax.shard_map(
                on_shard, mesh=mesh, in_specs=(specs,), out_specs=PartitionSpec("x")
            )(tensors)
            return jax.tree.map(lambda y: y.mean(0), outputs)

        everywhere = jax.NamedSharding(mesh, PartitionSpec())
        return self.run_eager(
            mapped,
            inputs,
            *rest,
            lambda whole: lambda *x: jax.jit(whole)(*jax.device_put(x, everywhere)),
        )
