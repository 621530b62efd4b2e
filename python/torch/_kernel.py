"""Runs an op's kernel on real tensors, and its InferMeta on fake ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _core, _shapes

Tensors = Sequence[torch.Tensor | None]

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


def run(op: _core.Op, inputs: Tensors, attrs: Sequence[Any], device: torch.device) -> Tensors:
    def allocate(shape: tuple[int, ...], dtype: str) -> tuple[torch.Tensor, int]:
        tensor = torch.empty(shape, dtype=DTYPES[dtype], device=device)
        return tensor, tensor.data_ptr()

    capsules = [None if tensor is None else torch._C._to_dlpack(tensor) for tensor in inputs]
    if device.type == "cuda":
        return op.run(
            capsules, attrs, allocate, torch._C._cuda_getCurrentRawStream(device.index), 0
        )
    return op.run(capsules, attrs, allocate, 0, torch.get_num_threads())


def infer(op: _core.Op, inputs: Tensors, attrs: Sequence[Any], device: torch.device) -> Tensors:
    metas = [None if x is None else (x.shape, dtype_name(x)) for x in inputs]
    return tuple(
        None if meta is None else torch.empty(meta[0], dtype=DTYPES[meta[1]], device=device)
        for meta in _shapes.infer(op, metas, attrs)
    )


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
