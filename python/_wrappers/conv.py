"""The public forms of the causal convolution and its step."""

from __future__ import annotations

from typing import Any

from . import _ops
from ._ops import Tensor, host, wrapper


@wrapper
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    state: Any = None if initial_state is None else host.autocast(initial_state)
    name = "none" if activation is None else activation
    return _ops.causal_conv1d(
        host.autocast(x), weight, bias, state, mask, cu_seqlens, name, output_final_state
    )


@wrapper
def causal_conv1d_step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    state: Tensor,
    activation: str | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    name = "none" if activation is None else activation
    if state_indices is None:
        return _ops.causal_conv1d_step(host.autocast(x), weight, bias, host.autocast(state), name)
    x = host.autocast(x) if host.is_half(state) else x  # a pool cannot be cast
    return _ops.causal_conv1d_pool_step(x, weight, bias, state, state_indices, name)
