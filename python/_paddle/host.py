"""What the wrappers, which all hosts share, need from Paddle."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import paddle
from paddle.base import core

Tensor: TypeAlias = paddle.Tensor
TENSOR_TYPES = (
    paddle.Tensor,
    paddle.base.framework.Variable,
    paddle.pir.Value,
)

# After a graph break, `to_static` would trace through the ops' own Python, and trip over it.
_PACKAGE = Path(__file__).resolve().parent.parent
core.eval_frame_skip_file_prefix(
    tuple(
        str(_PACKAGE / part)
        for part in ("_paddle", "_fallback", "_attributes.py", "_spec.py", "incubate/nn/functional")
    )
)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(function: _Function) -> _Function:
    """Has `to_static` call the function as it is, since it works in every mode."""
    if hasattr(paddle.jit, "marker"):
        paddle.jit.marker.unified(function)
    else:  # Paddle 2.6
        from paddle.jit.sot.utils.paddle_api_config import paddle_api_list

        paddle.jit.not_to_static(function)
        paddle_api_list.append(function)
    return function


def is_tensor(value: object) -> bool:
    return isinstance(value, TENSOR_TYPES)


def traced(value: object) -> object:
    """A NumPy array as a tensor if a compiler can pass it only so; here, always unchanged."""
    return value


def _amp_state() -> Any:
    if hasattr(core, "_get_amp_attrs"):
        return core._get_amp_attrs()
    return paddle.base.framework._dygraph_tracer()


def autocasting() -> bool:
    state = _amp_state()
    return state is not None and bool(state._amp_level != core.AmpLevel.O0)


def autocast(tensor: Tensor) -> Tensor:
    """A float32 tensor in the precision of `auto_cast`, if that is on."""
    if is_tensor(tensor) and autocasting() and dtype_name(tensor) == "float32":
        return tensor.cast(_amp_state()._amp_dtype)
    return tensor


def expects_backward(tensors: Sequence[object]) -> bool:
    for tensor in tensors:
        if tensor is not None and not getattr(tensor, "stop_gradient", True):
            return bool(paddle.is_grad_enabled())
    return False


def dtype_name(tensor: Tensor) -> str:
    name: str = paddle.base.data_feeder.convert_dtype(tensor.dtype)
    return "bfloat16" if name == "uint16" else name


def meta_of(tensor: Any) -> tuple[list[int], str] | None:
    return None if tensor is None else (list(tensor.shape), dtype_name(tensor))


def indices(values: Sequence[int], like: Tensor) -> Tensor:
    """An int64 tensor on the device of `like`."""
    place = like.place if paddle.in_dynamic_mode() else None
    return paddle.to_tensor(list(values), dtype="int64", place=place)


def is_half(tensor: Any) -> bool:
    return is_tensor(tensor) and dtype_name(tensor) in ("float16", "bfloat16")


def widened(tensor: Any) -> Any:
    """A half tensor in float32, and anything else unchanged."""
    return tensor.cast("float32") if is_half(tensor) else tensor
