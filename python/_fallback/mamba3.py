"""Mamba-3's scans, steps and trapezoid weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .arrays import Tensor, Tensors
from .call import Call
from .decay import decay_and_add, for_each_head
from .rope import by_channel, rotate
from .sequences import Packing, kept_tokens, rows_of, scan

_VECTORS, _SCALARS = ("q", "k", "v", "angles", "z"), ("adt", "dt", "trap")  # of a token
_STATE = ("theta", "s", "k_prev", "v_prev")
_GRAIN = 4096  # multiples of a turn's 4096th part add up exactly in float32


def _neighbours(call: Call, x: Tensor, packing: Packing | None, later: bool) -> Tensor:
    """The value of the next token or of the one before, and 0 beyond a sequence's ends."""
    xp = call.xp
    zero = xp.ops.zeros_like(x[..., :1])
    if x.shape[-1] == 1:  # Paddle 2.6 fails on empty slices
        return zero
    inner = x[..., 1:] if later else x[..., :-1]
    if packing:
        joined = (packing.positions[1:] > 0) & packing.inside[1:]
        inner = call.where(joined[None, None], inner)
    return xp.concat([inner, zero] if later else [zero, inner], -1)


def _unpadded(call: Call, packing: Packing | None, *tensors: Tensor) -> list[Tensor]:
    """With 0 for the padding, along the last of three axes."""
    return [call.where(packing.inside[None, None], x) if packing else x for x in tensors]


def fused_trapezoid_weights(call: Call, trap: Tensor, dt: Tensor, cu_seqlens: Tensor) -> Tensors:
    packing = None if cu_seqlens is None else Packing(call, cu_seqlens, call.xp.shape(dt)[2])
    trap, dt = _unpadded(call, packing, trap, dt)
    dt = call.nan_unless(packing.valid, dt) if packing else dt
    gamma = call.xp.sigmoid(trap) * dt
    factor = gamma + _neighbours(call, call.xp.sigmoid(-trap) * dt, packing, later=True)
    return tuple(_unpadded(call, packing, factor, gamma))


def bwd_dtrap_ddt(
    call: Call, trap: Tensor, dt: Tensor, dfactor: Tensor, dgamma_diag: Tensor, cu_seqlens: Tensor
) -> Tensors:
    packing = None if cu_seqlens is None else Packing(call, cu_seqlens, call.xp.shape(dt)[2])
    trap, dt, dfactor, dgamma_diag = _unpadded(call, packing, trap, dt, dfactor, dgamma_diag)
    lam, rest = call.xp.sigmoid(trap), call.xp.sigmoid(-trap)
    g, p = dfactor + dgamma_diag, _neighbours(call, dfactor, packing, later=False)
    g = call.nan_unless(packing.valid, g) if packing else g
    return tuple(_unpadded(call, packing, lam * g + rest * p, dt * lam * rest * (g - p)))


