"""The public forms of the gated delta rule and its step."""

from __future__ import annotations

from typing import Any

from seqfuse._parallel import scans
from seqfuse._parallel.group import group_for
from seqfuse._wrappers import _serving

from . import _ops
from ._ops import Tensor, host, wrapper


def _tensors(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, gated: bool, *parameters: Any
) -> list[Any]:
    """Autocast lowers q, k and v. The gate's parameters count only with the gate."""
    lowered = [host.autocast(q), host.autocast(k), host.autocast(v)]
    return [*lowered, g, beta, *(parameters if gated else (None, None))]


def _options(
    scale: float | None, normalises: bool, gated: bool, lower_bound: float | None, *flags: bool
) -> list[Any]:
    """The attributes from `default_scale` on, none of which can be None."""
    gate: tuple[str, float] = "none", 0.0
    if gated:
        gate = ("softplus", 0.0) if lower_bound is None else ("bounded", lower_bound)
    return [scale is None, 1.0 if scale is None else scale, normalises, *gate, *flags]


@wrapper
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    snapshot_every: int | None = None,
    sequence_group: Any = None,
    chunk_size: int | None = None,
    chunk_indices: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    disable_recompute: bool = False,
) -> Any:
    tensors = _tensors(q, k, v, g, beta, use_gate_in_kernel, A_log, dt_bias)
    tensors += [
        host.upcast(initial_state) if state_indices is None else initial_state,
        mask,
        cu_seqlens,
    ]
    flags = use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first
    options = _options(scale, use_qk_l2norm_in_kernel, use_gate_in_kernel, lower_bound, *flags)
    serving = state_indices, has_initial_state, snapshot_every
    if sequence_group is not None:
        group = group_for(host, "gated_delta_rule", sequence_group, cu_seqlens, serving)
        attrs = [True, *options, host.expects_backward(tensors)]
        y, state = scans.scan(group, _ops, "gated_delta_rule", tensors, attrs)
        return y, state if output_final_state else None
    if _serving.is_served(*serving):
        attrs = [True, *options, False]
        y, state, snapshots = _serving.prefill(_ops, "gated_delta_rule", tensors, attrs, *serving)
        returns_state = output_final_state or state_indices is not None
        return _serving.results(y, state, returns_state, snapshots)
    arguments: list[Any] = [*tensors, output_final_state, *options, host.expects_backward(tensors)]
    return _ops.gated_delta_rule(*arguments)


@wrapper
def gated_delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    state_indices: Tensor | None = None,
    save_indices: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
) -> tuple[Tensor, Tensor]:
    tensors = _tensors(q, k, v, g, beta, use_gate_in_kernel, A_log, dt_bias)
    per_channel = host.is_tensor(g) and host.is_tensor(q) and len(g.shape) == len(q.shape)
    flags = use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first
    options = _options(scale, use_qk_l2norm_in_kernel, use_gate_in_kernel, lower_bound, *flags)
    tensors += (
        [host.upcast(state)] if state_indices is None else [state, state_indices, save_indices]
    )
    arguments: list[Any] = [*tensors, per_channel, *options]
    if state_indices is None:
        _serving.refuse_saves("gated_delta_rule_step", save_indices)
        return _ops.gated_delta_rule_step(*arguments)
    return _ops.gated_delta_rule_pool_step(*arguments)
