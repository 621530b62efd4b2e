"""The RWKV-7 and Mamba-3 layers in Paddle."""

from __future__ import annotations

import paddle
from paddle.nn import initializer

from ...._layers import mamba3, rwkv7
from ...._layers.toolkit import Start, Toolkit, Uniform
from ...._paddle import host
from ...._paddle.host import Tensor
from .. import functional


def _parameter(start: Start) -> Tensor:
    if isinstance(start, Uniform):
        first = initializer.Uniform(-start.bound, start.bound)
    elif start.min() == start.max():  # which keeps a large matrix out of a static program
        first = initializer.Constant(float(start.flat[0]))
    else:
        first = initializer.Assign(start.astype("float32"))
    return paddle.create_parameter(
        list(start.shape), paddle.get_default_dtype(), default_initializer=first
    )


class _Holder(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, **starts: Start) -> None:
        super().__init__()
        for name, start in starts.items():
            self.add_parameter(name, _parameter(start))


class _Linear(_Holder):
    """Paddle's own holds its weight as [in, out], so a square one would load transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight, transpose_y=True)


def _cast_like(x: Tensor, model: Tensor) -> Tensor:
    return x.cast(model.dtype)


def _split(x: Tensor, widths: list[int]) -> Tensor:
    return x.split(widths, -1)


def _swap_last(x: Tensor) -> Tensor:
    return x.transpose([0, 2, 1])


_KIT = Toolkit(
    functional,
    paddle.nn.functional,
    host.is_tensor,
    _parameter,
    lambda start: _Linear(weight=start),
    _Holder,
    host.widened,
    _cast_like,
    _split,
    _swap_last,
)


class RWKV7TimeMix(rwkv7.TimeMix, paddle.nn.Layer):  # type: ignore[misc]
    __doc__ = rwkv7.TimeMix.__doc__
    _kit = _KIT


class RWKV7ChannelMix(rwkv7.ChannelMix, paddle.nn.Layer):  # type: ignore[misc]
    __doc__ = rwkv7.ChannelMix.__doc__
    _kit = _KIT


class Mamba3(mamba3.Block, paddle.nn.Layer):  # type: ignore[misc]
    __doc__ = mamba3.Block.__doc__
    _kit = _KIT
