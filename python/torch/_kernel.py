"""Runs an op's kernel on real tensors, and its InferMeta on fake ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _core

Tensors = Sequence[torch.Tensor | None]

_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


def run(op: _core.Op, inputs: Tensors, attrs: Sequence[Any], device: torch.device) -> Tensors:
    def allocate(shape: tuple[int, ...], dtype: str) -> tuple[torch.Tensor, int]:
        tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=device)
        return tensor, tensor.data_ptr()

    capsules = [None if tensor is None else torch._C._to_dlpack(tensor) for tensor in inputs]
    if device.type == "cuda":
        return op.run(
            capsules, attrs, allocate, torch._C._cuda_getCurrentRawStream(device.index), 0
        )
    return op.run(capsules, attrs, allocate, 0, torch.get_num_threads())


def infer(op: _core.Op, inputs: Tensors, attrs: Sequence[Any], device: torch.device) -> Tensors:
    """Symbolic sizes stay so, unless an output's size is computed from them."""
    present = [tensor for tensor in inputs if tensor is not None]
    symbols = {str(size): size for t in present for size in t.shape if not isinstance(size, int)}
    while True:
        codes = {name: -2 - index for index, name in enumerate(symbols)}
        metas = [None if tensor is None else _meta(tensor, codes) for tensor in inputs]
        outputs = op.infer_meta(metas, attrs)
        used = {size for output in outputs if output for size in output[0]}
        if -1 not in used or not symbols:
            break
        # The sizes that no output repeats are the likely cause, so they are fixed first.
        kept = {name: size for name, size in symbols.items() if codes[name] in used}
        symbols = kept if len(kept) < len(symbols) else {}
    sizes = {codes[name]: size for name, size in symbols.items()}
    return tuple(
        output
        and torch.empty(
            [sizes.get(size, size) for size in output[0]], dtype=_DTYPES[output[1]], device=device
        )
        for output in outputs
    )


def _meta(tensor: torch.Tensor, codes: dict[str, int]) -> tuple[list[int], str]:
    shape = [codes.get(str(size)) or int(size) for size in tensor.shape]
    return shape, str(tensor.dtype).removeprefix("torch.")
