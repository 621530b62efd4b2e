"""The public forms of the rotary ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _ops
from ._ops import Tensor, attributes, host, wrapper

_ALL = -1  # the ops' rotary_dim for None


def _frequencies(op: str, inv_freq: Any, rotary_dim: Any) -> tuple[Any, Sequence[float], int]:
    """inv_freq as the op's input or else as its attribute, and rotary_dim."""
    if rotary_dim is None:
        rotary_dim = _ALL
    elif (rotary_dim := attributes.as_int(op, "rotary_dim", rotary_dim)) < 0:
        raise ValueError(f"{op}: rotary_dim must be None or at least 0, but is {rotary_dim}")
    if isinstance(inv_freq, np.ndarray) and inv_freq.itemsize == 2:
        problem = f"is {inv_freq.dtype}, whose rounding gives wrong angles at far positions"
        raise TypeError(f"{op}: inv_freq must be float32 or float64, but {problem}")
    if inv_freq is None or host.is_tensor(inv_freq := host.traced(inv_freq)):
        return inv_freq, (), rotary_dim
    frequencies = attributes.as_floats(op, "inv_freq", inv_freq)
    if not frequencies and rotary_dim > 0:
        raise ValueError(f"{op}: inv_freq must have rotary_dim / 2 values, but is empty")
    return None, frequencies, rotary_dim if frequencies else 0


def _offsets(op: str, offset: Any, like: Tensor) -> tuple[Any, int]:
    """offset as the op's input, or else as its attribute."""
    if attributes.is_int(offset):
        return None, offset
    if host.is_tensor(offset):
        return offset, 0
    if not isinstance(offset, (list, tuple, np.ndarray)):
        raise attributes.wrong_type(op, "offset", "an int, a list of ints or a tensor", offset)
    if not host.is_tensor(like):
        return None, 0  # the op refuses it
    if host.is_capturing(like):
        raise attributes.cannot_capture(op, "offset")
    return host.indices(attributes.as_ints(op, "offset", offset), like), 0


def _options(
    op: str, like: Tensor, inv_freq: Any, rotary_dim: Any, offset: Any
) -> tuple[Any, Sequence[float], int, Any, int]:
    """The results of `_frequencies` and `_offsets`."""
    if inv_freq is None and rotary_dim is None and type(offset) is int:  # to save host time
        return None, (), _ALL, None, offset
    return *_frequencies(op, inv_freq, rotary_dim), *_offsets(op, offset, like)


def _with_head_axis(table: Any) -> Any:
    """The op takes a table with a batch axis as `[batch_size, table_len, 1, rotary_dim]`."""
    return host.unsqueeze(table, 2) if host.is_tensor(table) and table.ndim == 3 else table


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
    sin, cos = _with_head_axis(sin), _with_head_axis(cos)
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
    mrope_interleaved: bool = False,
) -> tuple[Tensor, Tensor | None]:
    table, frequencies, channels, offsets, start = _options(
        "fused_rope", q, inv_freq, rotary_dim, offset
    )
    return _ops.fused_rope(
        q,
        k,
        table,
        position_ids,
        offsets,
        cu_seqlens,
        q_norm,
        k_norm,
        style,
        base,
        frequencies,
        channels,
        scale,
        start,
        () if mrope_sections is None else mrope_sections,
        norm_eps,
        mrope_interleaved,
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
    mrope_interleaved: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    table, frequencies, channels, offsets, start = _options(
        "fused_qkv_rope", qkv, inv_freq, rotary_dim, offset
    )
    return _ops.fused_qkv_rope(
        qkv,
        table,
        position_ids,
        offsets,
        cu_seqlens,
        q_norm,
        k_norm,
        num_heads,
        num_kv_heads,
        style,
        base,
        frequencies,
        channels,
        scale,
        start,
        () if mrope_sections is None else mrope_sections,
        norm_eps,
        mrope_interleaved,
    )
