"""Gated DeltaNet and KDA, with `transformers`' keys and flash-linear-attention's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._runtime import attributes
from . import serving
from .parts import (
    GatedRMSNorm,
    ShortConvolution,
    State,
    check_width,
    dt_bias,
    linear,
    log_rates,
    states_of,
)
from .toolkit import (
    Constant,
    Factory,
    Tensor,
    Toolkit,
    as_eps,
    check_divides,
    check_sizes,
    check_tokens,
)
from .weight_decay import MarksNoWeightDecay

_ACTIVATIONS = {"swish": "silu", "silu": "silu", "sigmoid": "sigmoid"}


def _run_rule(
    layer: Any,
    tokens: Sequence[Tensor],
    lower_bound: float | None,
    state: Tensor | None,
    batch: serving.Batch,
) -> Any:
    """The tokens are q, k, v, and the logits of g and beta. The layer has the gate's parameters."""
    options = {
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        "A_log": layer.A_log.flatten(),
        "dt_bias": layer.dt_bias,
        "lower_bound": lower_bound,
        "use_beta_sigmoid_in_kernel": True,
        "allow_neg_eigval": layer.allow_neg_eigval,
    }
    return serving.run(layer._kit, "gated_delta_rule", tokens, options, state, batch)


class ForgetGate(MarksNoWeightDecay):
    """KDA's decay. The kernel computes it from this module's parameters, so the scan runs here."""

    _kit: Toolkit
    _no_weight_decay_names = ("dt_bias", "A_log")

    def __init__(
        self, owner: Any, lower_bound: float | None, safe_gate: bool, factory: Factory
    ) -> None:
        super().__init__()
        heads, channels = owner.num_v_heads, owner.head_k_dim
        self.heads, self.lower_bound = [heads, channels], lower_bound
        self.allow_neg_eigval = owner.allow_neg_eigval
        A_log = np.zeros(heads) if safe_gate else log_rates(heads)
        factory.add(self, dt_bias=np.tile(dt_bias(channels), heads))
        factory.add(self, A_log=A_log.reshape(1, 1, heads, 1))
        self.f_a_proj = linear(factory, owner.hidden_size, owner.head_v_dim)
        self.f_b_proj = linear(factory, owner.head_v_dim, heads * channels)
        self._mark_no_weight_decay()

    def forward(
        self,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        beta: Tensor,
        state: Tensor | None,
        batch: serving.Batch,
    ) -> Any:
        g = self._kit.split_heads(self.f_b_proj(self.f_a_proj(x)), self.heads)
        return _run_rule(self, (q, k, v, g, beta), self.lower_bound, state, batch)

    def extra_repr(self) -> str:
        return f"lower_bound={self.lower_bound}"


class _Mixer:
    """What both layers share: their sizes, and the way from the projection to q, k and v."""

    _kit: Toolkit
    _name: str
    _conv_type: type[ShortConvolution]
    _gated_norm_type: type[GatedRMSNorm]

    def _set_sizes(
        self,
        hidden_size: int,
        expand_v: float,
        head_dim: int,
        num_heads: int,
        num_v_heads: int | None,
        mode: str,
        layer_idx: int | None,
    ) -> None:
        name = self._name
        check_sizes(name, hidden_size=hidden_size, head_dim=head_dim, num_heads=num_heads)
        check_sizes(name, num_v_heads=num_v_heads)
        check_sizes(name, 0, layer_idx=layer_idx)
        check_divides(name, "num_heads", num_heads, "num_v_heads", num_v_heads or num_heads)
        size = head_dim * attributes.as_float(name, "expand_v", expand_v)
        if not 0 < size < math.inf or not math.isclose(size, round(size), rel_tol=1e-5):
            problem = f"must be a positive integer, but is {size}"
            raise ValueError(f"{name}: expand_v * head_dim {problem}")
        if mode not in ("chunk", "fused_recurrent"):
            raise ValueError(f'{name}: mode must be "chunk" or "fused_recurrent", but is {mode!r}')
        self.hidden_size, self.mode, self.layer_idx = hidden_size, mode, layer_idx
        self.num_heads, self.num_v_heads = num_heads, num_v_heads or num_heads
        self.head_k_dim, self.head_v_dim = head_dim, round(size)
        self.key_dim, self.value_dim = num_heads * head_dim, self.num_v_heads * self.head_v_dim

    def _add_convolution(self, used: bool, width: int, bias: bool, factory: Factory) -> None:
        check_width(self._name, "conv_size", width)
        self.use_short_conv, channels = used, 2 * self.key_dim + self.value_dim
        if used:
            zeros = Constant((channels,), 0.0) if bias else None
            self.conv1d = self._conv_type(channels, width, zeros, factory)

    def make_pool(self: Any, rows: int, dtype: Any = None) -> State:
        """A state of zeros with this many rows, for `state_indices`. `dtype` is for the scan's."""
        pools, window = serving.Pools(self, self._name, rows, dtype), None
        if self.use_short_conv:
            window = pools.of_tokens(self.conv1d.channels, self.conv1d.width - 1)
        return window, pools.of_states(self.num_v_heads, self.head_k_dim, self.head_v_dim)

    def _mix(
        self: Any, qkv: Tensor, window: Tensor, batch: serving.Batch
    ) -> tuple[Tensor, Tensor, Tensor, Any]:
        """q, k, v and the convolution's results."""
        kit, keys = self._kit, [self.num_heads, self.head_k_dim]
        if self.use_short_conv:
            conv = self.conv1d(qkv, window, batch)
        else:
            conv = kit.ops.silu(qkv), None, None
        q, k, v = kit.split(conv[0], [self.key_dim, self.key_dim, self.value_dim])
        return kit.split_heads(q, keys), kit.split_heads(k, keys), self._value_heads(v), conv

    def _value_heads(self, x: Tensor) -> Tensor:
        return self._kit.split_heads(x, [self.num_v_heads, self.head_v_dim])

    def extra_repr(self) -> str:
        keys = f"num_heads={self.num_heads}, head_k_dim={self.head_k_dim}"
        values = f"num_v_heads={self.num_v_heads}, head_v_dim={self.head_v_dim}"
        return f"{self.hidden_size}, {keys}, {values}"


