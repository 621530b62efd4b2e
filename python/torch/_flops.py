"""Tells `FlopCounterMode` the ops' work. Like PyTorch's own formulas, these count products only."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .._runtime.specs import SPECS
from . import functional  # noqa: F401  (it registers the ops)

_Shapes = Mapping[str, Sequence[int]]  # of the inputs that are given


def _rnn(shapes: _Shapes) -> int:
    weights = [shape for name, shape in shapes.items() if name.startswith("weight")]
    return math.prod(shapes["x"][:2]) * sum(map(math.prod, weights))


def _delta_rule(shapes: _Shapes) -> int:
    """The state meets a, b, k and r."""
    return 4 * math.prod(shapes["v"]) * shapes["k"][-1]


def _gated_delta(shapes: _Shapes) -> int:
    """The state meets k twice, and q."""
    return 3 * math.prod(shapes["v"]) * shapes["k"][-1]


def _mamba2(shapes: _Shapes) -> int:
    """The state meets B and C."""
    return 2 * math.prod(shapes["x"]) * shapes["B"][-1]


def _mamba3(shapes: _Shapes) -> int:
    """The state meets k and q."""
    return 2 * math.prod(shapes["v"]) * shapes["k"][-1]


def _mamba3_mimo(shapes: _Shapes) -> int:
    return shapes["k"][-3] * _mamba3(shapes)


# The multiply-adds of the per-token definition.
_FORWARD: dict[str, Callable[[_Shapes], int]] = {
    "fused_gru": _rnn,
    "fused_lstm": _rnn,
    "fused_mamba2_scan": _mamba2,
    "fused_mamba2_step": _mamba2,
    "fused_mamba3_mimo_scan": _mamba3_mimo,
    "fused_mamba3_mimo_step": _mamba3_mimo,
    "fused_mamba3_scan": _mamba3,
    "fused_mamba3_step": _mamba3,
    "fused_rnn_stack": _rnn,
    "generalized_delta_rule": _delta_rule,
    "generalized_delta_rule_step": _delta_rule,
    "gated_delta_rule": _gated_delta,
    "gated_delta_rule_step": _gated_delta,
}


def _register(op: str, multiply_adds: Callable[[_Shapes], int], passes: int) -> None:
    def formula(*arguments: Any, **_: Any) -> int:
        pairs = zip(SPECS[op].inputs, arguments, strict=False)
        return 2 * passes * multiply_adds({name: x for name, x in pairs if x is not None})

    register_flop_formula(getattr(torch.ops.seqfuse, op))(formula)


for _spec in SPECS.values():
    _multiply_adds = _FORWARD.get(_spec.public_name.removesuffix("_grad"))
    if _multiply_adds and not _spec.summarises:  # which is no work of the model's
        # A backward pass has a product for each of the two factors.
        _register(_spec.name, _multiply_adds, 2 if _spec.name.endswith("_grad") else 1)
