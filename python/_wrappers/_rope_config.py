"""Finds the one rotary embedding of a Hugging Face config, in any of its spellings."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from .._runtime import attributes
from . import _rope_models as models

OP = "rope_frequencies"
Settings = dict[str, Any]

_LANGUAGE_MODELS = ("text_config", "llm_config", "language_config")
_CONTAINERS = ("rope_parameters", "rope_scaling")
_LOCAL_BASES = ("rope_local_base_freq", "local_rope_theta", "swa_rope_theta")
_BASES = (
    *("rope_theta", "rotary_emb_base", "rotary_embedding_base", "rotary_base"),
    *("global_rope_theta", "layer_rope_theta", "compress_rope_theta", *_LOCAL_BASES),
)
_FACTORS = (
    *("partial_rotary_factor", "partial_rotary_factors", "rotary_pct", "rope_pct"),
    *("rotary_emb_fraction", "rotary_percentage"),
)
WIDTHS = ("qk_rope_head_dim", "rotary_dim", "rotary_emb_dim", "attn_rotary_emb")
_LENGTHS = ("max_position_embeddings", "original_max_position_embeddings")
_SCALING = (
    *("rope_type", "type", "factor", "alpha", "attention_factor", "beta_fast", "beta_slow"),
    *("mscale", "mscale_all_dim", "truncate", "low_freq_factor", "high_freq_factor"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale"),
)
_KNOWN = {*_CONTAINERS, *_BASES, *_FACTORS, *WIDTHS, *_LENGTHS, *_SCALING, "rope_scaling_layers"}
_ROTARY = re.compile(r"rotary|theta|long_context|(^|_)(m?rope|ntk|yarn|xpos)(_|$)")
# These choose the layers, tensors, pairs or axes that rotate, and leave the frequencies alone.
_HARMLESS = re.compile(
    r".*interleaved?|.*rope_section|no_rope_layer.*|rotary|rotary_value|use_(mem_)?rope"
    r"|finetuned|llama_4_scaling_beta"
)
_ONE_LAYER = "pass a dict with one layer's rope_theta, partial_rotary_factor and rope_scaling"


def positive(name: str, value: object) -> float:
    number = attributes.as_float(OP, name, value)
    if not 0 < number < math.inf:
        raise ValueError(f"{OP}: {name} must be positive and finite, but is {value}")
    return number


def read(config: object, needs_base: bool, path: str = "scaling", model: str = "") -> Settings:
    """The settings as flat `rope_parameters`. `model` is the type of the enclosing config."""
    keys = _without_nulls(path, config)
    model = _model_type(keys) or model
    for key in _LANGUAGE_MODELS:
        if key in keys:
            inner = f"{path}['{key}']"
            text = models.TEXT_DEFAULTS.get(model, {}) | _without_nulls(inner, keys[key])
            return read(text, needs_base, inner, model)
    parts = [key for key, value in keys.items() if _holds_embedding(value)]
    is_model = _is_embedding(keys) or "num_attention_heads" in keys or "attn_config" in parts
    if parts and not is_model:
        return _shared(path, {key: keys[key] for key in parts}, needs_base, model)
    if model in models.UNSUPPORTED:
        raise ValueError(f"{OP}: the model_type of {path} {models.UNSUPPORTED[model]}")
    if "patch_size" in keys and ("vocab_size" not in keys or "vision" in model):
        raise ValueError(
            f"{OP}: {path} has a 'patch_size', and a vision model lays out its frequencies over "
            "several axes in its own way; pass the size of one axis as dim, and only a base"
        )
    return _read_model(keys, needs_base, path, model)


def _without_nulls(path: str, config: object) -> Settings:
    if not isinstance(config, Mapping):
        raise attributes.wrong_type(OP, path, "a dict or None", config)
    return {str(key): value for key, value in config.items() if value is not None}


def _model_type(config: Mapping[str, Any]) -> str:
    return str(config.get("model_type") or "").removesuffix("_text")


def _is_embedding(config: Mapping[str, Any]) -> bool:
    stated = any(value and _ROTARY.search(str(key)) for key, value in config.items())
    return stated or _model_type(config) in models.BASES


def _holds_embedding(value: object) -> bool:
    return isinstance(value, Mapping) and (
        _is_embedding(value) or any(map(_holds_embedding, value.values()))
    )


def _is_parameters(config: Mapping[str, Any]) -> bool:
    """Whether it is a `rope_scaling` or `rope_parameters`, and not a whole config."""
    return "model_type" not in config and bool({"rope_type", "type"} & config.keys())


def _shared(path: str, parts: Settings, needs_base: bool, model: str) -> Settings:
    """The settings of a model's parts, if they are all the same."""
    several = ValueError(f"{OP}: {path} has settings for each of {list(parts)}; pass one of them")
    if not model:  # they are types of layers, of which there may be more
        raise several
    try:
        found = [read(part, needs_base, f"{path}['{key}']", model) for key, part in parts.items()]
    except ValueError as error:
        raise (several if len(parts) > 1 else error) from None
    if any(each != found[0] for each in found):
        raise several
    return found[0]


