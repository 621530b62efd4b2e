"""Paddle's own ops, as the fallback needs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._fallback.arrays import Arrays
from .host import Tensor, dtype_name


class PaddleArrays(Arrays):
    ops = paddle
    dtype = staticmethod(dtype_name)
    sigmoid = staticmethod(paddle.nn.functional.sigmoid)
    concat = staticmethod(paddle.concat)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if dtype_name(x) == dtype else x.cast(dtype)

    def constant(self, values: Sequence[float], dtype: str, like: Tensor) -> Tensor:
        if paddle.in_dynamic_mode():
            return paddle.to_tensor(np.array(values, dtype), place=like.place)
        return paddle.assign(np.array(values, dtype))

    def arange(self, count: Any, like: Tensor) -> Tensor:
        return self.move(paddle.arange(count, dtype="int32"), like)

    def read(self, x: Tensor) -> NDArray[Any] | None:
        return x.numpy() if paddle.in_dynamic_mode() and x.place.is_cpu_place() else None

    def move(self, x: Tensor, like: Tensor) -> Tensor:
        if not paddle.in_dynamic_mode() or x.place._equals(like.place):
            return x
        narrows = dtype_name(x) == "float64" and not self.has_float64(like)
        return (x.cast("float32") if narrows else x)._copy_to(like.place, False)

    def materialize(self, x: Tensor) -> Tensor:
        return x.contiguous().clone() if paddle.in_dynamic_mode() else x

    def has_float64(self, like: Tensor) -> bool:
        return device_of(like) in ("cpu", "gpu")

    def shape(self, x: Tensor) -> list[Any]:
        return [
            size if size >= 0 else paddle.shape(x)[axis].cast("int32")
            for axis, size in enumerate(x.shape)
        ]

    def swap(self, x: Tensor, first: int, second: int) -> Tensor:
        order = list(range(len(x.shape)))
        order[first], order[second] = second, first
        return x.transpose(order)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        if dtype_name(x) != "bool":
            return paddle.gather(x, indices)
        return paddle.gather(x.cast("int32"), indices) != 0  # Paddle 2.6 gathers no bools

    def unstack(self, x: Tensor) -> Sequence[Tensor]:
        if dtype_name(x) != "bool":
            return paddle.unstack(x)  # type: ignore[no-any-return]
        return [each != 0 for each in paddle.unstack(x.cast("int32"))]

    def pull_back(self, function: Callable[[Tensor], Any], x: Tensor, grads: Any) -> Tensor:
        with paddle.enable_grad():
            x = x.detach()
            x.stop_gradient = False
            pairs = zip(function(x), grads, strict=True)
            # `paddle.grad` would crash within a backward pass of its own.
            paddle.autograd.backward(sum((y * grad).sum() for y, grad in pairs))
            return x.grad.detach()


def device_of(x: Tensor) -> str:
    """The kind of device, such as "cpu", "gpu", "xpu" or "npu"."""
    if not paddle.in_dynamic_mode():
        return str(paddle.get_device()).partition(":")[0]
    place = x.place
    if place.is_cpu_place() or place.is_cuda_pinned_place():
        return "cpu"
    return "gpu" if place.is_gpu_place() else str(place).removeprefix("Place(").partition(":")[0]
