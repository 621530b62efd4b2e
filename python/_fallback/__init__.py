"""Every op in a framework's own ops, for devices that have no kernel. It imports no framework.

An op's function is named after it, in any module here. It takes a `Call` and the op's inputs and
attributes by name, with floating-point inputs upcast, and returns the outputs that the user sees.
The framework differentiates it.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._runtime.spec import Meta, Spec
from .arrays import Arrays, Tensor
from .call import Call
from .serving import serve
from .summaries import summarise

forced = os.environ.get("SEQFUSE_FALLBACK", "") not in ("", "0")
_warned = False

_FUNCTIONS: dict[str, Callable[..., Sequence[Tensor]]] = {
    name: function
    for found in pkgutil.iter_modules(__path__)
    for name, function in vars(importlib.import_module(f".{found.name}", __name__)).items()
}


@contextlib.contextmanager
def force_fallback(enabled: bool = True) -> Iterator[None]:
    """Within this block, every thread runs the ops in the framework's own ops, on any device.

    It does not change a program that was traced or compiled before.
    """
    global forced
    before, forced = forced, bool(enabled)
    try:
        yield
    finally:
        forced = before


def warn_once(op: str, device: str, cause: str = "") -> None:
    global _warned
    if not _warned:
        _warned = True
        cause = (
            "the fallback is forced" if forced else cause or f"SeqFuse has no kernels for {device}"
        )
        message = f"{op} runs in the framework's own ops, which is slow: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def run(
    xp: Arrays,
    spec: Spec,
    inputs: Sequence[Tensor],
    attrs: Sequence[Any],
    metas: Sequence[Meta | None],
) -> list[Tensor]:
    """`metas` are the outputs', from InferMeta. An input is never changed."""
    if spec.public_name not in _FUNCTIONS:
        raise NotImplementedError(
            f"{spec.public_name} has no kernel for this device, and no fallback"
        )
    primary = inputs[spec.data_inputs[0]]
    call = Call(
        xp, spec.public_name, primary, "float64" if xp.dtype(primary) == "float64" else "float32"
    )
    arguments = dict(zip(spec.attrs, attrs, strict=True))
    arguments.pop(spec.save_attr, None)
    for index, (name, x) in enumerate(zip(spec.inputs, inputs, strict=True)):
        if x is not None and name in spec.skip_transform:
            x = xp.move(x, primary)
        if x is not None and "float" in xp.dtype(x):
            if spec.gradient and index not in (*spec.differentiable, *spec.learnable):
                x = xp.detach(x)
            x = x if name in spec.skip_transform else xp.cast(x, call.dtype)
        arguments[name] = x
    function = _FUNCTIONS[spec.public_name]
    if spec.summarises:
        results = summarise(call, function, arguments)
    elif spec.serves:
        results = serve(call, function, arguments)
    else:
        results = list(function(call, **arguments))
    outputs = [None if name in spec.intermediate else results.pop(0) for name in spec.outputs]
    return [
        xp.materialize(xp.cast(y, meta[1])) if meta and y is not None else None
        for y, meta in zip(outputs, metas, strict=True)
    ]
