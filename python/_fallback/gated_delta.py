"""The gated delta rule, a chunk of tokens at a time.

With E[i, j] the decay from token j to token i, and E[i] that from the chunk's start:

    L[i, j] = beta_i sum(k_i k_j E[i, j]) for j < i,    M[i, j] = sum(q_i k_j E[i, j]) for j <= i
    U = (I + L)^-1 diag(beta) (V - (K E) S),    Y = (Q E) S + M U
    S' = diag(E[last]) S + (K E[last, :])^T U
"""

from __future__ import annotations

from typing import Any

from .arrays import Tensor, Tensors
from .call import Call
from .decay import decay_and_add, decays_between, finite_log, for_each_head, set_aside, softplus
from .sequences import kept_tokens, rows_of, scan_chunks

# Tokens in a chunk. A decay for each channel makes E key_dim times as large.
_CHUNK_PER_HEAD, _CHUNK_PER_CHANNEL = 64, 16


def _log_decay(
    call: Call, g: Tensor, A_log: Tensor, dt_bias: Tensor, gate: str, lower_bound: float
) -> Tensor:
    """g has an axis of channels."""
    xp, ops = call.xp, call.xp.ops
    if dt_bias is not None:
        g = g + call.reshape(dt_bias, *xp.shape(g)[2:])
    rate = 1 if A_log is None else ops.exp(A_log)[:, None]
    if gate == "softplus":
        g = -rate * softplus(call, g)
    elif gate == "bounded":
        g = call.constant([lower_bound]) * xp.sigmoid(rate * g)
    return finite_log(call, g)


def _inverse(call: Call, gram: Tensor) -> Tensor:
    """Of I + L, where L is what lies below the diagonal. It doubles the diagonal blocks' size."""
    xp, size = call.xp, gram.shape[-1]
    rows, columns = call.arange(size)[:, None], call.arange(size)[None]
    inverse, block = xp.cast(rows == columns, call.dtype)[None, None], 1
    while block < size:
        joins = (rows // (2 * block) == columns // (2 * block)) & (rows // block > columns // block)
        corner = gram * xp.cast(joins, call.dtype)
        inverse = inverse - xp.ops.matmul(inverse, xp.ops.matmul(corner, inverse))
        block *= 2
    return inverse


def _chunk(call: Call, state: Tensor, tokens: Tensors) -> tuple[Tensor, Tensor]:
    """Tokens are `[batch_size, num_heads, chunk, channels]`. One of zeros changes nothing."""
    xp, ops = call.xp, call.xp.ops
    q = tokens[0]
    (k, v, g, beta), sound = set_aside(call, tokens[1:])
    between = decays_between(call, g)
    logs = ops.cumsum(g, 2)
    since_start = ops.exp(logs)

    def gram(x: Tensor) -> Tensor:
        if g.shape[3] == 1:
            return ops.matmul(x, xp.swap(k, 2, 3)) * between[..., 0]
        return ops.sum(x[:, :, :, None] * between * k[:, :, None], 4)

    errors = beta * (v - ops.matmul(k * since_start, state))
    updates = ops.matmul(_inverse(call, beta * gram(k)), errors)
    y = ops.matmul(q * since_start, state) + ops.matmul(gram(q), updates)

    written = ops.matmul(xp.swap(k * between[:, :, -1], 2, 3), updates)
    state = decay_and_add(call, state, logs[:, :, -1][..., None], written)
    return call.nan_unless(sound[:, :, -1], state), call.nan_unless(sound, y)


def gated_delta_rule(
    call: Call,
    A_log: Tensor,
    dt_bias: Tensor,
    initial_state: Tensor,
    mask: Tensor,
    cu_seqlens: Tensor,
    output_final_state: bool,
    default_scale: bool,
    scale: float,
    use_qk_l2norm_in_kernel: bool,
    gate: str,
    lower_bound: float,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
    state_v_first: bool,
    **named: Tensor,
) -> Tensors:
    def step(states: Tensors, chunk: Tensors) -> tuple[Tensors, Tensors]:
        state, y = _chunk(call, states[0], tuple([xp.swap(x, 1, 2) for x in chunk]))
        return (state,), (xp.swap(y, 1, 2),)

    def kept(x: Tensor) -> Tensor:
        return x if mask is None else call.where(mask, x)

    xp = call.xp
    mask = kept_tokens(call, mask, cu_seqlens, named["q"])
    q, k, v, g, beta = [kept(named[name]) for name in ("q", "k", "v", "g", "beta")]
    (heads, value_dim), key_dim = xp.shape(v)[2:], q.shape[3]
    if use_qk_l2norm_in_kernel:
        q, k = [x / xp.ops.sqrt(call.dot(x, x) + call.constant([1e-6])) for x in (q, k)]
    q, k = [for_each_head(call, x, heads) for x in (q, k)]
    q = q * call.constant([key_dim**-0.5 if default_scale else scale])
    size = _CHUNK_PER_CHANNEL if len(g.shape) == 4 else _CHUNK_PER_HEAD
    g = g if len(g.shape) == 4 else g[..., None]
    g = _log_decay(call, g, A_log, dt_bias, gate, lower_bound)
    if use_beta_sigmoid_in_kernel:
        beta = (2 if allow_neg_eigval else 1) * xp.sigmoid(beta)

    if initial_state is None:
        state = call.zeros(rows_of(call, q, cu_seqlens), heads, key_dim, value_dim)
    else:
        state = xp.swap(initial_state, 2, 3) if state_v_first else initial_state
    tokens = q, k, v, kept(g), kept(beta)[..., None]
    (state,), (y,) = scan_chunks(call, step, (state,), tokens, cu_seqlens, size)
    return kept(y), xp.swap(state, 2, 3) if state_v_first else state


def gated_delta_rule_step(
    call: Call, state: Tensor, per_channel: bool, **arguments: Any
) -> Tensors:
    shape = call.xp.shape(arguments["v"])
    if len(shape) == 3:
        for name in ("q", "k", "v", "g", "beta"):
            arguments[name] = arguments[name][:, None]
    y, state = gated_delta_rule(
        call, initial_state=state, mask=None, cu_seqlens=None, output_final_state=True, **arguments
    )
    return call.reshape(y, *shape), state
