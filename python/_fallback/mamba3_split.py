"""The split of Mamba-3's projection."""

from __future__ import annotations

from .arrays import Tensor, Tensors
from .call import Call
from .decay import softplus


def _heavy_tail(call: Call, x: Tensor) -> Tensor:
    below = call.where(x < 0, x)
    return (x - below) + 1 / (1 - below)


def fused_mamba3_split(
    call: Call,
    x: Tensor,
    dt_bias: Tensor,
    k_weight: Tensor,
    q_weight: Tensor,
    is_heavy_tail: Tensor,
    num_groups: int,
    A_activation: str,
    A_floor: float,
    eps: float,
) -> Tensors:
    def normed(start: int, weight: Tensor) -> Tensor:
        part = x[:, :, start : start + width]
        groups = call.reshape(part, *xp.shape(x)[:2], num_groups, weight.shape[0])
        return groups / call.root_mean_square(groups, eps) * weight

    xp, heads, width = call.xp, dt_bias.shape[0], num_groups * k_weight.shape[0]
    start = 2 * width
    raw_dt, raw_a, trap = [x[:, :, start + i * heads : start + (i + 1) * heads] for i in range(3)]
    if is_heavy_tail is None:
        rate = (_heavy_tail if A_activation == "heavy_tail" else softplus)(call, raw_a)
    else:
        chosen = xp.ops.zeros_like(raw_a) + xp.cast(is_heavy_tail, call.dtype) != 0
        rate = xp.ops.where(chosen, _heavy_tail(call, raw_a), softplus(call, raw_a))
    floor = xp.ops.zeros_like(rate) + call.constant([A_floor])
    dt = softplus(call, raw_dt + dt_bias)
    scalars = -dt * xp.ops.where(rate < floor, floor, rate), dt, trap
    angles = x[:, :, start + 3 * heads :][:, :, None]
    return (
        normed(width, q_weight),
        normed(0, k_weight),
        *[xp.swap(y, 1, 2) for y in scalars],
        angles,
    )
