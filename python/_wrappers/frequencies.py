"""The frequencies of a rotary embedding, from a model's configuration."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqfuse._wrappers import _rope_config
from seqfuse._wrappers._rope_config import positive

from ._ops import attributes

_OP = _rope_config.OP
_Frequencies = NDArray[np.float64]


@dataclass(frozen=True)
class _Config:
    kind: str
    head_dim: int
    base: float
    scaling: Mapping[str, Any]  # as `_rope_config.read` gives it
    max_position_embeddings: int | None
    seq_len: int | None

    def number(self, key: str, default: float | None = None) -> float:
        if key not in self.scaling and default is None:
            raise ValueError(f"{_OP}: '{self.kind}' scaling needs the key '{key}'")
        return positive(f"scaling['{key}']", self.scaling.get(key, default))

    @property
    def dim(self) -> int:
        """How many channels rotate."""
        key = next((key for key in _rope_config.WIDTHS if key in self.scaling), None)
        if key is None:
            return self.partial_dim
        dim = attributes.as_int(_OP, f"scaling['{key}']", self.scaling[key])
        if not 0 < dim <= self.head_dim:
            raise ValueError(
                f"{_OP}: scaling['{key}'] must be from 1 to dim = {self.head_dim}, but is {dim}"
            )
        # With latent attention, the caller's dim may be the whole head or the part that rotates.
        has_both = "partial_rotary_factor" in self.scaling and key != "qk_rope_head_dim"
        if has_both and dim != self.partial_dim:
            raise ValueError(
                f"{_OP}: scaling['{key}'] is {dim}, but the model's partial_rotary_factor leaves "
                f"{self.partial_dim} channels; make them agree"
            )
        return dim

    @property
    def partial_dim(self) -> int:
        dim = int(self.head_dim * self.number("partial_rotary_factor", 1.0))
        if not 0 < dim <= self.head_dim:
            raise ValueError(
                f"{_OP}: scaling['partial_rotary_factor'] must leave from 1 to {self.head_dim} "
                f"channels, but leaves {dim}"
            )
        return dim

    @property
    def longest(self) -> int:
        if self.max_position_embeddings is None:
            raise ValueError(f"{_OP}: this '{self.kind}' scaling needs max_position_embeddings")
        return self.max_position_embeddings

    @property
    def trained_length(self) -> float:
        return self.number("original_max_position_embeddings", self.max_position_embeddings)

    @property
    def stretch(self) -> float:
        """`factor`, or what the two lengths imply."""
        if "factor" in self.scaling or self.max_position_embeddings is None:
            return self.number("factor")
        return self.longest / self.trained_length

    @property
    def is_long(self) -> bool:
        return (self.seq_len or 0) > self.trained_length

    def plain(self, base: float | None = None) -> _Frequencies:
        return (base or self.base) ** (-np.arange(0, self.dim, 2, dtype=np.float64) / self.dim)


def _slow_down(frequencies: _Frequencies, factor: float, share: _Frequencies) -> _Frequencies:
    """Divides by `factor` where `share` is 1 or more, not at all where it is 0 or less."""
    share = np.clip(share, 0, 1)
    return frequencies * (1 - share + share / factor)


def _default(config: _Config) -> tuple[_Frequencies, float]:
    return config.plain(), 1.0


def _linear(config: _Config) -> tuple[_Frequencies, float]:
    return config.plain() / config.number("factor"), 1.0


def _dynamic(config: _Config) -> tuple[_Frequencies, float]:
    if config.scaling.get("alpha"):  # Hunyuan's growth is fixed
        growth = config.number("alpha")
    else:
        excess = max((config.seq_len or 0) / config.longest - 1, 0)
        growth = 1 + config.number("factor") * excess
    return config.plain(config.base * growth ** (config.dim / max(config.dim - 2, 1))), 1.0


def _yarn(config: _Config) -> tuple[_Frequencies, float]:
    def pair_that_turns(times: float) -> float:
        wavelengths = config.trained_length / (2 * math.pi * times)
        return config.dim * math.log(wavelengths) / (2 * math.log(config.base))

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(config.stretch, 1))

    def setting(key: str, default: float) -> float:
        return config.number(key) if config.scaling.get(key) else default  # 0 means unset

    if config.base == 1:
        raise ValueError(f"{_OP}: 'yarn' scaling needs a base other than 1")
    first = pair_that_turns(setting("beta_fast", 32))
    last = pair_that_turns(setting("beta_slow", 1))
    if config.scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.dim - 1)
    plain = config.plain()
    share = (np.arange(len(plain), dtype=np.float64) - first) / (last - first or 0.001)

    weights = setting("mscale", 0), setting("mscale_all_dim", 0)
    scale = magnitude(weights[0]) / magnitude(weights[1]) if all(weights) else magnitude(1)
    return _slow_down(plain, config.stretch, share), config.number("attention_factor", scale)


def _llama3(config: _Config) -> tuple[_Frequencies, float]:
    low, high = config.number("low_freq_factor"), config.number("high_freq_factor")
    plain = config.plain()
    turns = config.trained_length * plain / (2 * math.pi)
    share = (high - turns) / (high - low) if high > low else (turns < low).astype(np.float64)
    return _slow_down(plain, config.number("factor"), share), 1.0


def _longrope(config: _Config) -> tuple[_Frequencies, float]:
    plain = config.plain()
    divisors = {}
    for key in ("short_factor", "long_factor"):
        if key not in config.scaling:
            raise ValueError(f"{_OP}: '{config.kind}' scaling needs the key '{key}'")
        name = f"scaling['{key}']"
        values = attributes.as_floats(_OP, name, config.scaling[key])
        if len(values) != len(plain):
            raise ValueError(f"{_OP}: {name} must have {len(plain)} values, but has {len(values)}")
        divisors[key] = np.array([positive(f"each item of {name}", value) for value in values])
    frequencies = plain / divisors["long_factor" if config.is_long else "short_factor"]
    if "attention_factor" in config.scaling:
        return frequencies, config.number("attention_factor")
    growth = math.log(max(config.stretch, 1)) / math.log(max(config.trained_length, 2))
    return frequencies, math.sqrt(1 + growth)


def _proportional(config: _Config) -> tuple[_Frequencies, float]:
    pairs = np.arange(config.head_dim // 2, dtype=np.float64)
    frequencies = config.base ** (-2 * pairs / config.head_dim) * (pairs < config.dim // 2)
    return frequencies / config.number("factor", 1.0), 1.0


_KINDS: dict[str, Callable[[_Config], tuple[_Frequencies, float]]] = {
    "default": _default,
    "deepseek_yarn": _yarn,
    "dynamic": _dynamic,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "mrope": _default,  # Qwen2-VL's name; its `mrope_section` is fused_rope's `mrope_sections`
    "proportional": _proportional,
    "su": _longrope,  # Phi-3's first name for it
    "xdrope": _dynamic,  # Hunyuan-VL's name
    "yarn": _yarn,
}


def rope_frequencies(
    dim: int,
    base: float | None = None,
    scaling: Mapping[str, Any] | None = None,
    *,
    max_position_embeddings: int | None = None,
    seq_len: int | None = None,
) -> tuple[NDArray[np.float64], float]:
    """Work out `inv_freq` and `scale` for `fused_rope` from a Hugging Face configuration.

    Args:
        dim: The size of a head. `scaling` may say that only a part of it rotates.
        base: By default the one in `scaling`, or its `model_type`'s, or without either 10000.
        scaling: A whole config.json, or its `rope_scaling` or `rope_parameters`. Its `rope_type` or
            `type` is default, linear, dynamic, yarn, llama3, longrope or proportional. A rotary key
            that is unknown, or several embeddings that differ, raise ValueError. See
            [Reading a config](rotary.md#reading-a-config).
        max_position_embeddings: The model's, unless `scaling` holds it. dynamic needs it; yarn,
            llama3 and longrope use it for a `factor` or an original length that is left out.
        seq_len: The length in use, on which dynamic and longrope depend.

    Returns:
        inv_freq: A float64 NumPy array with one value for each pair that rotates.
        scale: The factor on sin and cos.
    """
    if attributes.as_int(_OP, "dim", dim) < 2 or dim % 2:
        raise ValueError(f"{_OP}: dim must be even and positive, but is {dim}")
    settings = _rope_config.read({} if scaling is None else scaling, needs_base=base is None)
    kind = settings["rope_type"]
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(
            f"{_OP}: 'rope_type' has the unknown kind of scaling {kind!r}; known: "
            f"{', '.join(_KINDS)}. For another, pass your own inv_freq to the op"
        )
    if settings.get("alpha") and _KINDS[kind] is not _dynamic:
        raise ValueError(f"{_OP}: 'alpha' belongs to 'dynamic' scaling, and not to '{kind}'")
    longest = max_position_embeddings
    longest = settings.get("max_position_embeddings") if longest is None else longest
    if longest is not None:
        positive("max_position_embeddings", longest)
    length = None if seq_len is None else attributes.as_int(_OP, "seq_len", seq_len)
    base = positive("base", settings["rope_theta"] if base is None else base)
    config = _Config(kind, int(dim), base, settings, longest, length)
    inv_freq, scale = _KINDS[kind](config)
    if settings.keys() & {"short_mscale", "long_mscale"}:
        scale = config.number("long_mscale" if config.is_long else "short_mscale")
    return inv_freq, scale
