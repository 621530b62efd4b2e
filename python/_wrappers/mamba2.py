"""The public forms of Mamba-2's scan and step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from seqfuse._parallel import scans
from seqfuse._parallel.group import group_for
from seqfuse._wrappers import _serving

from . import _ops
from ._ops import Tensor, host, wrapper


def _cast(*inputs: Any) -> list[Any]:
    """Autocast lowers x, B, C and z."""
    x, dt, A, B, C, D, z, dt_bias = inputs
    x, B, C, z = [host.autocast(tensor) for tensor in (x, B, C, z)]
    return [x, dt, A, B, C, D, z, dt_bias]


@wrapper
def fused_mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    *,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    snapshot_every: int | None = None,
    sequence_group: Any = None,
    save: bool | None = None,
) -> Any:
    state: Any = host.upcast(initial_states) if state_indices is None else initial_states
    tensors = [*_cast(x, dt, A, B, C, D, z, dt_bias), state]
    serving = state_indices, has_initial_state, snapshot_every
    if save is None:
        save = host.expects_backward(tensors) and host.is_half(tensors[0])
    if sequence_group is not None:
        group = group_for(host, "fused_mamba2_scan", sequence_group, cu_seqlens, serving)
        tensors, attrs = [*tensors, mask, None], [dt_limit, dt_softplus, True, save]
        y, state = scans.scan(group, _ops, "fused_mamba2_scan", tensors, attrs)
        return (y, state) if return_final_states else y
    if _serving.is_served(*serving):
        tensors, attrs = [*tensors, mask, cu_seqlens], [dt_limit, dt_softplus, True, False]
        y, state, snapshots = _serving.prefill(_ops, "fused_mamba2_scan", tensors, attrs, *serving)
        return _serving.short_results(y, state, return_final_states, snapshots)
    arguments: list[Any] = [mask, cu_seqlens, dt_limit, dt_softplus, return_final_states, save]
    y, state = _ops.fused_mamba2_scan(*tensors, *arguments)
    return y if state is None else (y, state)


@wrapper
def fused_mamba2_step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    state: Tensor,
    state_indices: Tensor | None = None,
    save_indices: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
) -> tuple[Tensor, Tensor]:
    tensors = _cast(x, dt, A, B, C, D, z, dt_bias)
    options: list[Any] = [dt_limit, dt_softplus]
    if state_indices is None:
        _serving.refuse_saves("fused_mamba2_step", save_indices)
        return _ops.fused_mamba2_step(*[*tensors, host.upcast(state), *options])
    tensors += [state, state_indices, save_indices]
    return _ops.fused_mamba2_pool_step(*tensors, *options)