def _parameters(keys: Settings, path: str) -> tuple[Settings, bool]:
    """`rope_parameters` or `rope_scaling`, and whether it was given for each type of layer."""
    given = {key: _without_nulls(f"{path}['{key}']", keys.get(key, {})) for key in _CONTAINERS}
    new, old = given.values()
    if new and old and new != {**new, **old}:
        raise ValueError(f"{OP}: 'rope_parameters' and 'rope_scaling' of {path} differ; keep one")
    parameters = new or old
    layers = [key for key, value in parameters.items() if isinstance(value, Mapping)]
    if not layers:
        return parameters, False
    layers = [key for key in layers if key in keys.get("layer_types", ())] or layers
    if any(parameters[key] != parameters[layers[0]] for key in layers):
        raise ValueError(
            f"{OP}: the 'rope_parameters' of {path} have settings for each of {layers}; "
            "pass one of them"
        )
    return _without_nulls(path, parameters[layers[0]]), True


def _agreed(stated: Settings, spellings: tuple[str, ...], path: str) -> float | None:
    """The value that all spellings have. A list has one for each layer, or 0 for no rotation."""
    given = {key: value for key, value in stated.items() if key.split(".")[-1] in spellings}
    values = {
        positive(f"{path}['{key}']", each)
        for key, value in given.items()
        for each in (filter(None, value) if isinstance(value, list) else [value])
    }
    if len(values) > 1:
        raise ValueError(f"{OP}: {path} has {sorted(values)} in {list(given)}; {_ONE_LAYER}")
    return values.pop() if values else None


def _stated(keys: Settings, parameters: Settings, path: str) -> Settings:
    """All keys that bear on the frequencies. It refuses those that it does not understand."""
    whole = "model_type" in keys and "rope_type" not in keys  # its "type" or "alpha" is not ours
    stated = {
        key: value
        for key, value in keys.items()
        if _is_parameters(keys) or _ROTARY.search(key) or (key in _SCALING and not whole)
    }
    stated |= parameters | {key: keys[key] for key in _LENGTHS if key in keys}
    for key, value in _without_nulls(path, keys.get("attn_config", {})).items():
        if _ROTARY.search(key):
            stated[f"attn_config.{key}" if key in stated else key] = value
    for key, value in stated.items():
        name = key.removeprefix("attn_config.")
        if name not in _KNOWN and value is not False and not _HARMLESS.fullmatch(name):
            raise ValueError(
                f"{OP}: {path} has the unknown key '{key}', which may change the frequencies; "
                "remove it, or state its effect with rope_theta, partial_rotary_factor and "
                "rope_scaling"
            )
    return stated


def _kind(stated: Settings, path: str) -> Any:
    kind = stated.get("rope_type", stated.get("type", "default"))
    if "factor" in stated and not {"rope_type", "type"} & stated.keys():
        raise ValueError(f"{OP}: {path} has a 'factor', and so needs the key 'rope_type'")
    return "longrope" if kind == "yarn" and "short_factor" in stated else kind  # in early Phi-3


def _check_layers_alike(keys: Settings, scaled: bool, path: str) -> None:
    differing = [key for key in (*_LOCAL_BASES, "compress_rope_theta") if scaled and key in keys]
    every = list(range(keys.get("num_hidden_layers", 0)))
    if scaled and keys.get("rope_scaling_layers", every) != every:
        differing.append("rope_scaling_layers")
    if _holds_embedding(keys.get("per_layer_config")):
        differing.append("per_layer_config")
    if differing:
        raise ValueError(f"{OP}: '{differing[0]}' makes the layers of {path} differ; {_ONE_LAYER}")


