"""The rotary ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .arrays import Tensor, Tensors
from .call import Call
from .sequences import Packing, kept_tokens

_DIGIT = 2**11  # a digit times a fraction of 12 bits is exact in float32


def rotate(call: Call, x: Tensor, sin: Tensor, cos: Tensor, interleaved: bool) -> Tensor:
    """sin and cos have a value for each of the leading channels of x that rotate."""
    xp, width = call.xp, sin.shape[-1]
    if width == 0:
        return x
    front = x[..., :width]
    if interleaved:
        partners = call.reshape(
            xp.ops.stack([-front[..., 1::2], front[..., ::2]], -1), *xp.shape(front)
        )
    else:
        partners = xp.concat([-front[..., width // 2 :], front[..., : width // 2]], -1)
    rotated = front * cos + partners * sin
    return rotated if width == x.shape[-1] else xp.concat([rotated, x[..., width:]], -1)


def by_channel(call: Call, angles: Tensor, interleaved: bool) -> Tensor:
    """From a value for each pair."""
    if not interleaved:
        return call.xp.concat([angles, angles], -1)
    *leading, pairs = call.xp.shape(angles)
    return call.reshape(call.xp.ops.stack([angles, angles], -1), *leading, 2 * pairs)


def _angles(call: Call, positions: Tensor, offset: int, frequencies: Sequence[float]) -> Tensor:
    """`(positions + offset) * frequencies` less whole turns, exactly even without float64."""
    xp, rates = call.xp, [frequency / math.tau for frequency in frequencies]
    turns = call.constant([offset * rate % 1 for rate in rates])
    for place in range(3):
        digit = positions % _DIGIT if place < 2 else positions
        positions = (positions - digit) // _DIGIT
        fractions = [_DIGIT**place * rate % 1 for rate in rates]
        coarse = [math.floor(fraction * 2 * _DIGIT) / (2 * _DIGIT) for fraction in fractions]
        fine = [fraction - part for fraction, part in zip(fractions, coarse, strict=True)]
        digit = xp.cast(digit, call.dtype)
        whole = digit * call.constant(coarse)
        turns = turns + (whole - xp.ops.floor(whole)) + digit * call.constant(fine)
        turns = turns - xp.ops.floor(turns + 0.5)
    return math.tau * turns


def _geometric(base: float, rotary_dim: int) -> list[float]:
    return [base ** (-channel / rotary_dim) for channel in range(0, rotary_dim, 2)]


def _look_up(call: Call, table: Tensor, rows: Tensor) -> Tensor:
    """Each token's row of a table, as `[batch_size or 1, seq_len, rotary_dim]`."""
    xp = call.xp
    table = table[None] if len(table.shape) == 2 else table[:, :, 0]
    count, length, width = xp.shape(table)
    rule = "position_ids must be at least 0 and below table_len = {end}"
    valid = call.check_range(rows, 0, length, rule)
    rows = call.indices(rows, valid) + call.arange(count)[:, None] * length
    batch_size, seq_len = xp.shape(rows)
    is_empty = 0 in tuple(table.shape)[:2]
    table = call.zeros(1, width) if is_empty else call.reshape(table, count * length, width)
    found = xp.take(table, call.reshape(rows, batch_size * seq_len))
    return call.nan_unless(valid, call.reshape(found, batch_size, seq_len, width))


def fused_rotary_position_embedding(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sin: Tensor,
    cos: Tensor,
    position_ids: Tensor,
    use_neox_rotary_style: bool,
    time_major: bool,
    rotary_emb_base: float,
) -> Tensors:
    xp = call.xp
    rows = call.arange(xp.shape(q)[0 if time_major else 1])[None]
    if sin is None or cos is None:
        angles = _angles(call, rows[..., None], 0, _geometric(rotary_emb_base, q.shape[-1]))
        angles = by_channel(call, angles, True)
        tables = [xp.ops.sin(angles), xp.ops.cos(angles)]
    else:
        rows = rows if position_ids is None else position_ids
        tables = [_look_up(call, table, rows) for table in (sin, cos)]
    sin, cos = [(xp.swap(table, 0, 1) if time_major else table)[:, :, None] for table in tables]
    return tuple(
        [None if x is None else rotate(call, x, sin, cos, use_neox_rotary_style) for x in (q, k, v)]
    )


