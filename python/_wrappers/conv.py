"""The public forms of the causal convolution and its step."""

from __future__ import annotations

from typing import Any

from seqfuse._parallel import windows
from seqfuse._parallel.group import group_for
from seqfuse._wrappers import _serving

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
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    snapshot_every: int | None = None,
    sequence_group: Any = None,
) -> Any:
    state: Any = initial_state
    state = host.autocast(state) if state_indices is None else state
    tensors: list[Any] = [host.autocast(x), weight, bias, state, mask, cu_seqlens]
    name = "none" if activation is None else activation
    serving = state_indices, has_initial_state, snapshot_every
    if sequence_group is not None:
        group = group_for(host, "causal_conv1d", sequence_group, cu_seqlens, serving)
        tensors[3] = windows.convolution_state(group, _ops, *tensors[:5])
    if not _serving.is_served(*serving):
        arguments: list[Any] = [*tensors, name, output_final_state]
        return _ops.causal_conv1d(*arguments)
    y, state, snapshots = _serving.prefill(_ops, "causal_conv1d", tensors, [name, True], *serving)
    return _serving.results(y, state, output_final_state or state_indices is not None, snapshots)


@wrapper
def causal_conv1d_step(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    state: Tensor,
    activation: str | None = None,
    state_indices: Tensor | None = None,
    save_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    name = "none" if activation is None else activation
    if state_indices is None:
        _serving.refuse_saves("causal_conv1d_step", save_indices)
        return _ops.causal_conv1d_step(host.autocast(x), weight, bias, host.autocast(state), name)
    x = host.autocast(x) if host.is_half(state) else x  # a pool cannot be cast
    return _ops.causal_conv1d_pool_step(x, weight, bias, state, state_indices, save_indices, name)
