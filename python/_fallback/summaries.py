"""The scans' summaries, as calls of their plain functions, and the chain of summaries."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .arrays import Tensor, Tensors
from .call import Call
from .rope import by_channel, rotate
from .sequences import as_bools

_Function = Callable[..., Sequence[Tensor]]


def summarise(call: Call, function: _Function, arguments: dict[str, Any]) -> list[Tensor]:
    """kernels/funcs/sequence/summary.h says what the variant takes and returns."""
    y_grad, state_grad = arguments.pop("y_grad"), arguments.pop("state_grad")
    y, *state = function(call, **arguments)
    name = next(each for each in ("s", "initial_states", "initial_state") if each in arguments)
    place, ops = int(name == "s"), call.xp.ops
    zeros = ops.zeros_like(state[place])
    if y_grad is None:
        find = _delta_transition if name == "initial_state" else _mamba_transition
        return [None, *state, find(call, function, arguments, zeros)]

    def results(initial: Tensor) -> Tensors:
        outputs = function(call, **{**arguments, name: initial})
        return outputs[0], outputs[1 + place]

    initial = zeros if arguments[name] is None else zeros + arguments[name]
    grads = ops.zeros_like(y) + y_grad, zeros if state_grad is None else zeros + state_grad
    found = call.xp.pull_back(results, initial, grads)
    return [None, *[found if index == place else None for index in range(len(state))], None]


def _delta_transition(
    call: Call, function: _Function, arguments: dict[str, Any], zeros: Tensor
) -> Tensor:
    """The final state of a scan that starts from the identity, and has no values."""
    key_dim = arguments["k"].shape[3]
    channels = call.arange(key_dim)
    identity = call.xp.cast(channels[:, None] == channels[None], call.dtype)
    changes = {
        "v": call.zeros(*call.xp.shape(arguments["v"])[:3], key_dim),
        "initial_state": zeros[:, :, :1, :1] + identity,
    }
    transition = function(call, **{**arguments, **changes})[1]
    return transition if arguments.get("state_v_first", True) else call.xp.swap(transition, 2, 3)


def _mamba_transition(
    call: Call, function: _Function, arguments: dict[str, Any], zeros: Tensor
) -> Tensor:
    xp, ops, is_mamba3 = call.xp, call.xp.ops, "s" in arguments
    values, state = ("v", "s") if is_mamba3 else ("x", "initial_states")
    changes = {values: ops.zeros_like(arguments[values]), state: zeros + 1}
    changes |= {"v_prev": None} if is_mamba3 else {}
    decay = function(call, **{**arguments, **changes})[1 + is_mamba3][:, :, 0, 0]

    kept = call.zeros(*xp.shape(arguments[values])[:2]) == 0
    kept = kept if arguments["mask"] is None else as_bools(call, arguments["mask"])
    is_first = (kept & (ops.cumsum(xp.cast(kept, "int32"), 1) == 1))[:, None]
    weight = ops.zeros_like(decay)
    has_tokens = weight + xp.cast(call.count(is_first, 2), call.dtype)
    if is_mamba3:
        weights = xp.sigmoid(-arguments["trap"]) * arguments["dt"]
        weight = ops.sum(call.where(is_first, weights), 2)
    return ops.stack([decay, weight, has_tokens], 2)


def chain_summaries(
    call: Call,
    offsets: Tensor,
    transitions: Tensor,
    states: Tensor,
    reverse: bool,
    keys_first: bool,
    **of_mamba3: Tensor,
) -> Tensors:
    xp = call.xp
    if of_mamba3["thetas"] is not None:
        return _chain_mamba3(call, offsets, transitions, states, **of_mamba3)
    states = xp.swap(states, 3, 4) if keys_first else states
    state, ranks = xp.ops.zeros_like(states[0]), range(states.shape[0])
    for rank in reversed(ranks) if reverse else ranks:
        transition, offset = transitions[rank], offsets[rank : rank + 1]
        if len(transition.shape) == 3:
            carried = state * transition[..., :1, None]
        else:  # `matmul` may round to TF32
            columns = transition if reverse else xp.swap(transition, 2, 3)
            carried = call.dot(state[:, :, :, None], columns[:, :, None])[..., 0]
        state = call.where(offset > 0 if reverse else offset < 0, carried + states[rank], state)
    return xp.swap(state, 2, 3) if keys_first else state, None, None, None


def _chain_mamba3(
    call: Call,
    offsets: Tensor,
    transitions: Tensor,
    states: Tensor,
    thetas: Tensor,
    keys: Tensor,
    values: Tensor,
    mimo_v: Tensor,
) -> Tensors:
    xp, ops, interleaved = call.xp, call.xp.ops, mimo_v is None
    keys = keys[:, :, :, None] if interleaved else xp.swap(keys, 2, 3)
    still = 0 if interleaved else states.shape[4] // 2 - thetas.shape[3]
    s, theta, k, v = [ops.zeros_like(x[0]) for x in (states, thetas, keys, values)]
    for rank in range(states.shape[0]):
        angles = xp.concat([theta, call.zeros(*xp.shape(theta)[:2], still)], 2) if still else theta
        angles = by_channel(call, angles, interleaved)[:, :, None]
        added, own_keys = [
            rotate(call, x[rank], ops.sin(angles), ops.cos(angles), interleaved)
            for x in (states, keys)
        ]
        decay, weight, has_tokens = [transitions[rank, :, :, i, None, None] for i in range(3)]
        spread = v[:, :, None] if interleaved else v[:, :, None] * mimo_v
        outer = ops.sum(spread[..., None] * k[:, :, :, None], 2)
        counts = offsets[rank : rank + 1] < 0
        s = call.where(counts, decay * (s + weight * outer) + added, s)
        theta = call.where(counts, theta + thetas[rank], theta)
        counts = counts if rank == 0 else counts & (has_tokens[:, :, 0, 0] != 0)
        k, v = call.where(counts, own_keys, k), call.where(counts, values[rank], v)
    turn = call.constant([math.tau])
    theta = theta - turn * ops.floor(theta / turn)
    return s, theta, k[:, :, 0] if interleaved else xp.swap(k, 1, 2), v