class GatedDeltaNet(_Mixer, MarksNoWeightDecay):
    """Gated DeltaNet's mixer, with the keys of Qwen3.5's `linear_attn` in `transformers`.

    Args:
        hidden_size: The channels of the input and the output.
        expand_v: A value head has `expand_v * head_dim` channels.
        head_dim: The channels of a head of q and k.
        num_heads: The number of heads of q and k.
        num_v_heads: The number of value heads, a multiple of num_heads. By default num_heads.
        mode: As in flash-linear-attention. No result depends on it.
        use_gate: Whether a gate follows the output's norm.
        use_short_conv: Whether q, k and v go through a convolution before their SiLU.
        allow_neg_eigval: Whether beta reaches 2 instead of 1.
        conv_size: The convolution's width, 1 to 8.
        conv_bias: Whether the convolution has a bias.
        layer_idx: As in flash-linear-attention. The layer only keeps it.
        norm_eps: The eps of the output's norm. Qwen3.5 has 1e-6.
        output_gate_activation: "swish", which is "silu", or "sigmoid".
        device: The parameters' device. By default the framework's.
        dtype: The parameters' dtype. By default the framework's.
    """

    _name = "GatedDeltaNet"
    _no_weight_decay_names = ("dt_bias", "A_log")
    _norm_type: Any

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "swish",
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self._set_sizes(hidden_size, expand_v, head_dim, num_heads, num_v_heads, mode, layer_idx)
        if output_gate_activation not in _ACTIVATIONS:
            problem = f'must be "swish", "silu" or "sigmoid", but is {output_gate_activation!r}'
            raise ValueError(f"{self._name}: output_gate_activation {problem}")
        eps, factory = as_eps(self._name, norm_eps), self._kit.factory(self._name, device, dtype)
        self.use_gate, self.allow_neg_eigval, heads = use_gate, allow_neg_eigval, self.num_v_heads

        factory.add(self, dt_bias=dt_bias(heads), A_log=log_rates(heads))
        self.in_proj_qkv = linear(factory, hidden_size, 2 * self.key_dim + self.value_dim)
        self.in_proj_b = linear(factory, hidden_size, heads)
        self.in_proj_a = linear(factory, hidden_size, heads)
        self._add_convolution(use_short_conv, conv_size, conv_bias, factory)
        if use_gate:
            activation = _ACTIVATIONS[output_gate_activation]
            self.in_proj_z = linear(factory, hidden_size, self.value_dim)
            self.norm = self._gated_norm_type(self.head_v_dim, eps, activation, factory)
        else:
            self.norm = self._norm_type([self.head_v_dim], eps, factory)
        self.out_proj = linear(factory, self.value_dim, hidden_size)
        self._mark_no_weight_decay()

    def forward(
        self: Any,
        x: Tensor,
        state: Sequence[Tensor] | None = None,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
        state_indices: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        save_indices: Tensor | None = None,
        snapshot_every: int | None = None,
        sequence_group: Any = None,
    ) -> tuple[Any, ...]:
        """Returns the output, and the states of the convolution and the scan for the next call.

        x is `[batch_size, seq_len, hidden_size]`. The arguments from `cu_seqlens` on are those of
        the scans, and snapshots come as one more result.
        """
        check_tokens(self._kit, self._name, "x", x, self.hidden_size)
        options = cu_seqlens, mask, state_indices, has_initial_state, save_indices, snapshot_every
        batch = serving.batch_of(self._kit, self._name, x, *options, sequence_group)
        window, memory = states_of(self._name, state)
        x = serving.without_padding(self._kit, x, batch)
        # The products come first, so that in decoding the ops' launches overlap each other.
        g, beta = self.in_proj_a(x), self.in_proj_b(x)
        gate = self._value_heads(self.in_proj_z(x)) if self.use_gate else None
        q, k, v, conv = self._mix(self.in_proj_qkv(x), window, batch)
        scan = _run_rule(self, (q, k, v, g, beta), None, memory, batch)
        y = self.norm(scan[0], gate)
        return self.out_proj(y.flatten(2)), *serving.paired(conv, scan)


