"""An op as one XLA FFI call, with its outputs' shapes from InferMeta."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .. import _core
from .._adapters.frameworks import jax_adapter
from .._runtime import shapes
from .._runtime.spec import Meta, Spec

Tensors = tuple[Any, ...]  # None stands for an absent one


@functools.cache
def _register_targets() -> ctypes.CDLL:
    library = ctypes.CDLL(str(jax_adapter().path()))
    for platform, handler in (("cpu", library.seqfuse_xla_cpu), ("CUDA", library.seqfuse_xla_cuda)):
        for op in _core.all_ops():
            jax.ffi.register_ffi_target(f"seqfuse_{op.name}", jax.ffi.pycapsule(handler), platform)
    return library


def infer(spec: Spec, inputs: Sequence[Any], attrs: Sequence[Any]) -> list[Meta | None]:
    metas = [None if x is None else (x.shape, x.dtype.name) for x in inputs]
    return shapes.infer(_core.find_op(spec.name), metas, attrs)


def shapes_of(
    spec: Spec, inputs: Sequence[Any], attrs: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """The inputs' and the outputs', with None for an absent tensor."""
    outputs = [meta and meta[0] for meta in infer(spec, inputs, attrs)]
    return [None if x is None else x.shape for x in inputs], outputs


def run(spec: Spec, attrs: tuple[Any, ...], inputs: Tensors) -> Tensors:
    _register_targets()
    metas = infer(spec, inputs, attrs)
    given = [index for index, x in enumerate(inputs) if x is not None]
    made = [index for index, meta in enumerate(metas) if meta]
    call = jax.ffi.ffi_call(
        f"seqfuse_{spec.name}",
        [jax.ShapeDtypeStruct(*meta) for meta in metas if meta],
        input_output_aliases={given.index(x): made.index(y) for y, x in spec.overwritten.items()},
    )
    results = call(
        *[inputs[index] for index in given],
        op=spec.name,
        present=np.int64(sum(1 << index for index in given)),
        settings="\n".join(spec.settings(attrs)),
    )
    outputs = dict(zip(made, results, strict=True))
    return varying_alike((*inputs, *map(outputs.get, range(len(metas)))))[len(inputs) :]


def varying_alike(tensors: Tensors) -> Tensors:
    """Under `shard_map`, makes each tensor vary over the axes that any of them does.

    The gradient of that step is the sum over the shards, which a replicated input needs.
    """
    own: list[frozenset[str]] = [
        frozenset() if x is None else jax.typeof(x).manual_axis_type.varying for x in tensors
    ]
    every = frozenset[str]().union(*own)
    return tuple(
        x
        if x is None or axes == every
        else jax.lax.pcast(x, tuple(sorted(every - axes)), to="varying")
        for x, axes in zip(tensors, own, strict=True)
    )
