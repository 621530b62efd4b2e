"""What the wrappers, which all hosts share, need from Paddle."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import paddle
from paddle.base import core

from .._runtime.precision import precision_for

Tensor: TypeAlias = paddle.Tensor
TENSOR_TYPES = (
    paddle.Tensor,
    paddle.base.framework.Variable,
    paddle.pir.Value,
)

_HALVES = {  # Paddle has two enums of dtypes
    core.DataType.FLOAT16,
    core.DataType.BFLOAT16,
    core.VarDesc.VarType.FP16,
    core.VarDesc.VarType.BF16,
}

# After a graph break, `to_static` would trace through the ops' own Python, and trip over it.
_PACKAGE = Path(__file__).parent.parent
core.eval_frame_skip_file_prefix(
    tuple(
        str(_PACKAGE / part)
        for part in ("_paddle", "_fallback", "_parallel", "_runtime", "incubate/nn/functional")
    )
)

# Paddle 2.6's default tracer would translate its graphs to PIR, which aborts at a custom op there.
if paddle.__version__.startswith("2."):
    paddle.set_flags({"FLAGS_enable_pir_with_pt_in_dy2st": False})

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


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return paddle.amp.auto_cast(enable=False) if autocasting() else contextlib.nullcontext()


def autocasts(tensor: Tensor) -> bool:
    return autocasting()


def autocast(tensor: Tensor) -> Tensor:
    """A float32 tensor in the precision of `auto_cast`, if that is on."""
    if is_tensor(tensor) and autocasting() and dtype_name(tensor) == "float32":
        return tensor.cast(_amp_state()._amp_dtype)
    return tensor


def is_legacy_static() -> bool:
    """Whether a program of Paddle 2's kind is being built. There `is_grad_enabled` is false."""
    return not paddle.base.framework.in_dynamic_or_pir_mode()


def expects_backward(tensors: Sequence[object]) -> bool:
    for tensor in tensors:
        if tensor is not None and not getattr(tensor, "stop_gradient", True):
            return bool(paddle.is_grad_enabled()) or is_legacy_static()
    return False


def default_precision(switch: str) -> str:
    """A static program keeps the setting that it was built with."""
    library, flags = "cudnn" if switch == "rnn" else "cublas", core.globals()
    flag = f"FLAGS_{library}_allow_tf32"  # which only the newer GPU builds have
    allowed = getattr(core, f"get_{library}_switch", lambda: True)()
    return precision_for(allowed and (flag not in flags or flags[flag]))


def is_capturing(like: Tensor) -> bool:
    """Whether a CUDA graph is being captured, into which no values from the CPU can go."""
    return bool(core.is_cuda_graph_capturing())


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
    return is_tensor(tensor) and tensor.dtype in _HALVES


def upcast(tensor: Any) -> Any:
    """A half tensor in float32, and anything else unchanged."""
    return tensor.cast("float32") if is_half(tensor) else tensor


def unsqueeze(tensor: Tensor, axis: int) -> Tensor:
    """Before the last axis. A static program lacks it for float16 on the CPU."""
    with without_autocast():  # which would cast it
        if paddle.in_dynamic_mode():
            return tensor.unsqueeze(axis)
        return tensor.reshape([*[0] * axis, 1, tensor.shape[axis]])  # 0 keeps a size


def group_of(op: str, sequence_group: object) -> Any:
    from .group import PaddleGroup  # which imports this module

    return PaddleGroup(op, sequence_group)
