"""The generalized delta rule, and the ops around it."""

from __future__ import annotations

import math
from collections.abc import Callable

from .arrays import Tensor, Tensors
from .call import Call
from .conv import line_up
from .sequences import kept_tokens, rows_of, scan

_LARGEST_W = 80  # d is 0 long before, and exp(w) is still finite in float32


def _decay(call: Call, w: Tensor, decay: str) -> Tensor:
    ops = call.xp.ops
    if decay == "double_exp":
        w = -ops.exp(ops.where(w > _LARGEST_W, ops.zeros_like(w) + _LARGEST_W, w))
    return ops.exp(-math.exp(-0.5) * call.xp.sigmoid(w) if decay == "logit" else w)


def generalized_delta_rule(
    call: Call,
    initial_state: Tensor,
    mask: Tensor,
    cu_seqlens: Tensor,
    output_final_state: bool,
    head_first: bool,
    decay: str,
    scale: float,
    **named: Tensor,
) -> Tensors:
    def step(state: Tensors, token: Tensors) -> tuple[Tensors, Tensors]:
        r, w, k, v, a, b = [x[:, :, None] for x in token]
        s = state[0] * _decay(call, w, decay) + call.dot(state[0], a) * b + xp.swap(v, 2, 3) * k
        return (s,), (scale * call.dot(s, r)[..., 0],)

    xp = call.xp
    tokens = tuple([xp.swap(named[name], 1, 2) if head_first else named[name] for name in "rwkvab"])
    r, v = tokens[0], tokens[3]
    state = call.zeros(rows_of(call, r, cu_seqlens), *xp.shape(v)[2:], r.shape[-1])
    state = state if initial_state is None else state + initial_state
    mask = mask if mask is None or len(mask.shape) == 2 else mask[:, :, 0, 0]
    kept = kept_tokens(call, mask, cu_seqlens, r)
    (state,), (y,) = scan(call, step, (state,), tokens, cu_seqlens, kept)
    return xp.swap(y, 1, 2) if head_first else y, state


def generalized_delta_rule_step(
    call: Call, state: Tensor, head_first: bool, decay: str, scale: float, **named: Tensor
) -> Tensors:
    def with_axis(x: Tensor) -> Tensor:
        return x[:, None] if len(x.shape) == 3 else call.xp.swap(x, 1, 2) if head_first else x

    tokens = {name: with_axis(x) for name, x in named.items()}
    y, state = generalized_delta_rule(call, state, None, None, True, False, decay, scale, **tokens)
    y = call.xp.swap(y, 1, 2) if head_first else y
    return call.reshape(y, *call.xp.shape(named["v"])), state


def fused_token_shift(
    call: Call, x: Tensor, previous: Tensor, mask: Tensor, cu_seqlens: Tensor, **mus: Tensor
) -> Tensors:
    def mix(mu: Tensor) -> Tensor:
        y = x + (before - x) * mu
        return y if kept is None else call.where(kept, y)

    state = None if previous is None else previous[:, None]
    (before, x), history, kept = line_up(call, x, state, 2, mask, cu_seqlens)
    return history[:, 1], *[None if mu is None else mix(mu) for mu in mus.values()]


def fused_squared_relu(call: Call, x: Tensor) -> Tensors:
    positive = call.xp.ops.where(x <= 0, call.xp.ops.zeros_like(x), x)
    return (positive * positive,)


def fused_rwkv7_gates(call: Call, v: Tensor, v_first: Tensor, **named: Tensor) -> Tensors:
    def branch(name: str, activation: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        hidden = activation(ops.matmul(named[f"x_{name}"], named[f"{name}1"]))
        out = ops.matmul(hidden, named[f"{name}2"])
        return out if name == "g" else out + named[f"{name}0"]

    ops, sigmoid = call.xp.ops, call.xp.sigmoid
    mixed = None if v is None else v + (v_first - v) * sigmoid(branch("v"))
    return branch("w", ops.tanh), branch("a"), branch("g", sigmoid), mixed


def fused_rwkv7_value(call: Call, v: Tensor, v_first: Tensor, logit: Tensor, v0: Tensor) -> Tensors:
    return (v + (v_first - v) * call.xp.sigmoid(v0 + logit),)


def fused_rwkv7_key(
    call: Call, k: Tensor, rate: Tensor, k_k: Tensor, k_a: Tensor, rate_is_logit: bool
) -> Tensors:
    rate = call.xp.sigmoid(rate) if rate_is_logit else rate
    ops, scaled = call.xp.ops, k * k_k
    square = call.dot(scaled, scaled)
    unit = scaled / ops.sqrt(ops.where(square < 1e-24, ops.zeros_like(square) + 1e-24, square))
    return k * (1 + (rate - 1) * k_a), -unit, unit * rate


def fused_rwkv7_output(
    call: Call,
    y: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    r_k: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
) -> Tensors:
    centred = y - call.mean(y)
    normed = centred / call.root_mean_square(centred, eps)
    return ((normed * weight + bias + call.dot(r * k, r_k) * v) * g,)