def _add_turns(call: Call, coarse: Tensor, fine: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    """theta is kept in turns and in two parts, which is more than the dtype holds."""
    ops, fine = call.xp.ops, fine + turns
    grains = ops.floor(call.xp.detach(fine) * _GRAIN) / _GRAIN
    coarse = coarse + grains
    return coarse - ops.floor(coarse), fine - grains


def _scan(
    call: Call,
    named: dict[str, Any],
    interleaved: bool,
    spread: Callable[[Tensor], Tensor],
    mix: Callable[[Tensor, Tensor], Tensor],
) -> Tensors:
    """Both scans. q, k and their biases have an axis of ranks, and k_prev has it after the heads.

    `spread` gives each rank its v, and `mix` makes y from the ranks' results and z.
    """
    xp, ops = call.xp, call.xp.ops
    q_bias, k_bias, d, cu_seqlens = [
        named[name] for name in ("q_bias", "k_bias", "d", "cu_seqlens")
    ]
    heads, ranks, key_dim = q_bias.shape

    def outer(values: Tensor, keys: Tensor) -> Tensor:
        return ops.sum(values[..., None] * keys[:, :, :, None], 2)

    def step(state: Tensors, token: Tensors) -> tuple[Tensors, Tensors]:
        coarse, fine, s, k_prev, v_prev = state
        q, k, v, angles, z, adt, dt, trap = token
        coarse, fine = _add_turns(call, coarse, fine, 0.5 * ops.tanh(angles) * dt)
        theta = math.tau * (coarse + fine)
        if not interleaved and (still := key_dim // 2 - theta.shape[2]):
            theta = xp.concat([theta, call.zeros(xp.shape(theta)[0], heads, still)], 2)
        theta = by_channel(call, theta, interleaved)[:, :, None]
        sin, cos = ops.sin(theta), ops.cos(theta)
        q, k = [
            rotate(call, xp.swap(for_each_head(call, x, heads), 1, 2) + bias, sin, cos, interleaved)
            for x, bias in ((q, q_bias), (k, k_bias))
        ]
        earlier = outer(spread(ops.exp(adt) * xp.sigmoid(-trap) * dt * v_prev), k_prev)
        own = outer(spread(xp.sigmoid(trap) * dt * v), k)
        s = decay_and_add(call, s, adt[..., None], earlier + own)
        out = call.dot(s[:, :, None], q[:, :, :, None])[..., 0]
        out = out if d is None else out + spread(d[:, None] * v)
        return (coarse, fine, s, k, v), (mix(out, z if gated else None),)

    q, k, v, angles, z = [named[name] for name in _VECTORS]
    gated, rows = z is not None, rows_of(call, v, cu_seqlens)
    widths = [angles.shape[-1]], [v.shape[-1], key_dim], [ranks, key_dim], [v.shape[-1]]
    theta, *rest = [
        call.zeros(rows, heads, *width) if named[name] is None else named[name]
        for name, width in zip(_STATE, widths, strict=True)
    ]
    zeros = ops.zeros_like(theta)
    state = (*_add_turns(call, zeros, zeros, theta / math.tau), *rest)
    scalars = [xp.swap(named[name], 1, 2)[..., None] for name in _SCALARS]
    tokens = q, k, v, angles, z if gated else v, *scalars
    kept = kept_tokens(call, named.get("mask"), cu_seqlens, v)
    (coarse, fine, *rest), (y,) = scan(call, step, state, tokens, cu_seqlens, kept)
    return y, math.tau * (coarse + fine), *rest


def fused_mamba3_scan(call: Call, **named: Tensor) -> Tensors:
    def mix(out: Tensor, z: Tensor) -> Tensor:
        return out[:, :, 0] if z is None else out[:, :, 0] * z * call.xp.sigmoid(z)

    for name in ("q", "k", "k_prev"):
        named[name] = None if named[name] is None else named[name][:, :, None]
    for name in ("q_bias", "k_bias"):
        named[name] = named[name][:, None]
    y, theta, s, k_prev, v_prev = _scan(call, named, True, lambda v: v[:, :, None], mix)
    return y, theta, s, k_prev[:, :, 0], v_prev


def fused_mamba3_mimo_scan(
    call: Call,
    mimo_v: Tensor,
    mimo_z: Tensor,
    mimo_out: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    **named: Tensor,
) -> Tensors:
    def mix(out: Tensor, z: Tensor) -> Tensor:
        if norm_weight is not None:
            out = out / call.root_mean_square(out, norm_eps) * norm_weight[:, None]
        if z is not None:
            z = z[:, :, None] * mimo_z
            out = out * z * xp.sigmoid(z)
        return xp.ops.sum(out * mimo_out, 2)

    xp = call.xp
    if named["k_prev"] is not None:
        named["k_prev"] = xp.swap(named["k_prev"], 1, 2)
    y, theta, s, k_prev, v_prev = _scan(call, named, False, lambda v: v[:, :, None] * mimo_v, mix)
    return y, theta, s, xp.swap(k_prev, 1, 2), v_prev


def _step(call: Call, whole: Callable[..., Tensors], named: dict[str, Any]) -> Tensors:
    shape = call.xp.shape(named["v"])
    for name in _VECTORS:
        axes = len(named["q_bias"].shape) + 1 if name in ("q", "k") else 3  # without seq_len
        if named[name] is not None and len(named[name].shape) == axes:
            named[name] = named[name][:, None]
    for name in _SCALARS:
        if len(named[name].shape) == 2:
            named[name] = named[name][..., None]
    y, *state = whole(call, cu_seqlens=None, **named)
    return call.reshape(y, *shape), *state


def fused_mamba3_step(call: Call, **named: Tensor) -> Tensors:
    return _step(call, fused_mamba3_scan, named)


def fused_mamba3_mimo_step(call: Call, **named: Tensor) -> Tensors:
    return _step(call, fused_mamba3_mimo_scan, named)
