"""Runs InferMeta on shapes whose sizes may be a compiler's symbols."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import _core
from .spec import Meta


def infer(op: _core.Op, inputs: Sequence[Meta | None], attrs: Sequence[Any]) -> list[Meta | None]:
    """A symbol stays one, unless an output's size is computed from it: then it gets `int()`."""
    sizes = [size for meta in inputs if meta for size in meta[0]]
    symbols = {str(size): size for size in sizes if not isinstance(size, int)}
    while True:
        codes = {name: -2 - index for index, name in enumerate(symbols)}
        coded = [
            meta and ([codes.get(str(size)) or int(size) for size in meta[0]], meta[1])
            for meta in inputs
        ]
        outputs = op.infer_meta(coded, attrs)
        used = {size for output in outputs if output for size in output[0]}
        if -1 not in used or not symbols:
            break
        # The sizes that no output repeats are the likely cause, so they are fixed first.
        kept = {name: size for name, size in symbols.items() if codes[name] in used}
        symbols = kept if len(kept) < len(symbols) else {}
    by_code = {codes[name]: size for name, size in symbols.items()}
    return [meta and ([by_code.get(size, size) for size in meta[0]], meta[1]) for meta in outputs]
