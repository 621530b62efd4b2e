"""The public forms of Mamba-3's scans and steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from seqfuse._parallel import scans
from seqfuse._parallel.group import group_for
from seqfuse._wrappers import _serving

from . import _ops
from ._ops import Tensor, attributes, host, wrapper


def _cast(*inputs: Any) -> list[Any]:
    """Autocast lowers q, k, v and z. Decays and angles are never half."""
    q, k, v, adt, dt, *others, angles, d, z = inputs
    q, k, v, z = [host.autocast(tensor) for tensor in (q, k, v, z)]
    adt, dt, angles = [host.upcast(tensor) for tensor in (adt, dt, angles)]
    return [q, k, v, adt, dt, *others, angles, d, z]


def _parts(op: str, name: str, state: Any) -> list[Any]:
    if not isinstance(state, (list, tuple)):
        raise attributes.wrong_type(op, name, "a tuple (theta, s, k_prev, v_prev)", state)
    if len(state) != 4:
        raise ValueError(
            f"{op}: {name} must be (theta, s, k_prev, v_prev), but has {len(state)} items"
        )
    for part in state:
        if not host.is_tensor(part):
            raise attributes.wrong_type(op, f"each item of {name}", "a tensor", part)
    return list(state)


def _initial(op: str, state: Any, state_indices: Any) -> list[Any]:
    if state is None:
        return [None] * 4
    parts = _parts(op, "initial_state", state)
    return [host.upcast(part) for part in parts] if state_indices is None else parts


def _prefill(
    op: str, tensors: list[Any], attrs: list[Any], output_final_state: bool, *serving: Any
) -> Any:
    y, *others = _serving.prefill(_ops, op, tensors, [True, *attrs], *serving)
    snapshots = None if others[4] is None else tuple(others[4:])
    returns_state = output_final_state or serving[0] is not None
    return _serving.results(y, tuple(others[:4]), returns_state, snapshots)


@wrapper
def fused_mamba3_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    angles: Tensor,
    d: Tensor | None = None,
    z: Tensor | None = None,
    initial_state: Sequence[Tensor] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    snapshot_every: int | None = None,
    sequence_group: Any = None,
    save: bool | None = None,
) -> Any:
    tensors = _cast(q, k, v, adt, dt, trap, q_bias, k_bias, angles, d, z)
    tensors += [*_initial("fused_mamba3_scan", initial_state, state_indices), mask, cu_seqlens]
    serving = state_indices, has_initial_state, snapshot_every
    if save is None:
        save = host.expects_backward(tensors) and host.is_half(tensors[2])
    if sequence_group is not None:
        group = group_for(host, "fused_mamba3_scan", sequence_group, cu_seqlens, serving)
        y, *parts = scans.scan(group, _ops, "fused_mamba3_scan", tensors, [True, save])
        return y, tuple(parts) if output_final_state else None
    if _serving.is_served(*serving):
        return _prefill("fused_mamba3_scan", tensors, [False], output_final_state, *serving)
    arguments: list[Any] = [*tensors, output_final_state, save]
    outputs: Any = _ops.fused_mamba3_scan(*arguments)
    return outputs[0], None if outputs[1] is None else tuple(outputs[1:])


@wrapper
def fused_mamba3_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    angles: Tensor,
    d: Tensor | None = None,
    z: Tensor | None = None,
    *,
    state: Sequence[Tensor],
    state_indices: Tensor | None = None,
    save_indices: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    tensors = _cast(q, k, v, adt, dt, trap, q_bias, k_bias, angles, d, z)
    parts = _parts("fused_mamba3_step", "state", state)
    if state_indices is None:
        _serving.refuse_saves("fused_mamba3_step", save_indices)
        outputs = _ops.fused_mamba3_step(*tensors, *[host.upcast(part) for part in parts])
    else:
        arguments: list[Any] = [*tensors, *parts, state_indices, save_indices]
        outputs = _ops.fused_mamba3_pool_step(*arguments)
    return outputs[0], tuple(outputs[1:])


@wrapper
def fused_mamba3_mimo_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    mimo_v: Tensor,
    mimo_z: Tensor | None,
    mimo_out: Tensor,
    angles: Tensor,
    d: Tensor | None = None,
    z: Tensor | None = None,
    initial_state: Sequence[Tensor] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
    mask: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    snapshot_every: int | None = None,
    sequence_group: Any = None,
) -> Any:
    tensors = _cast(q, k, v, adt, dt, trap, q_bias, k_bias, mimo_v, mimo_z, mimo_out, angles, d, z)
    state = _initial("fused_mamba3_mimo_scan", initial_state, state_indices)
    tensors += [norm_weight, *state, mask, cu_seqlens]
    serving = state_indices, has_initial_state, snapshot_every
    if sequence_group is not None:
        group = group_for(host, "fused_mamba3_mimo_scan", sequence_group, cu_seqlens, serving)
        y, *parts = scans.scan(group, _ops, "fused_mamba3_mimo_scan", tensors, [True, norm_eps])
        return y, tuple(parts) if output_final_state else None
    if _serving.is_served(*serving):
        return _prefill("fused_mamba3_mimo_scan", tensors, [norm_eps], output_final_state, *serving)
    arguments: list[Any] = [*tensors, output_final_state, norm_eps]
    outputs: Any = _ops.fused_mamba3_mimo_scan(*arguments)
    return outputs[0], None if outputs[1] is None else tuple(outputs[1:])


@wrapper
def fused_mamba3_mimo_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    mimo_v: Tensor,
    mimo_z: Tensor | None,
    mimo_out: Tensor,
    angles: Tensor,
    d: Tensor | None = None,
    z: Tensor | None = None,
    *,
    state: Sequence[Tensor],
    state_indices: Tensor | None = None,
    save_indices: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    tensors = _cast(q, k, v, adt, dt, trap, q_bias, k_bias, mimo_v, mimo_z, mimo_out, angles, d, z)
    tensors.append(norm_weight)
    parts = _parts("fused_mamba3_mimo_step", "state", state)
    if state_indices is None:
        _serving.refuse_saves("fused_mamba3_mimo_step", save_indices)
        arguments: list[Any] = [*tensors, *[host.upcast(part) for part in parts], norm_eps]
        outputs = _ops.fused_mamba3_mimo_step(*arguments)
    else:
        arguments = [*tensors, *parts, state_indices, save_indices, norm_eps]
        outputs = _ops.fused_mamba3_mimo_pool_step(*arguments)
    return outputs[0], tuple(outputs[1:])
