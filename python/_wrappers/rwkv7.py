"""The public forms of the RWKV-7 ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from seqfuse._parallel import scans, windows
from seqfuse._parallel.group import group_for
from seqfuse._wrappers import _serving

from . import _ops
from ._ops import Tensor, attributes, host, wrapper

_MOST_MIXES = 6


def _autocast(r: Tensor, w: Tensor, *others: Tensor) -> list[Tensor]:
    """w keeps its precision."""
    return [host.autocast(r), w, *[host.autocast(tensor) for tensor in others]]


@wrapper
def generalized_delta_rule(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    head_first: bool = False,
    chunk_size: int | None = None,
    mask: Tensor | None = None,
    *,
    decay: str = "double_exp",
    scale: float = 1.0,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    snapshot_every: int | None = None,
    sequence_group: Any = None,
    save: bool | None = None,
) -> Any:
    r, w, k, v, a, b = _autocast(r, w, k, v, a, b)
    state: Any = host.upcast(initial_state) if state_indices is None else initial_state
    tensors = r, w, k, v, a, b, state
    serving = state_indices, has_initial_state, snapshot_every
    if save is None:
        save = host.expects_backward(tensors) and host.is_half(r)
    if sequence_group is not None:
        group = group_for(host, "generalized_delta_rule", sequence_group, cu_seqlens, serving)
        inputs, attrs = [*tensors, mask, None], [True, head_first, decay, scale, save]
        y, state = scans.scan(group, _ops, "generalized_delta_rule", inputs, attrs)
        return (y, state) if output_final_state else y
    if _serving.is_served(*serving):
        inputs, attrs = [*tensors, mask, cu_seqlens], [True, head_first, decay, scale, False]
        outputs = _serving.prefill(_ops, "generalized_delta_rule", inputs, attrs, *serving)
        return _serving.short_results(outputs[0], outputs[1], output_final_state, outputs[2])
    y, state = _ops.generalized_delta_rule(
        *tensors, mask, cu_seqlens, output_final_state, head_first, decay, scale, save
    )
    return y if state is None else (y, state)


@wrapper
def generalized_delta_rule_step(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    *,
    state_indices: Tensor | None = None,
    save_indices: Tensor | None = None,
    head_first: bool = False,
    decay: str = "double_exp",
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    r, w, k, v, a, b = _autocast(r, w, k, v, a, b)
    options = head_first, decay, scale
    if state_indices is None:
        _serving.refuse_saves("generalized_delta_rule_step", save_indices)
        return _ops.generalized_delta_rule_step(r, w, k, v, a, b, host.upcast(state), *options)
    return _ops.generalized_delta_rule_pool_step(
        r, w, k, v, a, b, state, state_indices, save_indices, *options
    )


@wrapper
def fused_rwkv7_key(
    k: Tensor, rate: Tensor, k_k: Tensor, k_a: Tensor, *, rate_is_logit: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    return _ops.fused_rwkv7_key(host.autocast(k), host.autocast(rate), k_k, k_a, rate_is_logit)


@wrapper
def fused_rwkv7_value(v: Tensor, v_first: Tensor, logit: Tensor, v0: Tensor) -> Tensor:
    return _ops.fused_rwkv7_value(
        host.autocast(v), host.autocast(v_first), host.autocast(logit), v0
    )


@wrapper
def fused_rwkv7_output(
    y: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    r_k: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float = 64e-5,
) -> Tensor:
    y, r, k, v, g = [host.autocast(tensor) for tensor in (y, r, k, v, g)]
    return _ops.fused_rwkv7_output(y, r, k, v, g, r_k, weight, bias, eps)


@wrapper
def fused_token_shift(
    x: Tensor,
    mu: Tensor | Sequence[Tensor],
    previous: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    snapshot_every: int | None = None,
    sequence_group: Any = None,
    save_indices: Tensor | None = None,
) -> Any:
    several = isinstance(mu, (list, tuple))
    mus: list[Any] = list(mu) if several else [mu]
    if not 1 <= len(mus) <= _MOST_MIXES:
        raise ValueError(f"fused_token_shift: mu must list 1 to 6 tensors, but has {len(mus)}")
    for each in mus:
        if not host.is_tensor(each):
            raise attributes.wrong_type(
                "fused_token_shift", "mu", "a tensor or a list of them", each
            )
    tensors: list[Any] = [x, *mus, *[None] * (_MOST_MIXES - len(mus)), previous, mask, cu_seqlens]
    serving = state_indices, has_initial_state, snapshot_every, save_indices
    if sequence_group is not None:
        group = group_for(host, "fused_token_shift", sequence_group, cu_seqlens, serving)
        tensors[-3] = windows.previous_token(group, _ops, x, mus[0], previous, mask)
    snapshots = None
    if _serving.is_served(*serving):
        last, *mixed, snapshots = _serving.prefill(_ops, "fused_token_shift", tensors, [], *serving)
    else:
        last, *mixed = _ops.fused_token_shift(*tensors)
    return _serving.results(
        tuple(mixed[: len(mus)]) if several else mixed[0], last, True, snapshots
    )
