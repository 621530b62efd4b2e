"""Runs an op's kernel on real tensors, and its InferMeta on fake ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _core
from .._runtime import shapes
from .._runtime.attributes import has_no_memory
from .._runtime.spec import Meta
from .._runtime.specs import SPECS
from ._host import is_tracing

Tensors = Sequence[torch.Tensor | None]

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


def run(op: _core.Op, inputs: Tensors, attrs: Sequence[Any], primary: torch.Tensor) -> Tensors:
    device = primary.device

    def allocate(shape: tuple[int, ...], dtype: str) -> tuple[torch.Tensor, int]:
        tensor = torch.empty(size=shape, dtype=DTYPES[dtype], device=device)  # quicker by keyword
        return tensor, tensor.data_ptr()

    capsules = [None if x is None else _capsule(op, index, x) for index, x in enumerate(inputs)]
    if primary.is_cuda:
        return op.run(
            capsules, attrs, allocate, torch._C._cuda_getCurrentRawStream(device.index), 0
        )
    return op.run(capsules, attrs, allocate, 0, torch.get_num_threads())


def _capsule(op: _core.Op, index: int, tensor: torch.Tensor) -> Any:
    try:
        room = tensor.untyped_storage().nbytes()
        fits = room >= tensor.nbytes or room >= _extent(tensor)
        capsule = torch._C._to_dlpack(tensor)
    except (RuntimeError, BufferError) as error:
        kind = f"PyTorch gives no memory for this one of {tensor.layout} and {tensor.dtype}"
        name = SPECS[op.name].inputs[index]
        raise TypeError(f"{op.public_name}: {name} must be a dense tensor, but {kind}") from error
    if not fits:
        raise has_no_memory(op.public_name, SPECS[op.name].inputs[index])
    return capsule


def _extent(tensor: torch.Tensor) -> int:
    """The bytes of its storage that a tensor with elements reaches."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    last = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in pairs)
    return (last + 1) * tensor.itemsize


def metas(op: _core.Op, inputs: Tensors, attrs: Sequence[Any]) -> list[Meta | None]:
    return shapes.infer(
        op, [None if x is None else (_shape(x), dtype_name(x)) for x in inputs], attrs
    )


def _shape(tensor: torch.Tensor) -> Sequence[Any]:
    """`torch.jit.trace` gives sizes as tensors."""
    return [int(size) for size in tensor.shape] if is_tracing() else tensor.shape


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
