"""How the mixing layers make and reset their parameters in Paddle."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle.base import core, framework

from ...._layers.toolkit import Constant, Init, Orthogonal, Uniform
from ...._paddle import host
from ...._paddle.host import Tensor

_DTYPES = ("float16", "bfloat16", "float32", "float64")


def _values(init: Init, dtype: str) -> Tensor:
    wide = "float64" if dtype == "float64" else "float32"  # QR has no half form
    if isinstance(init, Constant):
        values = paddle.full(init.shape, init.value, wide)
    elif isinstance(init, Uniform):
        values = paddle.uniform(init.shape, wide, -init.bound, init.bound)
    elif isinstance(init, Orthogonal):
        rows, columns = init.shape
        q, r = paddle.linalg.qr(paddle.randn([max(rows, columns), min(rows, columns)], wide))
        q = q * (paddle.diag(r).sign() * init.gain)  # QR's own choice of signs is biased
        values = q if rows >= columns else q.t().flatten().reshape(init.shape)  # not a view
    else:
        values = paddle.assign(init.astype(wide))
    return values.cast(dtype)


def _fill(parameter: Tensor, init: Init, place: Any) -> None:
    with framework._dygraph_place_guard(place or framework._current_expected_place()):
        values = _values(init, host.dtype_name(parameter))
    if parameter.is_dist():
        parameter.set_value(values)
    elif parameter._is_initialized():
        parameter.detach().copy_(values, True)
    else:
        values._share_underline_tensor_to(parameter)


class _Initializer(paddle.nn.initializer.Initializer):  # type: ignore[misc]
    """Paddle's own `Orthogonal` takes no half dtype, and does not wait under `LazyGuard`."""

    def __init__(self, init: Init, dtype: str, place: Any) -> None:
        super().__init__()
        self._init, self._dtype, self._place = init, dtype, place

    def __deepcopy__(self, memo: object) -> _Initializer:
        return self  # `create_parameter` asks for a copy, and a place has none

    def forward(self, parameter: Any, block: Any = None) -> Any:
        if paddle.in_dynamic_mode():
            return _fill(parameter, self._init, self._place)
        if framework.in_pir_mode():
            return _values(self._init, self._dtype)
        with paddle.static.program_guard(block.program):
            return paddle.assign(_values(self._init, self._dtype), parameter)


class Layer(paddle.nn.Layer):  # type: ignore[misc]
    def reset_parameters(self) -> None:
        """Gives the parameters their first values, those of the layer's own sublayers too."""
        if not paddle.in_dynamic_mode():
            problem = "needs dynamic mode. A static program's startup program does the same"
            raise RuntimeError(f"{type(self).__name__}: reset_parameters {problem}")
        for layer in self.sublayers(include_self=True):
            for name, init in vars(layer).get("_inits", {}).items():
                parameter = getattr(layer, name)
                if parameter._is_initialized():
                    _fill(parameter, init, parameter.place)
                else:  # from `LazyGuard`
                    parameter.initialize()


class Linear(Layer):
    """Paddle's own holds its weight as [in, out], so a square one would load transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight, transpose_y=True)

    def extra_repr(self) -> str:
        return f"in_features={self.weight.shape[1]}, out_features={self.weight.shape[0]}"


class BiasedLinear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        y = paddle.matmul(x, self.weight, transpose_y=True)
        return y + self.bias.cast(y.dtype)  # under autocast a float32 bias would promote y


def _dtype_name(layer: str, dtype: Any) -> str:
    for name in _DTYPES:
        if str(dtype) in (name, str(getattr(paddle, name))) or dtype is getattr(np, name, name):
            return name
    raise TypeError(
        f"{layer}: dtype must be float16, bfloat16, float32 or float64, but is {dtype!r}"
    )


def _place(layer: str, device: Any) -> Any:
    if device is None or isinstance(device, (core.Place, core.CPUPlace, core.CUDAPlace)):
        return device
    try:
        return paddle.device._convert_to_place(device)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{layer}: device must name a device here, but is {device!r}") from error


class Factory:
    def __init__(self, layer: str, device: Any, dtype: Any) -> None:
        self._dtype = _dtype_name(layer, paddle.get_default_dtype() if dtype is None else dtype)
        self._place = _place(layer, device)

    def add(self, layer: Any, **inits: Init) -> None:
        vars(layer).setdefault("_inits", {}).update(inits)
        for name, init in inits.items():
            first = _Initializer(init, self._dtype, self._place)
            parameter = paddle.create_parameter(
                list(init.shape), self._dtype, default_initializer=first
            )
            layer.add_parameter(name, parameter)

    def linear(self, init: Init, bias: Init | None = None) -> Linear:
        linear = Linear() if bias is None else BiasedLinear()
        self.add(linear, weight=init)
        if bias is not None:
            self.add(linear, bias=bias)
        return linear

    def zeros(self, shape: list[int]) -> Tensor:
        with framework._dygraph_place_guard(self._place or framework._current_expected_place()):
            return paddle.zeros(shape, self._dtype)