def _ignored(keys: Settings, parameters: Settings, stated: Settings, model: str) -> list[str]:
    """The stated keys that the code of the model's type does not read."""
    shared = {"rope_theta"}
    if "kv_lora_rank" in keys:  # the model has latent attention
        shared.add("qk_rope_head_dim")
    if _kind(stated, "") not in ("default", "mrope") and not stated.get("alpha"):
        shared.add("partial_rotary_factor")  # `transformers` scales all types with one function
    special = stated.keys() & {*_BASES, *_FACTORS, *WIDTHS} - shared
    foreign = {key for key in special if model not in models.READERS.get(key, ())}
    at_the_top = {key for key in stated.keys() - parameters.keys() if stated[key]}
    return sorted(foreign | (at_the_top & models.IGNORED.get(model, set())))


def _check_ignored(
    stated: Settings, ignored: list[str], needs_base: bool, path: str, model: str
) -> None:
    """An ignored key may only repeat what the model does without it."""
    heeded = {key: value for key, value in stated.items() if key not in ignored}
    base = _agreed(heeded, _BASES, path) or models.BASES.get(model)
    factor = _agreed(heeded, _FACTORS, path) or models.PARTIAL_FACTORS.get(model, 1.0)
    for key in ignored:
        if key in _BASES and (not needs_base or _agreed(stated, (key,), path) == base):
            continue
        if key not in _FACTORS or stated[key] != factor:
            raise ValueError(
                f"{OP}: {path} has '{key}', which `transformers` does not read for the model_type "
                f"'{model}'; remove that key, or remove 'model_type' if your model's code reads it"
            )


def _check_latent_width(keys: Settings, factor: float, path: str) -> None:
    """With latent attention, a config may state twice how many channels rotate."""
    width = attributes.as_int(OP, f"{path}['qk_rope_head_dim']", keys["qk_rope_head_dim"])
    left = int(positive(f"{path}['head_dim']", keys.get("head_dim", width)) * factor)
    if left != width:
        raise ValueError(
            f"{OP}: the 'head_dim' and 'partial_rotary_factor' of {path} leave {left} channels, "
            f"but its 'qk_rope_head_dim' is {width}; make them agree"
        )


def _read_model(keys: Settings, needs_base: bool, path: str, model: str) -> Settings:
    parameters, per_layer = _parameters(keys, path)
    stated = _stated(keys, parameters, path)
    base, factor = _agreed(stated, _BASES, path), _agreed(stated, _FACTORS, path)
    kind = _kind(stated, path)
    _check_layers_alike(keys, kind != "default", path)

    omits = f"{OP}: {path} leaves {{}} to the code of its model_type; {{}}".format
    if model in models.PER_LAYER and not per_layer:
        if not (keys.keys() & _LOCAL_BASES and keys.keys() & {"rope_theta", "global_rope_theta"}):
            raise ValueError(omits("the 'rope_parameters' of each type of layer", _ONE_LAYER))
    elif model in models.WITH_OWN_PARAMETERS and not parameters:
        raise ValueError(omits("'rope_parameters'", "add that key"))
    elif model in models.WITHOUT_ROPE_SCALING and keys.get("rope_scaling"):
        raise ValueError(
            f"{OP}: the model_type of {path} does not take 'rope_scaling'; use 'rope_parameters'"
        )
    if model:
        _check_ignored(stated, _ignored(keys, parameters, stated, model), needs_base, path, model)
        if "qk_rope_head_dim" in keys and (factor or model in models.READERS["qk_rope_head_dim"]):
            _check_latent_width(keys, factor or 1.0, path)
    base = base or (models.BASES.get(model) if model else 1e4)
    if base is None and needs_base:
        raise ValueError(omits("'rope_theta'", "if it has a rotary embedding, pass its base"))

    wanted = WIDTHS if kind == "default" else (*WIDTHS, *_LENGTHS, *_SCALING)
    settings = {key: stated[key] for key in wanted if key in stated}
    settings |= {"rope_type": kind, "rope_theta": base}
    settings["partial_rotary_factor"] = factor or models.PARTIAL_FACTORS.get(model)
    return _without_nulls(path, settings)