def _axes_of_pairs(sections: Sequence[int], interleaved: bool) -> list[int]:
    """The axis of `position_ids` that each pair follows."""
    if not interleaved:
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    rounds = [divmod(pair, len(sections)) for pair in range(sum(sections))]
    return [axis if done < sections[axis] else 0 for done, axis in rounds]


def _positions(
    call: Call,
    seq_len: Any,
    packing: Packing | None,
    position_ids: Tensor,
    offsets: Tensor,
    mrope_sections: Sequence[int],
    mrope_interleaved: bool,
) -> Tensor:
    """`[batch_size or 1, seq_len, pairs or 1]`"""
    xp = call.xp
    if position_ids is None:
        positions = (packing.positions if packing else call.arange(seq_len))[None, :, None]
    elif mrope_sections:
        axes = _axes_of_pairs(mrope_sections, mrope_interleaved)
        positions = xp.ops.stack([position_ids[axis] for axis in axes or [0]], -1)
    else:
        positions = position_ids[..., None]
    if offsets is None:
        return positions
    offsets = offsets if len(offsets.shape) else offsets[None]
    if packing and offsets.shape[0] != 1:
        offsets = xp.take(offsets, packing.sequences)[None, :, None]
    else:
        offsets = offsets[:, None, None]
    wider = max(xp.dtype(positions), xp.dtype(offsets))
    return xp.cast(positions, wider) + xp.cast(offsets, wider)


def fused_rope(
    call: Call,
    q: Tensor,
    k: Tensor,
    inv_freq: Tensor,
    cu_seqlens: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    style: str,
    base: float,
    frequencies: Sequence[float],
    rotary_dim: int,
    scale: float,
    offset: int,
    norm_eps: float,
    **positioning: Any,
) -> Tensors:
    xp, seq_len, head_dim = call.xp, call.xp.shape(q)[1], q.shape[-1]
    packing = None if cu_seqlens is None else Packing(call, cu_seqlens, seq_len)
    positions = _positions(call, seq_len, packing, **positioning)
    if inv_freq is None:
        frequencies = frequencies or _geometric(base, head_dim if rotary_dim < 0 else rotary_dim)
        angles = _angles(call, positions, offset, frequencies)
    else:
        widest = "float64" if xp.has_float64(q) else "float32"
        angles = (xp.cast(positions, widest) + offset) * xp.cast(inv_freq, widest)
    angles = by_channel(call, angles[:, :, None], style == "interleaved")
    sin, cos = [scale * xp.cast(wave(angles), call.dtype) for wave in (xp.ops.sin, xp.ops.cos)]
    if packing:
        cos = call.nan_unless(packing.valid, cos)

    def embed(x: Tensor, weight: Tensor) -> Tensor:
        if packing:  # with zeros, an eps of 0 would give the weight a gradient of NaN
            x = call.where(packing.inside[None], x, call.xp.ops.zeros_like(x) + 1)
        if weight is not None:
            x = x / call.root_mean_square(x, norm_eps) * weight
        x = rotate(call, x, sin, cos, style == "interleaved")
        return call.where(packing.inside[None], x) if packing else x

    return embed(q, q_norm), None if k is None else embed(k, k_norm)


def fused_qkv_rope(
    call: Call, qkv: Tensor, num_heads: int, num_kv_heads: int, **options: Any
) -> Tensors:
    rotated, total = num_heads + num_kv_heads, num_heads + 2 * num_kv_heads
    heads = call.reshape(qkv, *call.xp.shape(qkv)[:2], total, qkv.shape[2] // total)
    q, k = fused_rope(call, heads[:, :, :num_heads], heads[:, :, num_heads:rotated], **options)
    v, kept = heads[:, :, rotated:], kept_tokens(call, None, options["cu_seqlens"], qkv)
    return q, k, v if kept is None else call.where(kept, v)
