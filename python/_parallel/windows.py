"""Finds the tokens before a rank's stretch, for an op whose state is its last few inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._fallback.arrays import Tensor
from .._runtime.specs import SPECS
from .group import Group

# Takes x, the mask and the initial state, and returns the op's final state.
_FinalState = Callable[[Tensor, Tensor, Tensor], Tensor]


def convolution_state(
    group: Group, ops: Any, x: Tensor, weight: Tensor, bias: Tensor, initial: Tensor, mask: Tensor
) -> Tensor:
    """`ops` has the bindings."""

    def final_state(x: Tensor, mask: Tensor, initial: Tensor) -> Tensor:
        return ops.causal_conv1d(
            x, group.xp.detach(weight), None, initial, mask, None, "none", True
        )[1]

    inputs = x, weight, bias, initial, mask, None
    SPECS["causal_conv1d"].check_inputs(inputs, ops.host.is_tensor, "a tensor")
    if len(weight.shape) != 2 or weight.shape[1] < 2:  # the op itself refuses a bad weight
        return initial
    return _state_before(group, final_state, weight.shape[1] - 1, x, mask, initial)


def previous_token(
    group: Group, ops: Any, x: Tensor, mu: Tensor, initial: Tensor, mask: Tensor
) -> Tensor:
    def final_state(x: Tensor, mask: Tensor, initial: Tensor) -> Tensor:
        return ops.fused_token_shift(x, group.xp.detach(mu), *[None] * 5, initial, mask, None)[0]

    inputs = x, mu, *[None] * 5, initial, mask, None
    SPECS["fused_token_shift"].check_inputs(inputs, ops.host.is_tensor, "a tensor")
    return _state_before(group, final_state, 1, x, mask, initial)


def _state_before(
    group: Group, final_state: _FinalState, size: int, x: Tensor, mask: Tensor, initial: Tensor
) -> Tensor:
    """The ranks gather their last `size` tokens, and each runs the op on those of the earlier ones.

    A state is `[batch_size, channels, size]`, or for one token may lack the last axis.
    """
    xp, ops = group.xp, group.xp.ops
    with group.without_autocast():
        offsets = group.offsets(x)
        is_first = offsets[:1] == 0
        own = final_state(x[:, -size:] if mask is None and len(x.shape) == 3 else x, mask, initial)
        batch_size, seq_len, channels = x.shape
        dtype = xp.dtype(own)
        wide = "float64" if dtype == "float64" else "float32"
        own = ops.reshape(xp.cast(own, wide), [batch_size, channels, size])

        # The slots that the stretch has not filled count only on the first rank.
        kept = (
            seq_len if mask is None else ops.sum(xp.cast(xp.cast(mask, "bool"), wide), 1)[:, None]
        )
        places = xp.cast(xp.arange(size, x), wide)[None]
        filled = xp.cast((places + kept >= size) | is_first, wide)
        tokens, filled = group.gather(
            [xp.detach(own), ops.broadcast_to(xp.detach(filled), [batch_size, size])]
        )
        (tokens,) = group.with_backward(
            lambda _, grads: [group.all_reduce(grads[0])],
            [],
            [group.where(offsets == 0, own[None], tokens)],
        )

        length = offsets.shape[0] * size
        tokens = ops.reshape(xp.swap(xp.swap(tokens, 0, 1), 2, 3), [batch_size, length, channels])
        earlier = ops.reshape(xp.swap(group.where(offsets < 0, filled), 0, 1), [batch_size, length])
        before = final_state(xp.cast(tokens, dtype), earlier, None)
        if initial is None:
            return before
        wide = "float64" if xp.dtype(initial) == "float64" else wide
        before = group.where(is_first, xp.cast(initial, wide), xp.cast(before, wide))
        return xp.cast(before, dtype) if xp.dtype(initial) == dtype else before
