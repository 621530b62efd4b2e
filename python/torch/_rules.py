"""What `seqfuse.convert` replaces in a PyTorch model."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.utils import parametrize

from .._layers.conversion import Framework, Rule
from . import _transformers, nn

_CHECKS = ("check_input", "check_hidden_size", "check_forward_args", "permute_hidden")


def _drops_connections(layer: Any) -> str | None:
    return "PyTorch's layer has no drop_connect" if layer.drop_connect else None


def _flatten(layer: Any) -> None:
    with torch.no_grad():  # or a parametrised weight would keep a graph, and could not be copied
        layer._init_flat_weights()  # for cuDNN


def _set_class(layer: Any, cls: type) -> None:
    """A parametrised layer has a class of its own, which derives from the real one."""
    if parametrize.is_parametrized(layer):
        cls = type(type(layer).__name__, (cls,), dict(vars(type(layer))))
    layer.__class__ = cls


FRAMEWORK = Framework(
    [
        Rule(nn.LSTM, _CHECKS, why_not_revert=_drops_connections, after_revert=_flatten),
        Rule(nn.GRU, _CHECKS, why_not_revert=_drops_connections, after_revert=_flatten),
        Rule(nn.LSTMCell),
        Rule(nn.GRUCell),
    ],
    torch.nn.Module.named_children,
    parametrize.type_before_parametrizations,
    _set_class,
    find_rule=_transformers.find_rule,
    libraries=("the layers of transformers' Gated DeltaNet, KDA and Mamba-2 models",),
)
