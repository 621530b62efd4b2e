"""PyTorch's own ops, as the fallback needs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .._fallback.arrays import Arrays
from ._host import is_transformed
from ._kernel import DTYPES, dtype_name


class TorchArrays(Arrays):
    ops = torch
    dtype = staticmethod(dtype_name)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(DTYPES[dtype])

    def constant(self, values: Sequence[float], dtype: str, like: Tensor) -> Tensor:
        return torch.tensor(values, dtype=DTYPES[dtype], device=like.device)

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=like.device)

    def read(self, x: Tensor) -> NDArray[Any] | None:
        readable = not torch.compiler.is_compiling() and type(x) is Tensor and x.is_cpu
        return x.numpy() if readable and not is_transformed() else None

    def move(self, x: Tensor, like: Tensor) -> Tensor:
        narrows = x.dtype == torch.float64 and not self.has_float64(like)
        return (x.float() if narrows else x).to(like.device)

    def materialize(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def has_float64(self, like: Tensor) -> bool:
        return like.device.type in ("cpu", "cuda")

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, indices)

    def unstack(self, x: Tensor) -> Sequence[Tensor]:
        return x.unbind()

    def pull_back(self, function: Callable[[Tensor], Any], x: Tensor, grads: Any) -> Tensor:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            pairs = zip(function(x), grads, strict=True)
            total = torch.stack([(y * grad).sum() for y, grad in pairs]).sum()
            return torch.autograd.grad(total, x)[0]
