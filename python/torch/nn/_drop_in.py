"""What the subclasses of PyTorch's recurrent layers and cells share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _fallback
from .. import _host


class InputError(ValueError, RuntimeError):
    """A bad shape, dtype or device. The ops raise the first type, and PyTorch's layers both."""


def twice_differentiable(outputs: Sequence[Any]) -> Sequence[Any]:
    """Gives an eager call of an op second derivatives, as PyTorch's layers have on the CPU."""
    if not torch.compiler.is_compiling() and hasattr(node := outputs[0].grad_fn, "op"):
        node.twice_differentiable = True
    return outputs


def is_for_pytorch(x: Tensor) -> bool:
    """Whether PyTorch's own op serves better: in a file for export, or where there is no kernel."""
    if _host.is_tracing() or _host.is_exporting_to_onnx() or x.is_complex():
        return True
    if x.is_cpu or x.is_meta or _fallback.forced:
        return False
    return not x.is_cuda or x.dtype == torch.float64 or bool(torch.version.hip)


def as_one_node(layer: torch.nn.Module, x: torch.fx.Proxy, *others: Any) -> torch.fx.Proxy:
    """`torch.fx` keeps a layer whole only if it comes from `torch.nn`. It has traced the hooks."""
    tracer: Any = x.tracer
    path, arguments = tracer.path_of_module(layer), [x, *others]
    while arguments[-1] is None:
        arguments.pop()
    if layer._forward_hooks or layer._forward_pre_hooks:
        return tracer.create_proxy("get_attr", path, (), {}).forward(*arguments)  # type: ignore[no-any-return]
    return tracer.create_proxy("call_module", path, tuple(arguments), {})  # type: ignore[no-any-return]


def let_dynamo_trace(cls: type) -> None:
    """`torch.compile` refuses every subclass of LSTM and GRU unless `allow_rnn` is set.

    Setting it for good would change how the program's other layers compile. Where PyTorch lacks the
    method below, the graph breaks at the layer, as it does at PyTorch's own.
    """
    from torch._dynamo import config
    from torch._dynamo.variables.builder import VariableBuilder

    if wrap_module := getattr(VariableBuilder, "wrap_module", None):

        def wrap_any_module(builder: Any, value: Any) -> Any:
            with config.patch(allow_rnn=config.allow_rnn or isinstance(value, cls)):
                return wrap_module(builder, value)

        VariableBuilder.wrap_module = wrap_any_module  # type: ignore[method-assign,assignment]
