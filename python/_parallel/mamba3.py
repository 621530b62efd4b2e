"""What the later ranks add to the gradient of a rank's final Mamba-3 state.

The chain gives that of s. The next token that is not masked reads `outer(v_prev, k_prev)` just as
it reads s, times a weight, which gives the next two. Turning theta, s and k_prev by one angle
changes no later y. So the gradient along that turn comes only from the final states that the later
ranks return, and theta's follows from it.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._fallback.arrays import Tensor
from .group import Group


class StretchEnd:
    """Its keys are `[batch_size, num_heads, rank, key_dim]`."""

    def __init__(
        self, group: Group, state: Sequence[Tensor], mimo_v: Tensor, grads: Sequence[Tensor]
    ) -> None:
        """`state` is (s, k_prev, v_prev), and `grads` are the caller's, of all four parts."""
        self._group, self._is_mimo = group, mimo_v is not None
        self._s, keys, self._values = state
        theta_grad, self._s_grad, keys_grad, self._values_grad = grads
        self._keys, self._keys_grad = [
            group.xp.swap(x, 1, 2) if self._is_mimo else x[:, :, None] for x in (keys, keys_grad)
        ]
        self._weights = group.xp.cast(mimo_v, group.xp.dtype(keys)) if self._is_mimo else 1
        self._angles = theta_grad.shape[2]
        self._turn_grad = theta_grad + self._turn_of(self._s_grad, self._keys_grad)

    def summary(self) -> list[Tensor]:
        """What the earlier ranks need beside the gradient summary of s."""
        return [self._turn_grad, self._keys_grad, self._values_grad]

    def grads(
        self, offsets: Tensor, transitions: Tensor, chained: Tensor, *gathered: Tensor
    ) -> list[Tensor]:
        """`chained` is the later ranks' gradient of s. `gathered` starts with those of each."""
        group, ops = self._group, self._group.xp.ops
        s_grads, turn_grads, keys_grads, values_grads = gathered

        # A rank without tokens hands the state on, and so its gradient back.
        has_tokens = group.where(offsets > 0, transitions[..., 2])
        is_later, count = (offsets > 0)[:, None, None], ops.cumsum(has_tokens, 0)
        hands_on, is_next = is_later & (count == 0), (has_tokens == 1) & (count == 1)

        def total(chosen: Tensor, x: Tensor) -> Tensor:
            return ops.sum(group.where(chosen, x), 0)

        weight = total(is_next, transitions[..., 1])[..., None, None]
        outer_grad = (weight * (chained - total(hands_on, s_grads)))[:, :, None]
        values = self._values[:, :, None] * self._weights
        keys_grad = self._keys_grad + total(hands_on, keys_grads)
        keys_grad = keys_grad + ops.sum(outer_grad * values[..., None], 3)
        along_keys = ops.sum(outer_grad * self._keys[:, :, :, None], 4)
        values_grad = self._values_grad + total(hands_on, values_grads)
        values_grad = values_grad + ops.sum(along_keys * self._weights, 2)
        s_grad = self._s_grad + chained
        theta_grad = total(offsets >= 0, turn_grads) - self._turn_of(s_grad, keys_grad)
        keys_grad = group.xp.swap(keys_grad, 1, 2) if self._is_mimo else keys_grad[:, :, 0]
        return [theta_grad, s_grad, keys_grad, values_grad]

    def _turn_of(self, s_grad: Tensor, keys_grad: Tensor) -> Tensor:
        """The gradient along a turn of s and k_prev, for each angle."""
        xp, count = self._group.xp, self._angles
        x, grad = xp.concat([self._s, self._keys], 2), xp.concat([s_grad, keys_grad], 2)
        half = x.shape[3] // 2
        a, b = slice(0, 2 * count, 2), slice(1, 2 * count, 2)
        if self._is_mimo:
            a, b = slice(0, count), slice(half, half + count)
        return xp.ops.sum(x[..., a] * grad[..., b] - x[..., b] * grad[..., a], 2)
