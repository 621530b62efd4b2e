"""What `seqfuse.convert` replaces in a Paddle model."""

from __future__ import annotations

import inspect
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
from paddle.nn.layer.rnn import RNNBase

from .._layers.conversion import Framework, Rule
from .._layers.rnn_stack import WEIGHTS
from ..incubate import nn
from . import eager
from .arrays import device_of
from .host import dtype_name

_STATES = ("get_initial_states", "state_shape", "state_dtype")
_HAS_PROJECTIONS = "proj_size" in inspect.signature(paddle.nn.LSTMCell).parameters


def _has_no_kernel(layer: Any) -> str | None:
    weight = layer.parameters()[0]
    device = "ROCm" if eager.ROCM else device_of(weight)
    if device not in ("cpu", "gpu"):
        return f"SeqFuse has no kernels for {device}"
    if device == "gpu" and dtype_name(weight) == "float64":
        return "SeqFuse has no float64 kernel on the GPU"
    return None


def _why_not_convert_cell(cell: Any) -> str | None:
    if (cell._gate_activation, cell._activation) != (paddle.nn.functional.sigmoid, paddle.tanh):
        return "it has other activations"
    return _has_no_kernel(cell)


def _flat_parameters(layer: Any) -> dict[str, Any]:
    """In the constructor's order, with None for a weight that is no parameter."""
    keys = [name + suffix for suffix in nn.LSTM._suffixes(layer) for name in WEIGHTS]
    return {key: layer._parameters.get(key) for key in keys}


def _runs_on_its_flat_keys(layer: Any) -> bool:
    """Paddle's own op takes the weights that `flatten_parameters` last found, then the biases."""
    flat = sorted(_flat_parameters(layer).items(), key=lambda item: item[0].startswith("bias"))
    return [id(x) for _, x in flat] == list(map(id, getattr(layer, "_all_weights", [])))


def _why_not_convert_layer(layer: Any) -> str | None:
    if layer.could_use_cudnn:
        if not _runs_on_its_flat_keys(layer):
            return "a weight is missing, or was replaced without `flatten_parameters`"
        return _has_no_kernel(layer)
    for inner in layer.sublayers():
        kinds = paddle.nn.RNN, paddle.nn.BiRNN, paddle.nn.LSTMCell, paddle.nn.GRUCell
        if type(inner) not in kinds or "forward" in vars(inner):
            return f"it holds a {type(inner).__name__} with code of its own"
        if isinstance(inner, paddle.nn.RNNCellBase) and (reason := _why_not_convert_cell(inner)):
            return reason
    return None


def _why_not_revert(layer: Any) -> str | None:
    if getattr(layer, "drop_connect", 0):
        return "Paddle's layer has no drop_connect"
    for key, parameter in (
        _flat_parameters(layer).items() if getattr(layer, "could_use_cudnn", False) else ()
    ):
        if parameter is None:
            return f"Paddle's own op needs {key} as a parameter"
    if getattr(layer, "proj_size", 0) and not _HAS_PROJECTIONS:
        return f"Paddle {paddle.__version__} has no proj_size"
    return None


def _flatten(layer: Any) -> None:
    """Paddle takes all of a layer's own parameters, by their order."""
    if not _runs_on_its_flat_keys(layer):
        parameters = layer._parameters
        vars(layer)["_parameters"] = _flat_parameters(layer)
        try:
            layer.flatten_parameters()
        finally:
            vars(layer)["_parameters"] = parameters


def _was_rewritten(layer: Any) -> bool:
    """The older versions of `to_static` leave their form of a sublayer's `forward` on it."""
    original = layer._original_funcs.get("forward") if "forward" in vars(layer) else None
    return original is type(layer).forward or hasattr(original, "__already_d2s")


def _forget_programs(model: Any) -> None:
    """`to_static` would go on with the programs that it has built from the old layers."""
    for layer in model.sublayers(include_self=True):
        if isinstance(layer.forward, StaticFunction):
            layer.forward._program_cache.clear()
            OpcodeExecutorCache().clear()  # the default tracer has one for all models
        elif isinstance(layer, (RNNBase, paddle.nn.RNNCellBase)) and _was_rewritten(layer):
            del vars(layer)["forward"], layer._original_funcs["forward"]


FRAMEWORK = Framework(
    [
        Rule(nn.LSTM, ("_cudnn_impl",), _why_not_convert_layer, _why_not_revert, _flatten),
        Rule(nn.GRU, ("_cudnn_impl",), _why_not_convert_layer, _why_not_revert, _flatten),
        Rule(nn.LSTMCell, _STATES, _why_not_convert_cell, _why_not_revert),
        Rule(nn.GRUCell, _STATES, _why_not_convert_cell),
    ],
    paddle.nn.Layer.named_children,
    forget_traces=_forget_programs,
)
