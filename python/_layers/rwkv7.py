"""RWKV-7's two mixing layers, with the names and shapes of the official checkpoints."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._runtime import attributes
from . import rwkv7_gates, serving
from .toolkit import (
    Constant,
    Factory,
    Orthogonal,
    Tensor,
    Toolkit,
    as_eps,
    check_divides,
    check_sizes,
    check_tokens,
)

# How fast the share of the token before falls from the first channel to the last.
_SHIFT_POWERS = {"x_r": 0.2, "x_w": 0.9, "x_k": 0.7, "x_v": 0.7, "x_a": 0.9, "x_g": 0.2}


def _row(values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(1, 1, -1)


def _shift(hidden_size: int, power: float) -> NDArray[Any]:
    return _row(1 - (np.arange(hidden_size) / hidden_size) ** power)


def _check_depth(layer: str, layer_id: int, num_layers: int | None) -> int:
    check_sizes(layer, 0, layer_id=layer_id)
    check_sizes(layer, layer_id + 1, num_layers=num_layers)
    return num_layers or layer_id + 1


class OutputNorm:
    """A time mix's `ln_x`: the group norm, fused with the bonus and the gate that follow it."""

    _kit: Toolkit

    def __init__(
        self, heads: int, head_dim: int, eps: float, gain: float, factory: Factory
    ) -> None:
        super().__init__()
        self.num_groups, self.num_channels, self.eps = heads, heads * head_dim, eps
        shape = (self.num_channels,)
        factory.add(self, weight=Constant(shape, gain), bias=Constant(shape, 0.0))

    def forward(
        self: Any, y: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor, r_k: Tensor
    ) -> Tensor:
        heads = [self.num_groups, self.num_channels // self.num_groups]
        weight, bias = self.weight.reshape(heads), self.bias.reshape(heads)
        return self._kit.functional.fused_rwkv7_output(y, r, k, v, g, r_k, weight, bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"


class TimeMix:
    """RWKV-7's time mixing: the `att` of a block.

    Args:
        hidden_size: The channels of the input and the output.
        head_dim: It must divide hidden_size.
        layer_id: The block's index. Block 0 has no `v0`, `v1` and `v2`, and ignores a checkpoint's.
        num_layers: The model's depth, which only shapes the first values. By default layer_id + 1.
        decay_rank: The inner size of `w1` and `w2`. By default it grows with hidden_size.
        rate_rank: The same for `a1` and `a2`.
        value_rank: The same for `v1` and `v2`.
        gate_rank: The same for `g1` and `g2`.
        norm_eps: The eps of `ln_x`.
        device: The parameters' device. By default the framework's.
        dtype: The parameters' dtype. By default the framework's.
    """

    _kit: Toolkit
    _norm_type: type[OutputNorm]

    def __init__(
        self,
        hidden_size: int,
        head_dim: int = 64,
        layer_id: int = 0,
        num_layers: int | None = None,
        *,
        decay_rank: int | None = None,
        rate_rank: int | None = None,
        value_rank: int | None = None,
        gate_rank: int | None = None,
        norm_eps: float = 64e-5,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name, size = "RWKV7TimeMix", hidden_size
        check_sizes(name, hidden_size=size, head_dim=head_dim, decay_rank=decay_rank)
        check_sizes(name, rate_rank=rate_rank, value_rank=value_rank, gate_rank=gate_rank)
        check_divides(name, "head_dim", head_dim, "hidden_size", size)
        depth = _check_depth(name, layer_id, num_layers)
        eps, factory = as_eps(name, norm_eps), self._kit.factory(name, device, dtype)
        self.hidden_size, self.head_dim, self.layer_id = size, head_dim, layer_id

        for key, power in _SHIFT_POWERS.items():
            factory.add(self, **{key: _shift(size, power * (1 - layer_id / depth))})
        ramp = np.linspace(0, 1, size)
        within = np.tile(np.linspace(-1, 1, head_dim), size // head_dim)
        zigzag = within * np.abs(within)
        decays = 6 * ramp ** (1 + (layer_id / max(depth - 1, 1)) ** 0.3) - 5.5 + 2.5 * zigzag
        branches = {
            "w": (decay_rank, 2.5, decays),
            "a": (rate_rank, 2.5, 0.01 + 0.3 * zigzag + 0.4 * (ramp - 1)),
            "v": (value_rank, 1.7, 0.93 - 0.4 * ramp),
            "g": (gate_rank, 5.0, None),
        }
        for key, (given, growth, offset) in branches.items():
            if key == "v" and layer_id == 0:
                continue
            rank = given or 32 * max(round(growth * size**0.5 / 32), 1)
            if offset is not None:
                factory.add(self, **{f"{key}0": _row(offset)})
            up = Orthogonal((rank, size), 0.1 * max(rank / size, 1) ** 0.5)
            factory.add(self, **{f"{key}1": Constant((size, rank), 0.0)}, **{f"{key}2": up})
        heads = size // head_dim
        factory.add(self, k_k=_row(0.76 - 0.1 * ramp), k_a=Constant((1, 1, size), 1.02))
        factory.add(self, r_k=Constant((heads, head_dim), -0.04))
        self.receptance = factory.linear(Orthogonal((size, size), 1.0))
        self.key = factory.linear(Orthogonal((size, size), 0.1))
        self.value = factory.linear(Orthogonal((size, size), 1.0))
        self.output = factory.linear(Constant((size, size), 0.0))
        self.ln_x = self._norm_type(heads, head_dim, eps, ((layer_id + 1) / depth) ** 0.7, factory)

    def forward(
        self: Any,
        x: Tensor,
        v_first: Tensor | None = None,
        state: tuple[Tensor, Tensor] | None = None,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
        state_indices: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        save_indices: Tensor | None = None,
        snapshot_every: int | None = None,
        sequence_group: Any = None,
    ) -> tuple[Any, ...]:
        """Returns the output, `v_first` for the next block, and the state for the next call.

        x is `[batch_size, seq_len, hidden_size]`. The state is each sequence's last token, and the
        state of `generalized_delta_rule`. The arguments from `cu_seqlens` on are those of the
        scans, and snapshots come as one more result.
        """
        check_tokens(self._kit, "RWKV7TimeMix", "x", x, self.hidden_size)
        if self.layer_id > 0:
            check_tokens(self._kit, "RWKV7TimeMix", "v_first", v_first, self.hidden_size)
        options = cu_seqlens, mask, state_indices, has_initial_state, save_indices, snapshot_every
        batch = serving.batch_of(self._kit, "RWKV7TimeMix", x, *options, sequence_group)
        F, split = self._kit.functional, self._kit.split_heads
        heads = [self.hidden_size // self.head_dim, self.head_dim]
        previous, memory = None, None
        if isinstance(state, (tuple, list)):  # Paddle 2.6's tracer stops at a tuple's `is None`
            previous, memory = state
        elif state is not None:
            raise attributes.wrong_type("RWKV7TimeMix", "state", "a pair of tensors", state)
        mus = [self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g]
        shift = F.fused_token_shift(x, mus, previous, **batch)
        x_r, x_w, x_k, x_v, x_a, x_g = shift[0]
        r, k, v = self.receptance(x_r), self.key(x_k), self.value(x_v)
        weights = [self.w0, self.w1, self.w2, self.a0, self.a1, self.a2, self.g1, self.g2]
        tensors = [x_w, x_a, x_g, *weights]
        if self.layer_id == 0:
            v_first = v
            w, rate, g = self._gates(tensors)
        else:
            w, rate, g, v = self._gates([*tensors, x_v, v, v_first, self.v0, self.v1, self.v2])

        # Paddle 2.6's default tracer skips a function that has a comprehension.
        r, w, k = split(r, heads), split(w, heads), split(k, heads)
        v, rate, g = split(v, heads), split(rate, heads), split(g, heads)
        k_k, k_a = self.k_k.reshape(heads), self.k_a.reshape(heads)
        k, a, b = F.fused_rwkv7_key(k, rate, k_k, k_a, rate_is_logit=True)
        tokens, decay = (r, w, k, v, a, b), {"decay": "logit"}
        scan = serving.run(self._kit, "generalized_delta_rule", tokens, decay, memory, batch)
        y = self.output(self.ln_x(scan[0], r, k, v, g, self.r_k).flatten(2))
        y = serving.without_skipped(self._kit, y, batch)  # `ln_x` has a bias
        return y, self._passed_on(v_first), *serving.paired(shift, scan)

    def make_pool(self: Any, rows: int, dtype: Any = None) -> tuple[Tensor, Tensor]:
        """A state of zeros with this many rows, for `state_indices`. `dtype` is for the scan's."""
        pools = serving.Pools(self, "RWKV7TimeMix", rows, dtype)
        size, head_dim = self.hidden_size, self.head_dim
        return pools.of_tokens(size), pools.of_states(size // head_dim, head_dim, head_dim)

    def _gates(self, tensors: list[Tensor]) -> list[Tensor]:
        return rwkv7_gates.run(self._kit, self.head_dim, tensors)

    def _passed_on(self, v_first: Tensor) -> Tensor:
        return v_first

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, head_dim={self.head_dim}, layer_id={self.layer_id}"


class ChannelMix:
    """RWKV-7's channel mixing: the `ffn` of a block.

    Args:
        hidden_size: The channels of the input and the output.
        intermediate_size: By default 4 * hidden_size.
        layer_id: The block's index, which only shapes the first values.
        num_layers: As in `RWKV7TimeMix`.
        device: The parameters' device. By default the framework's.
        dtype: The parameters' dtype. By default the framework's.
    """

    _kit: Toolkit

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int | None = None,
        layer_id: int = 0,
        num_layers: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        name = "RWKV7ChannelMix"
        check_sizes(name, hidden_size=hidden_size, intermediate_size=intermediate_size)
        depth = _check_depth(name, layer_id, num_layers)
        inner = intermediate_size or 4 * hidden_size
        factory = self._kit.factory(name, device, dtype)
        self.hidden_size, self.intermediate_size = hidden_size, inner
        factory.add(self, x_k=_shift(hidden_size, (1 - layer_id / depth) ** 4))
        self.key = factory.linear(Orthogonal((inner, hidden_size), 1.0))
        self.value = factory.linear(Constant((hidden_size, inner), 0.0))

    def forward(
        self: Any,
        x: Tensor,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        mask: Tensor | None = None,
        state_indices: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        save_indices: Tensor | None = None,
        snapshot_every: int | None = None,
        sequence_group: Any = None,
    ) -> tuple[Any, ...]:
        """Returns the output, and the state for the next call: each sequence's last token.

        The arguments from `cu_seqlens` on are those of the scans, and snapshots come as one more
        result.
        """
        check_tokens(self._kit, "RWKV7ChannelMix", "x", x, self.hidden_size)
        options = cu_seqlens, mask, state_indices, has_initial_state, save_indices, snapshot_every
        batch = serving.batch_of(self._kit, "RWKV7ChannelMix", x, *options, sequence_group)
        shift = self._kit.functional.fused_token_shift(x, self.x_k, state, **batch)
        return self.value(self._kit.functional.fused_squared_relu(self.key(shift[0]))), *shift[1:]

    def make_pool(self: Any, rows: int, dtype: Any = None) -> Tensor:
        """A state of zeros with this many rows. It has no scan, so `dtype` changes nothing."""
        return serving.Pools(self, "RWKV7ChannelMix", rows, dtype).of_tokens(self.hidden_size)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, intermediate_size={self.intermediate_size}"
