"""What `seqfuse.convert` replaces in the models of `transformers`.

That library is optional, and writes each model's classes anew. So the class that stands in for one
is made when a model has it.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from ..._layers.conversion import Rule
from ..._layers.stand_in import StandIn
from . import delta_layers, functions, gated_norm, mamba2_layers, rotary

# The model types, each with the counterpart of its linear attention layer.
DELTA_TYPES: dict[str, type[delta_layers.DeltaLayer]] = {
    "bailing_hybrid": delta_layers.BailingHybrid,
    "glm5_next": delta_layers.Glm5Next,
    "kimi_linear": delta_layers.KimiLinear,
    "lara_mini": delta_layers.Qwen3_5,
    "olmo_hybrid": delta_layers.OlmoHybrid,
    "qwen3_5": delta_layers.Qwen3_5,
    "qwen3_5_moe": delta_layers.Qwen3_5,
    "qwen3_next": delta_layers.Qwen3Next,
    "qwen4": delta_layers.Qwen3_5,
    "qwen4_exp": delta_layers.Qwen3_5,
    "qwen4_moe": delta_layers.Qwen3_5,
}
MAMBA2_TYPES: dict[str, type[mamba2_layers.Mamba2]] = {
    "bamba": mamba2_layers.Mamba2,
    "falcon_h1": mamba2_layers.FalconH1,
    "granitemoehybrid": mamba2_layers.Mamba2,
    "mamba2": mamba2_layers.Mamba2,
    "nemotron_h": mamba2_layers.Mamba2,
    "zamba2": mamba2_layers.Mamba2,
}
# The last holds a Nemotron-H, and has only attention layers of its own.
MODEL_TYPES = (*DELTA_TYPES, *MAMBA2_TYPES, "nemotron3_5_transcribe")
_MODULES = {f"transformers.models.{kind}.modeling_{kind}": kind for kind in MODEL_TYPES}
_DELTA_LAYERS = ("GatedDeltaNet", "DeltaAttention", "TextLinearAttention")
_MAMBA2_LAYERS = ("Mixer", "MambaLayer")
_SEPARATOR = "__"  # between the model type and the class, in the name that pickles record

_by_stand_in: dict[int, Rule] = {}  # by id, since a stand-in equals its original


def find_rule(layer: Any) -> Rule | None:
    for cls in type(layer).__mro__:
        if rule := _by_stand_in.get(id(cls)) or _rule_for(cls):
            return rule
    return None


def __getattr__(name: str) -> type:
    """`pickle` finds the stand-ins here."""
    kind, _, class_name = name.partition(_SEPARATOR)
    if kind in MODEL_TYPES:
        module = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        if rule := _rule_for(getattr(module, class_name)):
            return rule.ours
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _rule_for(cls: Any) -> Rule | None:
    return _make_rule(cls, cls.forward) if cls.__module__ in _MODULES else None


@functools.cache  # also by `forward`, which a program may replace
def _make_rule(theirs: type, forward: Any) -> Rule | None:
    kind, name = _MODULES[theirs.__module__], theirs.__name__
    mixins: tuple[type, ...] = ()
    body: Callable[..., Any]
    why_not: Callable[[Any], str | None]
    more: dict[str, Any] = {}
    if kind in DELTA_TYPES and name.endswith(_DELTA_LAYERS):
        mixins, body = (DELTA_TYPES[kind],), delta_layers.forward
        why_not = DELTA_TYPES[kind]._why_not_convert
    elif kind in MAMBA2_TYPES and name.endswith(_MAMBA2_LAYERS):
        mixins, body = (MAMBA2_TYPES[kind],), mamba2_layers.forward
        why_not, more["caveat"] = MAMBA2_TYPES[kind]._why_not_convert, MAMBA2_TYPES[kind]._caveat
    elif kind in MAMBA2_TYPES and name.endswith("RMSNormGated"):
        body, why_not = gated_norm.mamba2_forward, gated_norm.why_not_convert_mamba2
    elif name.endswith("RMSNormGated"):
        body, why_not = gated_norm.forward, gated_norm.why_not_convert
    elif name.endswith("Attention") and rotary.rotations_of(forward):
        body, why_not = rotary.fused_forward(forward), rotary.why_not_convert
    else:
        return None

    members = {
        "__module__": __name__,
        "__qualname__": f"{kind}{_SEPARATOR}{name}",
        "_stands_in_for": theirs,
        "forward": functions.with_body(forward, body),
    }
    ours = StandIn(name, (theirs, *mixins), members)
    _by_stand_in[id(ours)] = Rule(ours, why_not_convert=why_not, converts_children=True, **more)
    return _by_stand_in[id(ours)]