class KimiDeltaAttention(_Mixer):
    """KDA's mixer, with the keys of Kimi Linear's `self_attn` in `transformers`.

    Args:
        hidden_size: The channels of the input and the output.
        expand_v: A value head has `expand_v * head_dim` channels, which is also the gates' rank.
        head_dim: The channels of a head of q and k.
        num_heads: The number of heads of q and k.
        num_v_heads: The number of value heads, a multiple of num_heads. By default num_heads.
        mode: As in flash-linear-attention. No result depends on it.
        use_short_conv: Whether q, k and v go through a convolution before their SiLU.
        allow_neg_eigval: Whether beta reaches 2 instead of 1.
        safe_gate: Whether `A_log` starts at 0, as suits a lower_bound.
        lower_bound: If given, the log decay is this negative number times a sigmoid.
        conv_size: The convolution's width, 1 to 8.
        conv_bias: Whether the convolution has a bias.
        layer_idx: As in flash-linear-attention. The layer only keeps it.
        norm_eps: The eps of the output's norm.
        device: The parameters' device. By default the framework's.
        dtype: The parameters' dtype. By default the framework's.
    """

    _name = "KimiDeltaAttention"
    _gate_type: type[ForgetGate]

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        safe_gate: bool = False,
        lower_bound: float | None = None,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self._set_sizes(hidden_size, expand_v, head_dim, num_heads, num_v_heads, mode, layer_idx)
        if lower_bound is not None:
            lower_bound = attributes.as_float(self._name, "lower_bound", lower_bound)
            if not -math.inf < lower_bound < 0:
                problem = f"must be negative and finite, but is {lower_bound}"
                raise ValueError(f"{self._name}: lower_bound {problem}")
        eps, factory = as_eps(self._name, norm_eps), self._kit.factory(self._name, device, dtype)
        self.allow_neg_eigval = allow_neg_eigval

        self.q_proj = linear(factory, hidden_size, self.key_dim)
        self.k_proj = linear(factory, hidden_size, self.key_dim)
        self.v_proj = linear(factory, hidden_size, self.value_dim)
        self._add_convolution(use_short_conv, conv_size, conv_bias, factory)
        self.forget_gate = self._gate_type(self, lower_bound, safe_gate, factory)
        self.b_proj = linear(factory, hidden_size, self.num_v_heads)
        self.g_a_proj = linear(factory, hidden_size, self.head_v_dim)
        self.g_b_proj = linear(factory, self.head_v_dim, self.value_dim)
        self.o_norm = self._gated_norm_type(self.head_v_dim, eps, "sigmoid", factory)
        self.o_proj = linear(factory, self.value_dim, hidden_size)

    def forward(
        self: Any,
        x: Tensor,
        state: Sequence[Tensor] | None = None,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
        state_indices: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        save_indices: Tensor | None = None,
        snapshot_every: int | None = None,
        sequence_group: Any = None,
    ) -> tuple[Any, ...]:
        """Returns the output, and the states of the convolution and the scan for the next call.

        x is `[batch_size, seq_len, hidden_size]`. The arguments from `cu_seqlens` on are those of
        the scans, and snapshots come as one more result.
        """
        check_tokens(self._kit, self._name, "x", x, self.hidden_size)
        options = cu_seqlens, mask, state_indices, has_initial_state, save_indices, snapshot_every
        batch = serving.batch_of(self._kit, self._name, x, *options, sequence_group)
        window, memory = states_of(self._name, state)
        x = serving.without_padding(self._kit, x, batch)
        beta, gate = self.b_proj(x), self._value_heads(self.g_b_proj(self.g_a_proj(x)))
        qkv = self._kit.concat([self.q_proj(x), self.k_proj(x), self.v_proj(x)])
        q, k, v, conv = self._mix(qkv, window, batch)
        scan = self.forget_gate(x, q, k, v, beta, memory, batch)
        y = self.o_norm(scan[0], gate)
        return self.o_proj(y.flatten(2)), *serving.paired(conv, scan)
