"""The Gated DeltaNet and KDA layers of `transformers`, on SeqFuse's ops.

They differ only in their projections and gates, which each class here describes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from .. import functional as F
from . import cache as caches
from . import convolution
from .cache import LayerCache, joined
from .functions import unknown_code
from .tokens import packing, without_padding


class Projections(NamedTuple):
    qkv: list[Tensor]  # the convolution's input: whole, or as q, k and v
    beta: Tensor  # a logit
    g: Tensor
    options: dict[str, Any]  # of `gated_delta_rule`, for g and beta
    gate: Tensor  # the norm's


def forward(
    self: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    cache_params: Any = None,  # the cache's name in older versions
    **kwargs: Any,
) -> Any:
    x = without_padding(hidden_states, attention_mask)
    cache = cache_params if cache is None else cache
    states = None if cache is None else LayerCache(cache, self.layer_idx)
    inputs = self._project(x)
    options = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    options.update(inputs.options)
    if states is not None and x.shape[1] == 1 and states.can_step_in_place():
        y = _step(self, inputs, options, states)
    else:
        y = _scan(self, inputs, options, states, _packing(kwargs, states))
    return self._finish(y, inputs.gate)


def _packing(kwargs: dict[str, Any], states: LayerCache | None) -> Tensor | None:
    given = kwargs.get("cu_seq_lens_q", kwargs.get("cu_seqlens"))
    if given is None and kwargs.get("seq_idx") is not None:
        raise ValueError("seqfuse.convert: packed sequences need cu_seq_lens_q besides seq_idx")
    return packing(kwargs, states)


def _step(layer: Any, inputs: Projections, options: dict[str, Any], states: LayerCache) -> Tensor:
    window, pool, rows = states.start_step()
    q, k, v = _heads(layer, [convolution.step(layer.conv1d, joined(inputs.qkv, -1), window, rows)])
    y, _ = F.gated_delta_rule_step(
        q, k, v, inputs.g, inputs.beta, pool, state_indices=rows, **options
    )
    return y


def _scan(
    layer: Any,
    inputs: Projections,
    options: dict[str, Any],
    states: LayerCache | None,
    cu_seqlens: Tensor | None,
) -> Any:
    conv = layer.conv1d
    window = None if states is None else states.swap_conv_state(inputs.qkv, conv.weight.shape[-1])
    q, k, v = _heads(layer, convolution.convolve(conv, inputs.qkv, window, cu_seqlens))
    tokens = q, k, v, inputs.g, inputs.beta
    if states is None:
        return F.gated_delta_rule(*tokens, cu_seqlens=cu_seqlens, **options)[0]

    def scan(piece: Sequence[Tensor], state: Tensor | None, is_step: bool = False) -> Any:
        q, k, v, g, beta = piece
        more = {"initial_state": state, "output_final_state": True, **options}
        return F.gated_delta_rule(q, k, v, g, beta, cu_seqlens=cu_seqlens, **more)

    if cu_seqlens is None:
        return states.advance(scan, tokens)
    y, state = scan(tokens, None)
    states.store([state])
    return y


def _heads(layer: Any, parts: Any) -> list[Tensor]:
    keys, values = layer._head_shapes()
    if len(parts) == 1:
        parts = parts[0].split([keys[0] * keys[1]] * 2 + [values[0] * values[1]], -1)
    return [x.unflatten(-1, shape) for x, shape in zip(parts, (keys, keys, values), strict=True)]


def _gate_options(A_log: Tensor, dt_bias: Tensor, **more: Any) -> dict[str, Any]:
    return {"use_gate_in_kernel": True, "A_log": A_log.flatten(), "dt_bias": dt_bias, **more}


class DeltaLayer:
    """A mixin with the methods that `forward` calls."""

    _reproduces: ClassVar[str]  # the name of the original `forward` among the known code

    @classmethod
    def _why_not_convert(cls, layer: Any) -> str | None:
        reason = unknown_code(cls._reproduces, type(layer).forward) or caches.why_not_convert()
        return reason or convolution.why_not_convert(layer)


class Qwen3_5(DeltaLayer):
    _reproduces = "Qwen3_5GatedDeltaNet.forward"

    def _head_shapes(self: Any) -> tuple[tuple[int, int], tuple[int, int]]:
        return (self.num_k_heads, self.head_k_dim), (self.num_v_heads, self.head_v_dim)

    def _project(self: Any, x: Tensor) -> Projections:
        qkv, z = self.in_proj_qkv(x), self.in_proj_z(x)
        options = _gate_options(self.A_log, self.dt_bias)
        return Projections([qkv], self.in_proj_b(x), self.in_proj_a(x), options, z)

    def _finish(self: Any, y: Tensor, gate: Tensor) -> Any:
        rows = self.norm(y.reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        return self.out_proj(rows.reshape(*y.shape[:2], self.value_dim))


class Qwen3Next(Qwen3_5):
    _reproduces = "Qwen3NextGatedDeltaNet.forward"

    @classmethod
    def _why_not_convert(cls, layer: Any) -> str | None:
        method = "fix_query_key_value_ordering"
        ordering = vars(layer).get(method) or getattr(type(layer), method, None)
        return super()._why_not_convert(layer) or unknown_code(f"Qwen3Next.{method}", ordering)

    def _project(self: Any, x: Tensor) -> Projections:
        """Both projections hold all that belongs to one key head side by side."""
        heads, values = self.num_k_heads, self.value_dim // self.num_k_heads
        widths = [self.head_k_dim, self.head_k_dim, values, values]
        *qkv, z = self.in_proj_qkvz(x).unflatten(-1, (heads, -1)).split(widths, -1)
        b, a = self.in_proj_ba(x).unflatten(-1, (heads, 2, -1)).movedim(-2, 0).flatten(-2).unbind()
        options = _gate_options(self.A_log, self.dt_bias)
        return Projections([part.flatten(-2) for part in qkv], b, a, options, z)


class OlmoHybrid(Qwen3_5):
    _reproduces = "OlmoHybridGatedDeltaNet.forward"

    def _project(self: Any, x: Tensor) -> Projections:
        qkv = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        doubles = bool(self.allow_neg_eigval)
        options = _gate_options(self.A_log, self.dt_bias, allow_neg_eigval=doubles)
        return Projections(qkv, self.b_proj(x), self.a_proj(x), options, self.g_proj(x))

    def _finish(self: Any, y: Tensor, gate: Tensor) -> Any:
        rows = self.o_norm(y.reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        return self.o_proj(rows.reshape(*y.shape[:2], self.value_dim))


class KimiLinear(DeltaLayer):
    _reproduces = "KimiLinearDeltaAttention.forward"
    _reproduces_gate = "KimiLinearForgetGate.forward"

    @classmethod
    def _why_not_convert(cls, layer: Any) -> str | None:
        if reason := super()._why_not_convert(layer):
            return reason
        return unknown_code(cls._reproduces_gate, type(layer.forget_gate).forward)

    def _head_shapes(self: Any) -> tuple[tuple[int, int], tuple[int, int]]:
        return (self.num_heads, self.head_dim), (self.num_heads, self.head_dim)

    def _project(self: Any, x: Tensor) -> Projections:
        qkv, gate = [self.q_proj(x), self.k_proj(x), self.v_proj(x)], self.forget_gate
        if _must_be_called(gate):
            g, options = gate(x), {}
        else:
            g, lower_bound = self._forget_logits(x)
            g = g.unflatten(-1, (self.num_heads, self.head_dim))
            options = _gate_options(gate.A_log, gate.dt_bias, lower_bound=lower_bound)
        return Projections(qkv, self.b_proj(x), g, options, self._output_gate(x))

    def _forget_logits(self: Any, x: Tensor) -> tuple[Tensor, float | None]:
        """The forget gate's projection, and its lower bound."""
        return self.forget_gate.f_b_proj(self.forget_gate.f_a_proj(x)), None

    def _output_gate(self: Any, x: Tensor) -> Any:
        return self.g_b_proj(self.g_a_proj(x))

    def _finish(self: Any, y: Tensor, gate: Tensor) -> Any:
        return self.o_proj(self.o_norm(y, gate.view(y.shape)).flatten(2))


class Glm5Next(KimiLinear):
    _reproduces_gate = "Glm5NextTextForgetGate.forward"

    def _forget_logits(self: Any, x: Tensor) -> tuple[Tensor, float | None]:
        gate = self.forget_gate
        return gate.f_b_proj(gate.f_a_proj(x)), gate.safe_gate_lower_bound


class BailingHybrid(KimiLinear):
    _reproduces = "BailingHybridDeltaAttention.forward"
    _reproduces_gate = "BailingHybridForgetGate.forward"

    def _forget_logits(self: Any, x: Tensor) -> tuple[Tensor, float | None]:
        gate = self.forget_gate
        return gate.f_proj(x), gate.lower_bound if gate.safe_gate else None

    def _output_gate(self: Any, x: Tensor) -> Any:
        return self.g_proj(x)


def _must_be_called(gate: Any) -> bool:
    """The kernel computes a forget gate itself, unless a tool has hooked or wrapped that module."""
    if gate._forward_pre_hooks or gate._forward_hooks:
        return True
    if gate._backward_pre_hooks or gate._backward_hooks:
        return True
    return "forward" in gate.__dict__ or not type(gate).__module__.startswith("transformers.")
