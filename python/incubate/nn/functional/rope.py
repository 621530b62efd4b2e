"""The public forms of the rotary ops. Every host shares this source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _ops
from ._ops import Tensor, attributes, host, wrapper


def _options(
    op: str,
    like: Tensor,
    inv_freq: Any,
    rotary_dim: int | None,
    offset: Any,
    mrope_sections: Sequence[int] | None,
) -> dict[str, Any]:
    """Sorts arguments that may be tensors or plain values into the op's inputs and attributes."""
    options: dict[str, Any] = {}
    if rotary_dim is not None:
        options["rotary_dim"] = attributes.as_int(op, "rotary_dim", rotary_dim)
        if rotary_dim < 0:
            raise ValueError(f"{op}: rotary_dim must be None or at least 0, but is {rotary_dim}")
    if inv_freq is not None:
        inv_freq = host.traced(inv_freq)
        if host.is_tensor(inv_freq):
            options["inv_freq"] = inv_freq
        else:
            options["frequencies"] = attributes.as_floats(op, "inv_freq", inv_freq)
            if not options["frequencies"] and options.setdefault("rotary_dim", 0):
                raise ValueError(f"{op}: inv_freq must have rotary_dim / 2 values, but is empty")
    if type(offset) is int or attributes.is_int(offset):
        options["offset"] = offset
    elif host.is_tensor(offset):
        options["offsets"] = offset
    elif not isinstance(offset, (list, tuple, np.ndarray)):
        raise attributes.wrong_type(op, "offset", "an int, a list of ints or a tensor", offset)
    elif host.is_tensor(like):
        options["offsets"] = host.indices(attributes.as_ints(op, "offset", offset), like)
    if mrope_sections is not None:
        options["mrope_sections"] = mrope_sections
    return options


@wrapper
def fused_rotary_position_embedding(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    sin: Tensor | None = None,
    cos: Tensor | None = None,
    position_ids: Tensor | None = None,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if (sin is None or cos is None) and (position_ids is not None or not use_neox_rotary_style):
        what = "use_neox_rotary_style=False" if position_ids is None else "position_ids"
        raise AssertionError(
            f"fused_rotary_position_embedding: {what} needs both sin and cos. "
            "fused_rope does this without tables"
        )
    return _ops.fused_rotary_position_embedding(
        q, k, v, sin, cos, position_ids, use_neox_rotary_style, time_major, rotary_emb_base
    )


@wrapper
def fused_rope(
    q: Tensor,
    k: Tensor | None = None,
    *,
    style: str,
    base: float = 10000.0,
    inv_freq: NDArray[Any] | Sequence[float] | Tensor | None = None,
    rotary_dim: int | None = None,
    scale: float = 1.0,
    position_ids: Tensor | None = None,
    offset: int | Sequence[int] | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    mrope_sections: Sequence[int] | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor | None]:
    return _ops.fused_rope(
        q,
        k,
        position_ids=position_ids,
        cu_seqlens=cu_seqlens,
        q_norm=q_norm,
        k_norm=k_norm,
        style=style,
        base=base,
        scale=scale,
        norm_eps=norm_eps,
        **_options("fused_rope", q, inv_freq, rotary_dim, offset, mrope_sections),
    )


@wrapper
def fused_qkv_rope(
    qkv: Tensor,
    num_heads: int,
    num_kv_heads: int,
    *,
    style: str,
    base: float = 10000.0,
    inv_freq: NDArray[Any] | Sequence[float] | Tensor | None = None,
    rotary_dim: int | None = None,
    scale: float = 1.0,
    position_ids: Tensor | None = None,
    offset: int | Sequence[int] | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    mrope_sections: Sequence[int] | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    return _ops.fused_qkv_rope(
        qkv,
        position_ids=position_ids,
        cu_seqlens=cu_seqlens,
        q_norm=q_norm,
        k_norm=k_norm,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        style=style,
        base=base,
        scale=scale,
        norm_eps=norm_eps,
        **_options("fused_qkv_rope", qkv, inv_freq, rotary_dim, offset, mrope_sections),
    )
