"""What the recurrences with a decaying state share."""

from __future__ import annotations

import math
from typing import Any

from .arrays import Tensor, Tensors
from .call import Call

_LEAST_LOG = -1000  # the decay is 0 by then, also in float64


def softplus(call: Call, x: Tensor) -> Tensor:
    ops = call.xp.ops
    return call.where(x > 0, x) + ops.log1p(ops.exp(ops.where(x > 0, -x, x)))


def finite_log(call: Call, log: Tensor) -> Tensor:
    """A log decay that may be multiplied by 0."""
    ops = call.xp.ops
    return ops.where(log < _LEAST_LOG, ops.zeros_like(log) + _LEAST_LOG, log)


def for_each_head(call: Call, x: Tensor, heads: Any) -> Tensor:
    """Repeats the groups of `[..., num_groups, key_dim]`."""
    *leading, groups, key_dim = call.xp.shape(x)
    x = call.xp.ops.broadcast_to(x[..., None, :], [*leading, groups, heads // groups, key_dim])
    return call.reshape(x, *leading, heads, key_dim)


def decay_and_add(call: Call, state: Tensor, log: Tensor, update: Tensor) -> Tensor:
    """The rounding of a decay near 1 would compound, so its distance from 1 is used."""
    xp, near_one = call.xp, log > -0.5
    rest = xp.ops.where(near_one, xp.ops.expm1(log), xp.ops.exp(log))
    return xp.cast(near_one, call.dtype) * state + (rest * state + update)


def set_aside(call: Call, tokens: Tensors) -> tuple[Tensors, Tensor]:
    """Zeros the tokens that are not finite, which a product would carry to earlier ones.

    Tokens are `[batch_size, num_heads, chunk, channels]`. Also returns where all so far are finite.
    """
    xp = call.xp
    probe = xp.ops.sum(xp.concat(list(tokens), 3), 3)
    finite = (probe > -math.inf) & (probe < math.inf)
    sound = xp.ops.cumsum(1 - xp.cast(finite, call.dtype), 2) == 0
    return tuple([call.where(finite, x) for x in tokens]), sound


def decays_between(call: Call, logs: Tensor) -> Tensor:
    """From each token j of a chunk to each token i, as `[..., i, j, channels]`, and 0 for j > i.

    Each is the exponential of a sum of its own terms, so none overflows and nothing cancels.
    """
    xp, steps = call.xp, call.arange(logs.shape[2])
    below = xp.cast(steps[:, None] > steps[None], call.dtype)[:, :, None]
    seen = xp.cast(steps[:, None] >= steps[None], call.dtype)[:, :, None]
    return xp.ops.exp(xp.ops.cumsum(logs[:, :, :, None] * below, 2)) * seen
