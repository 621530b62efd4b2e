"""The Mamba-2 layers of `transformers`, on SeqFuse's ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import _host
from .. import functional as F
from . import cache as caches
from . import convolution, gated_norm
from .cache import LayerCache
from .functions import unknown_code
from .tokens import packing, without_padding

_NO_LIMIT = (0.0, math.inf)


def forward(
    self: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    cache_params: Any = None,  # the cache's name in older versions
    **kwargs: Any,
) -> Any:
    cache = cache_params if cache is None else cache
    states = None if cache is None else LayerCache(cache, self.layer_idx)
    projected = self._project(without_padding(hidden_states, attention_mask))
    gate, xbc, dt = projected.split([self.intermediate_size, self.conv_dim, self.num_heads], -1)
    z = None if self._has_norm() else gate
    if states is not None and xbc.shape[1] == 1 and states.can_step_in_place():
        y = _step(self, xbc, dt, z, attention_mask, states)
    elif (cu_seqlens := packing(kwargs, states)) is not None:
        y = _packed_scan(self, xbc, dt, z, attention_mask, states, cu_seqlens)
    else:
        y = _scan(self, xbc, dt, z, attention_mask, states)
    y = y.flatten(2)
    if z is None:
        y = self.norm(y, gate)
    return self.out_proj(y if _host.autocasts(y) else y.to(hidden_states.dtype))


def _tokens(layer: Any, xbc: Tensor, dt: Tensor, z: Tensor | None) -> list[Tensor]:
    """x, dt, B and C, and z if the scan applies the gate."""
    heads, groups = (layer.num_heads, layer.head_dim), (layer.n_groups, layer.ssm_state_size)
    x, B, C = xbc.split([layer.intermediate_size, *[groups[0] * groups[1]] * 2], -1)
    tokens = [x.unflatten(-1, heads), dt, B.unflatten(-1, groups), C.unflatten(-1, groups)]
    return tokens if z is None else [*tokens, z.unflatten(-1, heads)]


def _run(op: Any, layer: Any, tokens: Sequence[Tensor], is_step: bool, **options: Any) -> Any:
    """As in the original, the limits of the step size do not apply to a decoded token."""
    x, dt, B, C, *z = tokens
    A = -_host.upcast(layer.A_log).exp()
    limit = _NO_LIMIT if is_step else layer.time_step_limit or _NO_LIMIT
    options.update(D=layer.D, dt_bias=layer.dt_bias, dt_softplus=True, dt_limit=limit)
    return op(x, dt, A, B, C, z=z[0] if z else None, **options)


def _step(
    layer: Any, xbc: Tensor, dt: Tensor, z: Tensor | None, mask: Tensor | None, states: LayerCache
) -> Any:
    window, pool, rows = states.start_step()
    xbc = without_padding(convolution.step(layer.conv1d, xbc, window, rows), mask)
    tokens = _tokens(layer, xbc, dt, z)
    return _run(F.fused_mamba2_step, layer, tokens, True, state=pool, state_indices=rows)[0]


def _scan(
    layer: Any,
    xbc: Tensor,
    dt: Tensor,
    z: Tensor | None,
    mask: Tensor | None,
    states: LayerCache | None,
) -> Any:
    window = None if states is None else states.swap_conv_state([xbc], layer.conv_kernel_size)
    (xbc,) = convolution.convolve(layer.conv1d, [xbc], window, None)
    tokens = _tokens(layer, without_padding(xbc, mask), dt, z)
    if states is None:
        return _run(F.fused_mamba2_scan, layer, tokens, False)

    def scan(piece: Sequence[Tensor], state: Tensor | None, is_step: bool) -> Any:
        options = {"initial_states": state, "return_final_states": True}
        return _run(F.fused_mamba2_scan, layer, piece, is_step, **options)

    return states.advance(scan, tokens)


def _packed_scan(
    layer: Any,
    xbc: Tensor,
    dt: Tensor,
    z: Tensor | None,
    mask: Tensor | None,
    states: LayerCache | None,
    cu_seqlens: Tensor,
) -> Any:
    """The rows are laid end to end. The cache gets the states of each row's last sequence."""
    rows, length, _ = xbc.shape
    (mixed,) = convolution.convolve(layer.conv1d, [xbc.flatten(0, 1)[None]], None, cu_seqlens)
    mixed = without_padding(mixed.view(xbc.shape), mask)
    tokens = [x.flatten(0, 1)[None] for x in _tokens(layer, mixed, dt, z)]
    options = {"cu_seqlens": cu_seqlens, "return_final_states": states is not None}
    y = _run(F.fused_mamba2_scan, layer, tokens, False, **options)
    if states is not None:
        y, finals = y
        ends = length * torch.arange(1, rows + 1, device=cu_seqlens.device)
        last = (cu_seqlens[1:-1] < ends[:, None]).sum(1)
        states.swap_conv_state([xbc], layer.conv_kernel_size, ends - cu_seqlens[last])
        states.store([finals[last]])
    return y[0].unflatten(0, (rows, length))


class Mamba2:
    """A mixin with the methods that `forward` calls."""

    _reproduces: ClassVar[str] = "Mamba2Mixer.forward"  # its name among the known code

    @classmethod
    def _why_not_convert(cls, layer: Any) -> str | None:
        reason = unknown_code(cls._reproduces, type(layer).forward) or caches.why_not_convert()
        return reason or convolution.why_not_convert(layer)

    @staticmethod
    def _caveat(layer: Any) -> str | None:
        if layer.n_groups == 1 or not gated_norm.spans_all_groups(layer.norm):
            return None
        return (
            f"this version of transformers normalises its {layer.n_groups} groups as one, and so "
            "does the converted layer. mamba_ssm's kernels, which train these models, normalise "
            "each group. For a trained checkpoint, use transformers 5.27.1"
        )

    def _project(self: Any, x: Tensor) -> Any:
        return self.in_proj(x)

    def _has_norm(self: Any) -> bool:
        return True


class FalconH1(Mamba2):
    _reproduces = "FalconH1Mixer.forward"

    def _project(self: Any, x: Tensor) -> Any:
        return self.in_proj(x * self.ssm_in_multiplier) * self.mup_vector

    def _has_norm(self: Any) -> bool:
        return bool(self.mamba_rms_norm)
