"""Mamba-2's scan and step, a chunk of tokens at a time.

With E[i, j] the decay from token j to token i, and E[i] that from the chunk's start:

    Y = (C E) S^T + (C B^T * E) (step X),    S' = E[last] S + (step X E[last, :])^T B
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .arrays import Tensor, Tensors
from .call import Call
from .decay import decay_and_add, decays_between, finite_log, for_each_head, set_aside, softplus
from .sequences import kept_tokens, rows_of, scan_chunks

_TOKENS = ("x", "dt", "B", "C", "z")
_CHUNK = 64


def _chunk(call: Call, state: Tensor, tokens: Tensors) -> tuple[Tensor, Tensor]:
    """Tokens are `[batch_size, num_heads, chunk, channels]`. One of zeros changes nothing."""
    xp, ops, C = call.xp, call.xp.ops, tokens[0]
    (B, written, log), sound = set_aside(call, tokens[1:])
    between, logs = decays_between(call, log), ops.cumsum(log, 2)
    y = ops.matmul(C * ops.exp(logs), xp.swap(state, 2, 3))
    y = y + ops.matmul(ops.matmul(C, xp.swap(B, 2, 3)) * between[..., 0], written)
    update = ops.matmul(xp.swap(written * between[:, :, -1], 2, 3), B)
    state = decay_and_add(call, state, logs[:, :, -1][..., None], update)
    return call.nan_unless(sound[:, :, -1], state), call.nan_unless(sound, y)


def _clipped(call: Call, step: Tensor, limit: Sequence[float]) -> Tensor:
    """A step that equals a limit keeps its gradient."""
    ops = call.xp.ops
    least, greatest = [ops.zeros_like(step) + call.constant([each]) for each in limit]
    return ops.where(step < least, least, ops.where(step > greatest, greatest, step))


def fused_mamba2_scan(
    call: Call,
    A: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    initial_states: Tensor,
    mask: Tensor,
    cu_seqlens: Tensor,
    dt_limit: Sequence[float],
    dt_softplus: bool,
    return_final_states: bool,
    **named: Tensor,
) -> Tensors:
    def advance(states: Tensors, chunk: Tensors) -> tuple[Tensors, Tensors]:
        state, y = _chunk(call, states[0], tuple([xp.swap(x, 1, 2) for x in chunk]))
        return (state,), (xp.swap(y, 1, 2),)

    def kept(x: Tensor) -> Tensor:
        return x if mask is None or x is None else call.where(mask, x)

    xp, mask = call.xp, kept_tokens(call, mask, cu_seqlens, named["x"])
    x, dt, B, C, z = [kept(named[name]) for name in _TOKENS]
    heads, value_dim = xp.shape(x)[2:]
    dt = dt if dt_bias is None else dt + dt_bias
    step = kept(_clipped(call, softplus(call, dt) if dt_softplus else dt, dt_limit))[..., None]
    B, C = [for_each_head(call, each, heads) for each in (B, C)]
    if initial_states is None:
        initial_states = call.zeros(rows_of(call, x, cu_seqlens), heads, value_dim, B.shape[3])
    tokens = C, B, step * x, finite_log(call, step * A[:, None])
    (state,), (y,) = scan_chunks(call, advance, (initial_states,), tokens, cu_seqlens, _CHUNK)
    if D is not None:
        y = y + x * (D if len(D.shape) == 2 else D[:, None])
    return kept(y if z is None else y * z * xp.sigmoid(z)), state


def fused_mamba2_step(call: Call, state: Tensor, **arguments: Any) -> Tensors:
    shape = call.xp.shape(arguments["x"])
    for name in _TOKENS:
        if arguments[name] is not None and len(arguments[name].shape) == (2 if name == "dt" else 3):
            arguments[name] = arguments[name][:, None]
    y, state = fused_mamba2_scan(
        call,
        initial_states=state,
        mask=None,
        cu_seqlens=None,
        return_final_states=True,
        **arguments,
    )
    return call.reshape(y, *shape), state
