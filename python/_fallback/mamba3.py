"""Mamba-3's scan, step and trapezoid weights."""

from __future__ import annotations

import math

from .arrays import Tensor, Tensors
from .call import Call
from .rope import by_channel, rotate
from .sequences import Packing, rows_of, scan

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
        joined = packing.positions[1:] > 0
        inner = call.where(joined[None, None], inner)
    return xp.concat([inner, zero] if later else [zero, inner], -1)


def fused_trapezoid_weights(call: Call, trap: Tensor, dt: Tensor, cu_seqlens: Tensor) -> Tensors:
    packing = None if cu_seqlens is None else Packing(call, cu_seqlens, call.xp.shape(dt)[2])
    dt = call.nan_unless(packing.valid, dt) if packing else dt
    gamma = call.xp.sigmoid(trap) * dt
    return gamma + _neighbours(call, call.xp.sigmoid(-trap) * dt, packing, later=True), gamma


def bwd_dtrap_ddt(
    call: Call, trap: Tensor, dt: Tensor, dfactor: Tensor, dgamma_diag: Tensor, cu_seqlens: Tensor
) -> Tensors:
    packing = None if cu_seqlens is None else Packing(call, cu_seqlens, call.xp.shape(dt)[2])
    lam, rest = call.xp.sigmoid(trap), call.xp.sigmoid(-trap)
    g, p = dfactor + dgamma_diag, _neighbours(call, dfactor, packing, later=False)
    g = call.nan_unless(packing.valid, g) if packing else g
    return lam * g + rest * p, dt * lam * rest * (g - p)


def _add_turns(call: Call, coarse: Tensor, fine: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    """theta is kept in turns and in two parts, which is more than the dtype holds."""
    ops, fine = call.xp.ops, fine + turns
    grains = ops.floor(call.xp.detach(fine) * _GRAIN) / _GRAIN
    coarse = coarse + grains
    return coarse - ops.floor(coarse), fine - grains


def fused_mamba3_scan(
    call: Call, q_bias: Tensor, k_bias: Tensor, d: Tensor, cu_seqlens: Tensor, **named: Tensor
) -> Tensors:
    xp, ops = call.xp, call.xp.ops
    heads, key_dim = q_bias.shape

    def step(state: Tensors, token: Tensors) -> tuple[Tensors, Tensors]:
        coarse, fine, s, k_prev, v_prev = state
        q, k, v, angles, z, adt, dt, trap = token
        coarse, fine = _add_turns(call, coarse, fine, 0.5 * ops.tanh(angles) * dt)
        theta = by_channel(call, math.tau * (coarse + fine), True)
        sin, cos = ops.sin(theta), ops.cos(theta)
        q, k = [
            rotate(call, by_head(x) + bias, sin, cos, True)
            for x, bias in ((q, q_bias), (k, k_bias))
        ]
        s = s + (xp.sigmoid(-trap) * dt * v_prev)[..., None] * k_prev[:, :, None]
        s = ops.exp(adt)[..., None] * s + (xp.sigmoid(trap) * dt * v)[..., None] * k[:, :, None]
        y = call.dot(s, q[:, :, None])[..., 0]
        y = y if d is None else y + d[:, None] * v
        return (coarse, fine, s, k, v), (y * z * xp.sigmoid(z) if gated else y,)

    def by_head(x: Tensor) -> Tensor:
        rows, groups, _ = xp.shape(x)
        repeated = ops.broadcast_to(x[:, :, None], [rows, groups, heads // groups, key_dim])
        return call.reshape(repeated, rows, heads, key_dim)

    q, k, v, angles, z = [named[name] for name in _VECTORS]
    gated, rows = z is not None, rows_of(call, v, cu_seqlens)
    widths = [angles.shape[-1]], [v.shape[-1], key_dim], [key_dim], [v.shape[-1]]
    theta, *rest = [
        call.zeros(rows, heads, *width) if named[name] is None else named[name]
        for name, width in zip(_STATE, widths, strict=True)
    ]
    zeros = ops.zeros_like(theta)
    state = (*_add_turns(call, zeros, zeros, theta / math.tau), *rest)
    scalars = [xp.swap(named[name], 1, 2)[..., None] for name in _SCALARS]
    (coarse, fine, *rest), (y,) = scan(
        call, step, state, (q, k, v, angles, z if gated else v, *scalars), cu_seqlens
    )
    return y, math.tau * (coarse + fine), *rest


def fused_mamba3_step(call: Call, **named: Tensor) -> Tensors:
    shape = call.xp.shape(named["v"])
    for name in _VECTORS:
        if named[name] is not None and len(named[name].shape) == 3:
            named[name] = named[name][:, None]
    for name in _SCALARS:
        if len(named[name].shape) == 2:
            named[name] = named[name][..., None]
    y, *state = fused_mamba3_scan(call, cu_seqlens=None, **named)
    return call.reshape(y, *shape), *state
